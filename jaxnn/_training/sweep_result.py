"""What a sweep returns, and its summary over repeats."""

import dataclasses

import numpy as np

from jaxnn._training.step import TrainState
from jaxnn._types import Params, State


def mean_and_margin(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the first axis, skipping NaN, and half its 95% Student's t interval."""
    from scipy.special import stdtrit  # Slow to import.

    present = ~np.isnan(values)
    count = present.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.sum(axis=0, where=present, dtype=np.float64) / count
        variance = np.square(values - mean).sum(axis=0, where=present) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepResult:
    """The fields of `FitResult` with a leading run axis, and two more.

    Args:
        history: Figures of shape `(runs, epochs)`, which are NaN once a run has stopped or failed.
        settings: For each name in the grid, its value in each run.
        failed: Which runs met a non-finite loss. They were frozen there.
    """

    params: Params
    state: State
    history: dict[str, np.ndarray]
    best_epoch: np.ndarray
    epochs_run: np.ndarray
    train_state: TrainState
    settings: dict[str, np.ndarray]
    failed: np.ndarray
    _repeats: int
    _keeps_best: bool

    def _groups(self) -> list[tuple[str, np.ndarray]]:
        """Each setting's title, and its runs that did not fail."""
        return [
            (
                ", ".join(f"{name}={values[runs[0]]:g}" for name, values in self.settings.items()),
                runs[~self.failed[runs]],
            )
            for runs in np.arange(len(self.failed)).reshape(-1, self._repeats)
        ]

    def summary(self) -> str:
        """Prints, and returns, each setting's mean and 95% confidence interval over its repeats.

        A run's figures are those of the epoch that `params` come from. Failed runs are counted
        and left out. A single run has no interval.
        """
        epoch = self.best_epoch if self._keeps_best else self.epochs_run - 1
        names = [name for name, values in self.history.items() if values.ndim == 2]
        table = [["setting", "runs", "failed", *names]]
        for title, runs in self._groups():
            row = [title or "all", str(self._repeats), str(self._repeats - len(runs))]
            for name in names:
                mean, margin = mean_and_margin(self.history[name][runs, epoch[runs]])
                row.append(f"{mean:.4g}" + (f" ± {margin:.2g}" if len(runs) > 1 else ""))
            table.append(row)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        text = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
        print(text)
        return text
