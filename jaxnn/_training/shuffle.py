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


def shuffled(key: Array, positions: Array, rows: int) -> Array:
    """The rows at `positions` in the permutation of `range(rows)` that `key` stands for."""
    size = jnp.uint32(rows)

    def one_round(index: Array, bits: Array) -> tuple[Array, None]:
        # Rows pair up around a pivot, and both members of a pair toss the same coin.
        pivot = bits[0] % size
        partner = jnp.where(index <= pivot, pivot, pivot + size) - index
        return jnp.where(coin(jnp.maximum(index, partner) ^ bits[1]), partner, index), None

    bits = jax.random.bits(key, (_ROUNDS, 2), jnp.uint32)
    return jax.lax.scan(one_round, positions.astype(jnp.uint32), bits)[0].astype(jnp.int32)
