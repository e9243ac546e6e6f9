"""Adds up the sums behind the loss and metrics across batches, on the host.

NumPy can accumulate in 64 bits even when `jax_enable_x64` is off. Very large or small sample
weights are divided by a power of 2 before they reach the device, so that float32 can sum them. That
power may differ between batches, so each sum carries its exponent.
"""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.arrays import is_float, is_traced, to_jax_dtype
from jaxnn._core.sample_weights import undo_rescaling
from jaxnn._core.sums import ScoredRows, has_own_add
from jaxnn._core.types import Array, MetricValues, NumpyOrJaxArray, PyTree
from jaxnn._engine.task import MetricSums, Task
from jaxnn.metrics._names import Metric


class HostSums(NamedTuple):
    """Loss and metric sums over examples whose sample weights were divided by `2**exponent`."""

    sums: MetricSums  # By metric name. `sums["loss"]` is a dict, with an item per loss term.
    exponent: int = 0


def add(total: HostSums | None, addend: HostSums | None) -> HostSums | None:
    """Returns `total + addend` in 64 bits, where None stands for an empty sum."""
    if addend is None:
        return total
    addend = HostSums(jax.tree.map(_to_host_64bit, addend.sums), addend.exponent)
    if total is None:
        return addend
    exponent = total.exponent
    if exponent != addend.exponent:
        # Use the larger scale, but ignore a side whose weights are all 0.
        with_weight = [side for side in (total, addend) if side.sums["loss"]["loss"].weight.any()]
        exponent = max(side.exponent for side in with_weight or (total, addend))
    sums = jax.tree.map(
        _add_leaves, _rescale(total, exponent), _rescale(addend, exponent), is_leaf=has_own_add
    )
    return HostSums(sums, exponent)


def to_jax_dtypes(total: HostSums | None) -> MetricSums:
    """Casts the 64-bit sums to dtypes that JAX accepts."""
    assert total is not None
    return jax.tree.map(
        lambda leaf: to_jax_dtype(leaf if is_traced(leaf) else np.asarray(leaf)), total.sums
    )


def finalize_results(task: Task, results: MetricValues, exponent: int | Array) -> MetricValues:
    """Orders the results as `task` lists its metrics, and undoes the weights' scaling."""
    results = {name: results[name] for name in task.order_names(results)}
    return undo_weight_scaling(task.named_metrics, results, exponent)


def undo_weight_scaling(
    built_in: Iterable[Metric], results: MetricValues, exponent: int | Array
) -> MetricValues:
    """Corrects the results of sample weights that were divided by `2**exponent`.

    Only the confusion matrix depends on that scaling, because the other results are ratios.
    """
    if not any(metric.name == "confusion_matrix" for metric in built_in):
        return results
    counts = undo_rescaling(results["confusion_matrix"], exponent)
    return results | {"confusion_matrix": jnp.asarray(counts)}


def _rescale(total: HostSums, exponent: int) -> MetricSums:
    """Returns the sums as if the weights had been divided by `2**exponent`."""
    if total.exponent == exponent:
        return total.sums
    # Some sums count invalid examples. Clipping keeps such a count from underflowing to 0.
    factor = 2.0 ** np.clip(total.exponent - exponent, -100, 100)
    return jax.tree.map(lambda leaf: leaf * factor, total.sums, is_leaf=has_own_add)


def _to_host_64bit(leaf: NumpyOrJaxArray) -> NumpyOrJaxArray:
    """Copies an array to the host as float64 or int64. A tracer is returned unchanged."""
    if is_traced(leaf):
        return leaf
    return devices.to_host(leaf).astype(np.float64 if is_float(leaf) else np.int64)


def _add_leaves(total: PyTree, addend: PyTree) -> PyTree:
    """Adds two arrays, or two statistics that have their own `+`."""
    before, after = (np.shape(jax.tree.leaves(side)[0]) for side in (total, addend))
    if before != after and not isinstance(total, ScoredRows):
        raise ValueError(
            "a metric's statistics must keep one shape in all batches, but the shape went from "
            f"{before} to {after}."
        )
    with np.errstate(invalid="ignore"):
        return total + addend
