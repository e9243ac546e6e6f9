"""`evaluate`, for a data set that is given as arrays."""

import functools
import math

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Array, Inputs, Loss, MetricValues, Params, SampleWeights, State
from jaxnn._data import batches
from jaxnn._data.rows import as_rows, require_nonempty, with_scaled_weights
from jaxnn._engine import data_checks, scoring
from jaxnn._engine.model_trace import Variables
from jaxnn._engine.target import Target
from jaxnn._engine.task import MetricsOption, Task, make_task
from jaxnn._evaluation import host_sums
from jaxnn._evaluation.host_sums import HostSums
from jaxnn._evaluation.sending import on_mesh, pieces_for
from jaxnn._model.function import Model


@entry_point
def evaluate(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    state: State = None,
    weights: SampleWeights = None,
    loss: Loss | None = None,
    metrics: MetricsOption = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> MetricValues:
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
    task = make_task(model, loss, metrics)
    rows = require_nonempty(as_rows(x, y, weights, ragged=task.takes_ragged_rows))
    rows, exponent = with_scaled_weights(rows)
    batch_size = checks.optional_count("batch_size", batch_size)
    variables = Variables(params, state, checks.optional_key(key))
    on_host = rows.on_host
    # Labels on the device are not copied back to be checked. A bad one makes the loss NaN, so they
    # are checked only then. Other metrics may read labels that the loss does not.
    checks_first = on_host or metrics is not None or padded.has_padding(rows.x)

    def results_on(target: Target) -> MetricValues:
        plan = scoring.choose_plan(task.body, task, target, variables, rows, batch_size)
        scoring.check_fits_in_memory(plan)
        if checks_first:
            data_checks.check_values(task, plan.trace, variables, rows)
        if target.mesh is None and (not on_host or rows.size <= batches.piece_rows(rows)):
            results = compiled(scoring.metrics, task, plan)(variables, rows.ready())
        else:
            with devices.use_mesh(target.mesh):
                sums_of = compiled(scoring.metric_sums, task, plan)
                placed = on_mesh(variables, target)
                parts = (
                    HostSums(sums_of(scoring.with_piece_key(placed, number), piece))
                    for number, piece in enumerate(pieces_for(plan, rows))
                )
                total = functools.reduce(host_sums.add, parts, None)
                results = compiled(Task.metrics, task)(host_sums.for_device(total))
        if _may_be_nan(results["loss"]):
            if not checks_first:
                data_checks.check_values(task, plan.trace, variables, rows)
            if not is_traced(results["loss"]):
                data_checks.show_labels_to_user_loss(task, plan.trace, rows)
        return results

    results = Target.of(rows.arrays[0], params, mesh).run(results_on)
    return host_sums.as_reported(task, results, exponent)


def _may_be_nan(loss: Array) -> bool:
    return isinstance(loss, jax.core.Tracer) or math.isnan(np.asarray(loss))
