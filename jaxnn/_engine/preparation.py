"""What a model gets for a batch: its inputs, with stand-ins for dead rows, and its `Context`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.arrays import is_float, pad_dims
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Outputs, Params, State
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets, forward
from jaxnn._engine.gathering import Gathering
from jaxnn._engine.route import Route
from jaxnn._model import extras
from jaxnn._model.call import Hook
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import promises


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


def step_mask(rows: Rows) -> Array | None:
    """What is scored, by the weights and by the padding of the targets of plain inputs."""
    mask = None if rows.weights is None else sums.is_live(rows.weights)
    if padded.is_padded(rows.y) and not padded.has_padding(rows.x):
        return sums.only(rows.y.real_steps, mask)
    return mask


class Pass(NamedTuple):
    """What a model gave for some rows."""

    outputs: Inputs
    weights: Array | None  # Those of the loss.
    state: State
    extras: extras.Extras | None


class Preparation(NamedTuple):
    """Takes the pieces of some rows through a model, in training and scoring alike."""

    model: Layer
    route: Route
    training: bool
    stand_in: Rows | None  # A live row, if there are weights.

    @classmethod
    def of(cls, model: Layer, route: Route, rows: Rows, *, training: bool) -> "Preparation":
        return cls(model, route, training, live_row(rows))

    def run(
        self,
        params: Params,
        state: State,
        tile: Rows,
        key: Array | None,
        *,
        time: int | None = None,
        hooks: tuple[Hook, ...] = (),
        least_share: Array | None = None,
    ) -> Pass:
        """The model gets only `time` steps. `least_share` is the tile's in running statistics."""
        x, weights, context = self._inputs(tile, key)
        hooks = (*hooks, Gathering(tile.size)) if self.route.gathers else hooks
        context = dataclasses.replace(context, _hooks=hooks, _least_share=least_share)
        x, context = buckets.shortened(x, context, time)

        def run(context: Context) -> Outputs:
            return forward.run(self.model, params, state, x, context, self.route.dense_layout)

        collects = self.route.collects
        (outputs, new), added = extras.collected(run, context) if collects else (run(context), None)
        return Pass(outputs, weights, new, added)

    def _inputs(self, tile: Rows, key: Array | None) -> tuple[Inputs, Array | None, Context]:
        """The model's inputs, the loss's weights and the context."""
        x, weights, mask, live_rows = tile.x, tile.weights, step_mask(tile), None
        weighing = self.route.weighing
        if mask is not None:
            mask = mask.any(axis=tuple(range(weighing.axes, mask.ndim)))
        if self.stand_in is not None:
            x = without_dead_rows(x, weights, self.stand_in.x, whole=weighing.replaces_rows)
            x = self._without_dead_steps(x, sums.is_live(weights))
            live_rows = (
                None if weighing.replaces_rows else dead_rows.any_step(sums.is_live(weights))
            )
        elif weighing.axes == 1:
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
            _kernels=self.route.kernels,
        )
        return x, weights, context

    def _without_dead_steps(self, x: Inputs, live: Array) -> Inputs:
        """Replaces steps of weight 0, from which a NaN would reach the weights' gradient."""
        assert self.stand_in is not None
        unweighed = tuple(range(self.route.weighing.axes, live.ndim))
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
            if (
                not self.route.weighing.replaces_steps
            ):  # Live steps may read it, so a usable one stays.
                kept |= jnp.isfinite(array)
            return jnp.where(kept, array, step)

        return jax.tree.map(mended, x, self.stand_in.x, is_leaf=padded.is_padded)
