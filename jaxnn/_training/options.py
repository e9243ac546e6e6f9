"""The options that `fit`, `fit_batches` and `sweep` share. Each is declared here, once."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from jax.sharding import Mesh

from jaxnn._core import checks
from jaxnn._core.types import Array, FilePath, Inputs, Loss, Params, Penalty, State, Unchecked
from jaxnn._engine.task import MetricsOption
from jaxnn._files.folders import CheckpointFolder
from jaxnn._model.fields import set_fields
from jaxnn._training.state import TrainState

Augment = Callable[[Array, Inputs, Inputs], tuple[Inputs, Inputs]]
Track = Callable[[TrainState, Params, Params], Mapping[str, Array]]
AfterStep = Callable[[Params, Array], Params]
Function = TypeVar("Function", bound=Callable[..., object])


class StopTraining(Exception):
    """Raise it in `on_report` or `on_epoch` to end training. The call returns the run so far."""


def _only_in(*entry_points: str, default: Unchecked) -> Unchecked:
    return dataclasses.field(default=default, metadata={"entry points": entry_points})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The checked options of a training call.

    Args:
        key: Decides the shuffles and the dropout.
        epochs: The most passes over the data. The history has a report for each.
        steps: In the place of `epochs`, the most batches. The data starts again as needed. The
            history has a report every `report_every` steps and at the end, with its `"step"`.
        report_every: With `steps`, the steps between reports. None is 100.
        validate_every: With `steps`, a multiple of `report_every`. None is each report. The last
            report is always validated, and a `val_` metric that was not taken is NaN.
        batch_size: None is the full batch. Each epoch reshuffles and keeps the partial batch.
        steps_per_epoch: None makes an epoch one pass. Otherwise an epoch goes on where the last
            one stopped, and a source that ends starts again. A function is called for each epoch.
        prefetch: Whether to read the next batch while the device trains on this one. False reads
            strictly between steps. Either way the loader runs on the caller's thread.
        per_process: Whether each process gives only its own share of every batch. The shares of
            a batch must have one shape.
        state: The running statistics to start from. None is `model.init_state()`.
        loss: As in `evaluate`.
        penalty: `penalty(params)` is added to the objective, and left out of the reported loss.
        metrics: As in `evaluate`, computed on `validation`.
        validation: `(x, y)` or `(x, y, weights)`, scored for each report, without `augment`.
            `fit_batches` also takes batches, which are read whole each time.
        patience: Stop after this many validations without improvement, and keep the best params.
        monitor: The key of the history that decides `best_epoch` and `patience`. None is
            `val_loss`. Losses fall, and a metric knows its direction.
        min_delta: By how much the metric must beat the best one to count as an improvement.
        checkpoint: A file or a `CheckpointFolder` to write, and to continue from if it exists.
            One from another run is refused and left alone.
        checkpoint_every: The epochs between writes, or the steps, as a multiple of
            `report_every`. None is about twice a minute, or rarer if a write takes long.
        mesh: Devices to split each batch over, along the first axis. `sweep` splits its runs
            instead, unless the params are sharded. None is the mesh of sharded params, if any.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.
        on_report: `on_report(number, metrics)` is called on the host for each report, numbered
            from 0. With `steps`, the metrics also have the report's `"seconds"` of training,
            `"rows_per_second"` and `"flops_per_second"`. It may raise `StopTraining`.
        on_epoch: `on_epoch(result)` is called next, with the run so far. Its arrays stay valid.
            It may raise `StopTraining`.
        track: `track(train_state, grads, updates) -> {name: scalar}` runs on the device in each
            step, and the report's means join the history. It gets the state before the update, and
            None at the frozen leaves of the other two.
        after_step: `after_step(params, step) -> params` runs on the device after each update and
            before the average, and may change frozen leaves too. `step` counts the updates so far.
        augment: `augment(key, x, y) -> (x, y)` runs on the device for each training batch.
        ema: A decay for each update. Validation and the result then have the debiased average of
            the params, with running statistics that are kept for that average.
        micro_batch_size: Sums the same gradient over pieces of at most this many rows.
        drop_last: Whether to leave out each epoch's last batch if it is smaller than the first.
    """

    key: Array
    epochs: int | None = None
    steps: int | None = _only_in("fit", "fit_batches", default=None)
    report_every: int | None = _only_in("fit", "fit_batches", default=None)
    validate_every: int | None = _only_in("fit", "fit_batches", default=None)
    batch_size: int | None = _only_in("fit", "sweep", default=None)
    steps_per_epoch: int | None = _only_in("fit_batches", default=None)
    prefetch: bool = _only_in("fit_batches", default=True)
    per_process: bool = _only_in("fit_batches", default=False)
    state: State = None
    loss: Loss | None = None
    penalty: Penalty | None = None
    metrics: MetricsOption = None
    validation: Unchecked = None
    patience: int | None = None
    monitor: str | None = None
    min_delta: float = 0.0
    checkpoint: FilePath | CheckpointFolder | None = None
    checkpoint_every: int | None = None
    mesh: Mesh | None = None
    progress: bool | None = None
    on_report: Callable[[int, dict[str, Unchecked]], object] | None = None
    on_epoch: Callable[[Unchecked], object] | None = None
    track: Track | None = None
    after_step: AfterStep | None = None
    augment: Augment | None = None
    ema: float | None = None
    micro_batch_size: int | None = None
    drop_last: bool = False

    @classmethod
    def of(cls, entry_point: Callable[..., object], options: Mapping[str, Unchecked]) -> "Options":
        try:
            inspect.Signature(_parameters(entry_point.__name__)).bind(**options)
        except TypeError as error:
            raise TypeError(f"{entry_point.__name__}() {error}") from None
        if (options.get("epochs") is None) == (options.get("steps") is None):
            wanted = "epochs=" if entry_point.__name__ == "sweep" else "either epochs= or steps="
            raise TypeError(f"{entry_point.__name__}() needs {wanted}.")
        return cls(**options)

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
            set_fields(self, **{name: checks.optional_count(name, getattr(self, name))})
        for name in ("prefetch", "per_process", "drop_last"):
            set_fields(self, **{name: checks.flag(name, getattr(self, name))})
        for name in ("on_report", "on_epoch", "track", "after_step", "augment"):
            checks.optional_function(name, getattr(self, name))
        if self.ema is not None:
            set_fields(self, ema=checks.number("ema", self.ema, "at least 0 and below 1"))
        if self.progress is not None:
            set_fields(self, progress=checks.flag("progress", self.progress))
        if isinstance(self.metrics, Iterator):  # Each model of a grid reads them.
            set_fields(self, metrics=tuple(self.metrics))
        if self.checkpoint_every and not self.checkpoint:
            raise ValueError("checkpoint_every needs checkpoint, the path of the file to write.")
        if self.steps:
            self._check_intervals()
        elif self.report_every or self.validate_every:
            raise ValueError("report_every and validate_every count steps, so they need steps=.")

    def _check_intervals(self) -> None:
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
    def reports(self) -> int:
        """The length of the history, if the run goes to its end."""
        return -(-(self.steps or self.epochs or 0) // (self.report_every or 1))

    @property
    def reports_per_validation(self) -> int:
        return (self.validate_every or 1) // (self.report_every or 1)


def _parameters(entry_point: str) -> list[inspect.Parameter]:
    """The options that this entry point takes."""
    declared = inspect.signature(Options).parameters
    return [
        declared[field.name]
        for field in dataclasses.fields(Options)
        if entry_point in field.metadata.get("entry points", [entry_point])
    ]


def takes_options(function: Function) -> Function:
    """Shows the options in the signature and the docstring of a function that has `**options`."""
    signature, options = inspect.signature(function), _parameters(function.__name__)
    named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *options])
    entries = re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", inspect.getdoc(Options) or "")
    names = {option.name for option in options}
    text = "\n".join(f"    {name}: {entry}" for name, entry in entries if name in names)
    function.__doc__ = re.sub(
        r"    \*\*options: .*", lambda _: text, inspect.getdoc(function) or ""
    )
    return function
