"""The options that `fit`, `fit_batches` and `sweep` share."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from jax.sharding import Mesh

from jaxnn._core import checks
from jaxnn._core.types import Array, Inputs, Loss, Path, Penalty, State, Unchecked
from jaxnn._layers.fields import store
from jaxnn._scoring.task import Metrics

Augment = Callable[[Array, Inputs, Inputs], tuple[Inputs, Inputs]]
OnReport = Callable[[int, dict[str, Unchecked]], object]


class StopTraining(Exception):
    """Raise it in `on_report` to end training after that epoch. The call returns the run so far."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked on their own here. `fit` documents them."""

    key: Array
    epochs: int
    state: State
    loss: Loss | None
    penalty: Penalty | None
    metrics: Metrics
    validation: Unchecked
    patience: int | None
    checkpoint: Path | None
    checkpoint_every: int | None
    mesh: Mesh | None
    progress: bool | None
    on_report: OnReport | None
    monitor: str | None
    min_delta: float
    augment: Augment | None
    ema: float | None
    micro_batch_size: int | None
    drop_last: bool
    batch_size: int | None = None
    steps_per_epoch: int | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Unchecked]) -> "Options":
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: arguments[name] for name in names if name in arguments})

    def __post_init__(self) -> None:
        counts = (
            "patience",
            "checkpoint_every",
            "micro_batch_size",
            "batch_size",
            "steps_per_epoch",
        )
        store(
            self,
            key=checks.random_key(self.key),
            epochs=checks.count("epochs", self.epochs),
            min_delta=checks.number("min_delta", self.min_delta, "finite and at least 0"),
            ema=None
            if self.ema is None
            else checks.number("ema", self.ema, "at least 0 and below 1"),
            drop_last=checks.flag("drop_last", self.drop_last),
            progress=None if self.progress is None else checks.flag("progress", self.progress),
            **{name: checks.optional_count(name, getattr(self, name)) for name in counts},
        )
        if isinstance(self.metrics, Iterator):  # Each model of a grid reads them.
            store(self, metrics=tuple(self.metrics))
        checks.optional_function("on_report", self.on_report)
        checks.optional_function("augment", self.augment)
        if self.checkpoint_every and not self.checkpoint:
            raise ValueError("checkpoint_every needs checkpoint, the path of the file to write.")
