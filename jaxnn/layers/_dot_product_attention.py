"""`dot_product_attention`: attention on given queries, keys and values, without any params.

This file checks the arguments. The formula is in `_attention_formula.py`, and is the one that
`Attention` runs between its projections.
"""

from __future__ import annotations

import functools
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import padded
from jaxnn._core.arrays import as_numpy_or_jax, common_float_dtype, is_concrete, upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Scalar, Shape
from jaxnn._model.context import Context
from jaxnn.layers._attention_checks import (
    AttentionInputs,
    AttentionOptions,
    check_mask_or_bias,
    check_options,
    split_head_lengths,
)
from jaxnn.layers._attention_formula import attend, move_nans_to_keys
from jaxnn.layers._sequences import Lengths, with_lengths


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike | Padded,
    value: ArrayLike | Padded,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: Scalar | None = None,
) -> Array: ...
@overload
def dot_product_attention(
    query: Padded,
    key: ArrayLike | Padded,
    value: ArrayLike | Padded,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: Scalar | None = None,
) -> Padded: ...
@jit_eager_calls(3)
def dot_product_attention(
    query: ArrayLike | Padded,
    key: ArrayLike | Padded,
    value: ArrayLike | Padded,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: Scalar | None = None,
) -> Array | Padded:
    """Computes `softmax(scale * query @ key.T + bias) @ value` for each head.

    A query sees a key unless padding, `mask`, `causal` or `window` hides it. A hidden key or value
    does not affect the query's output, even if it is NaN, and a query that sees no key gives zeros.
    The softmax is computed in float32 or wider, and memory use grows linearly with the length.

    On a recent NVIDIA GPU, 16-bit inputs use cuDNN's fused kernel. That needs no `bias`, a `window`
    only together with `causal`, and one head width for all inputs, a multiple of 8 up to 128.

    Args:
        query: An array or a `Padded` of shape `(batch, queries, heads, features)`.
        key: An array or a `Padded` of shape `(batch, keys, kv_heads, features)`. `kv_heads` divides
            `heads`, and adjacent query heads share a key and value head.
        value: An array or a `Padded` of shape `(batch, keys, kv_heads, value_features)`.
        mask: Booleans that are True where a key is visible, and that broadcast to
            `(batch, heads, queries, keys)`. Three axes are ambiguous, so give two or four.
        bias: Numbers to add to the scaled scores, which broadcast like `mask`.
        causal: Whether query `i` sees only the keys 0 to `i`. Both count from the start, as in
            PyTorch and `jax.nn`. For queries that continue a longer sequence of keys, pass
            `mask=jnp.tri(queries, keys, keys - queries, bool)` instead.
        window: The size of a sliding window. Query `i` sees key `j` only if `abs(i - j) < window`.
        scale: The factor on the scores. Defaults to `1 / sqrt(features)`.

    Returns:
        Outputs of shape `(batch, queries, heads, value_features)`, as a `Padded` if `query` is one.

    >>> q = k = np.zeros((1, 2, 1, 4))  # All scores are equal, so a query averages what it sees.
    >>> v = np.array([2.0, 4.0]).reshape(1, 2, 1, 1)
    >>> dot_product_attention(q, k, v).ravel().tolist()
    [3.0, 3.0]
    >>> dot_product_attention(q, k, v, causal=True).ravel().tolist()
    [2.0, 3.0]
    """
    q, query_lengths = split_head_lengths("query", query)
    k, key_lengths = split_head_lengths("key", key)
    v, value_lengths = split_head_lengths("value", value)
    scores_shape = _check_shapes(q, k, v)
    options = check_options(q.shape[2], q.shape[3], scale, causal, window)
    mask = _check_broadcasts("mask", mask, scores_shape)
    bias = _check_broadcasts("bias", bias, scores_shape)
    lengths = value_lengths if key_lengths is None else key_lengths
    is_cross = lengths is not query_lengths
    y = _attend(
        q, k, v, lengths, mask, bias, options.scale, options.causal, options.window, is_cross
    )
    y = _require_equal_lengths(y, key_lengths, value_lengths)
    # The outputs keep the query's lengths, but not the others, so a bad one must show here.
    y = padded.nan_for_bad_lengths(y, [x for x in (key, value) if padded.is_padded(x)])
    return with_lengths(y, query_lengths)


# Without `jit`, every eager call would compile the loop over blocks again.
@functools.partial(jax.jit, static_argnames=["causal", "window", "is_cross"])
def _attend(
    q: Array,
    k: Array,
    v: Array,
    lengths: Lengths,
    mask: Array | None,
    bias: Array | None,
    scale: Scalar,
    causal: bool,
    window: int | None,
    is_cross: bool,
) -> Array:
    """`lengths` are those of the keys, and `is_cross` says that the queries' may differ."""
    inputs = AttentionInputs(q, None, k, lengths, is_cross, mask, bias, distance_bias=None)
    options = AttentionOptions(q.shape[2], q.shape[3], scale, causal, window)
    dtype, shape = common_float_dtype(q, k, v), (*q.shape[:3], v.shape[3])
    if 0 in (*q.shape, *k.shape):
        return jnp.zeros(shape, dtype)
    q, k, v = upcast(q.astype(dtype)), k.astype(dtype), v.astype(dtype)
    q = (q * jnp.asarray(scale, q.dtype)).astype(dtype)
    k, v = move_nans_to_keys(*_zero_unused_keys(k, v, inputs, options), inputs, options)
    return attend(q, k, v, inputs, options, Context()).reshape(shape)


def _zero_unused_keys(
    k: Array, v: Array, inputs: AttentionInputs, options: AttentionOptions
) -> tuple[Array, Array]:
    """Zeroes the keys and values that `mask` or padding hides from every query.

    A NaN among them would otherwise reach the gradient, as `0 * NaN`.
    """
    batch, time, kv_heads, _ = k.shape
    if inputs.memory_lengths is not None:  # Only one of the two may have been a `Padded`.
        k, v = (padded.strip_lengths(with_lengths(a, inputs.memory_lengths)) for a in (k, v))
    if inputs.mask is None:
        return k, v
    is_used = jnp.broadcast_to(inputs.mask.any(axis=2), (batch, options.heads, time))
    is_used = is_used.reshape(batch, kv_heads, -1, time).any(axis=2).swapaxes(1, 2)[..., None]
    return jnp.where(is_used, k, 0), jnp.where(is_used, v, 0)


def _check_shapes(q: Array, k: Array, v: Array) -> Shape:
    """Raises unless the three arrays fit together. Returns the shape of the scores."""
    batch, num_queries, heads, features = q.shape
    fits = (k.shape[0], k.shape[3]) == (batch, features) and k.shape[:3] == v.shape[:3]
    if not (fits and features and k.shape[2] and heads % k.shape[2] == 0):
        raise ValueError(
            "query, key and value must have shapes (batch, queries, heads, features), "
            "(batch, keys, kv_heads, features) and (batch, keys, kv_heads, any), where kv_heads "
            f"divides heads, but have shapes {q.shape}, {k.shape} and {v.shape}. If the heads come "
            "before time, use x.swapaxes(1, 2)."
        )
    return batch, heads, num_queries, k.shape[1]


def _check_broadcasts(name: str, value: ArrayLike | None, scores_shape: Shape) -> Array | None:
    """Returns a mask or a bias with four axes, or None."""
    # `Attention` reads the first of three axes as the batch, and `jax.nn` reads it as the heads.
    shape = () if value is None else as_numpy_or_jax(name, value).shape
    if len(shape) == 3 and shape[0] != 1:
        raise ValueError(
            f"the {name} has shape {shape}, whose first axis could be the batch or the heads. Pass "
            f"{name}[:, None] for one per sequence, or {name}[None] for one per head."
        )
    return check_mask_or_bias(name, value, scores_shape)


def _require_equal_lengths(y: Array, key_lengths: Lengths, value_lengths: Lengths) -> Array:
    """Returns `y`, but raises if the lengths differ. If they are traced, such a row becomes NaN."""
    if key_lengths is None or value_lengths is None or key_lengths is value_lengths:
        return y
    if not (is_concrete(key_lengths) and is_concrete(value_lengths)):
        return padded.nan_rows(y, jnp.asarray(key_lengths, int) != jnp.asarray(value_lengths, int))
    if not np.array_equal(key_lengths, value_lengths):
        raise ValueError(
            f"key and value need equal lengths, but got {key_lengths} and {value_lengths}."
        )
    return y
