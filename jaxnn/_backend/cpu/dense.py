"""Forms of a dense layer's `x @ weight + bias` that XLA runs faster on CPU than the obvious one.

Plain mode is the user's switch, `jaxnn.plain()`, that turns such optimizations off.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jaxnn._backend import devices
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array


def matmul(x: Array, weight: Array) -> Array:
    """Computes `x @ weight` with the leading axes of `x` flattened into one.

    That saves a transposed copy of `x` in the backward pass.
    """
    if x.ndim <= 2 or in_plain_mode(x) or devices.has_explicit_sharding(x):
        return x @ weight
    return (jax.lax.collapse(x, 0, -1) @ weight).reshape(*x.shape[:-1], weight.shape[1])


def matmul_transposed(x: Array, table: Array) -> Array:
    """Computes `x @ table.T`, as for the logits of a tied embedding table.

    If `x` has only a few rows, XLA's CPU kernel is twice as fast with the table on the left.
    """
    num_vectors = math.prod(x.shape[:-1])
    if (
        in_plain_mode(x)
        or devices.has_explicit_sharding(x)
        or not 0 < num_vectors <= cpu_rules.MAX_VECTORS_FOR_TABLE_FIRST
    ):
        return matmul(x, table.T)
    barrier = jax.lax.optimization_barrier  # Without it, XLA would swap the operands back.
    y = barrier(table @ barrier(x.reshape(num_vectors, -1).T))
    return y.T.reshape(*x.shape[:-1], len(table))


def feature_major(x: Array, weight: Array, bias: Array | None) -> Array:
    """Applies a dense layer to transposed inputs `(in, batch)`, giving outputs `(out, batch)`."""
    if bias is not None and cpu_rules.should_put_bias_in_matmul(*weight.shape):
        # The bias becomes the weight of an extra input that is always 1.
        return jnp.concatenate([weight, bias[None]]).T @ jnp.concatenate([x, jnp.ones_like(x[:1])])
    return weight.T @ x if bias is None else weight.T @ x + bias[:, None]


def unrolled(x: Array, weight: Array, bias: Array | None) -> Array:
    """Applies a dense layer to `(batch, in)`, without a matmul if there are very few features."""
    # In a 16-bit dtype each partial sum would be rounded, which a matmul does not do.
    if len(weight) <= cpu_rules.MAX_UNROLLED_INPUTS and x.dtype.itemsize >= 4:
        terms = (x[:, i : i + 1] * weight[i : i + 1] for i in range(len(weight)))
        y = functools.reduce(jnp.add, terms)
    else:
        y = x @ weight
    return y if bias is None else y + bias[None]
