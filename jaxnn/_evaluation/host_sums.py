"""Adds up metric sums from piece to piece on the host, where 64 bits are always to be had."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.arrays import is_float, is_traced, to_jax_dtype
from jaxnn._core.sample_weights import undo_rescaling
from jaxnn._core.sums import is_moments
from jaxnn._core.types import AnyArray, MetricValues
from jaxnn._engine.task import MetricSums, Task


class HostSums(NamedTuple):
    """Sums over rows whose weights were divided by `2**exponent`."""

    sums: MetricSums
    exponent: AnyArray = 0


def add(total: HostSums | None, part: HostSums | None) -> HostSums | None:
    """`total + part`, where None is the empty total."""
    if part is None:
        return total
    part = HostSums(jax.tree.map(_wide, part.sums), part.exponent)
    if total is None:
        return part
    exponent = total.exponent
    if exponent != part.exponent:  # The larger weights set the scale, if there are any.
        with_weight = [side for side in (total, part) if side.sums["loss"]["loss"].weight.any()]
        exponent = max(side.exponent for side in with_weight or (total, part))
    sums = jax.tree.map(_add, _at(total, exponent), _at(part, exponent), is_leaf=is_moments)
    return HostSums(sums, exponent)


def for_device(total: HostSums | None) -> MetricSums:
    assert total is not None
    return jax.tree.map(
        lambda leaf: to_jax_dtype(leaf if is_traced(leaf) else np.asarray(leaf)), total.sums
    )


def as_reported(task: Task, results: MetricValues, exponent: AnyArray) -> MetricValues:
    """The metrics in the order that was asked for, with counts at the user's scale of weights."""
    results = {name: results[name] for name in task.in_order(results)}
    if any(metric.name == "confusion_matrix" for metric in task.named_metrics):
        cells = undo_rescaling(results["confusion_matrix"], exponent)
        results["confusion_matrix"] = jnp.asarray(cells)
    return results


def _at(total: HostSums, exponent: int) -> MetricSums:
    if total.exponent == exponent:
        return total.sums
    factor = 2.0 ** np.clip(total.exponent - exponent, -100, 100)  # A bad row must stay counted.
    return jax.tree.map(lambda leaf: leaf * factor, total.sums, is_leaf=is_moments)


def _wide(leaf: AnyArray) -> AnyArray:
    if is_traced(leaf):
        return leaf
    return devices.to_host(leaf).astype(np.float64 if is_float(leaf) else np.int64)


def _add(total: AnyArray, part: AnyArray) -> AnyArray:
    before, after = (np.shape(jax.tree.leaves(side)[0]) for side in (total, part))
    if before != after:
        raise ValueError(f"statistics must keep one shape, but it went from {before} to {after}.")
    with np.errstate(invalid="ignore"):
        return total + part
