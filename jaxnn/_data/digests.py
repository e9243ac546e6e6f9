"""A hash of a data set."""

import hashlib

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.arrays import to_jax_dtype
from jaxnn._core.inputs import named_arrays
from jaxnn._data import batches
from jaxnn._data.rows import Rows


def data_digest(rows: Rows | None) -> str:
    """A hash of the values as JAX will see them, whatever container or dtype they came in."""
    sha = hashlib.sha256()
    for tree in rows.as_given() if rows else ():
        if isinstance(tree, dict):
            sha.update(repr(sorted(name for name, _ in named_arrays("", tree))).encode())
        for array in jax.tree.leaves(tree) or [None]:
            sha.update(repr(None if array is None else array.shape).encode())
            if array is not None:
                host = devices.to_host_if_on_device(array)
                step = batches.piece_rows(Rows(array))
                for start in range(0, len(host), step):
                    sha.update(
                        np.ascontiguousarray(to_jax_dtype(host[start : start + step]), "<f8").data
                    )
    return sha.hexdigest()
