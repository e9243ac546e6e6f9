"""Documents and validates the options that `fit`, `fit_batches` and `sweep` share.

`fit` trains on arrays, `fit_batches` on a data loader, and `sweep` trains many runs at once.
`keywords.py` declares which of them takes which option, and the types that users may pass.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax.sharding import Mesh

from jaxnn._core import checks
from jaxnn._core.types import Array, ArrayLike, FilePath, Inputs, Loss, Params, Penalty, State
from jaxnn._engine.task import MetricsOption
from jaxnn._files.folders import CheckpointFolder
from jaxnn._model.fields import set_fields
from jaxnn._training.state import TrainState

Augment = (
    Callable[[Array, Inputs, Inputs], tuple[Inputs, Inputs]]
    | Callable[[Array, Inputs, Inputs, Inputs], tuple[Inputs, Inputs, Inputs]]
)
Track = Callable[[TrainState, Params, Params], Mapping[str, ArrayLike]]
AfterStep = Callable[[Params, Array], Params]


class StopTraining(Exception):
    """An exception to raise in `on_report` or `on_epoch` to end training early.

    The training call catches it, and returns the result so far.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The validated options of a training call.

    `keywords.takes_options` copies these descriptions into the docstrings of the entry points.

    Args:
        key: The random key for shuffling and dropout.
        epochs: The maximum number of passes over the data. Each epoch adds one report, which is one
            value of every metric, to the history.
        steps: The maximum number of training steps, as an alternative to `epochs`. The data repeats
            as needed. The history gets a report every `report_every` steps and at the end, and has
            a `"step"` key.
        report_every: With `steps`, the number of steps between reports. The default is 100.
        validate_every: With `steps`, the number of steps between validations, which must be a
            multiple of `report_every`. By default every report is validated, and the last one
            always is. The `val_` metrics of the other reports are NaN.
        batch_size: The number of rows (examples) per step. None trains on the full data set at
            once. Each epoch is reshuffled, and includes the smaller last batch.
        steps_per_epoch: The number of batches per epoch. Each epoch continues where the last one
            stopped, and the loader restarts when it ends. If `batches` is a function, it is still
            called for each epoch. None makes an epoch one pass over the loader.
        prefetch: Whether to read ahead while the device trains: by one batch, or by up to 128
            small ones, and never past a report. If False, batches are read strictly between steps.
            The loader always runs on the calling thread.
        per_process: Whether each process yields only its own shard of every batch. All shards of a
            batch must have the same shape.
        state: The initial running statistics, such as batch norm's. The default is
            `model.init_state()`.
        loss: A function `loss(outputs, y)` with one value per row, as in `evaluate`. The default is
            cross-entropy.
        penalty: A function of the params that is added to the objective, but not to the reported
            loss.
        metrics: Metric names, functions or `Metric` objects, as in `evaluate`. All are computed on
            `validation`, as in `"val_accuracy"`. A built-in metric is also recorded under its own
            name for the training batches of each report, from the outputs that the loss gets: with
            dropout and `augment`, and before each update. `"roc_auc"`, `"average_precision"` and
            the default metrics are not.
        validation: `(x, y)` or `(x, y, weights)`, evaluated for each report, without `augment`.
            `fit_batches` also accepts a source of batches, and reads all of them each time.
        patience: Stops training after this many validations without improvement, and returns the
            best params.
        monitor: The key of the history that determines `best_epoch` and early stopping. The default
            is `"val_loss"`. Lower is better for a loss, and each metric declares its own direction.
        min_delta: The margin by which the monitored metric must beat its best value to count as an
            improvement.
        checkpoint: A file or a `CheckpointFolder` to write to, and to resume from if it exists. A
            checkpoint from a different run raises an error and is not modified. SIGTERM writes the
            checkpoint before it ends the process.
        checkpoint_every: The number of epochs between writes. With `steps`, it is a number of steps
            and a multiple of `report_every`. The default is about twice a minute, or less often if
            writing is slow.
        mesh: The devices to shard each batch over, along the first axis. `sweep` shards its runs
            instead, unless the params are sharded. The default is the mesh of the params, if they
            are sharded.
        progress: Whether to show a progress bar. By default it is shown in a terminal or notebook.
        on_report: `on_report(index, metrics)` is called on the host for each report, counting from
            0. With `steps`, the metrics also include the `"seconds"` of training since the last
            report, `"rows_per_second"` and `"flops_per_second"`. It may raise `StopTraining`.
        on_epoch: `on_epoch(result)` is called after `on_report`, with the result so far. The arrays
            of that result stay valid as training continues. It may raise `StopTraining`.
        track: `track(train_state, grads, updates) -> {name: scalar}` runs on the device in each
            step, and its means over each report are added to the history. `train_state` is from
            before the update. `grads` and `updates` have None at frozen leaves.
        after_step: `after_step(params, step) -> params` runs on the device after each update and
            before `ema` is applied. It may also change frozen params, but no running statistics.
            `step` is the number of updates so far.
        augment: `augment(key, x, y) -> (x, y)` runs on the device for each training batch. If the
            sample weights have more than one axis, as with one weight per pixel or token, it is
            `augment(key, x, y, weights) -> (x, y, weights)`, and must move the weights with `y`.
        ema: The decay per update of an exponential moving average of the params. Validation and the
            result then use the debiased average, with running statistics computed for that average.
        micro_batch_size: Accumulates each batch's gradient over slices of at most this many rows,
            to save memory. The gradient stays the same.
        drop_last: Whether to drop each epoch's last batch if it is smaller than the first.
    """

    key: Array
    epochs: int | None = None
    steps: int | None = None
    report_every: int | None = None
    validate_every: int | None = None
    batch_size: int | None = None
    steps_per_epoch: int | None = None
    prefetch: bool = True
    per_process: bool = False
    state: State = None
    loss: Loss | None = None
    penalty: Penalty | None = None
    metrics: MetricsOption = None
    validation: Any = None  # Checked in `validation.py`. In cross-validation, each row's fold.
    patience: int | None = None
    monitor: str | None = None
    min_delta: float = 0.0
    checkpoint: FilePath | CheckpointFolder | None = None
    checkpoint_every: int | None = None
    mesh: Mesh | None = None
    progress: bool | None = None
    on_report: Callable[[int, dict[str, Any]], object] | None = None
    on_epoch: Callable[[Any], object] | None = None
    track: Track | None = None
    after_step: AfterStep | None = None
    augment: Augment | None = None
    ema: float | None = None
    micro_batch_size: int | None = None
    drop_last: bool = False

    def __post_init__(self) -> None:
        set_fields(self, key=checks.random_key(self.key))
        set_fields(
            self, min_delta=checks.number("min_delta", self.min_delta, "finite and at least 0")
        )
        for name in (
            "epochs",
            "steps",
            "report_every",
            "validate_every",
            "batch_size",
            "steps_per_epoch",
            "patience",
            "checkpoint_every",
            "micro_batch_size",
        ):
            set_fields(self, **{name: checks.optional_integer(name, getattr(self, name))})
        for name in ("prefetch", "per_process", "drop_last"):
            set_fields(self, **{name: checks.flag(name, getattr(self, name))})
        for name in ("on_report", "on_epoch", "track", "after_step", "augment"):
            checks.optional_function(name, getattr(self, name))
        if self.ema is not None:
            set_fields(self, ema=checks.number("ema", self.ema, "at least 0 and below 1"))
        if self.progress is not None:
            set_fields(self, progress=checks.flag("progress", self.progress))
        if isinstance(self.metrics, Iterator):  # A sweep reads the metrics once per model.
            set_fields(self, metrics=tuple(self.metrics))
        if self.checkpoint_every and not self.checkpoint:
            raise ValueError("checkpoint_every needs checkpoint=, the path of the file to write.")
        if self.steps:
            self._check_intervals()
        elif self.report_every or self.validate_every:
            raise ValueError("report_every and validate_every count steps, so they need steps=.")

    def _check_intervals(self) -> None:
        """Fills in the defaults of the `*_every` options, and checks that they line up."""
        set_fields(self, report_every=self.report_every or 100)
        if self.validate_every and self.validation is None:
            raise ValueError("validate_every needs validation=(x, y).")
        for name in ("validate_every", "checkpoint_every"):
            if (every := getattr(self, name)) and every % self.report_every:
                raise ValueError(
                    f"{name}={every} must be a multiple of report_every={self.report_every}."
                )
        set_fields(self, validate_every=self.validate_every or self.report_every)

    @property
    def num_reports(self) -> int:
        """The length of the history if training does not stop early."""
        return -(-(self.steps or self.epochs or 0) // (self.report_every or 1))

    @property
    def reports_per_validation(self) -> int:
        return (self.validate_every or 1) // (self.report_every or 1)
