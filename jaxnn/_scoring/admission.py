"""Checks that data, model and loss fit each other, before anything is computed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_readable, resized, structs
from jaxnn._core.inputs import named
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._data import passes
from jaxnn._data.rows import Rows
from jaxnn._layers.activations import activate
from jaxnn._layers.base import Layer, checked_state, refuse_inputs, run
from jaxnn._layers.places import is_built_in, keeps_steps, places
from jaxnn._losses import means
from jaxnn._scoring import heads
from jaxnn._scoring.task import Task


class Trained(NamedTuple):
    """All that a model needs besides its inputs."""

    params: Params
    state: State
    key: Array | None = None


def by_outline(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Keeps the results of `function(fixed, *trees)`, which gets the outlines of the trees."""

    @functools.lru_cache(maxsize=256)
    def kept(fixed: object, structure: PyTree, leaves: tuple[Leaf, ...], _: object) -> PyTree:
        outlines = structs([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
        return function(fixed, *jax.tree.unflatten(structure, outlines))

    def call(fixed: object, *trees: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(trees)
        arrays = [leaf if hasattr(leaf, "dtype") else structs(leaf) for leaf in leaves]
        outline = tuple([(array.shape, array.dtype) for array in arrays])
        return kept(fixed, structure, outline, jax.enable_x64.value)

    return functools.wraps(function)(call)


def _infer(model: Layer, trained: Trained, rows: Rows) -> Inputs:
    state = checked_state(model, *trained[:2])
    x, _, context = passes.prepare(
        model, rows, passes.live_row(rows), key=trained.key, training=False
    )
    return run(model, trained.params, state, x, context)[0]


@by_outline
def outputs_like(model: Layer, trained: Trained, rows: Rows) -> Inputs:
    """The outline of the model's outputs. It raises if the params, state or inputs do not fit."""
    outputs = jax.eval_shape(functools.partial(_infer, model), trained, rows)
    entries = [own for _, own in named("", outputs)]
    shapes = [getattr(padded.plain(own), "shape", ()) for own in entries]
    if {shape[:1] for shape in shapes} != {(rows.size,)}:
        raise ValueError(
            f"the model must return an array or a dict of them, with a row for each of the "
            f"{rows.size} rows of x, but gave {jax.tree.map(np.shape, outputs)}."
        )
    return outputs


def is_beyond_doubt(model: Layer) -> bool:
    """Whether the model is known to hide no softmax or sigmoid."""
    return is_built_in(model) and not any(place.layer._squashes() for place in places(model))


@by_outline
def hidden_head(model: Layer, trained: Trained, rows: Rows) -> str | None:
    """A final softmax or sigmoid that the model does not declare."""
    if is_beyond_doubt(model):
        return None
    program = jax.make_jaxpr(functools.partial(_infer, model))(trained, rows)
    return heads.final_activation(program, len(program.in_avals))


@by_outline
def _doubt(task: Task, trained: Trained, rows: Rows) -> str | None:
    """Raises for shapes that do not fit. Returns a warning, if an activation is applied twice."""
    scores = outputs_like(task.body, trained, rows)
    for own in task.kinds:
        own.check(scores, rows.y, rows.weights)
    if task.own_metrics:
        given = scores, rows.y, rows.weights
        one, two = (jax.eval_shape(task.statistics, *resized(given, size)) for size in (2, 3))
        for metric in task.own_metrics:
            if one[metric.name] != two[metric.name]:
                raise ValueError(f"the statistics of {metric.name!r} must be summed over the rows.")
    kind = means.kind_of(task.loss)
    if isinstance(scores, dict) or (kind and (task.head or kind.outputs != "logits")):
        return None
    head = task.head or hidden_head(task.body, trained, rows)
    if head not in ("softmax", "sigmoid"):
        return None
    if kind is None:
        outputs = jax.eval_shape(functools.partial(activate, task.head), scores)
        program = jax.make_jaxpr(task.loss)(padded.plain(outputs), means.as_given(rows.y))
        if not heads.takes_logits(program, len(program.in_avals)):
            return None
    return (
        f"the model ends in a {head}, but the loss takes logits, so the {head} is applied twice "
        "and the loss is wrong. Have the model return logits, or end a Sequential with "
        f"Activation({head!r}) and leave loss=None."
    )


def check_shapes(task: Task, trained: Trained, rows: Rows) -> None:
    if doubt := _doubt(task, trained, Rows(*rows[:3])):
        checks.warn(doubt)


def check_values(task: Task, trained: Trained, rows: Rows) -> None:
    """Raises for the first bad id or label that can be read, naming its row."""
    check_inputs(task.body, rows)
    scores = outputs_like(task.body, trained, Rows(*rows[:3]))
    if padded.is_padded(scores) and padded.is_padded(rows.x) and keeps_steps(task.body):
        scores = padded.Padded(scores.values, rows.x.lengths)
    for kind in task.kinds:
        kind.check(scores, rows.y, rows.weights)


def check_inputs(model: Layer, rows: Rows) -> None:
    """A step of weight 0 still exists, so only whole rows of weight 0 may hold anything."""
    live = rows.weights
    if live is not None and live.ndim > 1:
        live = (live != 0).any(axis=tuple(range(1, live.ndim)))
    refuse_inputs(model, rows.x, live)


def try_own_loss(task: Task, trained: Trained, rows: Rows) -> None:
    """Shows the labels to the user's loss, so that a built-in one inside it can refuse them."""
    if not task.has_own_loss or rows.y is None or not all(map(is_readable, rows.arrays)):
        return
    outputs = outputs_like(task.body, trained, Rows(*rows[:3]))
    if padded.has_padding(outputs) and not padded.has_padding(rows.y):
        return  # Which labels are padding is not known yet.
    outputs = padded.plain(outputs)
    elements = sum(array.size for array in jax.tree.leaves(outputs))
    step = max(1, tuning.PIECE_ELEMENTS * rows.size // max(1, elements))
    for start in range(0, rows.size, step):
        y, weights = jax.tree.map(lambda a, i=start: np.asarray(a[i : i + step]), rows[1:3])
        like = resized(outputs, min(step, rows.size - start))
        try:
            means.mean_loss(
                task.loss,
                jax.tree.map(lambda a: np.full(a.shape, 0.5, a.dtype), like),
                y,
                weights=weights,
            )
        except ValueError as error:
            raise ValueError(f"counting from row {start}: {error}") from error
