"""Adds up metric sums from piece to piece on the host, where 64 bits are always to be had."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core.arrays import is_float, is_traced, narrow
from jaxnn._core.sums import is_spread
from jaxnn._core.types import Leaf, Results
from jaxnn._core.weights import in_users_units
from jaxnn._engine.task import MetricSums, Task


class Total(NamedTuple):
    """Sums over rows whose weights were divided by `2**exponent`."""

    sums: MetricSums
    exponent: Leaf = 0


def add(total: Total | None, part: Total | None) -> Total | None:
    """`total + part`, where None is the empty total."""
    if part is None:
        return total
    part = Total(jax.tree.map(_wide, part.sums), part.exponent)
    if total is None:
        return part
    exponent = total.exponent
    if exponent != part.exponent:  # The larger weights set the scale, if there are any.
        with_weight = [side for side in (total, part) if side.sums["loss"]["loss"].weight.any()]
        exponent = max(side.exponent for side in with_weight or (total, part))
    sums = jax.tree.map(_add, _at(total, exponent), _at(part, exponent), is_leaf=is_spread)
    return Total(sums, exponent)


def for_device(total: Total | None) -> MetricSums:
    assert total is not None
    return jax.tree.map(
        lambda leaf: narrow(leaf if is_traced(leaf) else np.asarray(leaf)), total.sums
    )


def as_reported(task: Task, results: Results, exponent: Leaf) -> Results:
    """The metrics in the order that was asked for, with counts at the user's scale of weights."""
    results = {name: results[name] for name in task.in_order(results)}
    if any(metric.name == "confusion_matrix" for metric in task.named_metrics):
        cells = in_users_units(results["confusion_matrix"], exponent)
        results["confusion_matrix"] = jnp.asarray(cells)
    return results


def _at(total: Total, exponent: int) -> MetricSums:
    if total.exponent == exponent:
        return total.sums
    factor = 2.0 ** np.clip(total.exponent - exponent, -100, 100)  # A bad row must stay counted.
    return jax.tree.map(lambda leaf: leaf * factor, total.sums, is_leaf=is_spread)


def _wide(leaf: Leaf) -> Leaf:
    if is_traced(leaf):
        return leaf
    return devices.to_host(leaf).astype(np.float64 if is_float(leaf) else np.int64)


def _add(total: Leaf, part: Leaf) -> Leaf:
    before, after = (np.shape(jax.tree.leaves(side)[0]) for side in (total, part))
    if before != after:
        raise ValueError(f"statistics must keep one shape, but it went from {before} to {after}.")
    with np.errstate(invalid="ignore"):
        return total + part
