"""Turns what users pass into arrays without changing what it means."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxnn._core.types import AnyArray, Array, ArrayLike, NumpyOrJaxArray, PyTree

_NUMBERS = (jnp.floating, jnp.integer, jnp.bool_)


def is_traced(tree: PyTree) -> bool:
    """Whether a transformation such as `jit` hides any value in `tree`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(value: object) -> bool:
    """Whether this process can look at all of `value` now."""
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return getattr(value, "is_fully_addressable", True)


def is_key(leaf: AnyArray) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_bits(leaf: AnyArray) -> AnyArray:
    """A random key as the integers that it holds, and any other array as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def is_float(value: AnyArray) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def is_low_precision(value: AnyArray) -> bool:
    """Whether `value` holds floats of under 32 bits."""
    return hasattr(value, "dtype") and is_float(value) and value.dtype.itemsize < 4


def reject_masked_array(name: str, value: object) -> None:
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, and its mask would be ignored. Fill it, and give the "
            "masked rows weight 0."
        )


def as_numpy_or_jax(name: str, value: ArrayLike) -> NumpyOrJaxArray:
    """Views `value` as an array. Host data stays on the host, in its own precision."""
    if isinstance(value, jax.Array):
        data: NumpyOrJaxArray = value
    elif isinstance(value, list | tuple) and value and is_traced(value[0]):
        data = jnp.asarray(value)
    else:
        reject_masked_array(name, value)
        try:
            data = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            data = jnp.asarray(value)
        except (TypeError, RuntimeError) as error:
            if not hasattr(value, "detach"):
                raise
            raise TypeError(
                f"NumPy cannot read the tensor {name} ({error}). Pass {name}.detach().cpu(), and "
                "for bfloat16 add .float()."
            ) from error
    if data.dtype.kind not in "fiub" and not any(jnp.issubdtype(data.dtype, t) for t in _NUMBERS):
        raise TypeError(f"{name} must hold real numbers, but its dtype is {data.dtype}.")
    return data


def to_jax_dtype(data: NumpyOrJaxArray) -> NumpyOrJaxArray:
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
    return jnp.asarray(to_jax_dtype(as_numpy_or_jax(name, value)))


def common_float_dtype(*arrays: AnyArray) -> np.dtype:
    """The float type that `arrays` promote to, even under strict dtype promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(array.dtype for array in arrays), float)


def accumulation_dtype(*arrays: AnyArray) -> np.dtype:
    """The type to compute losses and sums in: float32 at least."""
    dtype = common_float_dtype(*arrays)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def upcast(array: NumpyOrJaxArray) -> Array:
    if isinstance(array, jax.Array) and array.dtype == np.float32 and not array.weak_type:
        return array  # Most arrays are so, and converting one takes long in a trace.
    return jnp.asarray(array).astype(accumulation_dtype(array))


def upcast_tree(tree: PyTree) -> PyTree:
    """`tree` with float32 in the place of any narrower floats."""
    return jax.tree.map(lambda leaf: upcast(leaf) if is_low_precision(leaf) else leaf, tree)


def append_axes(array: AnyArray, ndim: int) -> AnyArray:
    """Appends axes of length 1, so that `array` broadcasts against the leading axes."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def nan_where(value: Array, bad: Array) -> Array:
    """Makes `value` NaN where `bad`."""
    # The product makes the gradient NaN too. The sum keeps XLA from losing the NaN when `value` is
    # a converted boolean. Ending in a select keeps a loss in one fused loop on CPU, apart from the
    # sum over rows, which nearly doubles the speed of `evaluate` on 2-64-3.
    nan = jnp.where(bad, jnp.nan, 0.0).astype(value.dtype)
    return jnp.where(bad, (value + nan) * nan, value)


def abstract_like(tree: PyTree) -> PyTree:
    """The shapes and dtypes that `tree` will have under `jit`."""

    def struct(leaf: AnyArray) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
        if isinstance(dtype, np.dtype):
            dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
        return jax.ShapeDtypeStruct(np.shape(leaf), dtype)

    return jax.tree.map(struct, tree)


def abstract_with_rows(tree: PyTree, rows: int) -> PyTree:
    """The shapes and dtypes of `tree`, with another number of rows."""
    return jax.tree.map(lambda a: a.update(shape=(rows, *a.shape[1:])), abstract_like(tree))


def cast_floats(tree: PyTree, dtype: jax.typing.DTypeLike) -> PyTree:
    def cast(leaf: AnyArray) -> AnyArray:
        return leaf.astype(dtype) if hasattr(leaf, "dtype") and is_float(leaf) else leaf

    return jax.tree.map(cast, tree)


def match_dtypes(tree: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a.dtype == b.dtype else a.astype(b.dtype), tree, other)


def cast_like(new: PyTree, old: PyTree) -> PyTree:
    """The leaves of `new`, with the dtypes and in the containers of `old`, which may be tuples."""

    def cast(a: AnyArray, b: AnyArray) -> AnyArray:
        is_alike = isinstance(a, jax.Array) and jax.typeof(a) == jax.typeof(b)
        return a if is_alike or is_key(b) else jnp.asarray(a).astype(jnp.asarray(b).dtype)

    leaves = jax.tree.leaves(new)
    return jax.tree.map(cast, jax.tree.unflatten(jax.tree.structure(old), leaves), old)


def total_size(tree: PyTree) -> int:
    """The number of elements in all the arrays."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def total_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def broadcast_add(a: Array, b: Array) -> Array:
    """`a + b`, where `b` is broadcast. Its gradient is then a sum, which is made in float32."""
    return (upcast(a) + jnp.broadcast_to(upcast(b), a.shape)).astype(common_float_dtype(a, b))


def tree_where(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def has_same_leaves(new: PyTree, old: PyTree) -> bool:
    """Whether `new` holds the very arrays of `old`."""
    return list(map(id, jax.tree.leaves(new))) == list(map(id, jax.tree.leaves(old)))


def call_with_auto_axes(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function`, leaving Explicit axes to the compiler. Each device gets the whole result.

    JAX refuses to slice, sort or scatter along rows that are split over an Explicit axis.
    """
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.core.Tracer) and any((split := jax.typeof(leaf).sharding).spec):
            whole = NamedSharding(split.mesh, PartitionSpec())
            return jax.sharding.auto_axes(function, out_sharding=whole)(*arguments)
    return function(*arguments)
