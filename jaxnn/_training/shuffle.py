"""A random permutation that can be evaluated at any position, without sorting or a lookup table.

`jax.random.permutation` sorts, which on CPU costs more than an epoch of a small network, and needs
memory for every row. This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).
"""

import jax
import jax.numpy as jnp

from jaxnn._core.types import Array

# Each round halves the chance that an index stays in place, or two indices stay equally far apart.
_ROUNDS = 24


def hash_to_bit(values: Array) -> Array:
    """Hashes each uint32 to a pseudorandom boolean."""
    values *= jnp.uint32(0x9E3779B1)
    values = (values ^ (values >> 15)) * jnp.uint32(0x85EBCA6B)
    values = (values ^ (values >> 13)) * jnp.uint32(0xC2B2AE35)
    return values >= jnp.uint32(2**31)


def sample_permutation(key: Array) -> Array:
    """Samples the parameters of a permutation of any length: a pivot and a hash salt per round."""
    return jax.random.bits(key, (_ROUNDS, 2), jnp.uint32)


def apply_permutations(permutations: Array, positions: Array, num_rows: int) -> Array:
    """Evaluates permutations of `range(num_rows)` at the given positions.

    Args:
        permutations: A stack of `n` results of `sample_permutation`.
        positions: The positions to look up in each permutation, of shape `(n, batch)`.
        num_rows: The length of the permutations.

    Returns:
        Row indices of shape `(n, batch)`.
    """
    size = jnp.uint32(num_rows)

    def one_round(index: Array, pivot_and_salt: tuple[Array, Array]) -> tuple[Array, None]:
        # The partner is `(pivot - index) % size`. A random bit per pair says whether the two swap.
        pivot, salt = (array[:, None] for array in pivot_and_salt)
        partner = jnp.where(index <= pivot, pivot, pivot + size) - index
        return jnp.where(hash_to_bit(jnp.maximum(index, partner) ^ salt), partner, index), None

    pivots, salts = permutations.T
    index, _ = jax.lax.scan(one_round, positions.astype(jnp.uint32), (pivots % size, salts))
    return index.astype(jnp.int32)
