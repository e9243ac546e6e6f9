"""Checks that the data, the model and the loss fit together, and raises a clear error if not.

The checks take a `Task` (a model with its loss and metrics), the data as `Rows`, and a
`ModelTrace` (jaxpr and output shapes) of the model on that data or on one batch of it. "Scores" are
the model's outputs before any final activation. "Weights" are sample weights. "Terms" are the named
values of a loss that returns a dict. A `Padded` holds padded sequences with their lengths.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxnn._backend import tuning
from jaxnn._core import input_specs, masked_rows, padded, sums, tracing
from jaxnn._core.arrays import (
    abstract_like,
    abstract_with_rows,
    append_axes,
    is_concrete,
    to_jax_dtype,
    total_size,
)
from jaxnn._core.caching import memoize_by_shape
from jaxnn._core.containers import is_tree
from jaxnn._core.errors import LossShapeError, error_prefix
from jaxnn._core.types import Inputs
from jaxnn._data.rows import Rows
from jaxnn._engine import final_activation
from jaxnn._engine.model_trace import ModelTrace, Variables
from jaxnn._engine.task import Task
from jaxnn._model import apply, extras
from jaxnn._model.layer import Layer
from jaxnn.losses import _means as means
from jaxnn.losses import _user_losses as user_losses

# Losses that are known to take logits. Other losses are never searched for a softmax, because a
# wrong guess would reject a valid loss.
_OPTAX_LOGIT_LOSSES = (
    optax.losses.softmax_cross_entropy,
    optax.losses.softmax_cross_entropy_with_integer_labels,
    optax.losses.safe_softmax_cross_entropy,
    optax.losses.poly_loss_cross_entropy,
    optax.losses.sigmoid_binary_cross_entropy,
    optax.losses.sigmoid_focal_loss,
)

_METRIC_WEIGHTS_HINT = (
    "A metric does not use the weights of the loss's terms. To give it weights, add its name to "
    "the dict in weights=."
)


def check_shapes(task: Task, trace: ModelTrace, rows: Rows) -> None:
    """Runs every check that needs only the shapes and dtypes of the data."""
    _check_shapes(task, trace, rows=rows.without_real_mask())


@memoize_by_shape
def _check_shapes(task: Task, trace: ModelTrace, *, rows: Rows) -> None:
    scores = trace.outputs_for(rows.x)
    for spec, weights in task.expected_inputs_with_weights(rows):  # For built-in functions.
        if spec.targets == "classes":
            input_specs.require_scores(scores, rows.y)
        spec.check(scores, rows.y, weights)
    if trace.extras or task.has_user_loss or rows.term_weights:
        _check_loss_terms(task, trace, rows)
    if task.user_metrics:
        # Statistics that are summed over the rows have the same shape for any number of rows.
        arguments = scores, rows.y, rows.weights, rows.term_weights
        two_rows, three_rows = (
            tracing.trace(task.metric_sums, *abstract_with_rows(arguments, n)) for n in (2, 3)
        )
        for metric in task.user_metrics:
            if two_rows.outputs[metric.name] != three_rows.outputs[metric.name]:
                raise ValueError(f"the statistics of {metric.name!r} must be summed over the rows.")
    if name := _find_double_activation(task, trace):
        raise ValueError(
            f"the model ends in a {name}, but the loss takes logits, so the {name} would be "
            "applied twice. Have the model return logits, end a Sequential with "
            f"Activation({name!r}) and leave loss=None, or pass a loss that takes probabilities, "
            f"such as {'binary' if name == 'sigmoid' else 'categorical'}_cross_entropy."
        )


def _check_loss_terms(task: Task, trace: ModelTrace, rows: Rows) -> None:
    """Checks the loss's named terms and the model's side outputs (added losses and logs)."""
    scores = trace.outputs
    num_rows = jax.tree.leaves(scores)[0].shape[0]
    y = abstract_like(rows.y) if rows.is_ragged else abstract_with_rows(rows.y, num_rows)
    extras.check(trace.extras, num_rows)  # `extras` are the side outputs.
    terms = tracing.trace(task.loss_terms, scores, y).outputs
    if rows.term_weights:
        task.objective_terms(scores, y, rows.term_weights)  # Raises if the weights do not fit.
    else:
        means.require_objective(terms)  # Raises unless a term is named "loss".
    for name in (*trace.extras.losses, *trace.extras.logs):
        if name in terms or name in task.names:
            raise ValueError(
                f"the side output {name!r} has the same name as a loss term or a metric. Rename it."
            )
    if not rows.is_ragged:
        _check_losses_follow_the_rows(task, trace, y)


def _check_losses_follow_the_rows(task: Task, trace: ModelTrace, y: Inputs) -> None:
    """Raises for a loss with one value per feature, where there are as many features as rows.

    Its shape looks right, but it does not grow when the code is traced with one more row. Code that
    only runs with this number of rows cannot be checked, and is accepted.
    """
    size = trace.num_rows + 1
    with _only_raise_shape_errors():
        if any(loss.ndim for loss in trace.extras.losses.values()):
            extras.check(trace.retrace(abstract_with_rows(trace.x, size)).extras, size)
    with _only_raise_shape_errors():
        arguments = trace.outputs, y
        if task.has_user_loss and any(
            trace.num_rows in array.shape[1:] for array in jax.tree.leaves(arguments)
        ):
            tracing.trace(task.loss_terms, *abstract_with_rows(arguments, size))


@contextlib.contextmanager
def _only_raise_shape_errors() -> Iterator[None]:
    try:
        yield
    except LossShapeError as error:
        raise ValueError(f"with one more row in the batch, {error}") from None
    except Exception:
        return


def _find_double_activation(task: Task, trace: ModelTrace) -> str | None:
    """Returns "softmax" or "sigmoid" if both the model and the loss apply it, and else None."""
    if spec := means.get_loss_input_spec(task.loss):
        # For a built-in loss, `make_task` has already checked a final `Activation` layer.
        takes_logits = spec.outputs == "logits" and not task.final_activation
    else:
        function = task.loss.func if isinstance(task.loss, functools.partial) else task.loss
        takes_logits = any(function is known for known in _OPTAX_LOGIT_LOSSES)
    if not takes_logits or is_tree(trace.outputs):
        return None
    activation = task.final_activation or final_activation.find_in_trace(trace)
    return activation if activation in ("softmax", "sigmoid") else None


def check_inputs(model: Layer, variables: Variables, rows: Rows) -> None:
    """Raises for invalid input values, such as token ids that are out of range.

    Rows whose weights are all 0 are not checked. A single time step of weight 0 is checked, because
    the model still reads it.
    """
    row_mask = None if rows.is_ragged else rows.weights
    if isinstance(row_mask, jax.ShapeDtypeStruct):  # `augment` has changed the weights' shape.
        row_mask = row_mask.update(shape=row_mask.shape[:1])
    elif row_mask is not None and row_mask.ndim > 1:
        row_mask = masked_rows.any_time_step(row_mask != 0)
    apply.check_inputs(model, variables.params, variables.state, rows.x, row_mask)


def check_values(task: Task, trace: ModelTrace, variables: Variables, rows: Rows) -> None:
    """Raises for the first invalid input or label, naming its row. Tracers are not checked."""
    check_inputs(task.model, variables, rows)
    scores = trace.outputs_for(rows.x)
    for spec, weights in task.expected_inputs_with_weights(rows):
        try:
            spec.check(scores, rows.y, weights)
        except ValueError as error:
            if not rows.term_weights:
                raise
            raise ValueError(f"{error} {_METRIC_WEIGHTS_HINT}") from None
    both_padded = padded.is_padded(scores) and padded.is_padded(rows.y)
    if (
        task.has_user_loss
        and both_padded
        and _find_loss_time_sources(task, scores=scores, y=rows.y)
    ):
        input_specs.check_label_lengths(scores, rows.y, rows.weights)


def make_value_check(task: Task, trace: ModelTrace, rows: Rows) -> Callable[[Any, Rows], None]:
    """Returns `check_values` for data of the shapes of `rows`, which `check_shapes` accepted.

    Its first argument is anything with `.params` and `.state`.
    """
    if apply.has_input_checks(task.model, rows.x) or padded.has_padding((trace.outputs, rows.y)):
        return functools.partial(check_values, task, trace)
    scores = trace.outputs_for(rows.x)
    label_checks = [
        check
        for spec in task.expected_inputs
        for check in spec.label_checks(scores.shape, rows.y.shape)
    ]

    def check_labels(_variables: Any, rows: Rows) -> None:
        for check in label_checks:
            check(rows.y, weights=rows.weights)

    return check_labels


@memoize_by_shape
def _find_loss_time_sources(task: Task, *, scores: Inputs, y: Inputs) -> list[int] | None:
    """Returns the indices of the leaves of `(scores, y)` that give the user's loss its time axis.

    The list is empty if the loss's values have no time axis. Only a loss that is independent across
    time steps has such a list, and is called with arrays in place of `Padded`. Others give None.
    """
    sources_by_term = user_losses.find_time_sources(task.loss, scores, y)
    return None if sources_by_term is None else sources_by_term.get("loss", [])


def check_labels_in_user_loss(task: Task, trace: ModelTrace, rows: Rows) -> None:
    """Traces the user's loss with concrete labels, so that invalid labels raise an error.

    A built-in loss that is called inside the user's loss usually sees only tracers, and can then
    report an invalid label only as NaN. With concrete labels it raises and names the row.
    """
    if not task.has_user_loss or rows.y is None or not all(map(is_concrete, rows.arrays)):
        return
    outputs = trace.outputs_for(rows.x)
    if padded.has_padding(outputs) and not padded.has_padding(rows.y):
        return  # It is not yet known which labels are padding.
    if Rows(outputs, rows.y, rows.weights).is_ragged:
        return
    takes_arrays = _find_loss_time_sources(task, scores=outputs, y=rows.y) is not None
    # The labels are checked in pieces of this many rows, to bound the memory that is needed.
    piece_size = max(1, tuning.PIECE_ELEMENTS * rows.size // max(1, total_size(outputs)))
    for start in range(0, rows.size, piece_size):
        piece = rows._replace(x=None).cut(start, start + piece_size).map(np.asarray)
        has_weight = np.ones(piece.size, bool) if piece.weights is None else piece.weights != 0
        if piece.term_weights:
            has_weight = piece.has_weight_in_all_terms()
        y = _replace_masked_labels(piece.y, has_weight, takes_arrays)

        def call_loss(outputs: Inputs, y: Inputs = y) -> None:
            with jax.ensure_compile_time_eval():
                user_losses.call_checked(task.loss, outputs, y)

        abstract_outputs = abstract_with_rows(
            padded.strip_lengths(outputs) if takes_arrays else outputs, piece.size
        )
        if y is not None:
            with error_prefix(f"counting from row {start}"):
                jax.eval_shape(call_loss, abstract_outputs)


def _replace_masked_labels(y: Inputs, has_weight: np.ndarray, as_arrays: bool) -> Inputs:
    """Replaces each label that is padding or has weight 0 by the first label with nonzero weight.

    Returns None if some array in `y` has no label with nonzero weight. With `as_arrays`, each
    `Padded` is returned as a plain array.
    """

    def replace(labels: Inputs) -> Inputs:
        array, keep = padded.strip_lengths(labels), has_weight
        if padded.is_padded(labels):
            keep = sums.apply_mask(
                labels.real_steps, masked_rows.reduce_mask_to_match(array, has_weight)
            )
        keep = masked_rows.reduce_mask_to_match(array, keep)
        if not keep.any():
            return None
        array = np.where(append_axes(keep, array.ndim), array, array[keep][0])
        array = jax.device_put(to_jax_dtype(array))
        if padded.is_padded(labels) and not as_arrays:
            return padded.Padded(array, labels.lengths)
        return array

    replaced = jax.tree.map(replace, y, is_leaf=padded.is_padded)
    return replaced if len(padded.leaves(replaced)) == len(padded.leaves(y)) else None
