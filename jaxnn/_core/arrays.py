"""Helpers that inspect, convert and cast arrays and pytrees of arrays.

The conversions never change a value silently. An argument called `name` is the name that error
messages use for the value.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxnn._core.errors import describe, describe_mismatch
from jaxnn._core.types import AnyArray, Array, DataLike, HasShapeAndDtype, NumpyOrJaxArray, PyTree

_REAL_DTYPES = (jnp.floating, jnp.integer, jnp.bool_)
_REAL_SCALARS = (int, float, np.floating, np.integer, np.bool_)


# `jnp.issubdtype` takes a microsecond or two, and every call of a model asks it many times.
_is_subdtype: Callable[[Any, Any], bool] = functools.cache(jnp.issubdtype)


def is_traced(tree: PyTree) -> bool:
    """Returns whether any leaf of `tree` is a tracer, as under `jit` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(value: object) -> bool:
    """Returns whether this process can read all of `value`.

    It cannot read a tracer, a `ShapeDtypeStruct`, or an array with shards in other processes.
    """
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return getattr(value, "is_fully_addressable", True)


# Whether a class is that of a plain NumPy array or of a JAX array. Every call of a model asks this,
# and `isinstance(value, jax.Array)` is slow.
is_array_type: Callable[[type], bool] = functools.cache(
    lambda kind: kind is np.ndarray or issubclass(kind, jax.Array)
)


def is_key(leaf: object) -> bool:
    """Returns whether `leaf` is a typed random key, as `jax.random.key` makes."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def key_bits(leaf: AnyArray) -> AnyArray:
    """Returns the integers inside a random key. Any other array is returned unchanged."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def is_float(value: HasShapeAndDtype) -> bool:
    return _is_subdtype(value.dtype, jnp.floating)


def is_complex(value: HasShapeAndDtype) -> bool:
    return _is_subdtype(value.dtype, jnp.complexfloating)


def is_inexact(value: HasShapeAndDtype) -> bool:
    """Returns whether `value` holds floats or complex numbers, which can have a gradient."""
    return _is_subdtype(value.dtype, jnp.inexact)


def require_real_loss(name: str, value: HasShapeAndDtype) -> None:
    if is_complex(value):
        raise TypeError(
            f"{name} is complex, but only real numbers can be minimized. For a complex error, use "
            "abs(error) ** 2."
        )


def is_low_precision(value: AnyArray) -> bool:
    """Returns whether `value` holds floats of fewer than 32 bits, such as bfloat16."""
    return hasattr(value, "dtype") and is_float(value) and value.dtype.itemsize < 4


def reject_masked_array(name: str, value: object) -> None:
    """Raises for a NumPy masked array, or a list of them, since converting drops the mask."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if isinstance(first, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, and its mask would be ignored. Fill it, and give the "
            "masked rows weight 0."
        )


def as_numpy_or_jax(name: str, value: DataLike) -> NumpyOrJaxArray:
    """Converts `value` to an array of real numbers. Host data stays in NumPy, in its own dtype."""
    if isinstance(value, jax.Array):
        data: NumpyOrJaxArray = value
    elif isinstance(value, list | tuple) and value and is_traced(value[0]):
        data = jnp.asarray(value)
    else:
        reject_masked_array(name, value)
        try:
            data = value if type(value) is np.ndarray else np.asarray(value, _table_dtype(value))
        except jax.errors.TracerArrayConversionError:
            data = jnp.asarray(value)
        except ValueError as error:
            if "inhomogeneous" not in str(error):
                raise
            raise ValueError(
                f"the rows of {name} differ in shape, so they do not form an array. For sequences "
                f"of different lengths, use jaxnn.pad({name})."
            ) from None
        except (TypeError, RuntimeError) as error:
            if not hasattr(value, "detach"):  # The advice below is for PyTorch tensors.
                raise
            raise TypeError(
                f"NumPy cannot read the tensor {name} ({error}). Pass {name}.detach().cpu(), and "
                "for bfloat16 add .float()."
            ) from error
    # NumPy's `kind` is the quick test, but it does not know JAX's extra dtypes, such as bfloat16.
    if data.dtype.kind not in "fiub" and not any(
        jnp.issubdtype(data.dtype, real) for real in _REAL_DTYPES
    ):
        return _objects_as_numbers(name, data)
    return data


def _table_dtype(value: Any) -> np.dtype | None:
    """Returns the common dtype of a DataFrame's columns, or None for anything else.

    Left to itself, pandas turns a table of floats and booleans into Python objects.
    """
    dtypes = list(getattr(value, "dtypes", ())) if hasattr(value, "columns") else []
    is_real = all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes)
    return np.result_type(*set(dtypes)) if dtypes and is_real else None


def _objects_as_numbers(name: str, data: NumpyOrJaxArray) -> np.ndarray:
    """Converts an array of Python numbers. Raises for any other array that is not real."""
    problem = f"{name} must hold real numbers, but its dtype is {data.dtype}"
    if data.dtype.kind not in "OUST" or not data.size:
        raise TypeError(f"{problem}.")
    if not data.ndim:
        raise TypeError(describe_mismatch(name, "an array of real numbers", data.item()))
    for item in np.ravel(data):
        if isinstance(item, str | bytes):
            raise TypeError(
                f"{problem}: it has the text {item[:20]!r}. Encode text as numbers first. For "
                f"class names, use classes, {name} = np.unique({name}, return_inverse=True), and "
                "np.searchsorted(classes, names) for further data. For a table, use "
                "jaxnn.read_table."
            )
        if not isinstance(item, _REAL_SCALARS):
            raise TypeError(f"{problem}: it has {describe(item)}.")
    numbers = np.array(data.tolist()).reshape(data.shape)
    if numbers.dtype == object:  # Integers that do not fit in 64 bits.
        raise TypeError(f"{problem}.")
    return numbers


def needs_cast(data: AnyArray) -> bool:
    """Returns whether host data needs `to_jax_dtype`, or to be read from a file, before `jit`."""
    if isinstance(data, np.ndarray):
        return data.itemsize >= 8 or not data.dtype.isnative
    return not isinstance(data, jax.Array)


def to_jax_dtype(data: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Casts a NumPy array to the dtype that JAX will use for it. A JAX array is left unchanged.

    JAX's cast from int64 to int32 overflows silently, so that 2**32 + 1 becomes the label 1. An
    array with such an integer is cast to float32 instead, so that range checks still reject it.
    """
    if not isinstance(data, np.ndarray) or not needs_cast(data):
        return data
    dtype = jax.dtypes.canonicalize_dtype(data.dtype.newbyteorder("="))
    if dtype == data.dtype:
        return data
    if dtype.kind in "iu":
        narrowed = data.astype(dtype)
        return narrowed if (narrowed == data).all() else data.astype(np.float32)
    with np.errstate(over="ignore"):
        return data.astype(dtype)


def as_array(name: str, value: DataLike) -> Array:
    """Converts `value` to a JAX array of real numbers, without wrapping large integers."""
    return jnp.asarray(to_jax_dtype(as_numpy_or_jax(name, value)))


def common_float_dtype(*arrays: HasShapeAndDtype) -> np.dtype:
    """Returns the float dtype that `arrays` promote to, even under strict dtype promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*(array.dtype for array in arrays), float)


def accumulation_dtype(*arrays: HasShapeAndDtype) -> np.dtype:
    """Returns the dtype for losses and sums of `arrays`, which is at least float32."""
    dtype = common_float_dtype(*arrays)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def upcast(array: NumpyOrJaxArray) -> Array:
    """Converts `array` to floats of at least 32 bits."""
    if isinstance(array, jax.Array) and array.dtype == np.float32 and not array.weak_type:
        return array  # This is the usual case, and even a no-op conversion is slow to trace.
    return jnp.asarray(array).astype(accumulation_dtype(array))


def upcast_tree(tree: PyTree) -> PyTree:
    """Casts every float leaf of fewer than 32 bits to float32."""
    return jax.tree.map(lambda leaf: upcast(leaf) if is_low_precision(leaf) else leaf, tree)


def append_axes(array: AnyArray, ndim: int) -> AnyArray:
    """Appends axes of size 1 up to `ndim` axes, so that broadcasting aligns the leading axes."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def nan_where(value: Array, bad: Array) -> Array:
    """Makes both `value` and its gradient NaN where `bad` is true."""
    # `* nan` makes the gradient NaN too.
    # `+ nan` is for a `value` cast from booleans, for which XLA loses the NaN of `value * nan`.
    # Ending in a `where` makes XLA on CPU compute a loss in one loop, apart from the sum over rows,
    # which nearly doubles the speed of `evaluate` for a small MLP.
    nan = jnp.where(bad, jnp.nan, 0.0).astype(value.dtype)
    return jnp.where(bad, (value + nan) * nan, value)


def abstract_like(tree: PyTree) -> PyTree:
    """Replaces each leaf by a `ShapeDtypeStruct` with the shape and dtype that `jit` would see."""

    def to_abstract(leaf: AnyArray) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
        if isinstance(dtype, np.dtype):
            dtype = jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))
        return jax.ShapeDtypeStruct(np.shape(leaf), dtype)

    return jax.tree.map(to_abstract, tree)


def abstract_with_rows(tree: PyTree, rows: int) -> PyTree:
    """Returns `abstract_like(tree)` with the size of each first axis changed to `rows`."""
    return jax.tree.map(lambda a: a.update(shape=(rows, *a.shape[1:])), abstract_like(tree))


def cast_floats(tree: PyTree, dtype: jax.typing.DTypeLike) -> PyTree:
    """Casts the float arrays of `tree` to `dtype`, and leaves the other leaves unchanged."""

    def cast(leaf: AnyArray) -> AnyArray:
        return leaf.astype(dtype) if hasattr(leaf, "dtype") and is_float(leaf) else leaf

    return jax.tree.map(cast, tree)


def match_dtypes(tree: PyTree, other: PyTree) -> PyTree:
    """Casts each leaf of `tree` to the dtype of the corresponding leaf of `other`."""
    return jax.tree.map(lambda a, b: a if a.dtype == b.dtype else a.astype(b.dtype), tree, other)


def match_dtypes_and_structure(new: PyTree, old: PyTree) -> PyTree:
    """Returns the leaves of `new` with both the dtypes and the tree structure of `old`.

    The containers may differ: `old` may have a tuple where `new` has a list.
    """

    def cast(leaf: AnyArray, like: AnyArray) -> AnyArray:
        has_same_type = isinstance(leaf, jax.Array) and jax.typeof(leaf) == jax.typeof(like)
        if has_same_type or is_key(like):
            return leaf
        return jnp.asarray(leaf).astype(jnp.asarray(like).dtype)

    leaves = jax.tree.leaves(new)
    return jax.tree.map(cast, jax.tree.unflatten(jax.tree.structure(old), leaves), old)


def total_size(tree: PyTree) -> int:
    """Returns the number of elements in all the arrays of `tree`."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def total_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def broadcast_add(a: Array, b: Array) -> Array:
    """Computes `a + b` in at least float32, where `b` is broadcast to the shape of `a`.

    The gradient of `b` is a sum over the broadcast axes, which needs float32: in bfloat16, a sum of
    ones stops growing at 256. The result is cast back to the float dtype of the inputs.
    """
    return (upcast(a) + jnp.broadcast_to(upcast(b), a.shape)).astype(common_float_dtype(a, b))


def tree_where(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    """Selects the leaves of `new` if `condition` is true, and the leaves of `old` otherwise."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def has_same_leaves(new: PyTree, old: PyTree) -> bool:
    """Returns whether the two trees hold the same array objects, compared by identity."""
    return list(map(id, jax.tree.leaves(new))) == list(map(id, jax.tree.leaves(old)))


def call_with_auto_axes(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function`, letting the compiler choose shardings, and replicates the result.

    JAX raises when code slices, sorts or scatters along an array axis that is sharded over a mesh
    axis of type `Explicit`. This call treats such mesh axes as `Auto`. If no argument is sharded
    in that way, `function` is called directly.
    """
    for leaf in jax.tree.leaves(arguments):
        if not isinstance(leaf, jax.core.Tracer):
            continue
        sharding = jax.typeof(leaf).sharding
        if any(sharding.spec):
            replicated = NamedSharding(sharding.mesh, PartitionSpec())
            return jax.sharding.auto_axes(function, out_sharding=replicated)(*arguments)
    return function(*arguments)
