"""What a model gets for a batch: its inputs, with stand-ins for dead rows, and its `Context`."""

import jax
import jax.numpy as jnp

from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.arrays import is_float, pad_dims
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs
from jaxnn._data.rows import Rows
from jaxnn._layers.base import Layer
from jaxnn._layers.context import Context


def live_row(rows: Rows) -> Rows | None:
    """One live row, to stand in for the dead ones. None: there are no weights."""
    if rows.weights is None:
        return None
    live = dead_rows.any_step(sums.is_live(rows.weights))
    return padded.cleaned(rows.map(lambda array: dead_rows.first_live(array, live)))


def without_dead_rows(tree: Inputs, weights: Array, donor: Inputs) -> Inputs:
    live = dead_rows.any_step(sums.is_live(weights))
    return jax.tree.map(lambda own, other: dead_rows.replace_dead(own, live, other), tree, donor)


def _without_dead_steps(model: Layer, x: Inputs, live: Array, donor: Rows) -> Inputs:
    """Replaces steps of weight 0, from which a NaN would reach the weights' gradient."""

    def mended(array: Inputs, other: Inputs) -> Inputs:
        if padded.is_padded(array):
            return Padded(mended(array.values, other.values), array.lengths)
        # The last axis holds features, even where each output on it has a weight of its own.
        steps = dead_rows.live_rows(array[..., 0] if array.ndim > 1 else array, live)
        if steps.ndim < 2 or not is_float(array):
            return array
        step = dead_rows.first_live(
            other, dead_rows.live_rows(other[..., 0], sums.is_live(donor.weights))
        )
        kept = pad_dims(steps, array.ndim)
        # Any other model may read a dead step as context for live ones, so a usable one must stay.
        return jnp.where(kept if model._is_stepwise() else kept | jnp.isfinite(array), array, step)

    return jax.tree.map(mended, x, donor.x, is_leaf=padded.is_padded)


def prepare(
    model: Layer, batch: Rows, donor: Rows | None, *, key: Array | None, training: bool
) -> tuple[Inputs, Array | None, Context]:
    """The model's inputs, the loss's weights and the context, for training and scoring alike."""
    x, weights, mask = batch.x, batch.weights, None
    if donor is not None:
        mask = sums.is_live(weights)
        x = _without_dead_steps(model, without_dead_rows(x, weights, donor.x), mask, donor)
    if padded.is_padded(batch.y) and not padded.has_padding(x):
        steps = batch.y.real_steps
        if any(array.shape[:2] == steps.shape for array in jax.tree.leaves(x)):
            mask = sums.only(steps, mask)
    if batch.real is not None:
        weights = sums.only(batch.real, weights)
        # At inference no row affects another, so there the filler is nobody's business.
        mask = sums.only(batch.real, mask) if training else mask
    return x, weights, Context(key=key, training=training, mask=mask)
