"""Takes each token through its own expert, at little more than the cost of one expert for all.

`lax.ragged_dot` would compute every expert for every token. So the tokens are sorted by expert,
and cut into blocks of one size that each have one expert. However the tokens choose, at most one
block for each expert is not full, so the shapes are fixed and no token is dropped.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import repetition, tuning
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, Params

Expert = Callable[[Params, Array, Array], Array]  # Of one copy's params, a block, and its number.


def block_size(choices: int, count: int, *, cpu: bool) -> int:
    """Filler adds at most a quarter. A CPU takes more, to read the weights fewer times."""
    each = choices // count
    return max(1, each // 4, min(each, math.isqrt(16 * each)) if cpu else 1)


def dispatch_to_experts(
    expert: Expert, params: Params, tokens: Array, chosen: Array, count: int, cpu: bool | None
) -> Array:
    """For each of the `chosen` experts of each token, its outputs. `count` stands for none.

    `tokens` has shape `(tokens, ...)` and `chosen` has shape `(tokens, k)`. Where no expert is
    chosen, the result is that of some other choice.
    """

    def run(cpu: bool) -> Array:
        size = 1 if in_plain_mode(tokens) else block_size(chosen.size, count, cpu=cpu)
        experts, sources, places = _blocks(chosen.ravel(), count, size)

        def block(inputs: tuple[Array, Array, Array]) -> Array:
            number, which, values = inputs
            # As a gather, whose gradient is added in place.
            own = jax.tree.map(lambda a: jnp.take(a, which[None], axis=0, mode="clip")[0], params)
            return expert(own, values, number)

        # The gradient would otherwise keep a copy of the weights for every block.
        block = jax.checkpoint(block, prevent_cse=False, policy=repetition.is_matmul)
        blocks = jnp.arange(experts.size), experts, tokens[sources // chosen.shape[1]]
        # An accelerator needs several blocks at once to be busy.
        together = None if cpu or size == 1 else count
        outputs = jax.lax.map(block, blocks, batch_size=together)
        return jax.lax.collapse(outputs, 0, 2)[places.reshape(chosen.shape)]

    return tuning.for_platform(run, True if in_plain_mode(tokens) else cpu)


def _blocks(chosen: Array, count: int, size: int) -> tuple[Array, Array, Array]:
    """Each block's expert, the choice in each of its slots, and each choice's slot among all."""
    if size == 1:  # There is nothing to sort.
        is_real = chosen < count
        sources = jnp.where(is_real, jnp.arange(chosen.size), is_real.argmax())
        return chosen[sources], sources[:, None], jnp.arange(chosen.size)
    order = _stable_order(chosen, count + 1)
    ends = jnp.searchsorted(chosen[order], jnp.arange(count), "right", method="scan_unrolled")
    starts = jnp.concatenate([jnp.zeros(1, ends.dtype), ends[:-1]])
    needed = -(-(ends - starts) // size)
    first_block = jnp.cumsum(needed) - needed
    # Spare blocks and slots repeat the last real choice, which is safe input for that expert.
    blocks = jnp.arange((chosen.size + count * (size - 1)) // size).clip(max=needed.sum() - 1)
    experts = (blocks[:, None] >= (first_block + needed)[None]).sum(axis=1).clip(max=count - 1)
    slots = (starts[experts] + (blocks - first_block[experts]) * size)[:, None] + jnp.arange(size)[
        None
    ]
    sources = order[jnp.minimum(slots, ends[experts, None] - 1).clip(0)]
    rank = jnp.zeros_like(order).at[order].set(jnp.arange(chosen.size, dtype=order.dtype))
    own = chosen.clip(max=count - 1)
    places = jnp.where(chosen < count, first_block[own] * size + rank - starts[own], 0)
    return experts, sources, places


def _stable_order(values: Array, bound: int) -> Array:
    """`argsort` of integers below `bound`. A CPU sorts one array four times as fast as two."""
    if bound * values.size >= 2**31:
        return jnp.argsort(values)
    keys = values * values.size + jnp.arange(values.size, dtype=values.dtype)
    return jax.lax.sort(keys, is_stable=False) % values.size
