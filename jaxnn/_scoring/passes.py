"""What a model gets for a batch: its inputs, with stand-ins for dead rows, and its `Context`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.arrays import is_float, pad_dims
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs
from jaxnn._data.rows import Rows
from jaxnn._layers.context import Context
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import promises
from jaxnn._scoring import row_trials
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import Task
from jaxnn._scoring.weighted_steps import WeightedSteps, weighted_steps


def live_row(rows: Rows) -> Rows | None:
    """One live row, to stand in for the dead ones. None: there are no weights."""
    if rows.weights is None:
        return None
    live = dead_rows.any_step(sums.is_live(rows.weights))
    return padded.cleaned(rows.map(lambda array: dead_rows.first_live(array, live)))


def without_dead_rows(tree: Inputs, weights: Array, stand_in: Inputs, *, whole: bool) -> Inputs:
    """Replaces `whole` rows of weight 0, or else only their entries that are not finite."""
    live = dead_rows.any_step(sums.is_live(weights))

    def replaced(array: Array, other: Array) -> Array:
        if whole:
            return dead_rows.replace_dead(array, live, other)
        return dead_rows.replace_unusable(array, live, jnp.isfinite, other)

    return jax.tree.map(replaced, tree, stand_in)


def _step_mask(rows: Rows) -> Array | None:
    """What is scored, by the weights and by the padding of the targets of plain inputs."""
    mask = None if rows.weights is None else sums.is_live(rows.weights)
    if padded.is_padded(rows.y) and not padded.has_padding(rows.x):
        return sums.only(rows.y.real_steps, mask)
    return mask


class Preparation(NamedTuple):
    """How the tiles of some rows are made ready for a model, in training and scoring alike."""

    model: Layer
    training: bool
    stand_in: Rows | None = None
    replaces_rows: bool = True  # Whether no live row can read a dead one.
    replaces_steps: bool = True  # The same for steps.
    steps: WeightedSteps = WeightedSteps(1)

    @classmethod
    def of(cls, task: Task, trained: Trained, rows: Rows, *, training: bool) -> "Preparation":
        model, mask = task.body, _step_mask(rows)
        shape = () if mask is None else mask.shape
        has_steps = len(shape) > 1
        steps = weighted_steps(model, trained, rows.x, shape) if has_steps else WeightedSteps(1)
        if rows.weights is None:
            return cls(model, training, steps=steps)
        apart = row_trials.weighted_axes_apart(task, trained, rows)
        replaces_rows = apart > 0 and row_trials.is_known_apart(
            model, trained, rows.x, training=training
        )
        replaces_steps = apart >= steps.rank and promises(model).stepwise
        return cls(model, training, live_row(rows), replaces_rows, replaces_steps, steps)

    def inputs(self, tile: Rows, key: Array | None) -> tuple[Inputs, Array | None, Context]:
        """The model's inputs, the loss's weights and the context."""
        x, weights, mask, live_rows = tile.x, tile.weights, _step_mask(tile), None
        if mask is not None:
            mask = mask.any(axis=tuple(range(self.steps.rank, mask.ndim)))
        if self.stand_in is not None:
            x = without_dead_rows(x, weights, self.stand_in.x, whole=self.replaces_rows)
            x = self._without_dead_steps(x, sums.is_live(weights))
            live_rows = None if self.replaces_rows else dead_rows.any_step(sums.is_live(weights))
        elif self.steps.rank == 1:
            mask = None
        if tile.real is not None:
            weights = sums.only(tile.real, weights)
            # At inference no row affects another, so there the filler is nobody's business.
            mask = sums.only(tile.real, mask) if self.training else mask
        context = Context(
            key=key,
            training=self.training,
            # Where rows interact by design, a row that is not scored still takes part.
            mask=None if promises(self.model).mixes_rows else mask,
            _live_rows=live_rows,
            _masked_by_row=self.steps.masked_by_row,
        )
        return x, weights, context

    def _without_dead_steps(self, x: Inputs, live: Array) -> Inputs:
        """Replaces steps of weight 0, from which a NaN would reach the weights' gradient."""
        assert self.stand_in is not None
        unweighed = tuple(range(self.steps.rank, live.ndim))
        live, donor_live = (m.any(unweighed) for m in (live, sums.is_live(self.stand_in.weights)))

        def mended(array: Inputs, donor: Inputs) -> Inputs:
            if padded.is_padded(array):
                return Padded(mended(array.values, donor.values), array.lengths)
            # The last axis holds features, even where each output on it has a weight of its own.
            steps = dead_rows.live_rows(array[..., 0] if array.ndim > 1 else array, live)
            if steps.ndim < 2 or not is_float(array):
                return array
            step = dead_rows.first_live(donor, dead_rows.live_rows(donor[..., 0], donor_live))
            kept = pad_dims(steps, array.ndim)
            if not self.replaces_steps:  # Live steps may read it, so a usable one stays.
                kept |= jnp.isfinite(array)
            return jnp.where(kept, array, step)

        entries, structure = jax.tree.flatten(x, is_leaf=padded.is_padded)
        donors = padded.entries(self.stand_in.x)
        return jax.tree.unflatten(
            structure,
            [
                mended(entry, donors[i]) if i in self.steps.inputs else entry
                for i, entry in enumerate(entries)
            ],
        )
