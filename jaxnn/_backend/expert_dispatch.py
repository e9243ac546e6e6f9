"""Runs each token of a mixture of experts through only the experts that the router chose for it.

`lax.ragged_dot` would compute every expert for every token. Instead, the assignments (pairs of a
token and one of its chosen experts) are sorted by expert, and cut into blocks of equal size that
each belong to one expert. Whatever the router chooses, at most one block per expert is not full.
So the shapes are static, no token is dropped, and the cost is little more than that of one expert
per assignment.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import repetition, tuning
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, Params

# `expert(params, tokens, block_index)` applies one expert to one block of tokens.
ExpertFunction = Callable[[Params, Array, Array], Array]


def dispatch_to_experts(
    expert: ExpertFunction,
    params: Params,
    tokens: Array,
    chosen: Array,
    num_experts: int,
    cpu: bool | None,
) -> Array:
    """Returns the outputs of each token's chosen experts, with shape `(tokens, k, ...)`.

    Args:
        expert: Applies one expert to a block of tokens.
        params: The params of all experts, stacked along the first axis.
        tokens: Inputs of shape `(tokens, ...)`.
        chosen: Expert indices of shape `(tokens, k)`. The index `num_experts` means "no expert".
            The output at such a position is a copy of some other output, to be ignored.
        num_experts: The number of experts.
        cpu: Whether the code is for a CPU, or None to decide that when it is lowered.
    """

    flat_tokens = jax.lax.collapse(tokens, 1)

    def run(cpu: bool) -> Array:
        # Plain mode (`jaxnn.plain()`) turns optimizations off, so each assignment runs by itself.
        block_size = 1 if in_plain_mode(tokens) else _block_size(chosen.size, num_experts, cpu=cpu)
        block_experts, block_assignments, slots = _make_blocks(
            chosen.ravel(), num_experts, block_size
        )

        def run_block(inputs: tuple[Array, Array, Array]) -> Array:
            block_index, expert_index, assignments = inputs
            # Gathered with more than two axes, the tokens would get a layout that needs a copy.
            block_tokens = flat_tokens.at[assignments // chosen.shape[1]].get(
                mode="promise_in_bounds"
            )
            block_tokens = block_tokens.reshape(block_size, *tokens.shape[1:])
            # Unlike that of a slice, the gradient of a gather is added to the total in place.
            expert_params = jax.tree.map(
                lambda a: jnp.take(a, expert_index[None], axis=0, mode="clip")[0], params
            )
            return expert(expert_params, block_tokens, block_index)

        # Without this, the backward pass would save a copy of the weights for every block.
        run_block = jax.checkpoint(run_block, prevent_cse=False, policy=repetition.is_matmul)
        block_indices = jnp.arange(block_experts.size)
        blocks = block_indices, block_experts, block_assignments
        # An accelerator needs several blocks at once to be busy.
        blocks_at_once = None if cpu or block_size == 1 else num_experts
        outputs = jax.lax.map(run_block, blocks, batch_size=blocks_at_once)
        return jax.lax.collapse(outputs, 0, 2)[slots.reshape(chosen.shape)]

    return tuning.for_platform(run, True if in_plain_mode(tokens) else cpu)


def _block_size(num_assignments: int, num_experts: int, *, cpu: bool) -> int:
    """Returns a block size for which padding the blocks adds at most a quarter to the work.

    A CPU accepts more padding, because with larger blocks it reads the weights fewer times.
    """
    per_expert = num_assignments // num_experts
    min_size = min(per_expert, math.isqrt(16 * per_expert)) if cpu else 1
    return max(1, per_expert // 4, min_size)


def _make_blocks(chosen: Array, num_experts: int, block_size: int) -> tuple[Array, Array, Array]:
    """Arranges assignments in blocks of `block_size` slots, with one expert per block.

    `chosen` has the expert index of each assignment, with shape `(assignments,)`.

    Returns:
        The expert of each block, of shape `(blocks,)`; the assignment in each slot, of shape
        `(blocks, block_size)`; and the flat slot index of each assignment, of shape
        `(assignments,)`.
    """
    if block_size == 1:  # There is nothing to sort.
        has_expert = chosen < num_experts
        assignments = jnp.where(has_expert, jnp.arange(chosen.size), has_expert.argmax())
        return chosen[assignments], assignments[:, None], jnp.arange(chosen.size)

    # After sorting, expert `e` has the assignments `order[starts[e] : ends[e]]`.
    order = _stable_argsort(chosen, num_experts + 1)
    ends = jnp.searchsorted(chosen[order], jnp.arange(num_experts), "right", method="scan_unrolled")
    starts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    block_counts = -(-(ends - starts) // block_size)
    first_blocks = jnp.cumsum(block_counts) - block_counts

    # Unused blocks and slots repeat the last real assignment, which is safe input for its expert.
    max_blocks = (chosen.size + num_experts * (block_size - 1)) // block_size
    blocks = jnp.arange(max_blocks).clip(max=block_counts.sum() - 1)
    is_past_expert = blocks[:, None] >= (first_blocks + block_counts)[None]
    experts = is_past_expert.sum(axis=1).clip(max=num_experts - 1)
    block_starts = starts[experts] + (blocks - first_blocks[experts]) * block_size
    sorted_indices = block_starts[:, None] + jnp.arange(block_size)[None]
    assignments = order[jnp.minimum(sorted_indices, ends[experts, None] - 1).clip(0)]

    # `ranks` inverts `order`: it has each assignment's position after sorting.
    ranks = jnp.zeros_like(order).at[order].set(jnp.arange(chosen.size, dtype=order.dtype))
    clipped = chosen.clip(max=num_experts - 1)
    slots = jnp.where(
        chosen < num_experts, first_blocks[clipped] * block_size + ranks - starts[clipped], 0
    )
    return experts, assignments, slots


def _stable_argsort(values: Array, bound: int) -> Array:
    """Computes `jnp.argsort` for integers below `bound`.

    Each value and its index are packed into one integer, because a CPU sorts one array four times
    as fast as a pair of arrays.
    """
    if bound * values.size >= 2**31:
        return jnp.argsort(values)
    packed = values * values.size + jnp.arange(values.size, dtype=values.dtype)
    return jax.lax.sort(packed, is_stable=False) % values.size
