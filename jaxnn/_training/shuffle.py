"""A random permutation that can be read at any position, with no sort and no table.

`jax.random.permutation` sorts, which on CPU costs more than an epoch of a small network, and needs
memory for every row. This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012).
"""

import jax
import jax.numpy as jnp

from jaxnn._core.types import Array

# Each round halves the chance that a row stays put, or that two rows keep their distance.
_ROUNDS = 24


def coin(values: Array) -> Array:
    """One well-mixed bit of each uint32."""
    values *= jnp.uint32(0x9E3779B1)
    values = (values ^ (values >> 15)) * jnp.uint32(0x85EBCA6B)
    values = (values ^ (values >> 13)) * jnp.uint32(0xC2B2AE35)
    return values >= jnp.uint32(2**31)


def permutation(key: Array) -> Array:
    """A random permutation of any length, as two numbers for each round."""
    return jax.random.bits(key, (_ROUNDS, 2), jnp.uint32)


def shuffled(permutations: Array, positions: Array, rows: int) -> Array:
    """For each of a stack of permutations of `range(rows)`, its rows at a vector of positions."""
    size = jnp.uint32(rows)

    def one_round(index: Array, numbers: tuple[Array, Array]) -> tuple[Array, None]:
        # Rows pair up around a pivot, and both members of a pair toss the same coin.
        pivot, salt = (array[:, None] for array in numbers)
        partner = jnp.where(index <= pivot, pivot, pivot + size) - index
        return jnp.where(coin(jnp.maximum(index, partner) ^ salt), partner, index), None

    pivots, salts = permutations.T
    index, _ = jax.lax.scan(one_round, positions.astype(jnp.uint32), (pivots % size, salts))
    return index.astype(jnp.int32)
