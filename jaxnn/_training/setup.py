"""Checks the arguments that `fit` and `sweep` share, before any step is taken."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from jaxnn import _checks, _devices, _tuning, _values
from jaxnn._arrays import is_float, is_traced
from jaxnn._evaluation import data
from jaxnn._evaluation.data import Rows
from jaxnn._evaluation.task import Task
from jaxnn._training import feeds
from jaxnn._training.loop import Plan
from jaxnn._training.penalties import Penalty
from jaxnn._types import Params, Path, State

OnReport = Callable[[int, dict[str, Any]], object]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What the host does around the compiled loop."""

    epochs: int
    checkpoint: Path | None
    checkpoint_every: int | None
    progress: bool | None
    on_report: OnReport | None

    def __post_init__(self) -> None:
        _checks.count("epochs", self.epochs)
        if (
            _checks.optional_count("checkpoint_every", self.checkpoint_every)
            and not self.checkpoint
        ):
            raise ValueError("checkpoint_every needs checkpoint, the path of the file to write.")
        if self.progress is not None:
            _checks.flag("progress", self.progress)
        if not (self.on_report is None or callable(self.on_report)):
            raise TypeError(f"on_report must be a function, but got {self.on_report!r}.")


def _checked_data(task: Task, params: Params, state: State, arrays: Any, name: str) -> Rows:
    rows = data.refuse_empty(data.as_labelled_rows(name, arrays))
    if is_traced(rows):
        raise TypeError("fit and sweep compile their own loop. Under jit or vmap, use train_step.")
    try:
        task.refuse_bad_labels(params, state, rows)
        for field, array in (("x", rows.x), ("y", rows.y)):
            if is_float(array):
                _values.refuse(field, array, _values.FINITE, rows.weights)
        task.try_own_loss(params, state, rows)
    except ValueError as error:
        raise ValueError(f"in {name}, {error}") from error
    return rows


def prepare(
    task: Task,
    params: Params,
    state: State,
    train: Any,
    validation: Any,
    *,
    optimizer: Any,
    penalty: Penalty | None,
    batch_size: int | None,
    patience: int | None,
    has_metrics: bool,
    mesh: Mesh | None,
) -> tuple[Plan, Rows, Rows | None]:
    """The plan for a single run, with the training and validation data as checked rows."""
    train = _checked_data(task, params, state, train, "the training data")
    if validation is not None:
        validation = _checked_data(task, params, state, validation, "validation")
    patience = _checks.optional_count("patience", patience)
    if validation is None and (patience or (has_metrics and len(task.names) > 1)):
        raise ValueError("patience and metrics work on validation data. Pass validation=(x, y).")
    if not (penalty is None or callable(penalty)):
        raise TypeError(f"penalty must be a function, such as l2_penalty(1e-4), not {penalty!r}.")
    rows = len(train.x)
    if rows >= 2**31 - 2**24:
        raise ValueError(f"training takes fewer than 2**31 - 2**24 rows, but got {rows}.")
    mesh = _devices.working_mesh(mesh, train.x)
    batch = min(rows, _checks.optional_count("batch_size", batch_size) or rows)
    plan = Plan(
        task,
        optimizer,
        penalty,
        rows,
        batch,
        patience,
        group=None,
        streamed=(batch < rows and feeds.too_large(train)) or feeds.too_large(validation),
        cpu=_devices.is_cpu(mesh) if mesh else bool(_tuning.on_cpu((train.x, params))),
        mesh=mesh,
    )
    return plan, train, validation
