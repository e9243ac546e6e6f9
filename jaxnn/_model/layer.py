"""The protocol of a layer: everything that the engine may ask of one, built-in or not."""

from typing import ClassVar, final

from jaxnn._core import value_checks
from jaxnn._core.errors import UnknownPaddingError, entry_point
from jaxnn._core.types import (
    AnyArray,
    Array,
    Inputs,
    Loss,
    OutputsAndState,
    Params,
    PartName,
    PyTree,
    State,
    Unchecked,
)
from jaxnn._model import advancing, apply, display
from jaxnn._model.context import Context
from jaxnn._model.static_dataclass import StaticDataclass
from jaxnn._model.structure import has_user_forward, parts_of, traits_of
from jaxnn._model.traits import Traits


class Layer(StaticDataclass, _built_in=True):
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

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        """Returns the outputs and the new state. This is the one method that a layer must have.

        A container gets a `Padded` as it is, and returns one while the time axis lasts. A layer
        with no parts gets the array, with its steps in `context.real_steps`, if it has traits or
        is proven to compute each step alone. Otherwise it gets the `Padded` too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def output_steps(self, real_steps: Array) -> Array | None:
        """Which steps exist after a layer that got the array of a `Padded`, and returned an array.

        They are the same by default. None says that the time axis is gone.
        """
        if any(part.output_steps(real_steps) is not real_steps for part in parts_of(self).values()):
            raise UnknownPaddingError(
                f"the steps after {self!r} are only known once it has run. Name it in parts, and "
                "run it with context.run."
            )
        return real_steps

    def parts(self) -> dict[PartName, "Layer"]:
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
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        """`forward` for further steps of a sequence. Returns their outputs and the next carry.

        By default this runs `forward`, in which each part advances. That serves containers, and
        layers that compute each step alone. A layer that mixes steps overrides it.

        `carry` is None at the start, and must have the rows on each leaf's first axis. Zeros should
        mean a start too. `context.position` counts each row's earlier steps, and `context.room` is
        the most there will be. Steps outside `context.real_steps` must leave the carry alone.
        """
        return advancing.advance_with_forward(self, params, state, carry, x, context)

    @final
    @entry_point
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
        return apply.apply(self, params, x, state, key)

    def __str__(self) -> str:
        return display.as_text(self)

    def _repr_html_(self) -> str:
        return display.as_html(self)

    # The private questions. They only serve checks, and the choice of a loss.

    _is_container: ClassVar[bool] = False  # Whether it gets a `Padded` even if it has no parts.

    _shards_stacked_axis: ClassVar[bool] = (
        False  # Whether a mesh may split the axis that it stacks.
    )

    def _default_loss(self) -> Loss | None:
        """For outputs that are no logits of one class among many, and come from no activation."""
        return None

    def _preserves_length(self) -> bool:
        """Whether its own code is known to give one step of outputs for each step of inputs."""
        traits = traits_of(self)
        return traits is not None and traits.stepwise

    def _split_final_activation(self) -> tuple["Layer", str | None]:
        """The model up to its logits, with the same params, and the activation after them."""
        return self, None

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """What the values of an array must obey if they go straight to this layer, as ids must."""
        return None

    def _limits_length(self) -> bool:
        """Whether the layer raises `BadLength` for sequences of some lengths."""
        return False

    def _max_decoding_length(self) -> int | None:
        """A limit on the length that only `advance` and `generate` keep."""
        return None

    # These two are for the layers that `jaxnn.parts` makes.

    def _unedited(self) -> "Layer":
        """The layer whose code runs, where this one only holds other parts for it."""
        return self

    def _frozen_param_paths(self) -> tuple[str, ...]:
        """The paths of single params within that training leaves alone."""
        return ()

    def __init_subclass__(cls, **options: Unchecked) -> None:
        super().__init_subclass__(**options)
        if has_user_forward(cls):
            # What a built-in layer says of its own forward need not hold for the user's.
            for name in ("_split_final_activation", "_input_rule", "_preserves_length"):
                setattr(cls, name, vars(cls).get(name, vars(Layer)[name]))


def require_layer(name: str, value: object) -> None:
    if not isinstance(value, Layer):
        raise TypeError(
            f"{name} must be a Layer, such as Dense(2, 3) or Activation('relu'), but got {value!r}."
        )
