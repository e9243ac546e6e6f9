"""Layers made of a list of layers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp

from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import common_float_dtype, upcast
from jaxnn._core.types import (
    AnyArray,
    Array,
    Inputs,
    OutputsAndState,
    Params,
    PartName,
    PyTree,
    State,
    Unchecked,
)
from jaxnn._model.call import run_part
from jaxnn._model.context import Context, require_features, takes_padded
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import require_entries
from jaxnn._model.structure import parts_of
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import (
    ACTIVATIONS,
    PROBABILITY_ACTIVATIONS,
    Activation,
    logits_of_mean,
)
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._shapes import Flatten, Reshape

# These leave the values as they are at inference, so their neighbours decide what the values mean.
_PASSING_VALUES_ON = Dropout, Flatten, Reshape


class ListContainer(Layer, _built_in=True):
    """A container whose params and state are lists with one entry for each layer."""

    layers: Sequence[Layer]
    _is_container = True

    def __post_init__(self) -> None:
        name = type(self).__name__
        if isinstance(self.layers, Layer):
            raise TypeError(f"{name} takes a list of layers: {name}([first, second]).")
        set_fields(self, layers=tuple(self.layers))
        for i, layer in enumerate(self.layers):
            require_layer(f"layers[{i}]", layer)

    def init(self, key: Array) -> Params:
        key = checks.random_key(key)
        return [layer.init(jax.random.fold_in(key, i)) for i, layer in enumerate(self.layers)]

    def init_state(self) -> State:
        return [layer.init_state() for layer in self.layers]

    def parts(self) -> dict[PartName, Layer]:
        return dict(enumerate(self.layers))

    def _require_entries(self, params: Params, state: State) -> None:
        require_entries("params", self, params, self.layers)
        require_entries("state", self, state, self.layers)


class Sequential(ListContainer, _built_in=True):
    """Applies `layers` in turn. Its params and state are lists with one entry for each layer.

    A dict names the layers, in the order given. The params and state are then dicts.

    >>> Sequential([Dense(2, 3), Activation("relu")]).init(jax.random.key(0))[1]
    {}
    >>> list(Sequential({"hidden": Dense(2, 3), "head": Dense(3, 1)}).init(jax.random.key(0)))
    ['hidden', 'head']
    """

    layers: Unchecked  # A sequence or a dict of layers, which is kept as a tuple.
    _: KW_ONLY
    _names: tuple[str, ...] | None = None
    _numbered: bool = False  # Whether it was a `Repeat`, whose blocks read their numbers.

    def __post_init__(self) -> None:
        if isinstance(self.layers, Mapping):
            set_fields(self, _names=tuple(self.layers), layers=tuple(self.layers.values()))
        super().__post_init__()
        for name in self._names or ():
            if not isinstance(name, str) or not name or set(name) & set("/*@"):
                raise ValueError(
                    f"a layer's name must be text without /, * or @, but got {name!r}."
                )
        if self._names is not None and len(self._names) != len(self.layers):
            raise ValueError(f"there are {len(self.layers)} layers for the names {self._names}.")

    def __repr__(self) -> str:
        return f"Sequential({self._by_name(self.layers) if self._names else self.layers!r})"

    def _by_name(self, entries: Sequence[PyTree]) -> PyTree:
        return (
            list(entries) if self._names is None else dict(zip(self._names, entries, strict=True))
        )

    def init(self, key: Array) -> Params:
        return self._by_name(super().init(key))

    def init_state(self) -> State:
        return self._by_name(super().init_state())

    def parts(self) -> dict[PartName, Layer]:
        return dict(zip(self._names or range(len(self.layers)), self.layers, strict=True))

    def _require_entries(self, params: Params, state: State) -> None:
        require_entries("params", self, params, self._by_name(self.layers))
        require_entries("state", self, state, self._by_name(self.layers))

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        self._require_entries(params, state)
        new_state = []
        for i, (name, layer) in enumerate(parts_of(self).items()):
            # As `context.run`, but a layer's key follows its position and not its name.
            inner = dataclasses.replace(context, index=i) if self._numbered else context
            x, layer_state = run_part(name, layer, params[name], state[name], x, inner.child(i))
            new_state.append(layer_state)
        return x, self._by_name(new_state)

    def _decisive(self) -> list[int]:
        return [
            i for i, layer in enumerate(self.layers) if not isinstance(layer, _PASSING_VALUES_ON)
        ]

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        for i in self._decisive()[-1:]:
            body, ending = self.layers[i]._split_final_activation()
            if ending and i + 1 < len(self.layers):
                raise ValueError(f"put the final {ending} last, after {self.layers[i + 1]!r}.")
            if ending:
                layers = [*self.layers[:i], body]
                return Sequential(layers, _names=self._names, _numbered=self._numbered), ending
        return self, None

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return next((self.layers[i]._input_rule(x) for i in self._decisive()), None)


class Parallel(ListContainer, _built_in=True):
    """Gives the same input to each of `layers`, and merges their outputs.

    Args:
        layers: The branches. The params and state are lists with one entry for each.
        merge: `"concat"` on the last axis, `"add"` or `"mean"`.

    Raises:
        ValueError: The branches' outputs have shapes that cannot be merged.

    >>> model = Parallel([Dense(2, 3), Dense(2, 4)])
    >>> model.apply(model.init(jax.random.key(0)), np.ones((5, 2))).shape
    (5, 7)
    """

    _: KW_ONLY
    merge: str = "concat"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("merge", self.merge, ["concat", "add", "mean"])
        checks.count("the number of layers", len(self.layers))

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        self._require_entries(params, state)
        outputs, new_state = [], list(state)
        for i, layer in enumerate(parts_of(self).values()):
            y, new_state[i] = context.run(i, layer, params[i], state[i], x)
            outputs.append(y)
        if self.merge == "concat":
            for y in padded.leaves(outputs):
                require_features(y)
        return merged(self._merge, outputs), new_state

    def _merge(self, branches: list[Array]) -> Array:
        shapes = [branch.shape for branch in branches]
        if len({shape[:-1] if self.merge == "concat" else shape for shape in shapes}) > 1:
            raise ValueError(f"branches of shapes {shapes} cannot be merged by {self.merge!r}.")
        branches = [branch.astype(common_float_dtype(*branches)) for branch in branches]
        if self.merge == "concat":
            return jnp.concatenate(branches, axis=-1)
        total = functools.reduce(jnp.add, map(upcast, branches))
        return (total / len(branches) if self.merge == "mean" else total).astype(branches[0].dtype)

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        if self.merge != "mean" and len(self.layers) > 1:
            return self, None
        bodies, endings = zip(
            *(layer._split_final_activation() for layer in self.layers), strict=True
        )
        if len(set(endings)) == 1 and endings[0] in PROBABILITY_ACTIVATIONS:
            return _ParallelLogits(bodies, activation=endings[0]), endings[0]
        return self, None

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return next(filter(None, (layer._input_rule(x) for layer in self.layers)), None)


class _ParallelLogits(Parallel, _built_in=True):
    """The logits of a mean of probabilities, which the loss reads in its place."""

    _: KW_ONLY
    merge: str = "mean"
    activation: str = "softmax"  # The final one, which each branch has lost.

    def _merge(self, branches: list[Array]) -> Array:
        super()._merge(branches)
        return logits_of_mean(self.activation, jnp.stack([upcast(branch) for branch in branches]))


def merged(function: Callable[[list[Array]], Array], branches: Sequence[Inputs]) -> Inputs:
    """`function` of the branches' outputs, or of each entry if they are dicts."""
    return jax.tree.map(
        lambda *entries: padded.zero_padding(padded.combine_branches(function, entries)),
        *branches,
        is_leaf=padded.is_padded,
    )


def mlp(
    sizes: Sequence[int],
    *,
    activation: str = "relu",
    output: str | None = None,
    weight_init: WeightInit = "he_normal",
    dropout: float = 0.0,
) -> Sequential:
    """Describes a stack of dense layers.

    Args:
        sizes: The width of the inputs, of each hidden layer, and of the outputs.
        activation: The activation after each hidden layer.
        output: The activation after the last layer. None leaves logits.
        weight_init: As in `init_dense`.
        dropout: The share dropped after each hidden activation.

    >>> mlp([2, 64, 3]).layers
    (Dense(2, 64), Activation('relu'), Dense(64, 3))
    """
    if len(sizes) < 2:
        raise ValueError(f"sizes needs the input and output widths at least, but got {sizes}.")
    checks.choice("output", output, [None, *ACTIVATIONS])
    between = [Activation(activation), *([Dropout(dropout)] if dropout else [])]
    layers: list[Layer] = []
    for widths in itertools.pairwise(sizes):
        layers += [*(between if layers else []), Dense(*widths, weight_init=weight_init)]
    return Sequential(layers + ([Activation(output)] if output else []))
