"""`evaluate`, for a data set that is given as arrays."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices, programs
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.errors import entry_point
from jaxnn._core.formulas import is_plain
from jaxnn._core.types import Array, Figures, Inputs, Leaf, Loss, Params, State, Weights
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._engine import data_checks, scoring, versions
from jaxnn._engine.model_traces import Trained, trace
from jaxnn._engine.plan import Job
from jaxnn._engine.route import Route, Target
from jaxnn._engine.task import Metrics, Task, make_task
from jaxnn._evaluation import totals
from jaxnn._evaluation.sending import on_mesh, pieces_for
from jaxnn._model.function import Model
from jaxnn._model.layer import Layer
from jaxnn._model.structure import promises

# Calls that have passed the checks, which take longer than scoring a few hundred rows. Their
# params are checked whenever the program is traced.
_CHECKED_CALLS: dict[Hashable, tuple[Task, programs.Compiled]] = {}


def tally_rows(task: Task, route: Route, trained: Trained, rows: Rows) -> totals.Total:
    total = None
    for number, piece in enumerate(pieces_for(route, rows)):
        sums = scoring.compiled_tally(task, route)(scoring.for_piece(trained, number), piece)
        total = totals.add(total, totals.Total(sums))
    assert total is not None
    return total._replace(exponent=rows.exponent)


def reported(task: Task, figures: Figures, exponent: Leaf) -> Figures:
    if exponent is not None and "confusion_matrix" in (m.name for m in task.named_metrics):
        cells = in_users_units(figures["confusion_matrix"], exponent)
        figures = figures | {"confusion_matrix": jnp.asarray(cells)}
    return {name: figures[name] for name in task.in_order(figures)}


def _simple_call(model: Model, x: Inputs, y: Inputs) -> Hashable:
    """All that the checks of a call depend on, if it has a layer and two arrays on a device."""
    is_simple = isinstance(model, Layer) and all(
        isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) for array in (x, y)
    )
    return (
        (model, x.shape, x.dtype, x.sharding, y.shape, y.dtype, is_plain()) if is_simple else None
    )


def _may_be_nan(loss: Array) -> bool:
    return isinstance(loss, jax.core.Tracer) or math.isnan(np.asarray(loss))


@entry_point
def evaluate(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    state: State = None,
    weights: Weights = None,
    loss: Loss | None = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> Figures:
    """Scores a model on a data set, in one pass whose working memory does not grow with the rows.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: An array, a `Padded` or a dict of them, with the rows on the first axis. Host data and
            h5py or zarr arrays are fed in pieces.
        y: Labels or targets, of the same kinds. None is for a loss of your own that needs none.
        state: The running statistics, if the model has any.
        weights: A leading part of the loss's shape. A row of weight 0 is gone. For a loss of named
            terms, a dict gives terms weights of their own, and `"loss"` adds up their means.
        loss: A function of `apply`'s outputs and `y`, with one value for each row. None is the
            cross-entropy of the logits: sigmoid after a final sigmoid, and softmax otherwise. It
            may give a dict of terms, with the objective under `"loss"`.
        metrics: Names, or `Metric` objects. None is `accuracy` or `binary_accuracy` to match a
            built-in cross-entropy, and no metric for any other loss.
        batch_size: The most rows to compute at once. A model or loss with no traits gets
            batches of exactly this size, and then the rest. None is tuned for the device. Code
            that is not proven to keep rows apart, or that samples, then gets all rows at once.
        mesh: Devices to split the rows over, along the first axis.
        key: For layers that sample at inference. Each batch draws from a key of its own.

    Returns:
        `"loss"`, its other terms, the model's side outputs and each metric, by name.

    >>> from jaxnn import Dense
    >>> params = {"weight": np.eye(2), "bias": np.zeros(2)}
    >>> float(evaluate(Dense(2, 2), params, [[3.0, 1.0], [2.0, 0.0]], [0, 1])["accuracy"])
    0.5
    """
    options = weights, loss, metrics, batch_size, mesh, key
    call = _simple_call(model, x, y) if all(option is None for option in options) else None
    if (checked := _CHECKED_CALLS.get(call)) and devices.is_on_one_device(params):
        task, score = checked
        figures = score(Trained(params, state), Rows(x, y))
        if not _may_be_nan(figures["loss"]):
            return {name: figures[name] for name in task.in_order(figures)}
    task = make_task(model, loss, metrics)
    rows = refuse_empty(as_rows(x, y, weights, ragged=promises(task.body).mixes_rows))
    batch_size = checks.optional_count("batch_size", batch_size)
    target, trained = (
        Target.of(rows.arrays[0], params, mesh),
        Trained(params, state, checks.optional_key(key)),
    )
    trained = versions.for_scoring(task.body, task, trained, rows)
    if not task.is_built_in:
        task = dataclasses.replace(task, is_versioned=True)
    traced = trace(task.body, trained, rows)
    data_checks.check_shapes(task, traced, trained.version, rows)
    # Labels on the device are not copied back to be checked. A bad one makes the loss NaN, so we
    # check only then. Other metrics may read labels that the loss does not.
    check_first = rows.on_host or metrics is not None or padded.has_padding(rows.x)

    def figures_on(target: Target) -> Figures:
        epoch = None if is_traced(trained) else rows
        job = Job(task.body, task, trained, rows, target, most_rows=batch_size, epoch=epoch)
        route = scoring.route_that_fits(job)
        if check_first:
            data_checks.check_values(task, traced, trained, rows)
        if target.mesh is None and (not rows.on_host or rows.size <= batches.piece_rows(rows)):
            if call and task.is_built_in and target.device is not None:
                _remember(call, task, scoring.score(task, route))
            return scoring.score(task, route)(trained, rows.ready())
        with devices.using(target.mesh):
            total = tally_rows(task, route, on_mesh(trained, target), rows)
            return scoring.finish(task, trained.version)(totals.for_device(total))

    figures = target.run(figures_on)
    if _may_be_nan(figures["loss"]):
        if not check_first:
            data_checks.check_values(task, traced, trained, rows)
        if not is_traced(figures["loss"]):
            data_checks.show_labels_to_user_loss(task, traced, trained.version, rows)
    return reported(task, figures, rows.exponent)


def _remember(call: Hashable, task: Task, score: programs.Compiled) -> None:
    if len(_CHECKED_CALLS) >= 32:
        _CHECKED_CALLS.clear()
    _CHECKED_CALLS[call] = task, score
