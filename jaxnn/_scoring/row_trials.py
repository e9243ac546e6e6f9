"""Finds out whether code with no traits computes each row alone, so that it may be tiled.

Most code is proven to from its traced program. The rest is tried: two tiles against their union.
"""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import independence, padded, traces, trials
from jaxnn._core.arrays import is_float, is_traced, narrow, resized, structs
from jaxnn._core.outlines import by_outline, outline_key
from jaxnn._core.types import Inputs, PyTree
from jaxnn._data.rows import Rows
from jaxnn._layers.activations import activate
from jaxnn._layers.calls import run_model
from jaxnn._layers.context import Context
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import promises
from jaxnn._losses import user_losses
from jaxnn._scoring.model_traces import Trained, outputs_like, trace, trace_at_rare_rows
from jaxnn._scoring.task import Task

Verdict = bool | None  # None: the trial was inconclusive.
_verdicts: dict[Hashable, Verdict] = {}


def is_known_apart(model: Layer, trained: Trained, x: Inputs, *, training: bool) -> bool:
    """Whether the model says, or is proven, to let rows meet only through the mask."""
    said = promises(model)
    if said.declared or said.mixes_rows:
        return not said.mixes_rows
    return _is_proven((model, training), trained, x)


@by_outline
def _is_proven(options: tuple[Layer, bool], trained: Trained, x: Inputs) -> bool:
    model, training = options
    try:
        at_rare_rows, rare = trace_at_rare_rows(model, trained, x, training=training)
        real = trace(model, trained, x, training=training)
    except Exception:  # It takes only some numbers of rows.
        return False
    return independence.is_proven(at_rare_rows.program, rare, real.program)


def samples(model: Layer, trained: Trained, x: Inputs) -> bool:
    """Whether the model draws random numbers at inference."""
    return trained.key is not None and traces.draws(trace(model, trained, x).program)


def model_keeps_rows_apart(
    model: Layer, trained: Trained, x: Inputs, tile: int, *, training: bool
) -> Verdict:
    if is_known_apart(model, trained, x, training=training):
        return True
    if promises(model).mixes_rows:
        return False

    def outputs(trained: Trained, x: Inputs) -> Inputs:
        state = checked_state(model, trained.params, trained.state)
        context = Context(key=trained.key, training=training)
        return padded.plain(run_model(model, trained.params, state, x, context)[0])

    def arguments(size: int) -> tuple[Trained, Inputs]:
        return trained._replace(params=trials.perturbed(trained.params)), _first_rows(x, size)

    return _trial((model, training), outputs, arguments, (trained, x), tile)


def _loss_inputs(task: Task, trained: Trained, x: Inputs) -> Inputs:
    scores = outputs_like(task.body, trained, x)
    return jax.eval_shape(lambda scores: padded.plain(activate(task.head, scores)), scores)


def weighted_axes_apart(task: Task, trained: Trained, rows: Rows) -> int:
    """Along how many axes of the weights the loss is known to treat each entry alone."""
    if not task.has_user_loss:
        return rows.weights.ndim
    outputs = _loss_inputs(task, trained, rows.x)
    return user_losses.axes_kept_apart(
        task.loss, rows.weights.shape, outputs, user_losses.as_given(rows.y)
    )


def loss_keeps_rows_apart(task: Task, trained: Trained, rows: Rows, tile: int) -> Verdict:
    if task.loss_traits is not None:
        return task.loss_traits.rowwise is True
    outputs = _loss_inputs(task, trained, rows.x)
    if user_losses.keeps_apart((task.loss, (rows.size,)), outputs, rows.y):
        return True

    def arguments(size: int) -> tuple[None, PyTree]:
        random = np.random.default_rng(0)
        made_up = jax.tree.map(  # They could be logits or probabilities.
            lambda like: (random.uniform(0.1, 0.9, like.shape) * is_float(like)).astype(like.dtype),
            resized(outputs, size),
        )
        return None, (made_up, padded.cleaned(_first_rows(rows.y, size)))

    def terms(_: None, pair: PyTree) -> PyTree:
        return user_losses.terms(task.loss, *pair)

    return _trial((task.loss, trained.version), terms, arguments, (None, (outputs, rows.y)), tile)


def _first_rows(tree: Inputs, count: int) -> Inputs:
    def first(array: PyTree) -> PyTree:
        if isinstance(array, jax.ShapeDtypeStruct):  # What `augment` will make of the data.
            noise = np.random.default_rng(0).normal(size=(count, *array.shape[1:]))
            return (noise if is_float(array) else np.ones_like(noise)).astype(array.dtype)
        return narrow(devices.off_device(array)[:count])

    return jax.tree.map(first, tree)


def _trial(
    code: Hashable,
    function: Callable[[PyTree, PyTree], PyTree],
    arguments: Callable[[int], tuple[PyTree, PyTree]],
    sources: tuple[PyTree, PyTree],
    tile: int,
) -> Verdict:
    """Whether `function(shared, rows)` gives for two tiles what it gives for their union."""
    tile = min(tile, jax.tree.leaves(sources[1])[0].shape[0] // 2)
    key = code, outline_key((structs(sources[0]), resized(sources[1], tile)))
    if key in _verdicts or not tile or is_traced((sources, jax.random.key(0))):
        return _verdicts.get(key)

    def both(shared: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
        tiles = jax.tree.map(lambda array: array.reshape(2, tile, *array.shape[1:]), rows)
        apart = jax.lax.map(lambda one: function(shared, one), tiles)
        return function(shared, rows), jax.tree.map(lambda a: jnp.concatenate(list(a)), apart)

    verdict, shared_and_rows = None, arguments(2 * tile)
    if ready := trials.compiled(both, *shared_and_rows):
        program, tolerance = ready
        union, apart = program(*shared_and_rows)
        if not any(np.isnan(array).all() for array in jax.tree.leaves(union)):
            verdict = trials.largest_difference(union, apart, tolerance) is None
    if len(_verdicts) >= 1024:
        _verdicts.clear()
    _verdicts[key] = verdict
    return verdict
