"""The LSTM and GRU recurrent layers, with the same gates in the same order as in PyTorch.

Each update function is the formula for one time step. The matmuls and the loop over time are in
`_recurrent_base.py`. A `Padded` is a batch of sequences, padded at the end, with their lengths.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import overload

import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, tanh

from jaxnn._backend.eager import jit_eager_calls
from jaxnn._backend.recurrence import CellState
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, ParamDict, Params
from jaxnn._model.boundary import api_boundary
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._recurrent_base import (
    RecurrentCell,
    RecurrentLayer,
    init_recurrence,
    run_recurrence,
    run_time_step,
)


def _lstm_update(carry: CellState, gates: Array) -> CellState:
    """Returns the next `(hidden, cell)` state, given the pre-activations of the four gates."""
    _, cell = carry
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
    cell = sigmoid(forget_gate) * cell + sigmoid(input_gate) * tanh(candidate)
    return sigmoid(output_gate) * tanh(cell), cell


_LSTM_CELL = RecurrentCell(
    _lstm_update, num_gates=4, carry_names=("hidden", "cell"), bias_names=("bias",)
)


@api_boundary
def init_lstm(
    key: Array,
    in_features: int | np.integer,
    features: int | np.integer,
    *,
    weight_init: WeightInit = "glorot_uniform",
) -> dict[str, Array]:
    """Creates the params of `lstm` and `lstm_cell`.

    Args:
        key: A random key.
        in_features: The width of the inputs.
        features: The width of the hidden state.
        weight_init: The initializer of both weight matrices, as in `init_dense`.

    Returns:
        A dict with `input_weight` of shape `(in_features, 4 * features)`, `hidden_weight` of shape
        `(features, 4 * features)`, and `bias` of shape `(4 * features,)`. The bias is 1 for the
        forget gate, and 0 for the other gates.

    >>> params = init_lstm(jax.random.key(0), 3, 8)
    >>> params["input_weight"].shape, params["hidden_weight"].shape
    ((3, 32), (8, 32))
    """
    params = init_recurrence(_LSTM_CELL, key, in_features, features, weight_init)
    bias_per_gate = jnp.array([0.0, 1.0, 0.0, 0.0])  # Input, forget, cell, output.
    return params | {"bias": jnp.repeat(bias_per_gate, int(features))}


@jit_eager_calls(3)
def lstm_cell(
    params: ParamDict, carry: Mapping[str, ArrayLike] | None, x: ArrayLike
) -> tuple[dict[str, Array], Array]:
    """Runs one time step of `lstm`, in the form that `jax.lax.scan` takes.

    Args:
        params: Params as `init_lstm` returns them.
        carry: A dict with `"hidden"` and `"cell"`, each of shape `(..., features)`, as `advance`
            returns it for an `LSTM`. Start from zeros, in float32 even if the params have 16 bits.
            Outside a scan, None also means zeros.
        x: One time step, of shape `(..., in_features)`. The batch axes are optional.

    Returns:
        The next carry, in the dtype of `carry`, and the new hidden state, of shape
        `(..., features)`, in the common dtype of `params` and `x`.

    >>> params = init_lstm(jax.random.key(0), 3, 8)
    >>> carry = {"hidden": jnp.zeros((5, 8)), "cell": jnp.zeros((5, 8))}
    >>> xs = jnp.ones((4, 5, 3))  # A scan needs (time, batch, in_features).
    >>> carry, ys = jax.lax.scan(lambda carry, x: lstm_cell(params, carry, x), carry, xs)
    >>> ys.shape
    (4, 5, 8)
    """
    return run_time_step(_LSTM_CELL, params, carry, x)


@overload
def lstm(params: ParamDict, x: ArrayLike, *, reverse: bool = False) -> Array: ...
@overload
def lstm(params: ParamDict, x: Padded, *, reverse: bool = False) -> Padded: ...
@jit_eager_calls(2)
def lstm(params: ParamDict, x: ArrayLike | Padded, *, reverse: bool = False) -> Array | Padded:
    """Runs an LSTM (Hochreiter and Schmidhuber, 1997), starting from a hidden state of zeros.

    Args:
        params: `input_weight` of shape `(in, 4 * features)`, `hidden_weight` of shape
            `(features, 4 * features)` and `bias` of shape `(4 * features,)`, as from `init_lstm`.
        x: An array or a `Padded` of shape `(batch, time, in)`.
        reverse: Whether to run backwards, from each sequence's last time step before any padding.

    Returns:
        The hidden state at every time step, of shape `(batch, time, features)`. It is a `Padded`
        if `x` is.

    >>> params = init_lstm(jax.random.key(0), 3, 8)
    >>> lstm(params, np.ones((5, 4, 3))).shape  # 5 sequences of 4 time steps.
    (5, 4, 8)
    """
    return run_recurrence(_LSTM_CELL, params, x, reverse)[0]


class LSTM(RecurrentLayer):
    """An LSTM from `(batch, time, in_features)` to `(batch, time, features)`.

    Its params are `input_weight` of shape `(in_features, 4 * features)`, `hidden_weight` of shape
    `(features, 4 * features)`, and `bias` of shape `(4 * features,)`, which equals the sum of
    PyTorch's two biases. The gates are in the order input, forget, cell, output. The forget gate's
    bias is initialized to 1. The outputs are the hidden state at every time step.

    Args:
        in_features: The width of the inputs.
        features: The width of the hidden state.
        reverse: Whether to run backwards, from each sequence's last time step before any padding.
            For both directions, put two layers in a `Parallel`. A reverse layer's first output has
            seen the entire sequence, so pool it with `GlobalPool("first")`, and a forward layer
            with `GlobalPool("last")`.
        weight_init: The initializer of both weight matrices, as in `init_dense`.

    Raises:
        ValueError: The inputs do not have the shape `(batch, time, in_features)`.

    >>> layer = LSTM(3, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 4, 3))).shape
    (5, 4, 8)
    """

    def init(self, key: Array) -> Params:
        return init_lstm(key, self.in_features, self.features, weight_init=self.weight_init)

    def _get_cell(self) -> RecurrentCell:
        return _LSTM_CELL


def _gru_update(carry: CellState, gates: tuple[Array, Array]) -> CellState:
    """Returns the next `(hidden,)` state, given projections of the input and of `hidden`."""
    (hidden,) = carry
    from_input, from_hidden = gates
    x_reset, x_update, x_new = jnp.split(from_input, 3, axis=-1)
    h_reset, h_update, h_new = jnp.split(from_hidden, 3, axis=-1)
    reset = sigmoid(x_reset + h_reset)
    update = sigmoid(x_update + h_update)
    return ((1 - update) * tanh(x_new + reset * h_new) + update * hidden,)


_GRU_CELL = RecurrentCell(
    _gru_update, num_gates=3, carry_names=("hidden",), bias_names=("bias", "hidden_bias")
)


@api_boundary
def init_gru(
    key: Array,
    in_features: int | np.integer,
    features: int | np.integer,
    *,
    weight_init: WeightInit = "glorot_uniform",
) -> dict[str, Array]:
    """Creates the params of `gru` and `gru_cell`.

    Args:
        key: A random key.
        in_features: The width of the inputs.
        features: The width of the hidden state.
        weight_init: The initializer of both weight matrices, as in `init_dense`.

    Returns:
        A dict with `input_weight` of shape `(in_features, 3 * features)`, `hidden_weight` of shape
        `(features, 3 * features)`, and `bias` and `hidden_bias`, which are zeros of shape
        `(3 * features,)`.

    >>> params = init_gru(jax.random.key(0), 3, 8)
    >>> params["input_weight"].shape, params["hidden_weight"].shape
    ((3, 24), (8, 24))
    """
    return init_recurrence(_GRU_CELL, key, in_features, features, weight_init)


@jit_eager_calls(3)
def gru_cell(
    params: ParamDict, carry: Mapping[str, ArrayLike] | None, x: ArrayLike
) -> tuple[dict[str, Array], Array]:
    """Runs one time step of `gru`, in the form that `jax.lax.scan` takes.

    Args:
        params: Params as `init_gru` returns them.
        carry: A dict with `"hidden"`, of shape `(..., features)`, as `advance` returns it for a
            `GRU`. Start from zeros, in float32 even if the params have 16 bits. Outside a scan,
            None also means zeros.
        x: One time step, of shape `(..., in_features)`. The batch axes are optional.

    Returns:
        The next carry, in the dtype of `carry`, and the new hidden state, of shape
        `(..., features)`, in the common dtype of `params` and `x`.

    >>> params = init_gru(jax.random.key(0), 3, 8)
    >>> carry = {"hidden": jnp.zeros((5, 8))}
    >>> xs = jnp.ones((4, 5, 3))  # A scan needs (time, batch, in_features).
    >>> carry, ys = jax.lax.scan(lambda carry, x: gru_cell(params, carry, x), carry, xs)
    >>> ys.shape
    (4, 5, 8)
    """
    return run_time_step(_GRU_CELL, params, carry, x)


@overload
def gru(params: ParamDict, x: ArrayLike, *, reverse: bool = False) -> Array: ...
@overload
def gru(params: ParamDict, x: Padded, *, reverse: bool = False) -> Padded: ...
@jit_eager_calls(2)
def gru(params: ParamDict, x: ArrayLike | Padded, *, reverse: bool = False) -> Array | Padded:
    """Runs a gated recurrent unit (Cho et al., 2014), starting from a hidden state of zeros.

    Args:
        params: `input_weight` of shape `(in, 3 * features)`, `hidden_weight` of shape
            `(features, 3 * features)`, and `bias` and `hidden_bias` of shape `(3 * features,)`, as
            from `init_gru`.
        x: An array or a `Padded` of shape `(batch, time, in)`.
        reverse: Whether to run backwards, from each sequence's last time step before any padding.

    Returns:
        The hidden state at every time step, of shape `(batch, time, features)`. It is a `Padded`
        if `x` is.

    >>> params = init_gru(jax.random.key(0), 3, 8)
    >>> gru(params, np.ones((5, 4, 3))).shape  # 5 sequences of 4 time steps.
    (5, 4, 8)
    """
    return run_recurrence(_GRU_CELL, params, x, reverse)[0]


class GRU(RecurrentLayer):
    """A gated recurrent unit from `(batch, time, in_features)` to `(batch, time, features)`.

    Its params are `input_weight` of shape `(in_features, 3 * features)`, `hidden_weight` of shape
    `(features, 3 * features)`, and `bias` and `hidden_bias` of shape `(3 * features,)`. The gates
    are in the order reset, update, new. As in PyTorch, the reset gate multiplies
    `hidden @ hidden_weight + hidden_bias`. The outputs are the hidden state at every time step.

    Args:
        in_features: The width of the inputs.
        features: The width of the hidden state.
        reverse: Whether to run backwards, as in `LSTM`.
        weight_init: The initializer of both weight matrices, as in `init_dense`.

    >>> layer = GRU(3, 8, reverse=True)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 4, 3))).shape
    (5, 4, 8)
    """

    def init(self, key: Array) -> Params:
        return init_gru(key, self.in_features, self.features, weight_init=self.weight_init)

    def _get_cell(self) -> RecurrentCell:
        return _GRU_CELL
