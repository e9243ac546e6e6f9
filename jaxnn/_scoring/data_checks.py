"""Checks that data, model and loss fit each other, before anything is computed."""

import functools

import jax
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core import checks, kinds, padded
from jaxnn._core.arrays import is_readable, resized, total_size
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs
from jaxnn._data.rows import Rows
from jaxnn._layers import applying
from jaxnn._layers.activations import activate
from jaxnn._layers.protocol import Layer
from jaxnn._losses import means, user_losses
from jaxnn._scoring import heads
from jaxnn._scoring.model_traces import Trained, outputs_like, outputs_with_lengths, trace
from jaxnn._scoring.task import Task


@by_outline
def hidden_head(model: Layer, trained: Trained, x: Inputs) -> str | None:
    """A final softmax or sigmoid that the model does not declare."""
    program = trace(model, trained, x).program
    return heads.final_activation(program, len(program.in_avals))


def check_shapes(task: Task, trained: Trained, rows: Rows) -> bool:
    """Raises for shapes that do not fit. Returns whether it had nothing to warn of."""
    warning = _shape_warning(task, trained, rows.without_filler())
    if warning:
        checks.warn(warning)
    return not warning


@by_outline
def _shape_warning(task: Task, trained: Trained, rows: Rows) -> str | None:
    scores = outputs_like(task.body, trained, rows.x)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)
    if task.user_metrics:
        arguments = scores, rows.y, rows.weights
        two, three = (jax.eval_shape(task.statistics, *resized(arguments, n)) for n in (2, 3))
        for metric in task.user_metrics:
            if two[metric.name] != three[metric.name]:
                raise ValueError(f"the statistics of {metric.name!r} must be summed over the rows.")
    head = _head_applied_twice(task, trained, rows, scores)
    return head and (
        f"the model ends in a {head}, but the loss takes logits, so the {head} is applied twice "
        "and the loss is wrong. Have the model return logits, or end a Sequential with "
        f"Activation({head!r}) and leave loss=None."
    )


def _head_applied_twice(task: Task, trained: Trained, rows: Rows, scores: Inputs) -> str | None:
    kind = means.kind_of(task.loss)
    if isinstance(scores, dict) or (kind and (task.head or kind.outputs != "logits")):
        return None
    head = task.head or hidden_head(task.body, trained, rows.x)
    if head not in ("softmax", "sigmoid"):
        return None
    if kind is not None:
        return head
    outputs = jax.eval_shape(functools.partial(activate, task.head), scores)
    program = jax.make_jaxpr(task.loss)(padded.plain(outputs), user_losses.as_given(rows.y))
    return head if heads.takes_logits(program, len(program.in_avals)) else None


def check_inputs(model: Layer, trained: Trained, rows: Rows) -> None:
    """A step of weight 0 still exists, so only whole rows of weight 0 may hold anything."""
    live = None if rows.is_ragged else rows.weights
    if live is not None and live.ndim > 1:
        live = (live != 0).any(axis=tuple(range(1, live.ndim)))
    applying.check_inputs(model, trained.params, trained.state, rows.x, live, trained.version)


def check_labels(task: Task, trained: Trained, rows: Rows) -> None:
    """Raises for the first bad label that can be read, naming its row."""
    if padded.has_padding(rows.x):
        scores = outputs_with_lengths(task.body, trained, rows.x)
    else:
        scores = outputs_like(task.body, trained, rows.x)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)
    if task.has_user_loss and padded.is_padded(scores) and padded.is_padded(rows.y):
        shape = means.term_shapes(task.loss, scores, rows.y)["loss"]
        if all(user_losses.sequences_of(task.loss, "loss", shape, scores, rows.y)):
            kinds.refuse_labels_past_the_end(scores, rows.y, rows.weights)


def check_values(task: Task, trained: Trained, rows: Rows) -> None:
    check_inputs(task.body, trained, rows)
    check_labels(task, trained, rows)


def try_user_loss(task: Task, trained: Trained, rows: Rows) -> None:
    """Shows the labels to the user's loss, so that a built-in one inside it can refuse them."""
    if not task.has_user_loss or rows.y is None or not all(map(is_readable, rows.arrays)):
        return
    outputs = outputs_like(task.body, trained, rows.x)
    if padded.has_padding(outputs) and not padded.has_padding(rows.y):
        return  # Which labels are padding is not known yet.
    outputs = padded.plain(outputs)
    labelled = Rows(outputs, rows.y, rows.weights)
    if labelled.is_ragged:
        return
    step = max(1, tuning.PIECE_ELEMENTS * rows.size // max(1, total_size(outputs)))
    for start in range(0, rows.size, step):
        piece = Rows(None, rows.y, rows.weights).cut(start, start + step).map(np.asarray)
        halves = jax.tree.map(
            lambda a: np.full(a.shape, 0.5, a.dtype), resized(outputs, piece.size)
        )
        try:
            means.mean_loss(task.loss, halves, piece.y, weights=piece.weights)
        except ValueError as error:
            raise ValueError(f"counting from row {start}: {error}") from error
