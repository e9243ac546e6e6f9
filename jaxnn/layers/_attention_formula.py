"""The attention formula, `softmax(q @ k.T) @ v`, with its masks, biases and dropout.

The formula is applied to one block of queries at a time, so that memory use is linear in the
sequence length. Where possible, a fused GPU kernel runs instead. The queries are already scaled.

A block is laid out for grouped-query attention, where `group` query heads share a key-value head:

    q:      (batch, kv_heads, group, queries, head_features)
    k, v:   (batch, kv_heads, keys, head_features)
    scores: (batch, heads, queries, keys)

Positions are time step indices, of shape `(batch, time)` or `(1, time)`. The "memory" is the
sequence that the keys and values come from. "Weights" are the softmax of the scores, not params.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import attention as backend
from jaxnn._core import checks
from jaxnn._core.arrays import accumulation_dtype, common_float_dtype
from jaxnn._core.attention_mask import AttentionMask
from jaxnn._core.types import Array
from jaxnn._model.capturing import CaptureHook
from jaxnn._model.context import Context
from jaxnn.layers._attention_checks import AttentionInputs, AttentionOptions
from jaxnn.layers._dropout import IDENTITY, dropout

# `jaxnn.parts.capture` records sublayers' outputs. It sees the weights as a sublayer of this name.
WEIGHTS_NAME = "weights"


def attend(
    q: Array,
    k: Array,
    v: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
    context: Context,
) -> Array:
    """Computes attention over entire sequences.

    `q`, `k` and `v` have shape `(batch, time, heads, head_features)`, with `kv_heads` heads for `k`
    and `v`. The result has shape `(batch, time, heads * v.shape[-1])`.
    """

    def attend_block(
        q: Array, k: Array, v: Array, first_query: Array | int, first_key: Array | int
    ) -> Array:
        query_positions = time_positions(first_query, q)
        key_positions = time_positions(first_key, k)
        scores = compute_scores(q, k, query_positions, key_positions, inputs, options)
        if inputs.bias is not None:
            scores += _slice_block(inputs.bias, query_positions, key_positions).astype(scores.dtype)
        visible = visible_keys(query_positions, key_positions, inputs, options)
        return softmax_and_combine(scores, visible, v, first_query, options, context)

    def unfused() -> Array:
        qkv = backend.group_queries(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)
        if _is_capturing_weights(context):  # The weights are wanted as one array, so use one block.
            return backend.merge_heads(attend_block(*qkv, first_query=0, first_key=0))
        return run_in_blocks(attend_block, qkv, options, context, keys_in_order=True)

    return fuse_if_possible(unfused, q, k, v, inputs, options, context)


def compute_scores(
    q: Array,
    k: Array,
    query_positions: Array,
    key_positions: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
) -> Array:
    """Computes `q @ k.T` for one block, then applies `adjust_scores` and any position bias."""
    dtype = common_float_dtype(q, k)
    q, k = q.astype(dtype), k.astype(dtype)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k, preferred_element_type=accumulation_dtype(q))
    scores = jax.lax.collapse(scores, 1, 3)  # Merges `kv_heads` and `group` into `heads`.

    if options.adjust_scores is not None:
        batch = q.shape[0]
        adjusted = options.adjust_scores(
            scores,
            jnp.broadcast_to(query_positions, (batch, query_positions.shape[1])),
            jnp.broadcast_to(key_positions, (batch, key_positions.shape[1])),
        )
        checks.shape("the result of adjust_scores", adjusted.shape, scores.shape)
        scores = adjusted.astype(scores.dtype)
    if inputs.distance_bias is not None:
        bias = _gather_distance_bias(inputs.distance_bias, query_positions, key_positions)
        scores += bias.astype(scores.dtype)
    return scores


def visible_keys(
    query_positions: Array, key_positions: Array, inputs: AttentionInputs, options: AttentionOptions
) -> Array | None:
    """Returns booleans, True where a query sees a key, or None if every query sees every key."""
    mask = inputs.mask
    if mask is not None:
        mask = _slice_block(mask, query_positions, key_positions)
    conditions = AttentionMask(options.causal, options.window, inputs.memory_lengths, mask)
    return conditions.as_mask(query_positions, key_positions)


def softmax_and_combine(
    scores: Array,
    visible: Array | None,
    v: Array,
    first_query: Array | int,
    options: AttentionOptions,
    context: Context,
) -> Array:
    """Computes `softmax(scores) @ v` over the visible keys. A query that sees none gets zeros.

    `first_query`, the position at which the block starts, gives each block its own dropout key.
    """
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    lowest = jnp.finfo(scores.dtype).min
    max_score = jnp.maximum(jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True), lowest)
    weights = jnp.exp(scores - max_score)
    total = weights.sum(axis=-1, keepdims=True)
    total = jnp.where(total == 0, 1.0, total)

    if _is_capturing_weights(context):
        # Passing the weights through an identity layer lets `capture` record or patch them.
        weights = context.run(WEIGHTS_NAME, IDENTITY, params={}, state={}, x=weights / total)[0]
        total = jnp.ones_like(total)
    if context.training and options.dropout:
        if context.key is None:
            raise ValueError("dropout needs a key in training. Pass key= to apply_training.")
        weights = dropout(jax.random.fold_in(context.key, first_query), weights, options.dropout)

    batch, kv_heads = v.shape[:2]
    grouped_axes = batch, kv_heads, options.heads // kv_heads
    weights = weights.reshape(*grouped_axes, *weights.shape[2:])
    total = total.reshape(*grouped_axes, *total.shape[2:])
    y = jnp.einsum(
        "bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v, preferred_element_type=total.dtype
    )
    # Dividing `y` is cheaper than dividing the weights, since there are fewer features than keys.
    return (y / total).astype(v.dtype)


def run_in_blocks(
    attend_block: backend.AttendFunction,
    qkv: tuple[Array, Array, Array],
    options: AttentionOptions,
    context: Context,
    *,
    keys_in_order: bool,
) -> Array:
    """Calls `attend_block` on each block of queries, and concatenates the heads of the result.

    `keys_in_order` says that the keys are in time order. Causal attention then skips the keys that
    no query of a block sees.
    """
    can_skip_keys = options.causal and keys_in_order
    y = backend.attend_in_blocks(
        attend_block,
        *qkv,
        causal=can_skip_keys,
        window=options.window if can_skip_keys else None,
        has_dropout=context.training and options.dropout > 0,
        cpu=context._kernels.cpu,
    )
    return backend.merge_heads(y)


def fuse_if_possible(
    unfused: Callable[[], Array],
    q: Array,
    k: Array,
    v: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
    context: Context,
) -> Array:
    """Runs a fused attention kernel if the device and the options allow it, or else `unfused()`."""
    # A fused kernel never materializes the scores, so they can be neither changed nor read.
    has_bias = inputs.bias is not None or inputs.distance_bias is not None
    has_dropout = context.training and options.dropout > 0
    changes_scores = options.adjust_scores is not None or has_bias or has_dropout
    has_two_sided_window = options.window is not None and not options.causal
    if changes_scores or has_two_sided_window or _is_capturing_weights(context):
        return unfused()
    # Padding comes last, so causal self-attention hides it without needing the lengths.
    lengths = None if options.causal and not inputs.is_cross else inputs.memory_lengths
    mask = AttentionMask(options.causal, options.window, lengths, inputs.mask)
    return backend.fused_attention_or(unfused, q, k, v, mask, context._kernels)


def time_positions(start: Array | int, array: Array) -> Array:
    """Returns `start, start + 1, ...` for an array `(..., time, features)`, as `(1, time)`."""
    return (start + jnp.arange(array.shape[-2], dtype=jnp.int32)).astype(jnp.int32)[None]


def move_nans_to_keys(
    k: Array, v: Array, inputs: AttentionInputs, options: AttentionOptions
) -> tuple[Array, Array]:
    """If keys may be hidden, replaces each NaN or infinity in `v` by zero, and puts a NaN in `k`.

    A NaN in `v` would reach even the queries that it is masked from, since `0 * NaN` is NaN. A NaN
    in `k` reaches only the queries that see that key.
    """
    if not (options.causal or options.window or inputs.mask is not None):
        return k, v
    zero_or_nan = jax.lax.stop_gradient(v * 0).astype(k.dtype)
    if v.shape[-1] != k.shape[-1]:
        zero_or_nan = zero_or_nan.sum(axis=-1, keepdims=True)
    return k + zero_or_nan, _zero_non_finite(v)


@jax.custom_jvp
def _zero_non_finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, jnp.zeros_like(values))


# Tangents pass through unmasked, which saves a pass over the array.
_zero_non_finite.defjvp(lambda primals, tangents: (_zero_non_finite(*primals), tangents[0]))


def _gather_distance_bias(bias: Array, query_positions: Array, key_positions: Array) -> Array:
    """Looks up the bias of each query-key pair by its distance, clipped to the table's range."""
    max_distance = bias.shape[-1] // 2
    distances = key_positions[:, None] - query_positions[..., None]
    index = distances.clip(-max_distance, max_distance) + max_distance
    index = jnp.broadcast_to(index, (bias.shape[0], *index.shape[1:]))
    return jax.vmap(functools.partial(jnp.take, axis=1, mode="clip"))(bias, index)


def _slice_block(array: Array, query_positions: Array, key_positions: Array) -> Array:
    """Slices a mask or bias to one block of queries and keys. Axes of size 1 stay as they are."""
    if array.shape[2] != 1:
        array = jnp.take(array, query_positions[0], axis=2, mode="clip")
    if array.shape[3] != 1:
        first_key, num_keys = key_positions[0, 0], key_positions.shape[1]
        array = jax.lax.dynamic_slice_in_dim(array, first_key, num_keys, axis=3)
    return array


def _is_capturing_weights(context: Context) -> bool:
    """Returns whether `jaxnn.parts.capture` has asked for this layer's attention weights."""
    hook = context._find_hook(CaptureHook)
    return hook is not None and (*context._path, WEIGHTS_NAME) in hook.paths
