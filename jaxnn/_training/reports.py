"""Makes a report on the device: computes metrics for the history, and applies early stopping.

A report is one item of the history. It covers the training steps since the previous report.
A `Run` is the state of the training loop, and a `Task` is a model with its loss and metrics.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.arrays import tree_where
from jaxnn._core.types import MetricValues, Shape
from jaxnn._engine.task import Task
from jaxnn._training import optimizers
from jaxnn._training.options import Options
from jaxnn._training.run import LoopConstants, Run
from jaxnn.losses._means import LossSums, reported_mean
from jaxnn.metrics._names import Metric


class Monitor(NamedTuple):
    """The metric that determines which report is the best."""

    name: str | None  # A key of the history. If None, the last report counts as the best.
    sign: int  # 1 if lower is better, and -1 if higher is better.
    needs_validation: bool  # Whether only reports with validation can become the best.


def choose_monitor(task: Task, options: Options, shapes: Mapping[str, Shape]) -> Monitor:
    """Checks the `monitor` option against `shapes`, the shape of each available metric."""
    name, is_validated = options.monitor, options.validation is not None
    if not is_validated and (unavailable := task.ranking_metrics + task.user_metrics):
        reason = "needs every score at once" if task.ranking_metrics else "is a custom Metric"
        raise ValueError(
            f"{unavailable[0].name} {reason}, so it is computed only on validation data. Pass "
            "validation=(x, y), or call evaluate after training."
        )
    if not is_validated and name is None and (options.patience or options.min_delta):
        raise ValueError(
            "patience= and min_delta= work on validation data. Pass validation=(x, y), or watch "
            'the training loss with monitor="loss".'
        )
    if name is None:
        return Monitor("val_loss" if is_validated else None, sign=1, needs_validation=is_validated)
    checks.choice("monitor", name, list(shapes))
    if shapes[name]:
        raise ValueError(f"monitor= needs one number for each epoch, but {name} is an array.")
    metrics = task.named_metrics + task.user_metrics
    metric = next(
        (metric for metric in metrics if name in (metric.name, f"val_{metric.name}")), None
    )
    if metric is not None and metric.higher_is_better is None:
        raise ValueError(f"to monitor {name}, set higher_is_better= in its Metric.")
    return Monitor(name, -1 if metric and metric.higher_is_better else 1, is_validated)


def make_report(
    monitor: Monitor,
    training_metrics: tuple[Metric, ...],
    run: Run,
    constants: LoopConstants,
    validation: MetricValues | None,
) -> tuple[Run, MetricValues]:
    """Returns the run after a report, and the report's metrics, which are NaN if it is invalid.

    A report is invalid if the run has already stopped, a loss is not finite, or the monitored
    metric is NaN. An invalid report stops the run.
    """
    # Each of `run.sums` is a Kahan sum: a pair of the total and its rounding error.
    totals = {name: total for name, (total, _) in run.sums.items()}
    metrics = {m.name: m.finalize(totals.pop(m.name)).astype(float) for m in training_metrics}
    metrics |= {name: reported_mean(name, LossSums(total)) for name, total in totals.items()}
    metrics |= {f"val_{name}": value.astype(float) for name, value in (validation or {}).items()}
    # Only a report that has the monitored metric is compared with the best so far.
    is_compared = validation is not None or not monitor.needs_validation
    value = monitor.sign * metrics[monitor.name if is_compared and monitor.name else "loss"]

    is_valid = ~run.stopped & ~jnp.isnan(value)
    is_valid &= jnp.isfinite(metrics["loss"]) & jnp.isfinite(metrics.get("val_loss", 0.0))
    # A report is also invalid if the optimizer skipped every step in it.
    if optimizers.may_skip(run.learner.train_state.opt_state):
        is_valid &= (run.learner.skipped_steps == 0) | LossSums(run.sums["loss"][0]).weight.any()

    # `best_report` starts below 0 if training continues an earlier `fit`, whose best it must beat.
    is_first = (run.reports == 0) & (run.best_report == 0)
    has_improved = is_first | (value < run.best_value - constants.min_delta)
    is_best = is_valid & is_compared & (has_improved | (monitor.name is None))
    best_report = jnp.where(is_best, run.reports, run.best_report)
    reports_since_best = run.reports - best_report
    is_out_of_patience = (
        run.best is not None and is_compared and reports_since_best >= constants.patience
    )
    run = run._replace(
        reports=run.reports + is_valid.astype(jnp.int32),
        sums=jax.tree.map(jnp.zeros_like, run.sums),
        best=run.best and tree_where(is_best, run.learner.variables, run.best),
        best_value=jnp.where(is_best, value, run.best_value),
        best_report=best_report,
        stopped=~is_valid | is_out_of_patience,
        diverged=run.diverged | (~run.stopped & ~is_valid),
    )
    return run, {name: jnp.where(is_valid, value, jnp.nan) for name, value in metrics.items()}
