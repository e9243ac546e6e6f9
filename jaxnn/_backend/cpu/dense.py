"""`x @ weight + bias` in the layouts that are quickest on CPU."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxnn._backend import devices
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array


def matmul(x: Array, weight: Array) -> Array:
    """`x @ weight` with the leading axes as one, which spares the gradient a transposed copy."""
    if x.ndim <= 2 or in_plain_mode(x) or devices.has_explicit_sharding(x):
        return x @ weight
    return (jax.lax.collapse(x, 0, -1) @ weight).reshape(*x.shape[:-1], weight.shape[1])


def matmul_transposed(x: Array, table: Array) -> Array:
    """`x @ table.T`. For a few vectors, XLA's CPU kernel is twice as fast with the table first."""
    count = math.prod(x.shape[:-1])
    if (
        in_plain_mode(x)
        or devices.has_explicit_sharding(x)
        or not 0 < count <= cpu_rules.FEW_VECTORS
    ):
        return matmul(x, table.T)
    keep = jax.lax.optimization_barrier  # Or XLA would swap the sides back.
    y = keep(table @ keep(x.reshape(count, -1).T))
    return y.T.reshape(*x.shape[:-1], len(table))


def in_halves(x: Array, weight: Array) -> Array:
    """`x @ weight` for one row. XLA gives that to one core, but shares a batch of two products."""
    halves = x.reshape(2, 1, -1) @ weight.reshape(2, -1, weight.shape[1])
    return halves.sum(axis=0)


def _widened(array: Array) -> Array:
    """By its bits, since XLA would convert a whole array of bfloat16 before it took a part."""
    if array.dtype != jnp.uint16:
        return array.astype(jnp.float32)
    return jax.lax.bitcast_convert_type(array.astype(jnp.uint32) << 16, jnp.float32)


def in_folds(x: Array, weight: Array, axis: int) -> Array:
    """Rows `x` times a weight of 16 bits whose `axis` has the inputs, in float32.

    XLA would first write the whole weight in 32 bits. Here one loop converts it as it reads, and
    adds up a few of each output's terms. A product with ones adds up the rest.
    """
    x, folds = x.astype(jnp.float32), cpu_rules.FOLDS
    if weight.dtype == jnp.bfloat16:
        weight = jax.lax.bitcast_convert_type(weight, jnp.uint16)
    ones = jnp.ones(x.shape[1] // folds, x.dtype)
    if axis == 0:
        x, weight = x.reshape(len(x), -1, folds, 1), weight.reshape(1, len(ones), folds, -1)
        terms = (x[:, :, i] * _widened(weight[:, :, i]) for i in range(folds))
        return jnp.stack([ones @ row for row in functools.reduce(jnp.add, terms)])
    x, weight = x.reshape(len(x), 1, folds, -1), weight.reshape(1, len(weight), folds, -1)
    terms = (x[:, :, i] * _widened(weight[:, :, i]) for i in range(folds))
    return functools.reduce(jnp.add, terms) @ ones


def feature_major(x: Array, weight: Array, bias: Array | None) -> Array:
    """For inputs of shape `(in, rows)`, and outputs of shape `(out, rows)`."""
    if bias is not None and cpu_rules.folds_bias(*weight.shape):
        return jnp.concatenate([weight, bias[None]]).T @ jnp.concatenate([x, jnp.ones_like(x[:1])])
    return weight.T @ x if bias is None else weight.T @ x + bias[:, None]


def unrolled(x: Array, weight: Array, bias: Array | None) -> Array:
    # In a narrower type each partial sum would be rounded, which a matmul does not do.
    if len(weight) <= cpu_rules.FEW_INPUTS and x.dtype.itemsize >= 4:
        terms = (x[:, i : i + 1] * weight[i : i + 1] for i in range(len(weight)))
        y = functools.reduce(jnp.add, terms)
    else:
        y = x @ weight
    return y if bias is None else y + bias[None]
