"""A hash of a data set."""

import hashlib

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.arrays import narrow
from jaxnn._core.inputs import named
from jaxnn._data import batches
from jaxnn._data.rows import Rows


def data_digest(rows: Rows | None) -> str:
    """A hash of the values as JAX will see them, whatever container or dtype they came in."""
    sha = hashlib.sha256()
    for tree in rows.as_given() if rows else ():
        if isinstance(tree, dict):
            sha.update(repr(sorted(name for name, _ in named("", tree))).encode())
        for array in jax.tree.leaves(tree) or [None]:
            sha.update(repr(None if array is None else array.shape).encode())
            if array is not None:
                host = devices.off_device(array)
                step = batches.piece_rows(Rows(array))
                for start in range(0, len(host), step):
                    sha.update(np.ascontiguousarray(narrow(host[start : start + step]), "<f8").data)
    return sha.hexdigest()
