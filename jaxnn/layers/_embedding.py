"""Embedding tables, indexed by token id or by position in the sequence.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.

In the classes, `traits` declares properties that the library may rely on. By default, examples are
computed independently. `stepwise` means that time steps are too, and `float32` that mixed
precision leaves the layer alone.
"""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.cpu.dense import matmul_transposed
from jaxnn._backend.eager import jit_eager_calls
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
from jaxnn._core.containers import reject_tree
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    AnyArray,
    Array,
    ArrayLike,
    Inputs,
    NumpyOrJaxArray,
    OutputsAndState,
    ParamDict,
    Params,
    PyTree,
    State,
)
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers import _initializers as initializers
from jaxnn.layers._dense import add_bias, promote_dense_arguments
from jaxnn.layers._initializers import WeightInit
from jaxnn.layers._sequences import (
    SequenceLayer,
    check_max_length,
    lengths_or_full,
    split_lengths,
    with_lengths,
)


@api_boundary
def init_embedding(
    key: Array,
    count: int | np.integer,
    features: int | np.integer,
    *,
    weight_init: WeightInit | None = None,
) -> dict[str, Array]:
    """Creates the params of `embedding`.

    Args:
        key: A random key.
        count: The number of ids, such as the vocabulary size.
        features: The size of each vector.
        weight_init: The table's initializer, as in `init_dense`. None samples from a normal with
            standard deviation `1 / sqrt(features)`.

    Returns:
        A dict with `weight`, the table, of shape `(count, features)`.

    >>> init_embedding(jax.random.key(0), 100, 8)["weight"].shape
    (100, 8)
    """
    key = checks.random_key(key)
    shape = checks.integer("count", count), checks.integer("features", features)
    if weight_init is None:
        # Each vector gets a norm of about 1, so that the table can also serve as an output layer.
        return {"weight": jax.nn.initializers.normal(shape[1] ** -0.5)(key, shape, float)}
    weight_init = initializers.check_weight_init(weight_init)
    return {"weight": initializers.init_weight(weight_init, key, shape, float)}


@overload
def embedding(params: ParamDict, ids: ArrayLike, *, frozen_id: int | None = None) -> Array: ...
@overload
def embedding(params: ParamDict, ids: Padded, *, frozen_id: int | None = None) -> Padded: ...
def embedding(
    params: ParamDict, ids: ArrayLike | Padded, *, frozen_id: int | None = None
) -> Array | Padded:
    """Looks up a vector for each id: `weight[ids]`.

    Args:
        params: `weight`, the table, of shape `(count, features)`.
        ids: An array or a `Padded` of any shape, with integers from 0 to `count - 1`.
        frozen_id: An id whose vector gets no gradient from this lookup. It is PyTorch's
            `padding_idx`, except that the vector does not start at zero.

    Returns:
        Vectors of shape `(*ids.shape, features)`, as a `Padded` if `ids` is a `Padded`.

    Raises:
        ValueError: An id is out of range. Under `jit`, such an id gives NaN instead, in both the
            output and the gradient.

    >>> params = {"weight": np.array([[1.0, 2.0], [3.0, 4.0]])}  # The vectors of ids 0 and 1.
    >>> embedding(params, [1, 0, 1]).tolist()
    [[3.0, 4.0], [1.0, 2.0], [3.0, 4.0]]
    """
    table = _get_table(params)
    ids = _check_ids(ids, count=len(table))
    frozen_id = _check_frozen_id(frozen_id, count=len(table))
    return padded.map_values(lambda values: _look_up(table, values, frozen_id), ids)


class Embedding(Layer):
    """A layer that turns ids of shape `(batch, ...)` into vectors, `(batch, ..., features)`.

    Its only param is the table `weight`, of shape `(count, features)`.

    Args:
        count: The number of ids, such as the vocabulary size. Ids run from 0 to `count - 1`.
        features: The size of each vector.
        weight_init: The table's initializer, as in `init_dense`. None samples from a normal with
            standard deviation `1 / sqrt(features)`.
        frozen_id: An id whose vector gets no gradient from this layer, as in `embedding`.

    Raises:
        ValueError: An id is out of range. This is checked only if the layer receives the model's
            inputs directly. Deeper in a model, and under `jit`, such an id gives NaN instead.

    >>> layer = Embedding(100, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), [[3, 1, 4]]).shape
    (1, 3, 8)
    """

    count: int
    features: int
    _: KW_ONLY
    weight_init: WeightInit | None = None
    frozen_id: int | None = None

    def __post_init__(self) -> None:
        check_integer_fields(self, "count", "features")
        set_fields(self, frozen_id=_check_frozen_id(self.frozen_id, self.count))
        set_fields(self, weight_init=initializers.check_optional_weight_init(self.weight_init))

    def init(self, key: Array) -> Params:
        return init_embedding(key, self.count, self.features, weight_init=self.weight_init)

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # Padded time steps (False in `real_steps`) and examples with a sample weight of 0 may hold
        # invalid ids, which must not give NaN. They become id 0.
        ids = padded.zero_padded_steps(x, context.real_steps)
        has_weight = context._unmasked_rows
        if has_weight is not None and np.shape(ids)[:1] == has_weight.shape:
            _, is_invalid = value_checks.class_indices(jnp.asarray(ids), self.count)
            ids = jnp.where(is_invalid & ~append_axes(has_weight, is_invalid.ndim), 0, ids)
        return embedding(params, ids, frozen_id=self.frozen_id), state

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that rejects out-of-range ids before the model is compiled."""
        return value_checks.id_rule(x, self.count)


class TableLogits(Layer):
    """An output layer tied to an `Embedding`, which computes `x @ weight.T + bias`.

    `weight` has the embedding table's shape, `(count, features)`, so that the two layers can share
    it. The outputs have one logit for each of the `count` ids.
    """

    count: int
    features: int
    use_bias: bool

    def init(self, key: Array) -> Params:
        bias = {"bias": jnp.zeros(self.count)} if self.use_bias else {}
        return init_embedding(key, self.count, self.features) | bias

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        x, table, bias = promote_dense_arguments(params, x)
        return add_bias(matmul_transposed(x, table), bias), state


@api_boundary
def init_position_embedding(
    key: Array,
    max_length: int | np.integer,
    features: int | np.integer,
    *,
    weight_init: WeightInit | None = None,
) -> dict[str, Array]:
    """Creates the params of `position_embedding`.

    Args:
        key: A random key.
        max_length: The maximum length of a sequence.
        features: The number of input features.
        weight_init: The table's initializer, as in `init_dense`. None samples from a normal with
            standard deviation `1 / sqrt(features)`.

    Returns:
        A dict with `weight`, the table, of shape `(max_length, features)`.

    >>> init_position_embedding(jax.random.key(0), 16, 8)["weight"].shape
    (16, 8)
    """
    max_length = checks.integer("max_length", max_length)
    return init_embedding(key, max_length, features, weight_init=weight_init)


@overload
def position_embedding(params: ParamDict, x: ArrayLike) -> Array: ...
@overload
def position_embedding(params: ParamDict, x: Padded) -> Padded: ...
@jit_eager_calls(2)
def position_embedding(params: ParamDict, x: ArrayLike | Padded) -> Array | Padded:
    """Adds a learned vector to each time step: `x[:, t] + weight[t]`.

    Args:
        params: `weight`, the table, of shape `(max_length, features)`.
        x: An array or a `Padded` of shape `(batch, time, features)`.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    Raises:
        ValueError: A sequence is longer than `max_length`. If a `Padded` has traced lengths, that
            sequence gives NaN instead.

    >>> params = {"weight": np.array([[1.0], [2.0], [3.0]])}  # For up to three time steps.
    >>> position_embedding(params, [[[10.0], [10.0]]]).tolist()
    [[[11.0], [12.0]]]
    """
    return _add_positions(params, x, starts=None)


def _add_positions(
    params: ParamDict, x: ArrayLike | Padded, starts: Array | None
) -> Array | Padded:
    """Computes `position_embedding`, with sequence `i` starting at position `starts[i]`, or 0."""
    table = _get_table(params)
    x, lengths = split_lengths(x, spatial_ndim=1)
    checks.feature_count(x.shape, table.shape[1])
    time, max_length = x.shape[1], len(table)
    positions: NumpyOrJaxArray = np.arange(time, dtype=np.int32)[None]
    ends = time if lengths is None else lengths
    if starts is not None:
        positions = positions + starts[:, None]
        ends = lengths_or_full(x, lengths) + starts

    x = x.astype(common_float_dtype(x, table))
    y = broadcast_add(x, jnp.take(table, positions, axis=0, mode="clip"))
    if starts is not None or time > max_length:
        # An error puts "a sequence of N steps" in front of this message.
        message = (
            f"has positions past max_length={max_length}. Use shorter sequences, a larger "
            "max_length, or rotary attention, which has no limit."
        )
        y = check_max_length(y, ends, max_length, message)
    return with_lengths(y, lengths)


class PositionEmbedding(SequenceLayer):
    """A layer that adds a learned vector for each position to `(batch, time, features)` inputs.

    The outputs have the same shape. The only param is the table `weight`, of shape
    `(max_length, features)`.

    Args:
        max_length: The maximum length of a sequence. Padding may extend beyond it.
        features: The number of input features.
        weight_init: The table's initializer, as in `init_dense`. None samples from a normal with
            standard deviation `1 / sqrt(features)`.

    Raises:
        ValueError: A sequence is longer than `max_length`. If its length is traced, it gives NaN
            instead.

    >>> layer = PositionEmbedding(16, 8)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 3, 8))).shape
    (5, 3, 8)
    """

    max_length: int
    features: int
    _: KW_ONLY
    weight_init: WeightInit | None = None

    def __post_init__(self) -> None:
        check_integer_fields(self, "max_length", "features")
        set_fields(self, weight_init=initializers.check_optional_weight_init(self.weight_init))

    def init(self, key: Array) -> Params:
        sizes = self.max_length, self.features
        return init_position_embedding(key, *sizes, weight_init=self.weight_init)

    def traits(self) -> Traits:
        return Traits()

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # `x` arrives as a plain array. The context attaches any lengths, and removes them again.
        return context.unpadded(position_embedding(params, context.padded(x))), state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        # Continues a sequence with the new time steps `x`, as generation does. The context counts
        # the earlier time steps, so this layer carries nothing between calls.
        y = _add_positions(params, context.padded(x), starts=context.position)
        return context.unpadded(y), None

    def _limits_length(self) -> bool:
        """Returns True, since the layer rejects sequences longer than `max_length`."""
        return True


def sinusoidal_positions(length: int | np.integer, features: int | np.integer) -> Array:
    """Returns the fixed position encodings of Vaswani et al. (2017), to add to embeddings.

    In row `t`, columns `2 * i` and `2 * i + 1` hold the sine and the cosine of
    `t / 10000 ** (2 * i / features)`. If `features` is odd, the last column is a sine.

    Args:
        length: The number of positions, which run from 0 to `length - 1`.
        features: The number of columns.

    Returns:
        A table of shape `(length, features)`, in JAX's default float dtype.

    >>> table = sinusoidal_positions(3, 4)
    >>> table[0].tolist()
    [0.0, 1.0, 0.0, 1.0]
    >>> (jnp.ones((5, 3, 4)) + table[None]).shape
    (5, 3, 4)
    """
    positions = np.arange(checks.integer("length", length, minimum=0))
    columns = np.arange(checks.integer("features", features))
    # NumPy computes in float64. A float32 angle near 10,000 would have only three decimals.
    angles = np.outer(positions, 10_000 ** -((columns - columns % 2) / len(columns)))
    return jnp.asarray(np.where(columns % 2, np.cos(angles), np.sin(angles)))


def _get_table(params: ParamDict) -> Array:
    """Returns `params["weight"]` as floats, after checking that it is the only param and is 2-D."""
    checks.dict_keys("params", params, ["weight"])
    table = as_array("weight", params["weight"])
    if table.ndim != 2:
        raise ValueError(f"weight must have shape (rows, features), but has shape {table.shape}.")
    return table.astype(common_float_dtype(table))


def _check_ids(ids: ArrayLike | Padded, count: int) -> Array | Padded:
    """Raises if a concrete id is out of range. Returns the ids, with 0 in any padding."""
    reject_tree("ids", ids)
    arrays = as_inputs("ids", ids)
    rule = value_checks.id_rule(padded.strip_lengths(arrays), count)
    value_checks.check_values("ids", arrays, rule)
    return padded.zero_padding(jax.tree.map(to_jax_dtype, arrays))


def _check_frozen_id(frozen_id: int | None, count: int) -> int | None:
    """Returns `frozen_id` as an int or None, and raises if it is not an id of the table."""
    if frozen_id is not None and checks.integer("frozen_id", frozen_id, minimum=0) >= count:
        raise ValueError(f"frozen_id is {frozen_id}, but the table has ids 0 to {count - 1}.")
    return None if frozen_id is None else int(frozen_id)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _look_up(table: Array, ids: NumpyOrJaxArray, frozen_id: int | None) -> Array:
    """Returns `table[ids]`, with NaN for each invalid id."""
    ids = jnp.asarray(ids)
    index, is_invalid = value_checks.class_indices(ids, len(table))
    # Large ids that are stored as floats may have been rounded to a neighbouring id.
    may_be_rounded = ids >= value_checks.FLOAT32_INTEGER_LIMIT if is_float(ids) else False
    is_invalid |= may_be_rounded
    if is_low_precision(table):
        vectors = _take_with_float32_gradient(table, index)
    else:
        vectors = jnp.take(table, index, axis=0, mode="clip")
    if frozen_id is not None:
        vectors = jnp.where(index[..., None] == frozen_id, jax.lax.stop_gradient(vectors), vectors)
    return nan_where(vectors, is_invalid[..., None])


@jax.custom_jvp
def _take_with_float32_gradient(table: Array, index: Array) -> Array:
    """Returns `table[index]` for a 16-bit table.

    The gradient of each vector is a sum over all uses of its id, which 16 bits would round badly.
    """
    return jnp.take(table, index, axis=0, mode="clip")


@_take_with_float32_gradient.defjvp
def _take_with_float32_gradient_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    table, index = primals
    tangent = jnp.take(upcast(tangents[0]), index, axis=0, mode="clip")
    return _take_with_float32_gradient(table, index), tangent.astype(table.dtype)
