"""Validates and converts the inputs `x` or the targets `y` that a user passes.

Either may be an array-like, a `Padded` (a batch of sequences with their lengths), or a pytree of
those, such as a dict, a tuple, a named tuple or a registered dataclass. A list, or a nested tuple
of numbers, is one array.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import value_checks
from jaxnn._core.arrays import as_numpy_or_jax, is_array_type
from jaxnn._core.containers import is_input_tree, is_tree
from jaxnn._core.padded import Padded, is_padded, raise_if_mismatched
from jaxnn._core.types import AnyArray, Inputs

# Converts one array-like. It is called as `convert(name, array_like)`.
Convert = Callable[[str, Any], AnyArray]


_USUAL_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "int32", "int64")))


def as_inputs(name: str, value: Any, convert: Convert = as_numpy_or_jax) -> Inputs:
    """Converts each array-like in `value`, and validates the lengths of each `Padded`.

    Args:
        name: The name of `value` in error messages, such as "x".
        value: An array-like, a `Padded`, or a pytree of those. The containers keep their types,
            except that a mapping which JAX does not know becomes a dict.
        convert: Converts one array-like.
    """
    if is_array_type(type(value)) and value.dtype in _USUAL_DTYPES:
        return value
    converted = _convert_node(name, value, convert)
    if is_tree(converted) and not jax.tree.leaves(converted):
        raise ValueError(f"{name} is a {type(value).__name__} with no array in it.")
    return converted


def _convert_node(name: str, value: Any, convert: Convert) -> Inputs:
    if is_padded(value):
        return _convert_padded(name, value, convert)
    if not is_input_tree(value):
        # Some array types are dataclasses too, such as zarr's.
        is_array_like = hasattr(value, "__array__") or hasattr(value, "__len__")
        if dataclasses.is_dataclass(value) and not is_array_like:
            raise TypeError(
                f"{name} is a {type(value).__name__}, which JAX does not know as a pytree. "
                "Decorate its class with @jax.tree_util.register_dataclass."
            )
        return convert(name, value)
    node = dict(value) if jax.tree_util.all_leaves([value]) else value  # An unregistered mapping.
    children, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    converted = [
        None if child is None else _convert_node(name + jax.tree_util.keystr(path), child, convert)
        for path, child in children
    ]
    return jax.tree.unflatten(treedef, converted)


def _convert_padded(name: str, value: Padded, convert: Convert) -> Padded:
    array = convert(name, raise_if_mismatched(value).values)
    lengths = as_numpy_or_jax(f"{name}.lengths", value.lengths)
    if array.ndim < 2 or lengths.shape != array.shape[:1]:
        raise ValueError(
            f"{name} needs values of shape (batch, time, ...) and lengths of shape (batch,), "
            f"but has {array.shape} and {lengths.shape}."
        )
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name}.lengths must be integers, but their dtype is {lengths.dtype}.")
    value_checks.check_values(f"{name}.lengths", lengths, value_checks.length_rule(array.shape[1]))
    return Padded(array, lengths.astype(jnp.int32))


def named_arrays(name: str, tree: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Yields each array or `Padded` in `tree` with a name for error messages, such as `x['a']`."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_padded):
        yield name + jax.tree_util.keystr(path), leaf
