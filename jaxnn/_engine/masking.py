"""Keeps masked rows and time steps, which have weight 0, out of every result and gradient.

A masked row (one example of a batch) may hold anything, including NaN, and 0 times NaN is NaN. So
before the model runs, each masked row is replaced by a placeholder: a copy of the first row with
nonzero weight. If the user's code might read a masked row on purpose, only the row's non-finite
entries are replaced.

"Weights" are sample weights. A `Task` is a model with its loss, a `ModelTrace` is the model's jaxpr
with its abstract inputs and outputs, and a `Padded` holds padded sequences with their lengths.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import devices
from jaxnn._core import masked_rows, padded, sums, value_checks
from jaxnn._core.arrays import append_axes, is_float
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.containers import is_tree
from jaxnn._core.inputs import named_arrays
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Shape
from jaxnn._data.rows import Rows
from jaxnn._engine.model_trace import ModelTrace, is_proven_stepwise, is_row_independent
from jaxnn._engine.task import Task
from jaxnn._model.structure import all_layers, model_traits
from jaxnn.losses import _user_losses as user_losses


class Masking(NamedTuple):
    """Which inputs a weight of 0 refers to, and whether those inputs may be replaced entirely.

    Attributes:
        num_axes: How many leading axes of the weights are also axes of the inputs: 1 for only the
            batch axis, 2 for batch and time, and so on.
        replaces_rows: Whether masked rows are replaced entirely, since no other row reads them.
        replaces_steps: Whether masked time steps are replaced entirely, for the same reason.
    """

    num_axes: int = 1
    replaces_rows: bool = False
    replaces_steps: bool = False


def choose_masking(task: Task | None, trace: ModelTrace, rows: Rows) -> Masking:
    """Returns the masking for this data. It is the same with or without any optimization."""
    mask_shape = () if rows.weights is None else rows.weights.shape
    if padded.is_padded(rows.y) and not padded.has_padding(rows.x):
        # The padding of the targets masks time steps too.
        mask_shape = max(mask_shape, rows.y.shape[:2], key=len)
    num_axes, is_stepwise = _count_shared_axes(trace, mask_shape)
    if rows.weights is None or task is None:
        return Masking(num_axes)
    num_loss_axes = rows.weights.ndim
    if task.has_user_loss:
        num_loss_axes = _count_independent_loss_axes(
            task, rows.weights.shape, scores=trace.outputs, y=rows.y
        )
    # The arguments are `tile_size=2, derivatives=False`: do 2 rows alone give the same outputs?
    replaces_rows = num_loss_axes > 0 and is_row_independent(trace, 2, False)
    replaces_steps = is_stepwise and num_loss_axes >= num_axes
    return Masking(num_axes, replaces_rows, replaces_steps)


@memoize_by_shape
def _count_independent_loss_axes(
    task: Task, weights_shape: Shape, *, scores: Inputs, y: Inputs
) -> int:
    """Counts the leading axes of the weights across which the user's loss is independent."""
    return user_losses.count_independent_axes(task.loss, weights_shape, scores, y)


def _count_shared_axes(trace: ModelTrace, weights_shape: Shape) -> tuple[int, bool]:
    """Counts the leading axes of the weights that are also axes of the inputs.

    Weights belong to the outputs. A forecast may be exactly as long as its input history, so equal
    sizes do not show that two axes are the same. Inputs and outputs share a time axis only if the
    layers declare it, if the outputs carry the inputs' own `lengths` array, or if analysis of the
    jaxpr proves it.

    Returns:
        The count, and whether the model is independent across time steps.
    """
    model, x, outputs = trace.model, trace.x, trace.outputs
    if len(weights_shape) < 2 or model_traits(model).stepwise:
        return max(1, len(weights_shape)), model_traits(model).stepwise
    if is_tree(x):
        return 1, False
    if all(node.layer._preserves_length() for node in all_layers(model)):
        return len(weights_shape), False
    if padded.is_padded(x):
        # A source is the index of the input leaf that an output copies, or -1.
        keeps_lengths = padded.is_padded(outputs) and trace.output_sources.lengths >= 0
        return (2 if keeps_lengths else 1), False
    # Declared traits were checked above, so the proof is only for a model without them.
    is_stepwise = not model_traits(model).declared and is_proven_stepwise(trace)
    return (2 if is_stepwise else 1), is_stepwise


def get_placeholder_row(rows: Rows) -> Rows | None:
    """Returns the placeholder (the first row with nonzero weight), or None without weights."""
    if rows.weights is None:
        return None
    has_weight = _has_weight(rows.weights)
    return padded.zero_padding(
        rows.map(lambda array: masked_rows.first_unmasked_row(array, has_weight))
    )


def _has_weight(weights: Array) -> Array:
    """Returns a boolean per row that is true if any of the row's weights is nonzero."""
    return masked_rows.any_time_step(sums.nonzero_mask(weights))


def replace_masked_rows(
    tree: Inputs, weights: Array, placeholder: Inputs, *, entire_rows: bool
) -> Inputs:
    """Replaces the non-finite entries of masked rows or, with `entire_rows`, all their entries."""
    has_weight = _has_weight(weights)

    def replace(array: Array, replacement: Array) -> Array:
        if entire_rows:
            return masked_rows.replace_masked(array, has_weight, replacement)
        return masked_rows.replace_invalid_entries(array, has_weight, jnp.isfinite, replacement)

    return jax.tree.map(replace, tree, placeholder)


class MaskedBatch(NamedTuple):
    """A batch that is ready for the model and the loss.

    Attributes:
        x: The model's inputs, with masked rows and time steps replaced.
        weights: The loss's weights. They are also 0 in padding rows, which only fill up a batch.
        mask: The rows or time steps that count in batch statistics, such as those of batch norm.
        unmasked_rows: Which rows have nonzero weight. It is given only if masked rows were not
            replaced entirely, and so may still hold invalid token ids.
    """

    x: Inputs
    weights: Array | None
    mask: Array | None
    unmasked_rows: Array | None


def mask_batch(
    rows: Rows, placeholder: Rows | None, masking: Masking, *, training: bool
) -> MaskedBatch:
    """Replaces the masked inputs of a batch, and computes its weights and masks."""
    x, weights, unmasked_rows = rows.x, rows.weights, None
    mask = None if weights is None else sums.nonzero_mask(weights)
    if padded.is_padded(rows.y) and not padded.has_padding(x):
        mask = sums.apply_mask(rows.y.real_steps, mask)  # `real_steps` is false in the padding.
    if mask is not None:
        mask = mask.any(axis=tuple(range(masking.num_axes, mask.ndim)))
    if placeholder is not None:
        x = replace_masked_rows(x, weights, placeholder.x, entire_rows=masking.replaces_rows)
        x = _replace_masked_steps(x, weights, placeholder, masking)
        unmasked_rows = None if masking.replaces_rows else _has_weight(weights)
    elif masking.num_axes == 1:
        mask = None
    if rows.real is not None:  # `rows.real` is false for padding rows.
        weights = sums.apply_mask(rows.real, weights)
        # At inference no row affects another, so the layers need no mask for padding rows.
        mask = sums.apply_mask(rows.real, mask) if training else mask
    return MaskedBatch(x, weights, mask, unmasked_rows)


def _replace_masked_steps(x: Inputs, weights: Array, placeholder: Rows, masking: Masking) -> Inputs:
    """Replaces time steps of weight 0, where a NaN would otherwise reach the params' gradient."""
    output_only_axes = tuple(range(masking.num_axes, weights.ndim))
    unmasked_steps, unmasked_placeholder_steps = (
        sums.nonzero_mask(w).any(output_only_axes) for w in (weights, placeholder.weights)
    )

    def replace(array: Inputs, source: Inputs) -> Inputs:
        if padded.is_padded(array):
            return Padded(replace(array.values, source.values), array.lengths)
        # The last axis holds features, even if each output along it has its own weight.
        without_features = array[..., 0] if array.ndim > 1 else array
        step_mask = masked_rows.reduce_mask_to_match(without_features, unmasked_steps)
        if step_mask.ndim < 2 or not is_float(array):
            return array
        replacement = masked_rows.first_unmasked_row(
            source, masked_rows.reduce_mask_to_match(source[..., 0], unmasked_placeholder_steps)
        )
        keep = append_axes(step_mask, array.ndim)
        if not masking.replaces_steps:  # Other time steps may read this one, so keep finite values.
            keep |= jnp.isfinite(array)
        return jnp.where(keep, array, replacement)

    return jax.tree.map(replace, x, placeholder.x, is_leaf=padded.is_padded)


def check_finite(trace: ModelTrace, rows: Rows, outputs: Inputs) -> None:
    """Raises for NaN or infinity in training data, except in masked entries, which are replaced."""
    for name, value in (*named_arrays("x", rows.x), *named_arrays("y", rows.y)):
        if not is_float(value):
            continue
        weights = rows.weights if value.shape[0] == rows.size else None
        if rows.term_weights and name.startswith("y") and weights is not None:
            # Each term of the loss has its own weights, and which targets a term reads is unknown.
            # So check only the rows that have nonzero weight in every term.
            weights = rows.has_weight_in_all_terms()
        if weights is not None and name.startswith("x") and weights.ndim > 1:
            output_only_axes = range(_count_shared_axes(trace, weights.shape)[0], weights.ndim)
            weights = (devices.to_host(weights) != 0).any(axis=tuple(output_only_axes))
        has_output_steps = padded.is_padded(outputs) and value.shape[:2] == outputs.shape[:2]
        if name == "y" and has_output_steps and not padded.is_padded(value):
            # Targets may hold anything where the outputs are padding.
            value = Padded(value, outputs.lengths)
        rule = (
            value_checks.ATTENTION_BIAS_RULE  # Allows -inf.
            if name.endswith("['bias']")
            else value_checks.FINITE_RULE
        )
        value_checks.check_values(name, value, rule, weights)
