"""Attention in blocks of queries, so that its memory grows linearly with the length."""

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
from jaxnn._core.types import AnyArray, Array

# Of queries, keys and values, and of the positions of the first query and the first key.
AttendFunction = Callable[[Array, Array, Array, AnyArray, AnyArray], Array]


def fused_attention_or(
    otherwise: Callable[[], Array],
    q: Array,
    k: Array,
    v: Array,
    visible: AttentionMask,
    kernels: KernelOptions,
) -> Array:
    """cuDNN's attention where the device and the arrays allow it, and else `otherwise()`.

    The arrays have shape `(batch, time, heads, features)`, and the result
    `(batch, time, heads * features)`.
    """
    may_fuse = not (
        kernels.cpu or kernels.has_cudnn is False or in_plain_mode(q) or in_plain_mode(k)
    )
    if not may_fuse or not cudnn.fits(q, k, v, visible):
        return otherwise()

    def fused() -> Array:
        return jax.lax.collapse(cudnn.fused(q, k, v, visible), 2)

    if kernels.has_cudnn:
        return fused()
    if not cudnn.serves_every_gpu():
        return otherwise()
    return jax.lax.platform_dependent(cuda=fused, default=otherwise)


def merge_heads(y: Array) -> Array:
    """`(batch, time, heads * features)`, from an array whose last axes are time and features."""
    return jax.lax.collapse(jnp.moveaxis(y, -2, 1), 2)


def attend_in_blocks(
    attend: AttendFunction,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    drops: bool,
    cpu: bool | None,
) -> Array:
    """`attend` over all steps, for arrays whose last two axes are time and features."""
    # Each block draws its own dropout, so with that even the plain formula goes in blocks.
    if (in_plain_mode(q) and not drops) or (q.shape[-2] == 1 and not causal):
        return attend(q, k, v, 0, 0)
    blocks = functools.partial(
        in_blocks, attend, q, k, v, causal=causal, window=window, drops=drops
    )
    return tuning.for_platform(lambda cpu: blocks(cpu=cpu), cpu)


def group_queries(q: Array, shared: int) -> Array:
    """The queries as `(batch, kv heads, group, time, features)`, for so many heads of keys."""
    batch, time, heads, width = q.shape
    return jnp.moveaxis(q.reshape(batch, time, shared, heads // shared, width), 1, -2)


def in_blocks(
    attend: AttendFunction,
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool,
    window: int | None,
    drops: bool,
    cpu: bool,
) -> Array:
    """`attend`, for arrays whose last two axes are time and features.

    Keys that no query of a block can see are left out. Large scores are not kept for the gradient.
    """
    time, count, lanes = q.shape[-2], k.shape[-2], math.prod(q.shape[:-2])
    length, most = tuning.attention_blocks(
        lanes, time, count, causal=causal, cpu=cpu or drops, drops=drops
    )
    # Each block draws its own dropout, so the blocks are the same on every back end. An accelerator
    # then takes as many at once as would make one of its own.
    at_once = None
    if drops and most and not cpu:
        at_once = (
            tuning.attention_blocks(lanes, time, count, causal=causal, cpu=False)[1] or time
        ) // most or 1
    dtypes = k.dtype, v.dtype
    if most is not None:  # The gradient of the keys and values is then a sum over many blocks.
        k, v = upcast(k), upcast(v)

    def block(reach: int, queries: Array, start: AnyArray) -> Array:
        first = jnp.clip(start + queries.shape[-2] - reach, 0, count - reach) if window else 0
        keys, values = (
            jax.lax.dynamic_slice_in_dim(a, first, reach, -2) if window else a[..., :reach, :]
            for a in (k, v)
        )
        return attend(queries, keys.astype(dtypes[0]), values.astype(dtypes[1]), start, first)

    def part(start: int) -> Array:
        queries = q[..., start : start + length, :]
        steps = queries.shape[-2]
        size = min(most or steps, steps)
        reach = min(count, start + steps, size + (window or count) - 1) if causal else count
        if most is None:
            return block(reach, queries, start)
        gaps = [*[(0, 0)] * (q.ndim - 2), (0, -steps % size), (0, 0)]
        stacked = jnp.pad(queries, gaps).reshape(*q.shape[:-2], -1, size, q.shape[-1])
        reach = min(count, reach + -steps % size)
        each = jax.checkpoint(lambda inputs: block(reach, *inputs), prevent_cse=steps <= size)
        y = jax.lax.map(
            each,
            (jnp.moveaxis(stacked, -3, 0), jnp.arange(start, start + steps, size)),
            batch_size=at_once and min(at_once, stacked.shape[-3]),
        )
        return jnp.moveaxis(y, 0, -3).reshape(*q.shape[:-2], -1, v.shape[-1])[..., :steps, :]

    return jnp.concatenate([part(start) for start in range(0, time, length)], axis=-2)
