"""The `Layer` base class. Its private methods are all that the engine asks of a model."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import dataclass_transform, final

import jax
import numpy as np

from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import cast_floats, is_readable, narrow, structs
from jaxnn._core.inputs import as_inputs, named
from jaxnn._core.padded import UnknownSteps
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, Shape, State, Unchecked
from jaxnn._layers.context import Context, as_passed, over_steps
from jaxnn._layers.fields import check_fields, fields, short_repr, typed

Outputs = tuple[Inputs, State]


class TooLong(ValueError):
    """A sequence has more steps than a layer has positions."""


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

    def __init_subclass__(cls, **options: Unchecked) -> None:
        super().__init_subclass__(**options)
        for name, advice in _RESERVED.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__} must not define {name}. {advice}")
        built_in = cls.__module__.startswith("jaxnn._")
        for method, answers in () if built_in else _ANSWERS_ABOUT.items():
            # What a built-in layer says of its own method need not hold for the user's.
            if cls._defined_by_user(method):
                for answer in answers:
                    setattr(cls, answer, vars(Layer)[answer])
        dataclasses.dataclass(frozen=True, eq=False, repr=not built_in)(cls)
        generated = cls.__init__

        @functools.wraps(generated)
        def checked_init(self: Layer, *args: Unchecked, **kwargs: Unchecked) -> None:
            generated(self, *args, **kwargs)
            check_fields(self, Layer)

        type.__setattr__(cls, "__init__", checked_init)
        jax.tree_util.register_static(cls)

    def init(self, key: Array) -> Params:
        """Makes fresh parameters."""
        return {}

    def init_state(self) -> State:
        """Makes fresh running statistics."""
        return {}

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        """Returns the outputs and the new state. This is the one method to override.

        A `Padded` input comes as a plain array, with its steps in `context.real_steps`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    def output_steps(self, real_steps: Array) -> Array | None:
        """Which steps exist after the layer: the same by default, and None once time is gone."""
        return real_steps

    @final
    def apply(
        self, params: Params, x: Inputs, *, state: State = None, key: Array | None = None
    ) -> Inputs:
        """Runs the model for inference, compiled.

        Args:
            params: The model's parameters.
            x: An array, a `Padded`, or a dict of them.
            state: The running statistics, if the model has any.
            key: For layers that sample at inference. Dropout stays off.

        Returns:
            Plain arrays, which are zero at padded steps.
        """
        x = as_inputs("x", x)
        refuse_inputs(self, x)
        return _apply(self, params, state, jax.tree.map(narrow, x), checks.optional_key(key))

    def _run(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        """`forward`, where padded sequences come and go as a `Padded` with zeros in the padding."""
        if context._low and self._takes_low_precision():
            params, x = cast_floats((params, x), context._low)
        if not padded.is_padded(x):
            y, state = self.forward(params, state, *as_passed(x, context))
            return padded.cleaned(y), state
        before = x.real_steps
        y, state = self.forward(params, state, x.values, over_steps(context, before))
        if padded.has_padding(y):
            return padded.cleaned(y), state
        after = self.output_steps(before)
        return padded.with_steps(y, after, x.lengths if after is before else None), state

    def _takes_low_precision(self) -> bool:
        """Whether `LowPrecision` casts this layer's params and inputs."""
        return True

    def _places(self) -> list[tuple[int | str | None, "Layer"]]:
        """Each layer within, and its key in the params. None: it has the same params."""
        return []

    def _role(self) -> tuple[int, bool]:
        """How many leading axes the layer adds to the params within, and if it freezes them."""
        return 0, False

    def _split_head(self) -> tuple["Layer", str | None]:
        """The model up to its logits, with the same params, and the activation after them."""
        return self, None

    def _squashes(self) -> bool:
        """Whether the layer itself is a built-in softmax or sigmoid."""
        return False

    def _is_stepwise(self) -> bool:
        """Whether the layer is known to treat each step of a sequence as a row of its own."""
        return False

    def _wants_whole_batches(self) -> bool:
        """Whether training in tiles of rows would change the layer's random draws, or slow it."""
        return False

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        """What the values of an array must obey if they go straight to this layer."""
        return None

    def _reads_dicts(self) -> bool:
        """Whether the layer, or one within, needs the steps of the arrays in a dict."""
        return any(layer._reads_dicts() for _, layer in self._places())

    def _most_steps(self) -> float:
        """The longest sequence that every layer within takes."""
        return min((layer._most_steps() for _, layer in self._places()), default=math.inf)

    def _doubt_statistics(self, old: State, new: State, steps: np.ndarray) -> str | None:
        """A warning, if the state that `steps` steps have made of `old` cannot be trusted."""
        return None

    def _shapes(self) -> tuple[PyTree, PyTree]:
        """The params and state that fit, with a `ShapeDtypeStruct` for each array."""
        return jax.eval_shape(lambda: (self.init(jax.random.key(0)), self.init_state()))

    def _check(self, params: Params, state: State) -> None:
        """Raises unless the params and state fit."""
        pairs = zip(("params", "state"), (params, state), shapes(self), strict=True)
        for name, tree, fitting in pairs:
            found, expected = _shapes_by_path(tree), _shapes_by_path(fitting)
            if found != expected:
                raise ValueError(f"{self!r} needs {name} of shapes {expected}, but got {found}.")

    @classmethod
    def _defined_by_user(cls, method: str) -> bool:
        owner = next(kind for kind in cls.__mro__ if method in vars(kind))
        return not owner.__module__.startswith("jaxnn._")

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
_ANSWERS_ABOUT = {
    "forward": ("_run", "_split_head", "_is_stepwise", "_input_rule"),
    "output_steps": ("_run",),
    "init": ("_shapes", "_check"),
    "init_state": ("_shapes", "_check"),
}


@contextlib.contextmanager
def naming(place: str, layer: Layer | None = None) -> Iterator[None]:
    """Says in which layer an error arose."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError, UnknownSteps, TooLong):
            raise
        where = f"{place}, {title(layer)}" if layer else place
        raise type(error)(f"{where}{',' if place.startswith('in ') else ':'} {error}") from error


def title(layer: Layer) -> str:
    """A layer's `repr`, without the layers that are its fields."""

    def holds_layers(value: object) -> bool:
        return any(map(holds_layers, value)) if type(value) is tuple else isinstance(value, Layer)

    nested = layer._places() and holds_layers(tuple(fields(layer).values()))
    return type(layer).__name__ if nested else repr(layer)


def _shapes_by_path(tree: PyTree) -> dict[str, Shape]:
    leaves = jax.tree.leaves_with_path(tree)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(a) for path, a in leaves
    }


@functools.lru_cache(maxsize=1024)
def shapes(model: Layer) -> tuple[PyTree, PyTree]:
    return model._shapes()


def require_layer(name: str, value: object) -> None:
    if not isinstance(value, Layer):
        raise TypeError(
            f"{name} must be a Layer, such as Dense(2, 3) or Activation('relu'), but got {value!r}."
        )


def checked_state(model: Layer, params: Params, state: State) -> State:
    """Checks the params and state against the model, and stands in for an omitted empty state."""
    if state is None:
        state = shapes(model)[1]
        if jax.tree.leaves(state):
            raise ValueError(
                "this model has running statistics, so it needs state=. Pass the state from "
                "training, or model.init_state() for an untrained model."
            )
        state = model.init_state()
    model._check(params, state)
    return state


def refuse_inputs(model: Layer, x: Inputs, live: Leaf = None) -> None:
    """Raises for the first id or integer feature in a live row that the model would misread."""
    for name, entry in named("x", x):
        array = padded.plain(entry)
        rule = model._input_rule(array) if entry is x else None
        if rule := rule or (values.NARROWED if values.may_wrap(array) else None):
            values.refuse(name, entry, rule, live)
    if padded.has_padding(x):
        refuse_too_long(model, x, live)


def refuse_too_long(model: Layer, x: Inputs, live: Leaf = None) -> None:
    """Under `jit` the lengths are hidden, so a doubtful input is traced with them in sight."""
    lengths = [own.lengths for own in padded.entries(x) if padded.is_padded(own)]
    if not all(map(is_readable, [*lengths, live])):
        return
    if all(np.asarray(own).max(initial=0) <= model._most_steps() for own in lengths):
        return

    def forward(params: Params, state: State, values: Inputs, key: Array) -> Outputs:
        def seen(array: Array, own: Inputs) -> Inputs:
            if not padded.is_padded(own):
                return array
            return padded.Padded(array, np.where(True if live is None else live, own.lengths, 0))

        return run(model, params, state, jax.tree.map(seen, values, x), Context(key=key))

    try:
        jax.eval_shape(forward, *shapes(model), structs(padded.plain(x)), jax.random.key(0))
    except TooLong:
        raise
    except (ValueError, TypeError):  # The real call has this error, if there is one.
        pass


def run(model: Layer, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
    """The whole model on inputs from outside. A row of impossible length gives NaN."""
    y, state = model._run(params, state, padded.cleaned(x), context)
    for entry in filter(padded.is_padded, padded.entries(x)):
        y = padded.poison_rows(y, padded.bad_lengths(entry))
    return y, state


@jax.jit
def _apply(model: Layer, params: Params, state: State, x: Inputs, key: Array | None) -> Inputs:
    state = checked_state(model, params, state)
    return padded.plain(run(model, params, state, x, Context(key=key))[0])
