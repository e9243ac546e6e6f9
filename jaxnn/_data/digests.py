"""Hashes a data set, so that training can tell whether a checkpoint was made with the same data."""

import hashlib

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.arrays import to_jax_dtype
from jaxnn._core.containers import is_tree
from jaxnn._core.inputs import named_arrays
from jaxnn._data import batches
from jaxnn._data.rows import Rows


def data_digest(rows: Rows | None) -> str:
    """Returns a SHA-256 hash of the shapes and values of a data set's inputs, targets and weights.

    Values are hashed after the cast to JAX's dtypes, and always as float64. The same numbers thus
    give the same hash, whether they came in a list, a NumPy array or a JAX array.
    """
    sha = hashlib.sha256()
    for tree in rows.as_tuple() if rows else ():  # The inputs, the targets and the sample weights.
        if is_tree(tree):  # The keys and the nesting count too.
            sha.update(repr(sorted(name for name, _ in named_arrays("", tree))).encode())
        for array in jax.tree.leaves(tree) or [None]:  # An absent field is hashed as "None".
            sha.update(repr(None if array is None else array.shape).encode())
            if array is None:
                continue
            host_array = devices.to_host_if_on_device(array)
            # Hashing a slice at a time bounds the memory that the float64 copies take.
            rows_per_slice = batches.max_piece_rows(Rows(array))
            for start in range(0, len(host_array), rows_per_slice):
                values = to_jax_dtype(host_array[start : start + rows_per_slice])
                sha.update(np.ascontiguousarray(values, "<f8").data)
    return sha.hexdigest()
