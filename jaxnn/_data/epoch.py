"""Defines `batches`, which cuts a data set into one epoch of batches for the user's own loop."""

from __future__ import annotations

import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import call_with_auto_axes
from jaxnn._core.types import AnyArray, Array, Inputs
from jaxnn._data.batches import require_full_batch
from jaxnn._data.rows import as_rows, require_nonempty
from jaxnn._data.splits import permutation
from jaxnn._model.boundary import api_boundary

# Small batches are gathered together, up to this many elements, which still fit in a CPU's cache.
_BLOCK_ELEMENTS = 2**16


@api_boundary
def batches(
    x: Inputs,
    y: Inputs = None,
    *,
    batch_size: int | np.integer,
    key: Array | None = None,
    drop_last: bool = False,
) -> Iterator[tuple[Inputs, Inputs]]:
    """Cuts a data set into one epoch of `(x, y)` batches, for a training loop of your own.

    Call it again for each epoch. To shuffle differently each time, pass a new key such as
    `jax.random.fold_in(key, epoch)`. `fit_batches` accepts a function of the epoch that makes this
    call.

    Args:
        x: Inputs of shape `(rows, ...)`: an array, a DataFrame, a `Padded` batch of sequences, or a
            pytree of them. A memory-mapped, h5py or zarr array is read a few batches at a time.
        y: Labels or targets of shape `(rows, ...)`, in the same forms. If `y` is None, each batch
            is still a pair, `(x, None)`.
        batch_size: The number of rows in a batch. The last batch has the remaining rows.
        key: A random key that shuffles the rows. None keeps their order.
        drop_last: Whether to leave out a short last batch, for which `jit` would compile again.

    Returns:
        An iterator of pairs `(x, y)` of shape `(batch_size, ...)`, with the pytree structure and
        dtypes of the arguments. A JAX array gives JAX arrays, and other data gives NumPy arrays.

    >>> import jaxnn
    >>> x, y = np.zeros((5, 2)), np.arange(5)
    >>> for x_batch, y_batch in jaxnn.batches(x, y, batch_size=2):
    ...     print(x_batch.shape, y_batch)
    (2, 2) [0 1]
    (2, 2) [2 3]
    (1, 2) [4]
    """
    rows, size = require_nonempty(as_rows(x, y)), checks.integer("batch_size", batch_size)
    order = np.arange(rows.size) if key is None else permutation(key, rows.size)
    if checks.flag("drop_last", drop_last):
        require_full_batch(rows.size, size)
        order = order[: rows.size // size * size]
    arrays, structure = jax.tree.flatten((rows.x, rows.y))
    cut_arrays = zip(*(_cut(array, order, size) for array in arrays), strict=True)
    return (jax.tree.unflatten(structure, batch) for batch in cut_arrays)


def _cut(array: AnyArray, order: np.ndarray, size: int) -> Iterator[AnyArray]:
    """Yields the rows `order` of one array, `size` rows at a time."""
    if isinstance(array, jax.Array):
        for start in range(0, len(order), size):
            yield _gather_on_device(array, order[start : start + size])
        return
    block_rows = size * max(1, _BLOCK_ELEMENTS // max(1, size * math.prod(array.shape[1:])))
    # `take` is faster than indexing, but for any other layout it first copies the whole array.
    can_take = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
    native_dtype = array.dtype.newbyteorder("=")  # `jit` rejects the other byte order.
    for start in range(0, len(order), block_rows):
        index = order[start : start + block_rows]
        block = array.take(index, axis=0) if can_take else array[index]
        block = block.astype(native_dtype, copy=False)
        for offset in range(0, len(index), size):
            yield block[offset : offset + size]


@jax.jit  # Outside `jit`, indexing a JAX array dispatches several operations for each batch.
def _gather_on_device(array: Array, index: Array) -> Array:
    return call_with_auto_axes(lambda array, index: array[index], array, index)
