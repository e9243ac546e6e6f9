"""Converts an `x` or a `y`: an array-like, a `Padded`, or a dict of them."""

from collections.abc import Callable, Iterator, Mapping

import jax.numpy as jnp

from jaxnn._core import values
from jaxnn._core.arrays import as_data
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, Leaf, Unchecked


def as_inputs(
    name: str, value: Unchecked, convert: Callable[[str, Unchecked], Leaf] = as_data
) -> Inputs:
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name} is a dict with no array in it.")
        return {key: as_inputs(f"{name}[{key!r}]", entry, convert) for key, entry in value.items()}
    if not isinstance(value, Padded):
        return convert(name, value)
    array, lengths = convert(name, value.values), as_data(f"{name}.lengths", value.lengths)
    if array.ndim < 2 or lengths.shape != array.shape[:1]:
        raise ValueError(
            f"{name} needs values of shape (batch, time, ...) and lengths of shape (batch,), "
            f"but has {array.shape} and {lengths.shape}."
        )
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name}.lengths must be integers, but their dtype is {lengths.dtype}.")
    values.refuse(f"{name}.lengths", lengths, values.length_rule(array.shape[1]))
    return Padded(array, lengths.astype(jnp.int32))


def named(name: str, tree: Inputs) -> Iterator[tuple[str, Inputs]]:
    """Each array or `Padded` of a tree, with its name for a message."""
    if isinstance(tree, dict):
        for key, entry in tree.items():
            yield from named(f"{name}[{key!r}]", entry)
    elif tree is not None:
        yield name, tree
