"""LSTM and GRU, with PyTorch's gates in PyTorch's order."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, tanh

from jaxnn._backend import recurrence
from jaxnn._backend.recurrence import CellState
from jaxnn._core import checks, padded
from jaxnn._core.arrays import accumulation_dtype, as_array, common_float_dtype, tree_where, upcast
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PyTree, Shape, State
from jaxnn._model.advancing import not_causal_error
from jaxnn._model.context import Context
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._dense import with_bias
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import SequenceLayer, pack, steps_of, unpack


def _lstm_cell(carry: CellState, sums: Array) -> CellState:
    write, keep, candidate, show = jnp.split(sums, 4, axis=-1)
    memory = sigmoid(keep) * carry[1] + sigmoid(write) * tanh(candidate)
    return sigmoid(show) * tanh(memory), memory


def _gru_cell(carry: CellState, sums: tuple[Array, Array]) -> CellState:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (jnp.split(a, 3, axis=-1) for a in sums)
    reset, keep = sigmoid(x_reset + h_reset), sigmoid(x_keep + h_keep)
    return ((1 - keep) * tanh(x_new + reset * h_new) + keep * carry[0],)


class _Kind(NamedTuple):
    cell: Callable[[CellState, PyTree], CellState]
    gates: int
    carried: int
    biases: tuple[str, ...]

    def shapes(self, in_features: int, features: int) -> dict[str, Shape]:
        width = self.gates * features
        weights = {"input_weight": (in_features, width), "hidden_weight": (features, width)}
        return {**weights, **dict.fromkeys(self.biases, (width,))}

    def sums(self, params: Params, hidden: Array, x: Array) -> PyTree:
        product = functools.partial(jnp.matmul, preferred_element_type=hidden.dtype)
        from_input = with_bias(product(x, params["input_weight"]), upcast(params["bias"]))
        from_hidden = product(hidden.astype(x.dtype), params["hidden_weight"])
        if "hidden_bias" not in self.biases:
            return from_input + from_hidden
        return from_input, with_bias(from_hidden, upcast(params["hidden_bias"]))

    def step(self, carry: CellState, sums: PyTree, real: Array | None) -> CellState:
        new = self.cell(carry, sums)
        # Padding leaves the carry alone, so a reverse pass starts from zeros at the last real step.
        return new if real is None else tree_where(real[:, None], new, carry)


_LSTM, _GRU = _Kind(_lstm_cell, 4, 2, ("bias",)), _Kind(_gru_cell, 3, 1, ("bias", "hidden_bias"))


def lstm(params: Params, x: Inputs, *, reverse: bool = False) -> Inputs:
    """A long short-term memory (Hochreiter and Schmidhuber, 1997), from a state of zeros.

    Args:
        params: As in `LSTM`.
        x: An array or a `Padded` of shape `(batch, time, in)`.
        reverse: Whether to start at each sequence's last real step.

    Returns:
        The same kind, with the hidden state of every step: `(batch, time, features)`.

    >>> lstm(LSTM(3, 8).init(jax.random.key(0)), np.ones((5, 4, 3))).shape
    (5, 4, 8)
    """
    return _recur(_LSTM, params, x, reverse)[0]


def gru(params: Params, x: Inputs, *, reverse: bool = False) -> Inputs:
    """A gated recurrent unit (Cho et al., 2014), as `lstm` is called, with the params of `GRU`.

    >>> gru(GRU(3, 8).init(jax.random.key(0)), np.ones((5, 4, 3))).shape
    (5, 4, 8)
    """
    return _recur(_GRU, params, x, reverse)[0]


def _recur(
    kind: _Kind, params: Params, x: Inputs, reverse: bool, start: CellState | None = None
) -> tuple[Inputs, CellState]:
    checks.dict_keys("params", params, list(kind.shapes(1, 1)))
    (x, lengths), params = unpack(x, 1), {name: as_array(name, a) for name, a in params.items()}
    sizes = len(params["input_weight"]), len(params["hidden_weight"])
    for name, shape in kind.shapes(*sizes).items():
        checks.shape(name, params[name].shape, shape)
    checks.feature_count(x.shape, sizes[0])
    dtype, real = common_float_dtype(x, *params.values()), steps_of(x, lengths)
    x, params = jax.tree.map(lambda a: a.astype(dtype), (x.swapaxes(0, 1), params))
    start = start or (jnp.zeros((x.shape[1], sizes[1]), accumulation_dtype(x)),) * kind.carried
    start = tuple(array.astype(accumulation_dtype(x)) for array in start)
    last, y = (recurrence.scan_cell.fun if in_plain_mode() else recurrence.scan_cell)(
        kind, checks.flag("reverse", reverse), params, start, x, None if real is None else real.T
    )
    return pack(y.swapaxes(0, 1).astype(dtype), lengths), last


class _Recurrent(SequenceLayer, _built_in=True):
    in_features: int
    features: int
    _: KW_ONLY
    reverse: bool = False
    weight_init: WeightInit = "glorot_uniform"

    def __post_init__(self) -> None:
        check_count_fields(self, "in_features", "features")
        set_fields(self, reverse=checks.flag("reverse", self.reverse))
        set_fields(self, weight_init=initializers.checked(self.weight_init))

    def _kind(self) -> _Kind:
        raise NotImplementedError

    def init(self, key: Array) -> Params:
        keys = jax.random.split(checks.random_key(key))
        draw = functools.partial(initializers.draw, self.weight_init, dtype=float)
        shapes = self._kind().shapes(self.in_features, self.features)
        biases = {name: jnp.zeros(shapes.pop(name)) for name in self._kind().biases}
        return dict(zip(shapes, map(draw, keys, shapes.values()), strict=True)) | biases

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        self._refuse_hidden_state(state, x)
        y, _ = _recur(self._kind(), params, context.padded(x), self.reverse)
        return context.unpadded(y), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        if self.reverse:
            raise not_causal_error(self)
        x, names, start = context.padded(x), ["hidden", "cell"][: self._kind().carried], None
        if carry is not None:
            checks.dict_keys("the carry", carry, names)
            start = tuple(upcast(as_array(name, carry[name])) for name in names)
            for name, array in zip(names, start, strict=True):
                checks.shape(
                    f"carry[{name!r}]",
                    array.shape,
                    (padded.strip_lengths(x).shape[0], self.features),
                )
        y, last = _recur(self._kind(), params, x, False, start)
        return context.unpadded(y), dict(zip(names, last, strict=True))

    def _refuse_hidden_state(self, state: State, x: Inputs) -> None:
        hidden = *np.shape(jax.tree.leaves(x)[0])[:1], self.features
        looks_hidden = any(np.shape(leaf)[-2:] == hidden for leaf in jax.tree.leaves(state))
        if looks_hidden and not jax.tree.leaves(self.init_state()):
            raise ValueError(
                f"{self!r} starts each sequence from zeros, and would ignore the hidden state that "
                "it got as `state`. That argument is for running statistics. "
                "To carry a hidden state, use jaxnn.advance."
            )


class LSTM(_Recurrent, _built_in=True):
    """An LSTM from `(batch, time, in_features)` to `(batch, time, features)`.

    Its params are `input_weight` of shape `(in_features, 4 * features)`, `hidden_weight` of shape
    `(features, 4 * features)` and `bias`, which is the sum of PyTorch's two. The gates' order is
    input, forget, cell and output. The forget gate's bias starts at 1.

    Args:
        in_features: The width of the inputs.
        features: The width of the hidden state.
        reverse: Whether to start at each sequence's last real step. For both directions, put two
            layers in a `Parallel`. A reverse layer has seen the whole sequence at its first
            step, so pool it with `GlobalPool("first")`, and a forward one with `"last"`.
        weight_init: As in `init_dense`, for both weights.

    Raises:
        ValueError: The inputs do not have the shape `(batch, time, in_features)`.

    >>> layer = LSTM(3, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 4, 3))).shape
    (5, 4, 8)
    """

    def _kind(self) -> _Kind:
        return _LSTM

    def init(self, key: Array) -> Params:
        return super().init(key) | {"bias": jnp.repeat(jnp.array([0.0, 1, 0, 0]), self.features)}


class GRU(_Recurrent, _built_in=True):
    """A GRU, with the shapes and options of `LSTM`.

    Its params are `input_weight` of shape `(in_features, 3 * features)`, `hidden_weight` of shape
    `(features, 3 * features)`, `bias` and `hidden_bias`. The gates' order is reset, update and new.
    As in PyTorch, the reset gate multiplies the hidden product with its `hidden_bias`.

    >>> layer = GRU(3, 8, reverse=True)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 4, 3))).shape
    (5, 4, 8)
    """

    def _kind(self) -> _Kind:
        return _GRU
