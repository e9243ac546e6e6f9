"""Containers that run a list of layers in order (`Sequential`, `mlp`) or side by side (`Parallel`).

Two private methods let the rest of the library look inside a container. `_split_final_activation`
removes a final softmax or sigmoid, so that the loss can be computed stably from logits.
`_input_rule` finds the check that input values must pass, such as the range of an embedding's ids.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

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
)
from jaxnn._model.boundary import api_boundary
from jaxnn._model.call import run_part
from jaxnn._model.context import Context, attaches_sequence_lengths, check_has_feature_axis
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer, LayerOrFunction, SublayerField
from jaxnn._model.param_checks import require_entries
from jaxnn._model.structure import parts_of
from jaxnn._model.sublayers import as_sublayer
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import (
    PROBABILITY_ACTIVATIONS,
    Activation,
    ActivationName,
    ensemble_mean_logits,
)
from jaxnn.layers._dense import Dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._shapes import Flatten, Reshape

# These layers change no values at inference, so the search for a model's first or last
# computation skips them.
_PASS_THROUGH_LAYERS = Dropout, Flatten, Reshape

if TYPE_CHECKING:
    _Layers = Sequence[LayerOrFunction] | Mapping[str, LayerOrFunction]

    class _LayersField:
        """Tells type checkers that a field accepts a sequence or a dict, and reads as a tuple."""

        def __get__(self, instance: object, owner: type | None = None) -> tuple[Layer, ...]: ...
        def __set__(self, instance: object, value: _Layers) -> None: ...


class Sequential(Layer):
    """A container that applies its layers in order, each to the outputs of the previous one.

    It takes the inputs of its first layer, and returns the outputs of its last.

    Args:
        layers: A list of layers, or a dict of layers by name. The params and the state are then
            lists or dicts too, with one entry per layer. A function of `x` counts as a layer, and
            becomes an `Activation`. The attribute `layers` is always a tuple.

    >>> model = Sequential({"hidden": Dense(2, 4), "relu": jax.nn.relu, "head": Dense(4, 3)})
    >>> params = model.init(jax.random.key(0))
    >>> params["hidden"]["weight"].shape, params["relu"]
    ((2, 4), {})
    >>> model.apply(params, np.ones((5, 2))).shape
    (5, 3)
    """

    if TYPE_CHECKING:
        layers: _LayersField

        # This stub hides the two private fields from editors.
        def __init__(self, layers: _Layers) -> None: ...

    else:
        layers: Sequence[LayerOrFunction] | Mapping[str, LayerOrFunction]
    _: KW_ONLY
    _names: tuple[str, ...] | None = None  # The keys, if `layers` was given as a dict.
    # Whether each layer gets its position as `context.index`, like the blocks of a `Repeat` layer.
    _numbered: bool = False

    _is_container = True  # It receives `Padded` sequences with their lengths, even if it is empty.

    def __post_init__(self) -> None:
        layers: object = self.layers
        if isinstance(layers, Mapping):
            set_fields(self, _names=tuple(layers), layers=tuple(layers.values()))
        set_fields(self, layers=_check_layers(self, self.layers))
        for name in self._names or ():
            if not isinstance(name, str) or not name or set(name) & set("/*@"):
                raise ValueError(
                    "a layer's name must be a non-empty string without /, * or @, "
                    f"but got {name!r}."
                )
        if self._names is not None and len(self._names) != len(self.layers):
            raise ValueError(f"there are {len(self.layers)} layers for the names {self._names}.")

    def __repr__(self) -> str:
        layers = self._as_list_or_dict(self.layers) if self._names else self.layers
        return f"Sequential({layers!r})"

    def init(self, key: Array) -> Params:
        return self._as_list_or_dict(_init_layers(self.layers, key))

    def init_state(self) -> State:
        return self._as_list_or_dict([layer.init_state() for layer in self.layers])

    def parts(self) -> dict[PartName, Layer]:
        return dict(zip(self._names or range(len(self.layers)), self.layers, strict=True))

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # The container itself mixes neither rows nor time steps.

    @attaches_sequence_lengths  # Restores `Padded` lengths if a custom layer calls this directly.
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        self._require_entries(params, state)
        new_state = []
        for i, (name, layer) in enumerate(parts_of(self).items()):
            layer_context = dataclasses.replace(context, index=i) if self._numbered else context
            # Derive the random key from the layer's position, so that its name has no effect.
            layer_context = layer_context.child(i)
            x, layer_state = run_part(name, layer, params[name], state[name], x, layer_context)
            new_state.append(layer_state)
        return x, self._as_list_or_dict(new_state)

    def _as_list_or_dict(self, entries: Sequence[PyTree]) -> PyTree:
        """Returns one entry per layer: in a dict if the layers have names, or else in a list."""
        if self._names is None:
            return list(entries)
        return dict(zip(self._names, entries, strict=True))

    def _require_entries(self, params: Params, state: State) -> None:
        """Raises unless `params` and `state` have one entry per layer."""
        require_entries("params", self, params, self._as_list_or_dict(self.layers))
        require_entries("state", self, state, self._as_list_or_dict(self.layers))

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        indices = _indices_of_computing_layers(self.layers)
        if not indices:
            return self, None
        last = indices[-1]
        logits_layer, activation = self.layers[last]._split_final_activation()
        if not activation:
            return self, None
        if last + 1 < len(self.layers):
            raise ValueError(f"put the final {activation} last, after {self.layers[last + 1]!r}.")
        layers = [*self.layers[:last], logits_layer]
        return make_sequential(layers, names=self._names, numbered=self._numbered), activation

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        indices = _indices_of_computing_layers(self.layers)
        return self.layers[indices[0]]._input_rule(x) if indices else None


@api_boundary
def mlp(
    sizes: Sequence[int | np.integer] | np.ndarray,
    *,
    activation: ActivationName | LayerOrFunction = "relu",
    output: ActivationName | LayerOrFunction | None = None,
    weight_init: WeightInit = "he_normal",
    dropout: float = 0.0,
) -> Sequential:
    """Builds a multilayer perceptron: dense layers with activations between them.

    Args:
        sizes: The width of the inputs, of each hidden layer, and of the outputs.
        activation: The activation after each hidden layer: a layer, or a name or a function as in
            `Activation`.
        output: The activation after the last layer. With None, the model outputs logits.
        weight_init: The initializer of the weights, as in `init_dense`.
        dropout: The dropout rate after each hidden activation.

    Returns:
        A `Sequential` from `(..., sizes[0])` to `(..., sizes[-1])`.

    >>> mlp([2, 64, 3]).layers
    (Dense(2, 64), Activation('relu'), Dense(64, 3))
    """
    if len(sizes) < 2:
        raise ValueError(f"sizes needs at least the input and output widths, but got {sizes}.")
    after_hidden: list[LayerOrFunction] = [
        Activation(activation) if isinstance(activation, str) else activation
    ]
    if dropout:
        after_hidden.append(Dropout(dropout))

    layers: list[LayerOrFunction] = []
    widths: Iterable[Any] = sizes  # `Dense` checks each width, and converts it to an int.
    for in_features, out_features in itertools.pairwise(widths):
        if layers:
            layers += after_hidden
        layers.append(Dense(in_features, out_features, weight_init=weight_init))
    if output is not None:
        layers.append(Activation(output) if isinstance(output, str) else output)
    return Sequential(layers)


class Parallel(Layer):
    """A container that gives the same input to each of its layers, and merges their outputs.

    Args:
        layers: The branches: layers or functions of `x`. The params and the state are lists with
            one entry per branch.
        merge: `"concat"` joins the outputs along the last axis, and their other axes must match.
            `"add"` and `"mean"` need outputs of one shape.

    Raises:
        ValueError: The branches' outputs have shapes that cannot be merged.

    >>> model = Parallel([Dense(2, 3), Dense(2, 4)])
    >>> model.apply(model.init(jax.random.key(0)), np.ones((5, 2))).shape
    (5, 7)
    """

    layers: Sequence[SublayerField]
    _: KW_ONLY
    merge: Literal["concat", "add", "mean"] = "concat"

    _is_container = True

    def __post_init__(self) -> None:
        set_fields(self, layers=_check_layers(self, self.layers))
        checks.choice("merge", self.merge, ["concat", "add", "mean"])
        checks.integer("the number of layers", len(self.layers))  # Raises if there are none.

    def init(self, key: Array) -> Params:
        return _init_layers(self.layers, key)

    def init_state(self) -> State:
        return [layer.init_state() for layer in self.layers]

    def parts(self) -> dict[PartName, Layer]:
        return dict(enumerate(self.layers))

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # The container itself mixes neither rows nor time steps.

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_entries("params", self, params, self.layers)
        require_entries("state", self, state, self.layers)
        outputs, new_state = [], list(state)
        for i, layer in enumerate(parts_of(self).values()):
            y, new_state[i] = context.run(i, layer, params[i], state[i], x)
            outputs.append(y)
        if self.merge == "concat":
            for y in padded.leaves(outputs):
                check_has_feature_axis(y)  # The last axis must not be the time axis.
        return merge_outputs(self._merge_arrays, outputs), new_state

    def _merge_arrays(self, branches: list[Array]) -> Array:
        shapes = [branch.shape for branch in branches]
        must_match = [shape[:-1] for shape in shapes] if self.merge == "concat" else shapes
        if len(set(must_match)) > 1:
            raise ValueError(f"branches of shapes {shapes} cannot be merged by {self.merge!r}.")
        dtype = common_float_dtype(*branches)
        branches = [branch.astype(dtype) for branch in branches]
        if self.merge == "concat":
            return jnp.concatenate(branches, axis=-1)
        total = functools.reduce(jnp.add, map(upcast, branches))
        return (total / len(branches) if self.merge == "mean" else total).astype(branches[0].dtype)

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        # The outputs are probabilities only if they are a mean of probabilities of one kind.
        if self.merge != "mean" and len(self.layers) > 1:
            return self, None
        splits = [layer._split_final_activation() for layer in self.layers]
        logits_layers, activations = zip(*splits, strict=True)
        if len(set(activations)) == 1 and activations[0] in PROBABILITY_ACTIVATIONS:
            return _ParallelLogits(logits_layers, activation=activations[0]), activations[0]
        return self, None

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        rules = (layer._input_rule(x) for layer in self.layers)
        return next((rule for rule in rules if rule), None)


class _ParallelLogits(Parallel):
    """A `Parallel` that takes its branches' logits, and returns the logits of the mean probability.

    To compute the loss, it replaces a `Parallel` that averages softmax or sigmoid outputs.
    """

    _: KW_ONLY
    merge: Literal["concat", "add", "mean"] = "mean"
    activation: str = "softmax"  # The final activation that was removed from each branch.

    def _merge_arrays(self, branches: list[Array]) -> Array:
        super()._merge_arrays(branches)  # Raises if the shapes differ.
        return ensemble_mean_logits(
            self.activation, jnp.stack([upcast(branch) for branch in branches])
        )


def merge_outputs(merge: Callable[[list[Array]], Array], outputs: Sequence[Inputs]) -> Inputs:
    """Merges the outputs of several branches: dicts key by key, and `Padded` with its lengths."""

    def merge_leaves(*leaves: Inputs) -> Inputs:
        return padded.zero_padding(padded.combine_branches(merge, leaves))

    return jax.tree.map(merge_leaves, *outputs, is_leaf=padded.is_padded)


def make_sequential(
    layers: Sequence[Layer], *, names: tuple[str, ...] | None = None, numbered: bool = False
) -> Sequential:
    """Builds a `Sequential` and sets its private fields, which the public signature leaves out."""
    constructor: Callable[..., Sequential] = Sequential
    return constructor(layers, _names=names, _numbered=numbered)


def _check_layers(container: Layer, layers: Iterable[object]) -> tuple[Layer, ...]:
    """Returns `layers` as a tuple. Raises unless it is a collection of layers and functions."""
    if callable(layers):
        name = type(container).__name__
        raise TypeError(f"{name} takes a list of layers: {name}([first, second]).")
    return tuple(as_sublayer(f"layers[{i}]", layer) for i, layer in enumerate(layers))


def _init_layers(layers: Sequence[Layer], key: Array) -> list[Params]:
    key = checks.random_key(key)
    return [layer.init(jax.random.fold_in(key, i)) for i, layer in enumerate(layers)]


def _indices_of_computing_layers(layers: Sequence[Layer]) -> list[int]:
    """Returns the indices of the layers that can change values at inference."""
    return [i for i, layer in enumerate(layers) if not isinstance(layer, _PASS_THROUGH_LAYERS)]
