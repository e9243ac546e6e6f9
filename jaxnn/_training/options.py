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

    `fit`, `fit_batches` and `sweep` catch it, and return the result so far.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> def stop_when_good(epoch, metrics):
    ...     if metrics["loss"] < 0.5:
    ...         raise jaxnn.StopTraining
    >>> options = dict(optimizer=optax.sgd(1), key=key, epochs=100, on_report=stop_when_good)
    >>> jaxnn.fit(model, model.init(key), x, y, **options).epochs_run
    2
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The validated options of a training call.

    `keywords.takes_options` copies these descriptions into the docstrings of the entry points.

    Args:
        key: The random key for shuffling and dropout.
        epochs: The maximum number of passes over the data. Each epoch adds one report to the
            history. A report is one value of the loss and of every metric.
        steps: The maximum number of training steps, as an alternative to `epochs`. The data repeats
            as needed. The history gets a report every `report_every` steps and at the end, and has
            a `"step"` key.
        report_every: With `steps`, the number of steps between reports. The default is 100.
        validate_every: With `steps`, the number of steps between validations, which must be a
            multiple of `report_every`. By default every report is validated, and the last one
            always is. The `val_` metrics of the other reports are NaN.
        batch_size: The number of rows (examples) per step. None trains on the full data set at
            once. The rows are shuffled for each epoch, and the last batch may be smaller.
        steps_per_epoch: The number of batches per epoch. Each epoch continues where the last one
            stopped, and the loader restarts when it ends. If `batches` is a function, it is still
            called for each epoch. None makes an epoch one pass over the loader.
        prefetch: Whether to read ahead while the device trains: by one batch, or by up to 128
            small ones, and never past a report. If False, batches are read strictly between steps.
            The loader always runs on the calling thread.
        per_process: Whether each process yields only its own shard of every batch. All shards of a
            batch must have the same shape.
        state: The model's initial state, such as batch norm's running statistics. The default is
            `model.init_state()`.
        loss: A function `loss(outputs, y)` with one value per row, as in `evaluate`. The default is
            cross-entropy.
        penalty: A function of the params that returns a scalar, such as `l2_penalty(1e-4)`. It is
            added to the objective, but not to the reported loss.
        metrics: Metric functions, names or `Metric` objects, as in `evaluate`. Each is computed on
            `validation`, and stored under a name such as `"val_accuracy"`. A built-in metric that
            you list here is also computed on the training batches, and stored under a name such as
            `"accuracy"`. That value uses the same outputs as the loss: with dropout and `augment`,
            and before each update. `"roc_auc"`, `"average_precision"` and the default metrics are
            computed only on `validation`.
        validation: Held-out data `(x, y)` or `(x, y, weights)`, which is evaluated for each report,
            without `augment`. `fit_batches` also accepts a source of batches, and reads all of them
            each time.
        patience: Stops training after this many validations without improvement, and returns the
            best params.
        monitor: The key of the history that determines `best_epoch` and early stopping. The default
            is `"val_loss"`. Lower is better for a loss, and each metric knows whether higher or
            lower is better.
        min_delta: The margin by which the monitored metric must beat its best value to count as an
            improvement.
        checkpoint: A file path or a `CheckpointFolder` to save the run to, and to resume from if it
            exists. A checkpoint from a different run raises an error and is not modified. If the
            process receives SIGTERM, it writes the checkpoint before it ends.
        checkpoint_every: The number of epochs between writes. With `steps`, it is a number of steps
            and a multiple of `report_every`. The default is about twice a minute, or less often if
            writing is slow.
        mesh: A `jax.sharding.Mesh`, to use several devices. Each batch is sharded over its first
            axis. `sweep` shards its runs instead, unless the params are sharded. The default is the
            mesh of the params, if they are sharded.
        progress: Whether to show a progress bar. By default it is shown in a terminal or notebook.
        on_report: `on_report(index, metrics)` is called on the host for each report, counting from
            0. With `steps`, the metrics also include the `"seconds"` of training since the last
            report, `"rows_per_second"` and `"flops_per_second"`. It may raise `StopTraining`.
        on_epoch: `on_epoch(result)` is called after `on_report`, with the result so far. The arrays
            of that result stay valid as training continues. It may raise `StopTraining`.
        track: A function `track(train_state, grads, updates)` that returns a dict of scalars, such
            as the gradient's norm. It is compiled into each step, and its means over each report
            are added to the history. `train_state` is from before the update. `grads` and `updates`
            have None in place of frozen params.
        after_step: A function `after_step(params, step)` that returns new params, for example to
            prune or clip them. It is compiled into each step, and runs after the update and before
            `ema` is applied. It may also change frozen params, but no running statistics. `step` is
            the number of updates so far.
        augment: A function `augment(key, x, y)` that returns a new `(x, y)` for each training
            batch. It is compiled into each step. If the sample weights have more than one axis, as
            with one weight per pixel or token, it is called as `augment(key, x, y, weights)`, and
            must also return the weights, flipped or cropped like `y`.
        ema: The decay per update, such as 0.999, of an exponential moving average of the params.
            Validation and the result then use the debiased average, with running statistics
            computed for that average.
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
