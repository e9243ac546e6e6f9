"""Checks that data, model and loss fit each other, before anything is computed.

Each takes the model's trace for these rows, or for a batch of them.
"""

import functools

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
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Inputs
from jaxnn._data.rows import Rows
from jaxnn._engine import final_activation
from jaxnn._engine.model_trace import ModelTrace, Variables
from jaxnn._engine.task import Task
from jaxnn._model import apply, extras
from jaxnn._model.layer import Layer
from jaxnn.losses import _means as means
from jaxnn.losses import _user_losses as user_losses

# A user's loss is never searched for a softmax, since a guess would refuse valid losses.
_OPTAX_LOSSES_OF_LOGITS = (
    optax.losses.softmax_cross_entropy,
    optax.losses.softmax_cross_entropy_with_integer_labels,
    optax.losses.safe_softmax_cross_entropy,
    optax.losses.poly_loss_cross_entropy,
    optax.losses.sigmoid_binary_cross_entropy,
    optax.losses.sigmoid_focal_loss,
)


def check_shapes(task: Task, trace: ModelTrace, rows: Rows) -> None:
    _check_shapes(task, trace, rows=rows.without_padding_rows())


@memoize_by_shape
def _check_shapes(task: Task, trace: ModelTrace, *, rows: Rows) -> None:
    scores = trace.outputs_for(rows.x)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)
    if trace.extras or task.has_user_loss or rows.term_weights:
        _check_names(task, trace, rows)
    if task.user_metrics:
        arguments = scores, rows.y, rows.weights, rows.term_weights
        two, three = (
            tracing.trace(task.metric_sums, *abstract_with_rows(arguments, n)) for n in (2, 3)
        )
        for metric in task.user_metrics:
            if two.outputs[metric.name] != three.outputs[metric.name]:
                raise ValueError(f"the statistics of {metric.name!r} must be summed over the rows.")
    if name := _applied_twice(task, trace):
        raise ValueError(
            f"the model ends in a {name}, but the loss takes logits, so the {name} would be "
            "applied twice. Have the model return logits, end a Sequential with "
            f"Activation({name!r}) and leave loss=None, or pass a loss that takes probabilities, "
            f"such as {'binary' if name == 'sigmoid' else 'categorical'}_cross_entropy."
        )


def _check_names(task: Task, trace: ModelTrace, rows: Rows) -> None:
    scores = trace.outputs
    y = (
        abstract_like(rows.y)
        if rows.is_ragged
        else abstract_with_rows(rows.y, jax.tree.leaves(scores)[0].shape[0])
    )
    extras.check(trace.extras, jax.tree.leaves(scores)[0].shape[0])
    terms = tracing.trace(task.loss_terms, scores, y).outputs
    if rows.term_weights:
        task.factors(scores, y, rows.term_weights)
    else:
        means.require_objective(terms)
    for name in (*trace.extras.losses, *trace.extras.logs):
        if name in terms or name in task.names:
            raise ValueError(f"the side output {name!r} has a term's or metric's name. Rename it.")


def _applied_twice(task: Task, trace: ModelTrace) -> str | None:
    """The softmax or sigmoid that both the model and the loss would apply."""
    if kind := means.input_spec_of(
        task.loss
    ):  # `make_task` has dealt with a named final activation.
        takes_logits = kind.outputs == "logits" and not task.final_activation
    else:
        function = task.loss.func if isinstance(task.loss, functools.partial) else task.loss
        takes_logits = any(function is known for known in _OPTAX_LOSSES_OF_LOGITS)
    if not takes_logits or isinstance(trace.outputs, dict):
        return None
    last = task.final_activation or final_activation.find_in_trace(trace)
    return last if last in ("softmax", "sigmoid") else None


def check_inputs(model: Layer, variables: Variables, rows: Rows) -> None:
    """A step of weight 0 still exists, so only whole rows of weight 0 may hold anything."""
    live = None if rows.is_ragged else rows.weights
    if live is not None and live.ndim > 1:
        live = masked_rows.any_time_step(live != 0)
    apply.check_inputs(model, variables.params, variables.state, rows.x, live)


def check_values(task: Task, trace: ModelTrace, variables: Variables, rows: Rows) -> None:
    """Raises for the first bad input or label that can be read, naming its row."""
    check_inputs(task.body, variables, rows)
    scores = trace.outputs_for(rows.x)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)
    has_two_lengths = task.has_user_loss and padded.is_padded(scores) and padded.is_padded(rows.y)
    if has_two_lengths and _loss_steps(task, scores=scores, y=rows.y):
        input_specs.check_label_lengths(scores, rows.y, rows.weights)


@memoize_by_shape
def _loss_steps(task: Task, *, scores: Inputs, y: Inputs) -> list[int] | None:
    """None unless the user's loss gets plain arrays in the place of a `Padded`."""
    steps = user_losses.steps_of_terms(task.loss, scores, y)
    return None if steps is None else steps.get("loss", [])


def show_labels_to_user_loss(task: Task, trace: ModelTrace, rows: Rows) -> None:
    """Traces the user's loss with the labels in sight, so that a built-in one in it can raise."""
    if not task.has_user_loss or rows.y is None or not all(map(is_concrete, rows.arrays)):
        return
    outputs = trace.outputs_for(rows.x)
    if padded.has_padding(outputs) and not padded.has_padding(rows.y):
        return  # Which labels are padding is not known yet.
    if Rows(outputs, rows.y, rows.weights).is_ragged:
        return
    is_stepwise = _loss_steps(task, scores=outputs, y=rows.y) is not None
    step = max(1, tuning.PIECE_ELEMENTS * rows.size // max(1, total_size(outputs)))
    for start in range(0, rows.size, step):
        piece = rows._replace(x=None).cut(start, start + step).map(np.asarray)
        live = np.ones(piece.size, bool) if piece.weights is None else piece.weights != 0
        live = piece.live_in_all_terms() if piece.term_weights else live
        y = _live_labels(piece.y, live, is_stepwise)

        def run(outputs: Inputs, y: Inputs = y) -> None:
            with jax.ensure_compile_time_eval():
                user_losses.call_checked(task.loss, outputs, y)

        like = abstract_with_rows(
            padded.strip_lengths(outputs) if is_stepwise else outputs, piece.size
        )
        if y is not None:
            with error_prefix(f"counting from row {start}"):
                jax.eval_shape(run, like)


def _live_labels(y: Inputs, live: np.ndarray, as_arrays: bool) -> Inputs:
    """`y` with a live label in the place of each other one. None: there is no live one."""

    def one(entry: Inputs) -> Inputs:
        array, keep = padded.strip_lengths(entry), live
        if padded.is_padded(entry):
            keep = sums.mask_weights(entry.real_steps, masked_rows.row_mask_for(array, live))
        keep = masked_rows.row_mask_for(array, keep)
        if not keep.any():
            return None
        array = np.where(append_axes(keep, array.ndim), array, array[keep][0])
        array = jax.device_put(to_jax_dtype(array))
        return (
            padded.Padded(array, entry.lengths)
            if padded.is_padded(entry) and not as_arrays
            else array
        )

    labels = jax.tree.map(one, y, is_leaf=padded.is_padded)
    return labels if len(padded.leaves(labels)) == len(padded.leaves(y)) else None
