"""Validates and converts the inputs `x` or the targets `y` that a user passes.

Either may be an array-like, a `Padded` (a batch of sequences with their lengths), or a nested dict
of those.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxnn._core import value_checks
from jaxnn._core.arrays import as_numpy_or_jax
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Inputs


def as_inputs(
    name: str, value: object, convert: Callable[[str, Any], AnyArray] = as_numpy_or_jax
) -> Inputs:
    """Converts each array-like in `value`, and validates the lengths of each `Padded`.

    Args:
        name: The name of `value` in error messages, such as "x".
        value: An array-like, a `Padded`, or a nested dict of those.
        convert: Converts one array-like. It is called as `convert(name, array_like)`.
    """
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} is a dict with no array in it.")
        return {key: as_inputs(f"{name}[{key!r}]", entry, convert) for key, entry in value.items()}
    if not isinstance(value, Padded):
        return convert(name, value)
    array = convert(name, value.values)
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
    if isinstance(tree, dict):
        for key, entry in tree.items():
            yield from named_arrays(f"{name}[{key!r}]", entry)
    elif tree is not None:
        yield name, tree
