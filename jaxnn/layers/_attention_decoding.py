"""Attention over a sequence that arrives a few time steps at a time, as in text generation.

This file implements `Attention.advance`. The carry, which is what a layer keeps between calls of
`advance`, is a key-value cache. Self-attention adds the new keys and values to the cache on every
call. Cross-attention computes the keys and values of the memory (the sequence that it attends to)
only once.
"""

from collections.abc import Callable

import jax

from jaxnn._backend import attention as backend
from jaxnn._core.types import Array
from jaxnn._model.advancing import compute_once_per_sequence
from jaxnn._model.context import Context
from jaxnn.layers._attention_checks import AttentionInputs, AttentionOptions
from jaxnn.layers._attention_formula import (
    compute_scores,
    fuse_if_possible,
    run_in_blocks,
    softmax_and_combine,
    time_positions,
    visible_keys,
)
from jaxnn.layers._kv_cache import KVCache, update_cache
from jaxnn.layers._sequences import check_max_length, lengths_or_full

CacheDict = dict[str, Array]  # The fields of a `KVCache`, which is how the carry stores them.
# Returns the keys and values, given the position of each sequence's first time step, or None for 0.
ProjectKV = Callable[[Array | None], tuple[Array, Array]]


def attend_with_cache(
    q: Array,
    project_kv: ProjectKV,
    carry: CacheDict | None,
    start: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
    context: Context,
) -> tuple[Array, CacheDict]:
    """Computes attention for the next time steps of each sequence.

    Args:
        q: The new queries, of shape `(batch, time, heads, head_features)`.
        project_kv: Computes the keys and values of `inputs.memory`, the sequence attended to.
        carry: The cache from the previous call, or None on the first call.
        start: The number of earlier time steps in each sequence, of shape `(batch,)`.
        inputs: The layer's checked inputs.
        options: The layer's settings.
        context: The layer's context. `context.room` is the maximum total sequence length.

    Returns:
        Outputs of shape `(batch, time, heads * head_features)`, and the next carry.
    """
    attend = _cross_attend if inputs.is_cross else _self_attend
    y, cache = attend(q, project_kv, carry, start, inputs, options, context)
    return y, cache._asdict()


def _cross_attend(
    q: Array,
    project_kv: ProjectKV,
    carry: CacheDict | None,
    start: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
    context: Context,
) -> tuple[Array, KVCache]:
    def project_memory() -> CacheDict:
        return KVCache.from_projections(*project_kv(None))._asdict()

    cache = KVCache(**compute_once_per_sequence(project_memory, carry, context))
    key_positions = time_positions(0, cache.keys)  # 0, 1, 2 and so on.
    attend_block = _make_attend_block(start, key_positions, inputs, options, context)
    # Query heads that share a key and value head are grouped.
    qkv = backend.group_queries(q, cache.keys.shape[1]), cache.keys, cache.values
    return run_in_blocks(attend_block, qkv, options, context, keys_in_order=False), cache


def _self_attend(
    q: Array,
    project_kv: ProjectKV,
    carry: CacheDict | None,
    start: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
    context: Context,
) -> tuple[Array, KVCache]:
    k, v = project_kv(start)
    new = KVCache.from_projections(k, v)
    old = KVCache(**carry) if carry else None
    lengths = lengths_or_full(inputs.query, inputs.query_lengths)
    # `attended` has the keys and values that the new queries see. `cache` is for the next call.
    cache, attended, key_positions = update_cache(
        old, new, start, lengths, options.window, context.room
    )
    # The lengths count only this call's time steps, so they must not mask the cached keys.
    without_lengths = inputs._replace(memory_lengths=None)
    attend_block = _make_attend_block(start, key_positions, without_lengths, options, context)
    qkv = backend.group_queries(q, attended.keys.shape[1]), attended.keys, attended.values

    # Only the first call can use a fused kernel, since all its keys are new and in time order.
    is_first_call = carry is None

    def unfused() -> Array:
        return run_in_blocks(attend_block, qkv, options, context, keys_in_order=is_first_call)

    y = fuse_if_possible(unfused, q, k, v, inputs, options, context) if is_first_call else unfused()

    # A cache that holds a full window can overwrite its oldest entries, so it never overflows.
    # Each `message` follows "a sequence of N steps". Under `jit`, the outputs become NaN instead.
    holds_window = options.window and cache.size >= options.window
    if not holds_window:
        message = f"exceeds room={cache.size}. Start again with a larger room=."
        y = check_max_length(y, start + lengths, cache.size, message)
    if options.max_length:
        message = f"is longer than the model's limit of {options.max_length}."
        y = check_max_length(y, start + lengths, options.max_length, message)
    return y, cache


def _make_attend_block(
    start: Array,
    key_positions: Array,
    inputs: AttentionInputs,
    options: AttentionOptions,
    context: Context,
) -> backend.AttendFunction:
    """Returns the function that computes attention for one block of new queries.

    `key_positions` has the time step held in each cache slot, or a negative number if it is empty.
    """

    def attend_block(
        q: Array, k: Array, v: Array, first_query: Array | int, first_key: Array | int
    ) -> Array:
        query_positions = start[:, None] + time_positions(first_query, q)
        slot_positions = jax.lax.dynamic_slice_in_dim(key_positions, first_key, k.shape[-2], axis=1)
        scores = compute_scores(q, k, query_positions, slot_positions.clip(0), inputs, options)
        visible = visible_keys(query_positions, slot_positions, inputs, options)
        is_filled = slot_positions[:, None, None] >= 0
        visible = is_filled if visible is None else visible & is_filled
        return softmax_and_combine(scores, visible, v, first_query, options, context)

    return attend_block
