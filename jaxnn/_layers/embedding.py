"""Rows of a table, picked by id or by position."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import (
    as_array,
    cast_floats,
    common_float,
    is_float,
    is_readable,
    narrow,
    poison,
)
from jaxnn._core.inputs import as_inputs
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._layers.base import Layer, Outputs, TooLong
from jaxnn._layers.cache import Cache
from jaxnn._layers.context import Context
from jaxnn._layers.dense import dense_shapes
from jaxnn._layers.fields import store_counts
from jaxnn._layers.temporal import Temporal, lengths_of, pack, unpack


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
    values.refuse("ids", ids, values.id_rule(padded.plain(ids), len(table)))

    def look_up(ids: Leaf) -> Array:
        ids = jnp.asarray(ids)
        index, bad = values.class_indices(ids, len(table))
        bad |= ids >= values.WHOLE_FLOATS if is_float(ids) else False
        return poison(jnp.take(table, index, axis=0, mode="clip"), bad[..., None])

    return padded.map_values(look_up, padded.cleaned(jax.tree.map(narrow, ids)))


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
    checks.width(x.shape, table.shape[1])
    ends = np.full(len(x), x.shape[1]) if lengths is None else lengths
    if is_readable(ends) and (longest := np.asarray(ends).max(initial=0)) > len(table):
        raise TooLong(
            f"a sequence of {longest} steps has positions past max_length={len(table)}. Use fewer "
            "steps, a larger max_length, or rotary attention, which has no limit."
        )
    steps = np.arange(x.shape[1], dtype=np.int32)[None]
    if starts is not None:
        steps, ends = steps + starts[:, None], ends + starts
    dtype = common_float(x, table)
    y = x.astype(dtype) + jnp.take(table, steps, axis=0, mode="clip").astype(dtype)
    may_pass = starts is not None or x.shape[1] > len(table)
    return pack(padded.poison_rows(y, jnp.asarray(ends > len(table))) if may_pass else y, lengths)


def _table(params: Params) -> Array:
    checks.arrays_in("params", params, ["weight"])
    table = as_array("weight", params["weight"])
    if table.ndim != 2:
        raise ValueError(f"weight must have shape (rows, features), but has shape {table.shape}.")
    return table.astype(common_float(table))


def _random_table(key: Array, rows: int, features: int) -> Params:
    """Each row has a length of about 1, so the table can serve as an output layer too."""
    initializer = jax.nn.initializers.normal(features**-0.5)
    return {"weight": initializer(checks.random_key(key), (rows, features), float)}


class Embedding(Layer):
    """Turns ids of shape `(batch, ...)` into vectors of shape `(batch, ..., features)`.

    Its params are `weight` of shape `(count, features)`, drawn with a deviation of
    `1 / sqrt(features)`.

    Args:
        count: How many ids there are. They run from 0 to `count - 1`.
        features: The width of the vectors.

    Raises:
        ValueError: An id is out of range, where the model's `x` comes straight here. Elsewhere,
            and under `jit`, such an id gives NaN.

    >>> layer = Embedding(100, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), [[3, 1, 4]]).shape
    (1, 3, 8)
    """

    count: int
    features: int

    def __post_init__(self) -> None:
        store_counts(self, "count", "features")

    def init(self, key: Array) -> Params:
        return _random_table(key, self.count, self.features)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        y = embedding(params, padded.only_real(x, context.real_steps))
        return cast_floats(y, context._low) if context._low else y, state

    def _takes_low_precision(self) -> bool:
        return False

    def _is_stepwise(self) -> bool:
        return True

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        return values.id_rule(x, self.count)

    def _shapes(self) -> tuple[PyTree, PyTree]:
        return dense_shapes((self.count, self.features), use_bias=False), {}


class PositionEmbedding(Temporal):
    """Adds a learned vector for each position to inputs of shape `(batch, time, features)`.

    Its params are `weight` of shape `(max_length, features)`.

    Args:
        max_length: The most real steps that a sequence may have. Padding may go beyond it.
        features: The width of the inputs.

    Raises:
        ValueError: A sequence is longer. Where its length is traced, it gives NaN.

    >>> layer = PositionEmbedding(16, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    max_length: int
    features: int

    def __post_init__(self) -> None:
        store_counts(self, "max_length", "features")

    def init(self, key: Array) -> Params:
        return _random_table(key, self.max_length, self.features)

    def _compute(self, params: Params, x: Inputs, context: Context) -> Inputs:
        return position_embedding(params, x)

    def _step(self, params: Params, x: Inputs, cache: Cache) -> Inputs:
        starts = cache.take()
        cache.put(lengths_of(x) + (0 if starts is None else starts))
        return _add_positions(params, x, starts)

    def _most_steps(self) -> float:
        return self.max_length

    def _shapes(self) -> tuple[PyTree, PyTree]:
        return dense_shapes((self.max_length, self.features), use_bias=False), {}
