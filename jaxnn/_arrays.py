"""Turns what users pass into arrays without changing what it means."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._types import Array, ArrayLike, Data, PyTree

_NUMBERS = (jnp.floating, jnp.integer, jnp.bool_)


def is_traced(tree: PyTree) -> bool:
    """Whether a transformation such as `jit` hides any value in `tree`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_readable(value: object) -> bool:
    """Whether this process can look at all of `value` now."""
    if isinstance(value, jax.core.Tracer):
        return False
    return getattr(value, "is_fully_addressable", True)


def is_float(value: Data) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def as_data(name: str, value: ArrayLike) -> Data:
    """Views `value` as an array. Host data stays on the host, in its own precision."""
    if isinstance(value, jax.Array):
        data: Data = value
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and JAX would ignore its mask. Use weights.")
    elif isinstance(value, list | tuple) and value and is_traced(value[0]):
        data = jnp.asarray(value)
    else:
        try:
            data = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            data = jnp.asarray(value)
    if data.dtype.kind not in "fiub" and not any(jnp.issubdtype(data.dtype, t) for t in _NUMBERS):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {data.dtype}.")
    return data


def narrow(data: Data) -> Data:
    """Gives host data the dtype that JAX will use.

    JAX wraps an int64 that does not fit 32 bits, so that 2**32 + 1 becomes the label 1. Such
    integers become floats instead, which keep their size.
    """
    if not isinstance(data, np.ndarray):
        return data
    dtype = jax.dtypes.canonicalize_dtype(data.dtype.newbyteorder("="))
    if dtype == data.dtype:
        return data
    if dtype.kind in "iu" and data.size:
        limits = np.iinfo(dtype)
        if data.min() < limits.min or data.max() > limits.max:
            dtype = np.dtype(np.float32)
    with np.errstate(over="ignore"):
        return data.astype(dtype)


def as_array(name: str, value: ArrayLike) -> Array:
    return jnp.asarray(narrow(as_data(name, value)))


def common_float(*arrays: Data) -> np.dtype:
    """The float type that `arrays` promote to, even under strict dtype promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(array.dtype for array in arrays), float)


def wide_float(*arrays: Data) -> np.dtype:
    """The type to compute losses and sums in: float32 at least."""
    dtype = common_float(*arrays)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def widen(array: Data) -> Array:
    return jnp.asarray(array).astype(wide_float(array))


def pad_dims(array: Array, ndim: int) -> Array:
    """Appends axes of length 1, so that `array` broadcasts against the leading axes."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def poison(value: Array, bad: Array) -> Array:
    """Makes `value` NaN where `bad`."""
    # The product makes the gradient NaN too. The sum keeps XLA from losing the NaN when `value` is
    # a converted boolean. Ending in a select keeps a loss in one fused loop on CPU, apart from the
    # sum over rows, which nearly doubles the speed of `evaluate` on 2-64-3.
    nan = jnp.where(bad, jnp.nan, 0).astype(value.dtype)
    return jnp.where(bad, (value + nan) * nan, value)
