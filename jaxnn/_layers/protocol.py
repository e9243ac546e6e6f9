"""The protocol of a layer: everything that the engine may ask of one, built-in or not."""

import dataclasses
import functools
import inspect
from typing import TYPE_CHECKING, TypeVar, dataclass_transform, final

import jax
import numpy as np

from jaxnn._core import checks, values
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State, Unchecked
from jaxnn._layers.fields import check_fields, fields, short_repr, typed

if TYPE_CHECKING:
    from jaxnn._layers.context import Context

Outputs = tuple[Inputs, State]
Name = str | int | None  # A part's key in its container's params. None: it has the same params.
Method = TypeVar("Method")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What a layer or a loss promises about its own code. `testing.check_layer` verifies it.

    Giving any traits says that the code keeps the laws for layers, so padding never shows in it.
    A container speaks only of the code around its parts.

    Args:
        rowwise: True: each row is computed alone, so a batch may be split into tiles or filled
            up. None: rows interact, but only those in `context.mask`, as in batch norm. False:
            rows interact by design, as the nodes of a graph do, so they arrive as you gave them.
        stepwise: Whether each step of a sequence is computed alone.
        float32: Whether the layer computes in float32 even inside a `LowPrecision`.
        stacked: How many leading axes the layer adds to its parts' params, as `Repeat` adds one.
        frozen: Whether training leaves the params and statistics of its parts alone.

    >>> class Doubled(Layer):
    ...     def traits(self):
    ...         return Traits(stepwise=True)
    ...
    ...     def forward(self, params, state, x, context):
    ...         return 2 * x, state
    """

    rowwise: bool | None = True
    stepwise: bool = False
    float32: bool = False
    stacked: int = 0
    frozen: bool = False

    def __post_init__(self) -> None:
        checks.count("stacked", self.stacked, least=0)
        for name in ("rowwise", "stepwise", "float32", "frozen"):
            if name != "rowwise" or self.rowwise is not None:
                object.__setattr__(self, name, checks.flag(name, getattr(self, name)))


def forecast(output_steps: Method) -> Method:
    """Marks an `output_steps` that only predicts the steps. Running the layer settles them."""
    vars(output_steps)["is_forecast"] = True
    return output_steps


# jaxnn's own classes. They get no other results, tiles or memory than a user's class does. The
# engine only skips work that could find nothing in them, such as looking for changed globals.
BUILT_IN_CLASSES: set[type] = set()


@dataclass_transform(frozen_default=True)
class Layer:
    """The base of every model. A subclass declares its options as fields and overrides `forward`.

    Subclassing makes a frozen dataclass that is a static pytree, equal and hashed by value. So a
    model passes through `jax.jit` as an ordinary argument, and an equal one compiles nothing.

    >>> class Scale(Layer):
    ...     factor: float
    ...
    ...     def forward(self, params, state, x, context):
    ...         return self.factor * x, state
    >>> Scale(2.0).apply({}, [1.0, 2.0]).tolist()
    [2.0, 4.0]
    """

    def init(self, key: Array) -> Params:
        """Makes fresh parameters."""
        return {}

    def init_state(self) -> State:
        """Makes fresh running statistics."""
        return {}

    def forward(self, params: Params, state: State, x: Inputs, context: "Context") -> Outputs:
        """Returns the outputs and the new state. This is the one method that a layer must have.

        A `Padded` input comes as a plain array, with its steps in `context.real_steps`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    @forecast
    def output_steps(self, real_steps: Array) -> Array | None:
        """Which steps exist after the layer: the same by default, and None once time is gone."""
        return real_steps

    def parts(self) -> dict[Name, "Layer"]:
        """The layers within, by their key in the params. The key None means the same params.

        `forward` runs them with `context.run`.
        """
        return {}

    def traits(self) -> Traits | None:
        """What the layer promises. None promises nothing, which is always safe.

        A subclass that overrides `forward`, `call` or `output_steps` inherits no promise.
        """
        return None

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: "Context"
    ) -> tuple[Inputs, PyTree]:
        """`forward` for further steps of a sequence. Returns their outputs and the next carry.

        By default this runs `forward`, in which each part advances. That serves containers, and
        layers that compute each step alone. A layer that mixes steps overrides it.

        `carry` is None at the start, and must have the rows on each leaf's first axis. Zeros should
        mean a start too. `context.position` counts each row's earlier steps, and `context.room` is
        the most there will be. Steps outside `context.real_steps` must leave the carry alone.
        """
        from jaxnn._layers.advancing import through_forward  # It is built on this module.

        return through_forward(self, params, state, carry, x, context)

    @final
    def apply(
        self, params: Params, x: Inputs, *, state: State = None, key: Array | None = None
    ) -> Inputs:
        """Runs the model for inference, compiled. Like `jax.jit`, it keeps its trace.

        Args:
            params: The model's parameters.
            x: An array, a `Padded`, or a dict of them.
            state: The running statistics, if the model has any.
            key: For layers that sample at inference. Dropout stays off.

        Returns:
            Plain arrays, which are zero at padded steps.
        """
        from jaxnn._layers.applying import apply  # It is built on this module.

        return apply(self, params, x, state, key)

    # The private questions. They only serve checks, and the choice of a loss.

    def _split_head(self) -> tuple["Layer", str | None]:
        """The model up to its logits, with the same params, and the activation after them."""
        return self, None

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        """What the values of an array must obey if they go straight to this layer, as ids must."""
        return None

    def _limits_length(self) -> bool:
        """Whether the layer raises `BadLength` for sequences of some lengths."""
        return False

    def _statistics_warning(self, old: State, new: State, steps: np.ndarray) -> str | None:
        """A warning, if the state that `steps` training steps made of `old` cannot be trusted."""
        return None

    # These two are for the layers that `jaxnn.parts` makes.

    def _unedited(self) -> "Layer":
        """The layer whose code runs, where this one only holds other parts for it."""
        return self

    def _frozen_arrays(self) -> tuple[str, ...]:
        """The paths of single params within that training leaves alone."""
        return ()

    # What makes a subclass an immutable value.

    def __init_subclass__(cls, *, _built_in: bool = False, **options: Unchecked) -> None:
        super().__init_subclass__(**options)
        for name, advice in _RESERVED.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__} must not define {name}. {advice}")
        if _built_in:
            BUILT_IN_CLASSES.add(cls)
        elif next(c for c in cls.__mro__ if "forward" in vars(c)) not in BUILT_IN_CLASSES:
            # What a built-in layer says of its own forward need not hold for the user's.
            for name in ("_split_head", "_input_rule"):
                setattr(cls, name, vars(Layer)[name])
        for name in inspect.get_annotations(cls).keys() & _METHODS_THAT_A_FIELD_MAY_SHADOW:
            if name not in vars(cls) and inspect.isfunction(getattr(cls, name, None)):
                setattr(cls, name, dataclasses.field())  # Or the method would be its default.
        dataclasses.dataclass(frozen=True, eq=False, repr=not _built_in)(cls)
        generated_init = cls.__init__

        @functools.wraps(generated_init)
        def checked_init(self: Layer, *args: Unchecked, **kwargs: Unchecked) -> None:
            generated_init(self, *args, **kwargs)
            check_fields(self, Layer)

        type.__setattr__(cls, "__init__", checked_init)
        jax.tree_util.register_static(cls)

    @functools.cached_property
    def _identity(self) -> tuple[int, object]:
        # Every compiled call hashes its model, so the hash is kept.
        value = type(self), typed(tuple(fields(self).values()))
        return hash(value), value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._identity[0]

    def __repr__(self) -> str:
        return short_repr(self) if dataclasses.is_dataclass(self) else "Layer()"

    def __getstate__(self) -> dict[str, object]:
        return fields(self)  # The kept hash holds only in this process.


_RESERVED = {
    "__init__": "Declare each option as a field, such as `rate: float`; check it in __post_init__.",
    "apply": "Override forward instead.",
    "__eq__": "Layers are equal when their types and fields are.",
    "__hash__": "Layers are hashed by their types and fields.",
}
_METHODS_THAT_A_FIELD_MAY_SHADOW = {"parts", "traits", "advance"}


def require_layer(name: str, value: object) -> None:
    if not isinstance(value, Layer):
        raise TypeError(
            f"{name} must be a Layer, such as Dense(2, 3) or Activation('relu'), but got {value!r}."
        )
