"""Tells a container of arrays, such as a dict or a tuple `(x, t)`, from a single array."""

from collections.abc import Mapping, Sequence

import jax

from jaxnn._core.arrays import is_array_type
from jaxnn._core.padded import is_padded


def is_tree(value: object) -> bool:
    """Returns whether `value` is a container of arrays, rather than an array, a `Padded` or None.

    This is for converted inputs and for a model's outputs, in which a list is a container too.
    """
    if value is None or is_array_type(type(value)) or is_padded(value):
        return False
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return False  # A sparse array is a pytree as well, but its leaves do not have its rows.
    return isinstance(value, Mapping) or not jax.tree_util.all_leaves([value])


def is_input_tree(value: object) -> bool:
    """Like `is_tree`, for what a user passes: a list or a tuple of numbers is one array."""
    if isinstance(value, list) or (type(value) is tuple and _holds_only_scalars(value)):
        return False
    return is_tree(value)


def _holds_only_scalars(value: object) -> bool:
    """Returns whether `value` is a number, a label or None, or nested sequences of those."""
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return True
    if isinstance(value, Sequence):
        return all(map(_holds_only_scalars, value))
    return getattr(value, "shape", None) == ()  # `jit` turns each number into such an array.


def reject_tree(name: str, value: object) -> None:
    """Raises if `value` is a container. NumPy would stack a tuple's arrays without a word."""
    if is_input_tree(value):
        keys = f" with keys {list(value)}" if isinstance(value, Mapping) else ""
        raise TypeError(
            f"{name} must be an array or a Padded, but is a {type(value).__name__}{keys}. Pick "
            "one of its arrays, or join them with jnp.concatenate or jnp.stack."
            + (" If these are the params, they come before the inputs." if keys else "")
        )
