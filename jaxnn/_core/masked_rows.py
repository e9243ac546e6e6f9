"""Keeps masked rows from affecting results or gradients, even if those rows hold NaN.

A row is one example of a batch, and a masked row has sample weight 0. Multiplying by the weight is
not enough, because `0 * nan` is NaN. These functions instead replace a masked row by a copy of an
unmasked row, which is valid input for any model, or block the masked row's gradient.

The argument `keep` is a boolean array that is false for masked rows. Its shape is `(batch,)`, or
`(batch, time)` to mask single time steps.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core.arrays import append_axes, call_with_auto_axes, is_inexact
from jaxnn._core.padded import has_padding
from jaxnn._core.types import AnyArray, Array, HasShapeAndDtype, PyTree


def mask_gradient(keep: Array, tree: PyTree) -> PyTree:
    """Returns the same values, with a gradient of 0 (never NaN) where `keep` is false."""

    def mask_leaf(leaf: Array) -> Array:
        if not isinstance(leaf, jax.core.Tracer) or not is_inexact(leaf):
            return leaf
        has_gradient = append_axes(reduce_mask_to_match(leaf, keep), leaf.ndim)
        return jnp.where(has_gradient, leaf, jax.lax.stop_gradient(leaf))

    return jax.tree.map(mask_leaf, tree)


@jax.jit
def first_unmasked_row(array: Array, keep: Array) -> Array:
    """Returns the first row of `array` where `keep` is true, shaped to broadcast to `array`."""
    # `call_with_auto_axes` allows indexing along an axis that is explicitly sharded.
    return call_with_auto_axes(_take_first_unmasked, array, keep) if keep.size else array


def _take_first_unmasked(array: Array, keep: Array) -> Array:
    index = jnp.unravel_index(keep.argmax(), keep.shape) if keep.ndim else ()
    return jax.lax.stop_gradient(jnp.asarray(array)[index])[(None,) * keep.ndim]


def reduce_mask_to_match(array: HasShapeAndDtype, keep: AnyArray) -> AnyArray:
    """Reduces the last axes of `keep` with `any`, until it matches the leading axes of `array`.

    For example, a mask over time steps becomes a mask over rows if `array` has no time axis.
    """
    while keep.shape != array.shape[: keep.ndim]:
        keep = keep.any(axis=-1)
    return keep


def any_time_step(keep: Array) -> Array:
    """Returns, for each row, whether any of its time steps is unmasked."""
    return keep.any(axis=tuple(range(1, keep.ndim)))


def replace_masked(array: Array, keep: Array, placeholder: Array | None = None) -> Array:
    """Replaces each masked row by `placeholder`, which defaults to the first unmasked row."""
    keep = reduce_mask_to_match(array, keep)
    placeholder = first_unmasked_row(array, keep) if placeholder is None else placeholder
    return jnp.where(append_axes(keep, array.ndim), array, placeholder)


def replace_masked_in_tree(tree: PyTree, keep: Array) -> PyTree:
    """Applies `replace_masked` to each array of `tree`.

    If `tree` holds a `Padded` batch of sequences, only entire rows are replaced, so that the
    values of each sequence still match its length.
    """
    keep = any_time_step(keep) if has_padding(tree) else keep
    return jax.tree.map(lambda array: replace_masked(array, keep), tree)


def replace_invalid_entries(
    array: Array, keep: Array, is_valid: Callable[[Array], Array], placeholder: Array | None = None
) -> Array:
    """Replaces only the elements of masked rows that fail `is_valid`, such as NaN elements.

    This is for code that may need the valid elements of a masked row.
    """
    return jnp.where(is_valid(array), array, replace_masked(array, keep, placeholder))
