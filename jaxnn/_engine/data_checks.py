"""Checks that data, model and loss fit each other, before anything is computed.

Each takes the model's trace for these rows, or for a batch of them.
"""

import functools

import jax
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core import dead_rows, kinds, padded, sums
from jaxnn._core.arrays import is_readable, narrow, pad_dims, resized, structs, total_size
from jaxnn._core.errors import naming
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs
from jaxnn._data.rows import Rows
from jaxnn._engine import endings
from jaxnn._engine.model_traces import ModelTrace, Trained, Version
from jaxnn._engine.task import Task
from jaxnn._layers.activations import activate
from jaxnn._losses import means, user_losses
from jaxnn._model import applying, extras
from jaxnn._model.layer import Layer


def check_shapes(task: Task, traced: ModelTrace, version: Version, rows: Rows) -> None:
    _check_shapes((task, traced, version), rows.without_filler())


@by_outline
def _check_shapes(fixed: tuple[Task, ModelTrace, Version], rows: Rows) -> None:
    task, traced, _ = fixed
    scores = traced.outputs_for(rows.x)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)
    if traced.extras or task.has_user_loss or rows.term_weights:
        _check_names(task, traced, rows)
    if task.user_metrics:
        arguments = scores, rows.y, rows.weights, rows.term_weights
        two, three = (jax.eval_shape(task.statistics, *resized(arguments, n)) for n in (2, 3))
        for metric in task.user_metrics:
            if two[metric.name] != three[metric.name]:
                raise ValueError(f"the statistics of {metric.name!r} must be summed over the rows.")
    if ending := _ending_applied_twice(task, traced, rows):
        raise ValueError(
            f"the model ends in a {ending}, but the loss takes logits, so the {ending} would be "
            "applied twice. Have the model return logits, end a Sequential with "
            f"Activation({ending!r}) and leave loss=None, or pass a loss that takes probabilities, "
            f"such as {'binary' if ending == 'sigmoid' else 'categorical'}_cross_entropy."
        )


def _check_names(task: Task, traced: ModelTrace, rows: Rows) -> None:
    scores = traced.outputs
    y = structs(rows.y) if rows.is_ragged else resized(rows.y, jax.tree.leaves(scores)[0].shape[0])
    extras.check(traced.extras, jax.tree.leaves(scores)[0].shape[0])
    terms = jax.eval_shape(task.loss_terms, scores, y)
    if rows.term_weights:
        task.factors(scores, y, rows.term_weights)
    else:
        means.require_objective(terms)
    for name in (*traced.extras.losses, *traced.extras.logs):
        if name in terms or name in task.names:
            raise ValueError(f"the side output {name!r} has a term's or metric's name. Rename it.")


def _ending_applied_twice(task: Task, traced: ModelTrace, rows: Rows) -> str | None:
    kind = means.kind_of(task.loss)
    if isinstance(traced.outputs, dict) or (kind and (task.ending or kind.outputs != "logits")):
        return None
    ending = task.ending or endings.hidden_ending(traced)
    if ending not in ("softmax", "sigmoid"):
        return None
    if kind is not None:
        return ending
    outputs = jax.eval_shape(functools.partial(activate, task.ending), traced.outputs)
    y = rows.y if rows.is_ragged else resized(rows.y, jax.tree.leaves(outputs)[0].shape[0])
    program = jax.make_jaxpr(functools.partial(means.terms, task.loss))(outputs, y)
    return ending if endings.takes_logits(program, len(program.in_avals)) else None


def check_inputs(model: Layer, trained: Trained, rows: Rows) -> None:
    """A step of weight 0 still exists, so only whole rows of weight 0 may hold anything."""
    live = None if rows.is_ragged else rows.weights
    if live is not None and live.ndim > 1:
        live = dead_rows.any_step(live != 0)
    applying.check_inputs(model, trained.params, trained.state, rows.x, live)


def check_values(task: Task, traced: ModelTrace, trained: Trained, rows: Rows) -> None:
    """Raises for the first bad input or label that can be read, naming its row."""
    check_inputs(task.body, trained, rows)
    scores = traced.outputs_for(rows.x)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)
    has_two_lengths = task.has_user_loss and padded.is_padded(scores) and padded.is_padded(rows.y)
    if has_two_lengths and _loss_steps((task, trained.version), scores, rows.y):
        kinds.refuse_labels_past_the_end(scores, rows.y, rows.weights)


@by_outline
def _loss_steps(fixed: tuple[Task, Version], scores: Inputs, y: Inputs) -> list[int] | None:
    """None unless the user's loss gets plain arrays in the place of a `Padded`."""
    steps = user_losses.steps_of_terms(fixed[0].loss, scores, y)
    return None if steps is None else steps.get("loss", [])


def show_labels_to_user_loss(task: Task, traced: ModelTrace, version: Version, rows: Rows) -> None:
    """Traces the user's loss with the labels in sight, so that a built-in one in it can raise."""
    if not task.has_user_loss or rows.y is None or not all(map(is_readable, rows.arrays)):
        return
    outputs = traced.outputs_for(rows.x)
    if padded.has_padding(outputs) and not padded.has_padding(rows.y):
        return  # Which labels are padding is not known yet.
    if Rows(outputs, rows.y, rows.weights).is_ragged:
        return
    is_stepwise = _loss_steps((task, version), outputs, rows.y) is not None
    step = max(1, tuning.PIECE_ELEMENTS * rows.size // max(1, total_size(outputs)))
    for start in range(0, rows.size, step):
        piece = rows._replace(x=None).cut(start, start + step).map(np.asarray)
        live = np.ones(piece.size, bool) if piece.weights is None else piece.weights != 0
        live = piece.live_in_all_terms() if piece.term_weights else live
        y = _live_labels(piece.y, live, is_stepwise)

        def run(outputs: Inputs, y: Inputs = y) -> None:
            with jax.ensure_compile_time_eval():
                user_losses.called(task.loss, outputs, y)

        like = resized(padded.plain(outputs) if is_stepwise else outputs, piece.size)
        if y is not None:
            with naming(f"counting from row {start}"):
                jax.eval_shape(run, like)


def _live_labels(y: Inputs, live: np.ndarray, as_arrays: bool) -> Inputs:
    """`y` with a live label in the place of each other one. None: there is no live one."""

    def one(entry: Inputs) -> Inputs:
        array, keep = padded.plain(entry), live
        if padded.is_padded(entry):
            keep = sums.only(entry.real_steps, dead_rows.live_rows(array, live))
        keep = dead_rows.live_rows(array, keep)
        if not keep.any():
            return None
        array = np.where(pad_dims(keep, array.ndim), array, array[keep][0])
        array = jax.device_put(narrow(array))
        return (
            padded.Padded(array, entry.lengths)
            if padded.is_padded(entry) and not as_arrays
            else array
        )

    labels = jax.tree.map(one, y, is_leaf=padded.is_padded)
    return labels if len(padded.entries(labels)) == len(padded.entries(y)) else None
