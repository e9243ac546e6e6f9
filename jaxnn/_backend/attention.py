"""Runs attention without holding the full matrix of scores, so memory is linear in the length.

On a suitable GPU this is cuDNN's fused kernel. Elsewhere the queries are processed in blocks. The
formula itself belongs to the attention layer, which passes it in as a function.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._backend.gpu import attention as cudnn
from jaxnn._backend.tuning import KernelOptions
from jaxnn._core.arrays import upcast
from jaxnn._core.attention_mask import AttentionMask
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array

# `attend(q, k, v, first_query, first_key)` computes attention for a slice of the queries and a
# slice of the keys. The last two arguments are the time steps at which those slices start.
AttendFunction = Callable[[Array, Array, Array, int | Array, int | Array], Array]


def fused_attention_or(
    fallback: Callable[[], Array],
    q: Array,
    k: Array,
    v: Array,
    mask: AttentionMask,
    kernels: KernelOptions,
) -> Array:
    """Returns cuDNN's attention if the device and the arrays support it, or else `fallback()`.

    `q`, `k` and `v` have shape `(batch, time, heads, features)`. The result has shape
    `(batch, time, heads * features)`. `kernels` describes the target device, with None for facts
    that are unknown until the code is lowered.
    """
    # Plain mode (`jaxnn.plain()`, or an array with a symbolic shape) turns fast paths off.
    if kernels.cpu or kernels.has_cudnn is False or in_plain_mode(q) or in_plain_mode(k):
        return fallback()
    if not cudnn.is_supported(q, k, v, mask):
        return fallback()

    def fused() -> Array:
        return jax.lax.collapse(cudnn.fused_attention(q, k, v, mask), 2)

    if kernels.has_cudnn:
        return fused()
    # The device is not known until the code is lowered.
    if not cudnn.all_gpus_have_cudnn():
        return fallback()
    return jax.lax.platform_dependent(cuda=fused, default=fallback)


def merge_heads(y: Array) -> Array:
    """Reshapes `(batch, *heads, time, features)` to `(batch, time, heads * features)`."""
    return jax.lax.collapse(jnp.moveaxis(y, -2, 1), 2)


def group_queries(q: Array, kv_heads: int) -> Array:
    """Groups the query heads that use the same key and value head.

    `q` has shape `(batch, time, heads, features)`. The result has shape
    `(batch, kv_heads, heads // kv_heads, time, features)`.
    """
    batch, time, heads, features = q.shape
    return jnp.moveaxis(q.reshape(batch, time, kv_heads, heads // kv_heads, features), 1, -2)


def attend_in_blocks(
    attend: AttendFunction,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    has_dropout: bool,
    cpu: bool | None,
) -> Array:
    """Applies `attend` to one block of queries at a time, and concatenates the results.

    Keys that no query of a block can see are skipped. Large scores are recomputed in the backward
    pass instead of being saved.

    Args:
        attend: Computes attention for one block.
        q: Queries of shape `(..., time, features)`.
        k: Keys of shape `(..., time, features)`.
        v: Values of shape `(..., time, features)`.
        causal: Whether a query sees only the keys up to its own time step.
        window: If given, a query sees only this many of the most recent keys.
        has_dropout: Whether `attend` applies dropout.
        cpu: Whether the code is for a CPU, or None to decide that when it is lowered.
    """
    # Each block samples its own dropout mask. So with dropout, plain mode uses blocks too, in order
    # to get the same random numbers as the fast path.
    if (in_plain_mode(q) and not has_dropout) or (q.shape[-2] == 1 and not causal):
        return attend(q, k, v, 0, 0)  # A single block, whose queries and keys start at time step 0.
    run = functools.partial(
        _attend_in_blocks, attend, q, k, v, causal=causal, window=window, has_dropout=has_dropout
    )
    return tuning.for_platform(lambda cpu: run(cpu=cpu), cpu)


def _attend_in_blocks(
    attend: AttendFunction,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    has_dropout: bool,
    cpu: bool,
) -> Array:
    """Implements `attend_in_blocks` for a known platform.

    The queries are split at two levels. A Python loop goes over segments, so that each segment can
    use a different number of keys. Within a segment, `lax.map` goes over blocks of equal size.
    """
    num_queries, num_keys = q.shape[-2], k.shape[-2]
    sizes = math.prod(q.shape[:-2]), num_queries, num_keys
    # The blocks determine the dropout masks, so with dropout every platform uses the CPU's blocks.
    segment_size, max_block_size = tuning.attention_blocks(
        *sizes, causal=causal, cpu=cpu or has_dropout, has_dropout=has_dropout
    )
    # `max_block_size` is None if the scores are small enough to save for the backward pass.
    blocks_at_once = None
    if has_dropout and max_block_size and not cpu:
        # To stay busy, an accelerator runs several small blocks at once, up to its usual size.
        _, usual_block_size = tuning.attention_blocks(*sizes, causal=causal, cpu=False)
        blocks_at_once = max(1, (usual_block_size or num_queries) // max_block_size)
    key_dtype, value_dtype = k.dtype, v.dtype
    if max_block_size is not None:
        # The gradients of the keys and values are sums over many blocks, which need float32.
        k, v = upcast(k), upcast(v)

    def attend_block(num_visible: int, queries: Array, first_query: int | Array) -> Array:
        first_key: int | Array = 0
        if window:
            end = first_query + queries.shape[-2]
            first_key = jnp.clip(end - num_visible, 0, num_keys - num_visible)
            keys = jax.lax.dynamic_slice_in_dim(k, first_key, num_visible, -2)
            values = jax.lax.dynamic_slice_in_dim(v, first_key, num_visible, -2)
        else:
            keys, values = k[..., :num_visible, :], v[..., :num_visible, :]
        keys, values = keys.astype(key_dtype), values.astype(value_dtype)
        return attend(queries, keys, values, first_query, first_key)

    def attend_segment(start: int) -> Array:
        queries = q[..., start : start + segment_size, :]
        length = queries.shape[-2]
        block_size = min(max_block_size or length, length)
        num_visible = num_keys
        if causal:
            num_visible = min(num_keys, start + length, block_size + (window or num_keys) - 1)
        if max_block_size is None:
            return attend_block(num_visible, queries, start)

        padding = -length % block_size
        queries = jnp.pad(queries, [*[(0, 0)] * (q.ndim - 2), (0, padding), (0, 0)])
        blocks = queries.reshape(*q.shape[:-2], -1, block_size, q.shape[-1])
        num_blocks = blocks.shape[-3]
        num_visible = min(num_keys, num_visible + padding)
        y = jax.lax.map(
            jax.checkpoint(
                lambda inputs: attend_block(num_visible, *inputs), prevent_cse=num_blocks == 1
            ),
            (jnp.moveaxis(blocks, -3, 0), jnp.arange(start, start + length, block_size)),
            batch_size=None if blocks_at_once is None else min(blocks_at_once, num_blocks),
        )
        return jnp.moveaxis(y, 0, -3).reshape(*q.shape[:-2], -1, v.shape[-1])[..., :length, :]

    segments = [attend_segment(start) for start in range(0, num_queries, segment_size)]
    return jnp.concatenate(segments, axis=-2)
