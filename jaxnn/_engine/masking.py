"""Keeps masked rows and time steps, those of weight 0, out of every value and gradient.

A masked row may hold anything, NaN included, and 0 times NaN is NaN. So before the model runs, a
copy of a row with nonzero weight, the stand-in, takes its place. Where the user's code might read
a masked row on purpose, only its non-finite entries are replaced.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import devices
from jaxnn._core import masked_rows, padded, sums, value_checks
from jaxnn._core.arrays import append_axes, is_float
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.inputs import named_arrays
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Shape
from jaxnn._data.rows import Rows
from jaxnn._engine.model_trace import ModelTrace, is_proven_stepwise, keeps_rows_apart
from jaxnn._engine.task import Task
from jaxnn._model.structure import all_layers, model_traits
from jaxnn.losses import _user_losses as user_losses


class Masking(NamedTuple):
    """Which inputs a weight of 0 speaks of, and whether they may be replaced."""

    axes: int = 1  # How many of the weights' leading axes are axes of the inputs too.
    replaces_rows: bool = False  # Whether no other row can read a masked row.
    replaces_steps: bool = False  # The same for time steps.

    @classmethod
    def of(cls, task: Task | None, trace: ModelTrace, rows: Rows) -> "Masking":
        """It is the same in every plan, under `plain()` too."""
        shape = () if rows.weights is None else rows.weights.shape
        if padded.is_padded(rows.y) and not padded.has_padding(rows.x):
            shape = max(shape, rows.y.shape[:2], key=len)
        axes, is_stepwise = _weighted_axes(trace, shape)
        if rows.weights is None or task is None:
            return cls(axes)
        apart = rows.weights.ndim
        if task.has_user_loss:
            apart = _loss_axes_apart(task, rows.weights.shape, scores=trace.outputs, y=rows.y)
        replaces_rows = apart > 0 and keeps_rows_apart(trace, 2, False)
        return cls(axes, replaces_rows, replaces_steps=is_stepwise and apart >= axes)


@memoize_by_shape
def _loss_axes_apart(task: Task, weights: Shape, *, scores: Inputs, y: Inputs) -> int:
    return user_losses.axes_kept_apart(task.loss, weights, scores, y)


def _weighted_axes(trace: ModelTrace, shape: Shape) -> tuple[int, bool]:
    """How many axes of the weights the inputs have too, and whether each step is computed alone.

    Weights belong to the outputs. A forecast may be as long as its history, so equal sizes prove
    nothing. The inputs have the outputs' time steps only if the layers say so, if the very lengths
    travel from the inputs to the outputs, or by proof.
    """
    model, x, outputs = trace.model, trace.x, trace.outputs
    if len(shape) < 2 or model_traits(model).stepwise:
        return max(1, len(shape)), model_traits(model).stepwise
    if isinstance(x, dict):
        return 1, False
    if all(place.layer._preserves_length() for place in all_layers(model)):
        return len(shape), False
    if padded.is_padded(x):
        return 2 if padded.is_padded(outputs) and trace.passed_through.lengths >= 0 else 1, False
    is_stepwise = not model_traits(model).declared and is_proven_stepwise(trace)
    return 2 if is_stepwise else 1, is_stepwise


def stand_in_row(rows: Rows) -> Rows | None:
    """The first row with nonzero weight. None: there are no weights."""
    if rows.weights is None:
        return None
    has_weight = _has_weight(rows.weights)
    return padded.zero_padding(
        rows.map(lambda array: masked_rows.first_unmasked_row(array, has_weight))
    )


def _has_weight(weights: Array) -> Array:
    return masked_rows.any_time_step(sums.nonzero_mask(weights))


def replace_masked_rows(tree: Inputs, weights: Array, stand_in: Inputs, *, whole: bool) -> Inputs:
    """Replaces `whole` masked rows, or else only their entries that are not finite."""
    has_weight = _has_weight(weights)

    def replaced(array: Array, other: Array) -> Array:
        if whole:
            return masked_rows.replace_masked(array, has_weight, other)
        return masked_rows.replace_invalid_entries(array, has_weight, jnp.isfinite, other)

    return jax.tree.map(replaced, tree, stand_in)


class MaskedBatch(NamedTuple):
    x: Inputs  # For the model.
    weights: Array | None  # For the loss. They are 0 in padding rows too.
    mask: Array | None  # What counts in statistics across rows, such as batch norm's.
    checked_rows: Array | None  # The rows with nonzero weight, if the others may hold bad ids.


def masked(rows: Rows, stand_in: Rows | None, masking: Masking, *, training: bool) -> MaskedBatch:
    x, weights, checked_rows = rows.x, rows.weights, None
    mask = None if weights is None else sums.nonzero_mask(weights)
    if padded.is_padded(rows.y) and not padded.has_padding(x):
        mask = sums.mask_weights(rows.y.real_steps, mask)
    if mask is not None:
        mask = mask.any(axis=tuple(range(masking.axes, mask.ndim)))
    if stand_in is not None:
        x = replace_masked_rows(x, weights, stand_in.x, whole=masking.replaces_rows)
        x = _replace_masked_steps(x, weights, stand_in, masking)
        checked_rows = None if masking.replaces_rows else _has_weight(weights)
    elif masking.axes == 1:
        mask = None
    if rows.real is not None:
        weights = sums.mask_weights(rows.real, weights)
        # At inference no row affects another, so the layers need not know of padding rows.
        mask = sums.mask_weights(rows.real, mask) if training else mask
    return MaskedBatch(x, weights, mask, checked_rows)


def _replace_masked_steps(x: Inputs, weights: Array, stand_in: Rows, masking: Masking) -> Inputs:
    """A NaN at a time step of weight 0 would reach the gradient of the params."""
    other_axes = tuple(range(masking.axes, weights.ndim))
    kept_steps, donor_steps = (
        sums.nonzero_mask(w).any(other_axes) for w in (weights, stand_in.weights)
    )

    def replaced(array: Inputs, donor: Inputs) -> Inputs:
        if padded.is_padded(array):
            return Padded(replaced(array.values, donor.values), array.lengths)
        # The last axis holds features, even where each output on it has a weight of its own.
        steps = masked_rows.row_mask_for(array[..., 0] if array.ndim > 1 else array, kept_steps)
        if steps.ndim < 2 or not is_float(array):
            return array
        step = masked_rows.first_unmasked_row(
            donor, masked_rows.row_mask_for(donor[..., 0], donor_steps)
        )
        kept = append_axes(steps, array.ndim)
        if not masking.replaces_steps:  # Other steps may read it, so a finite value stays.
            kept |= jnp.isfinite(array)
        return jnp.where(kept, array, step)

    return jax.tree.map(replaced, x, stand_in.x, is_leaf=padded.is_padded)


def check_finite(trace: ModelTrace, rows: Rows, outputs: Inputs) -> None:
    """Raises for NaN or infinity in training data, except where it is masked and gets replaced."""
    for name, entry in (*named_arrays("x", rows.x), *named_arrays("y", rows.y)):
        if not is_float(entry):
            continue
        weights = rows.weights if entry.shape[0] == rows.size else None
        if rows.term_weights and name.startswith("y") and weights is not None:
            weights = rows.live_in_all_terms()  # Only the loss knows which term reads what.
        if weights is not None and name.startswith("x") and weights.ndim > 1:
            other_axes = range(_weighted_axes(trace, weights.shape)[0], weights.ndim)
            weights = (devices.to_host(weights) != 0).any(axis=tuple(other_axes))
        has_steps = padded.is_padded(outputs) and entry.shape[:2] == outputs.shape[:2]
        if name == "y" and has_steps and not padded.is_padded(entry):
            entry = Padded(entry, outputs.lengths)  # It may hold anything in that padding.
        rule = value_checks.ATTENTION_BIAS if name.endswith("['bias']") else value_checks.FINITE
        value_checks.check_values(name, entry, rule, weights)
