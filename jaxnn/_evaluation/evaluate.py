"""Defines `evaluate`, which computes a model's loss and metrics on a data set of arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.caching import memoize_by_placement
from jaxnn._core.types import Array, Inputs, Loss, MetricValues, Params, SampleWeights, State
from jaxnn._data.rows import Rows, as_rows, require_nonempty, rescale_sample_weights
from jaxnn._engine import data_checks, scoring
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import Variables
from jaxnn._engine.plan import Plan
from jaxnn._engine.task import MetricsOption, Task, make_task
from jaxnn._evaluation import host_sums
from jaxnn._evaluation.host_sums import HostSums
from jaxnn._evaluation.transfer import (
    approve_one_piece,
    approve_pieces,
    is_one_piece,
    place_variables,
)
from jaxnn._model.apply import has_input_checks
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model


@api_boundary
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
    batch_size: int | np.integer | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> dict[str, Array]:
    """Computes a model's mean loss and its metrics, such as accuracy, on a data set.

    The model runs in inference mode, so dropout is off. The rows (examples) are processed a few at
    a time, so working memory does not grow with the size of the data set.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(rows, ...)`: an array, a `Padded`, or a pytree of them. NumPy, h5py and
            zarr arrays are sent to the device one slice at a time.
        y: Labels or targets of shape `(rows, ...)`, in the same forms as `x`. Class labels are
            integers of shape `(rows,)`. Pass None if your own loss needs no targets.
        state: The model's state, such as batch norm's running statistics. Leave it out if the model
            has none.
        weights: Sample weights of shape `(rows,)`, or `(rows, time)` for one per time step. The
            loss and the metrics are then weighted means, and a row of weight 0 is ignored. In
            general, the weights have the leading axes of the losses that `loss` returns. If `loss`
            returns a dict of terms, a dict here gives each term its own weights, and the result
            `"loss"` then adds up the terms' weighted means. The dict may also have weights for a
            built-in metric, under the metric's name.
        loss: A function `loss(outputs, y)`, such as `squared_error`, that returns one value per
            row: shape `(rows,)`, or `(rows, time)` for one per time step. `outputs` is what
            `model.apply` returns. The function may also return a dict of named terms, with their
            total under `"loss"`. The default is the cross-entropy, computed from logits: the
            sigmoid cross-entropy if the model ends in a sigmoid, and the softmax cross-entropy
            otherwise.
        metrics: One metric or a list of them. Each is a built-in function such as `jaxnn.accuracy`,
            its name as a string, or a custom `Metric`. For a function that takes `average` or `k`,
            use a name that includes that option, such as `"macro_f1"`, `"weighted_recall"`,
            `"class_iou"` (one value per class) or `"top_5_accuracy"`. `"perplexity"` is a name too.
            `"roc_auc"` and `"average_precision"` keep every row's scores in memory. The default is
            `"accuracy"` or `"binary_accuracy"` for a built-in cross-entropy, and no metric for any
            other loss.
        batch_size: The maximum number of rows to compute at once. By default, jaxnn picks a size
            that suits the device. It passes all the rows at once, though, if the model uses random
            numbers, or if it cannot tell that your own layers and loss treat each row
            independently. A layer or loss of your own that declares no `Traits` gets batches of
            exactly `batch_size` rows, and then the remaining rows.
        mesh: A `jax.sharding.Mesh`, to use several devices. The rows are sharded over its first
            axis.
        key: A random key, for layers that sample at inference. Each batch gets a different key
            derived from it.

    Returns:
        A dict with the mean `"loss"` and each metric by name. It also has the other terms of a loss
        that returns a dict, and whatever the layers pass to `Context.add_loss` and `Context.log`.
        The values are scalar arrays, except for metrics such as `"class_f1"`, of shape
        `(classes,)`, and `"confusion_matrix"`, of shape `(classes, classes)`.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> results = jaxnn.evaluate(model, model.init(key), x, y)
    >>> print(f"loss {results['loss']:.2f}, accuracy {results['accuracy']:.2f}")
    loss 0.70, accuracy 0.50
    """
    task = make_task(model, loss, metrics)
    # Ragged arrays differ in their numbers of rows, like the nodes and edges of a graph.
    rows = require_nonempty(as_rows(x, y, weights, ragged=task.takes_ragged_rows))
    # Extreme weights are divided by `2**weight_exponent`, so that float32 can sum them.
    rows, weight_exponent = rescale_sample_weights(rows)
    max_rows = checks.optional_integer("batch_size", batch_size)
    variables = Variables(params, state, checks.optional_key(key))
    results = _prepare((variables, rows), task, max_rows, mesh)(variables, rows)
    return host_sums.finalize_results(task, results, weight_exponent)


@memoize_by_placement
def _prepare(
    arrays: tuple[Variables, Rows], task: Task, max_rows: int | None, mesh: Mesh | None
) -> Callable[[Variables, Rows], MetricValues]:
    """Does the work that depends only on shapes, and returns a function that does the rest."""
    variables, rows = arrays
    # An invalid label makes a built-in loss NaN, so labels are checked only after a NaN. That saves
    # time, and on a device a copy. It does not serve labels that only a metric reads.
    loss_reads_all_labels = len({spec.targets for spec in task.expected_inputs}) == 1
    check_first = (
        (task.expected_inputs and (task.has_user_loss or not loss_reads_all_labels))
        or (rows.on_host and has_input_checks(task.model, rows.x))
        or padded.has_padding(rows)
        or rows.term_weights
    )

    def prepare_on(hardware: Hardware) -> Callable[[Variables, Rows], MetricValues]:
        # The plan holds the execution choices, such as how many rows to compute at once.
        plan = scoring.choose_plan(task.model, task, hardware, variables, rows, max_rows)
        checks_first = check_first or (rows.on_host and not is_one_piece(rows, hardware))
        if is_one_piece(rows, hardware):
            make_function = functools.partial(compiled, scoring.metrics, task)
            run = approve_one_piece(plan, make_function, variables, rows)
        else:
            run = functools.partial(_evaluate_in_pieces, task, plan)

        def check_and_run(variables: Variables, rows: Rows) -> MetricValues:
            if checks_first:
                data_checks.check_values(task, plan.trace, variables, rows)
            results = run(variables, rows)
            if _may_be_nan(results["loss"]):
                if not checks_first:
                    data_checks.check_values(task, plan.trace, variables, rows)
                if not is_traced(results["loss"]):
                    data_checks.check_labels_in_user_loss(task, plan.trace, rows)
            return results

        return check_and_run

    return Hardware.from_arrays(rows.arrays[0], variables.params, mesh).prepare(prepare_on)


def _evaluate_in_pieces(task: Task, plan: Plan, variables: Variables, rows: Rows) -> MetricValues:
    """Sends the rows to the devices in slices ("pieces"), and adds their sums on the host."""
    with devices.unset_user_mesh(plan.hardware.mesh):
        make_function = functools.partial(compiled, scoring.metric_sums, task)
        placed = place_variables(variables, plan.hardware)
        sum_piece, pieces = approve_pieces(plan, make_function, placed, rows)
        piece_sums = (
            HostSums(sum_piece(scoring.with_piece_key(placed, index), piece))
            for index, piece in enumerate(pieces)
        )
        total = functools.reduce(host_sums.add, piece_sums, None)
        return compiled(Task.metrics, task)(host_sums.to_jax_dtypes(total))


def _may_be_nan(loss: Array) -> bool:
    """Returns whether the loss is NaN, or is a tracer whose value is unknown."""
    return isinstance(loss, jax.core.Tracer) or math.isnan(np.asarray(loss))
