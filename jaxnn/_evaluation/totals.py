"""Adds up statistics from piece to piece on the host, where 64 bits are always to be had."""

from typing import Any

import jax
import numpy as np

from jaxnn import _devices
from jaxnn._arrays import is_float, is_traced
from jaxnn._types import PyTree


def add(total: PyTree, part: PyTree) -> PyTree:
    """`total + part`, where None is the empty total."""
    part = jax.tree.map(_wide, part)
    return part if total is None else jax.tree.map(_add, total, part)


def _wide(leaf: Any) -> Any:
    if is_traced(leaf):
        return leaf
    return _devices.to_host(leaf).astype(np.float64 if is_float(leaf) else np.int64)


def _add(total: Any, part: Any) -> Any:
    if total.shape != part.shape:
        raise ValueError(
            f"statistics must keep one shape, but it went from {total.shape} to {part.shape}."
        )
    with np.errstate(invalid="ignore"):
        return total + part if is_traced((total, part)) else np.asarray(total + part)
