"""Layers made of layers."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import jax

from jaxnn import _checks
from jaxnn._activations import ACTIVATIONS
from jaxnn._arrays import common_float
from jaxnn._models.base import Context, Layer, require_layer, shapes
from jaxnn._models.builtin import Activation, Dense, Dropout, store
from jaxnn._types import Array, Params, PyTree, State


@contextlib.contextmanager
def _naming(title: str) -> Iterator[None]:
    """Says in which layer an error arose."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError):
            raise
        raise type(error)(f"{title}: {error}") from error


class Sequential(Layer):
    """Applies `layers` in turn. Its params and state are lists with one entry for each layer."""

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        if isinstance(self.layers, Layer):
            raise TypeError("Sequential takes a list of layers: Sequential([first, second]).")
        store(self, layers=tuple(self.layers))
        for i, layer in enumerate(self.layers):
            require_layer(f"layers[{i}]", layer)

    def init(self, key: Array) -> Params:
        key = _checks.random_key(key)
        return [layer.init(jax.random.fold_in(key, i)) for i, layer in enumerate(self.layers)]

    def init_state(self) -> State:
        return [layer.init_state() for layer in self.layers]

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        outputs, state = self._trace(params, state, x, context)
        return outputs[-1] if outputs else x, state

    def _trace(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[list[Array], State]:
        """Every layer's output, and the new state."""
        outputs, states = [], []
        for i, layer, own_params, own_state in self._entries(params, state):
            name = type(layer).__name__
            title = name if isinstance(layer, Sequential | Residual) else repr(layer)
            with _naming(f"layer {i}, {title}"), jax.named_scope(f"{i}_{name}"):
                x, own_state = layer.forward(own_params, own_state, x, context.child(i))
            outputs.append(x)
            states.append(own_state)
        return outputs, states

    def _entries(self, params: Params, state: State) -> Iterator[tuple[int, Layer, Params, State]]:
        for name, tree in (("params", params), ("state", state)):
            is_list = isinstance(tree, list | tuple)
            if not is_list or len(tree) != len(self.layers):
                raise ValueError(
                    f"this Sequential has {len(self.layers)} layers, so its {name} must be a list "
                    f"of {len(self.layers)} entries, with {{}} where a layer has none, but got "
                    + (f"{len(tree)} entries." if is_list else f"a {type(tree).__name__}.")
                )
        return zip(itertools.count(), self.layers, params, state)

    def _shapes(self) -> tuple[PyTree, PyTree]:
        if not _inherits_init(self, Sequential):
            return super()._shapes()
        pairs = [shapes(layer) for layer in self.layers]
        return [params for params, _ in pairs], [state for _, state in pairs]

    def _check(self, params: Params, state: State) -> None:
        if not _inherits_init(self, Sequential):
            return super()._check(params, state)
        for i, layer, own_params, own_state in self._entries(params, state):
            with _naming(f"layer {i}"):
                layer._check(own_params, own_state)


def _inherits_init(layer: Layer, base: type[Layer]) -> bool:
    return type(layer).init is base.init and type(layer).init_state is base.init_state


class Residual(Layer):
    """`x + layer(x)`. Its params and state are those of `layer`."""

    layer: Layer

    def __post_init__(self) -> None:
        require_layer("layer", self.layer)

    def init(self, key: Array) -> Params:
        return self.layer.init(key)

    def init_state(self) -> State:
        return self.layer.init_state()

    def forward(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[Array, State]:
        y, state = self.layer.forward(params, state, x, context)
        if y.shape != x.shape:
            raise ValueError(
                f"a Residual's layer must keep its input's shape {x.shape}, but gave {y.shape}."
            )
        dtype = common_float(x, y)
        return x.astype(dtype) + y.astype(dtype), state

    def _check(self, params: Params, state: State) -> None:
        check = self.layer._check if _inherits_init(self, Residual) else super()._check
        check(params, state)


def mlp(
    sizes: Sequence[int],
    *,
    activation: str = "relu",
    output: str | None = None,
    weight_init: str = "he_normal",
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
    _checks.choice("output", output, [None, *ACTIVATIONS])
    between = [Activation(activation), *([Dropout(dropout)] if dropout else [])]
    layers: list[Layer] = []
    for widths in itertools.pairwise(sizes):
        layers += [*(between if layers else []), Dense(*widths, weight_init=weight_init)]
    return Sequential(layers + ([Activation(output)] if output else []))
