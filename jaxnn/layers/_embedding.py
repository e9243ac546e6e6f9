"""Rows of a table, picked by id or by position."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu.dense import matmul_transposed
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import (
    append_axes,
    as_array,
    broadcast_add,
    common_float_dtype,
    is_float,
    is_low_precision,
    nan_where,
    to_jax_dtype,
    upcast,
)
from jaxnn._core.inputs import as_inputs
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._model.context import Context
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._dense import dense_operands, with_bias
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import SequenceLayer, check_max_length, lengths_or_all, pack, unpack


def embedding(params: Params, ids: Inputs) -> Inputs:
    """The row of `params["weight"]`, of shape `(count, features)`, for each id.

    Args:
        params: `weight`.
        ids: An array or a `Padded` of integers from 0 to `count - 1`, of any shape.

    Raises:
        ValueError: An id is out of range. A traced one gives NaN, in the gradient too.

    >>> embedding({"weight": np.array([[1.0], [2.0]])}, [1, 0, 1]).tolist()
    [[2.0], [1.0], [2.0]]
    """
    table, ids = _table(params), as_inputs("ids", ids)
    value_checks.check_values(
        "ids", ids, value_checks.id_rule(padded.strip_lengths(ids), len(table))
    )

    take = _rows_of if is_low_precision(table) else _rows_of.fun

    def look_up(ids: AnyArray) -> Array:
        ids = jnp.asarray(ids)
        index, bad = value_checks.class_indices(ids, len(table))
        bad |= ids >= value_checks.FLOAT32_INTEGER_LIMIT if is_float(ids) else False
        return nan_where(take(table, index), bad[..., None])

    return padded.map_values(look_up, padded.zero_padding(jax.tree.map(to_jax_dtype, ids)))


def position_embedding(params: Params, x: Inputs) -> Inputs:
    """Adds row `t` of `params["weight"]`, of shape `(max_length, features)`, to step `t`.

    Args:
        params: `weight`.
        x: An array or a `Padded` of shape `(batch, time, features)`.

    Raises:
        ValueError: A sequence is longer than `max_length`. With traced lengths it gives NaN.

    >>> position_embedding({"weight": np.array([[1.0], [2.0]])}, np.zeros((1, 2, 1))).tolist()
    [[[1.0], [2.0]]]
    """
    return _add_positions(params, x, None)


def _add_positions(params: Params, x: Inputs, starts: Array | None) -> Inputs:
    table, (x, lengths) = _table(params), unpack(x, 1)
    checks.feature_count(x.shape, table.shape[1])
    steps, ends = np.arange(x.shape[1], dtype=np.int32)[None], lengths
    if starts is not None:
        steps, ends = steps + starts[:, None], lengths_or_all(x, lengths) + starts
    y = broadcast_add(
        x.astype(common_float_dtype(x, table)), jnp.take(table, steps, axis=0, mode="clip")
    )
    if starts is not None or x.shape[1] > len(table):
        advice = "Use fewer steps, a larger max_length, or rotary attention, which has no limit."
        message = f"has positions past max_length={len(table)}. {advice}"
        y = check_max_length(y, x.shape[1] if ends is None else ends, len(table), message)
    return pack(y, lengths)


@jax.custom_jvp
def _rows_of(table: Array, index: Array) -> Array:
    return jnp.take(table, index, axis=0, mode="clip")


@_rows_of.defjvp
def _rows_of_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    """The gradient adds up the uses of each row, and must do so in float32."""
    table, index = primals
    change = jnp.take(upcast(tangents[0]), index, axis=0, mode="clip")
    return _rows_of(table, index), change.astype(table.dtype)


def _table(params: Params) -> Array:
    checks.dict_keys("params", params, ["weight"])
    table = as_array("weight", params["weight"])
    if table.ndim != 2:
        raise ValueError(f"weight must have shape (rows, features), but has shape {table.shape}.")
    return table.astype(common_float_dtype(table))


def _random_table(
    key: Array, rows: int, features: int, weight_init: WeightInit | None = None
) -> Params:
    """By default each row has a length of about 1, so the table can serve as an output layer."""
    if weight_init is not None:
        shape = rows, features
        return {"weight": initializers.draw(weight_init, checks.random_key(key), shape, float)}
    initializer = jax.nn.initializers.normal(features**-0.5)
    return {"weight": initializer(checks.random_key(key), (rows, features), float)}


class Embedding(Layer, _built_in=True):
    """Turns ids of shape `(batch, ...)` into vectors of shape `(batch, ..., features)`.

    Its params are `weight` of shape `(count, features)`.

    Args:
        count: How many ids there are. They run from 0 to `count - 1`.
        features: The width of the vectors.
        weight_init: As in `init_dense`. None is normal, with a deviation of `1 / sqrt(features)`.

    Raises:
        ValueError: An id is out of range, where the model's `x` comes straight here. Elsewhere,
            and under `jit`, such an id gives NaN.

    >>> layer = Embedding(100, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), [[3, 1, 4]]).shape
    (1, 3, 8)
    """

    count: int
    features: int
    _: KW_ONLY
    weight_init: WeightInit | None = None

    def __post_init__(self) -> None:
        check_count_fields(self, "count", "features")
        set_fields(self, weight_init=initializers.optional(self.weight_init))

    def init(self, key: Array) -> Params:
        return _random_table(key, self.count, self.features, self.weight_init)

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        ids = padded.zero_padded_steps(x, context.real_steps)
        if context._unmasked_rows is not None and np.shape(ids)[:1] == context._unmasked_rows.shape:
            # A row of weight 0 may hold any id, and must not give NaN.
            is_bad = value_checks.class_indices(jnp.asarray(ids), self.count)[1]
            ids = jnp.where(is_bad & ~append_axes(context._unmasked_rows, is_bad.ndim), 0, ids)
        return embedding(params, ids), state

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return value_checks.id_rule(x, self.count)


class TableLogits(Layer, _built_in=True):
    """Scores each step against every row of an `Embedding`'s table: a head with tied weights."""

    count: int
    features: int
    use_bias: bool

    def init(self, key: Array) -> Params:
        bias = {"bias": jnp.zeros(self.count)} if self.use_bias else {}
        return _random_table(key, self.count, self.features) | bias

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        x, table, bias = dense_operands(params, x)
        return with_bias(matmul_transposed(x, table), bias), state


class PositionEmbedding(SequenceLayer, _built_in=True):
    """Adds a learned vector for each position to inputs of shape `(batch, time, features)`.

    Its params are `weight` of shape `(max_length, features)`.

    Args:
        max_length: The most real steps that a sequence may have. Padding may go beyond it.
        features: The width of the inputs.
        weight_init: As in `Embedding`.

    Raises:
        ValueError: A sequence is longer. Where its length is traced, it gives NaN.

    >>> layer = PositionEmbedding(16, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    max_length: int
    features: int
    _: KW_ONLY
    weight_init: WeightInit | None = None

    def __post_init__(self) -> None:
        check_count_fields(self, "max_length", "features")
        set_fields(self, weight_init=initializers.optional(self.weight_init))

    def init(self, key: Array) -> Params:
        return _random_table(key, self.max_length, self.features, self.weight_init)

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return context.unpadded(position_embedding(params, context.padded(x))), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        return context.unpadded(_add_positions(params, context.padded(x), context.position)), None

    def _limits_length(self) -> bool:
        return True
