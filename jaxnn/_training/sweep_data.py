"""The data of a sweep: its folds, and the one copy on the device that all its runs share."""

from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import Unchecked
from jaxnn._data import splits
from jaxnn._data.lazy_arrays import subset, view
from jaxnn._data.rows import Rows, reject_batch_size_for_ragged, with_scaled_weights
from jaxnn._training import datasets, streams
from jaxnn._training.array_chunks import ArrayChunks
from jaxnn._training.chunk import Dataset
from jaxnn._training.options import Options
from jaxnn._training.sweep_runs import SweepSetup
from jaxnn._training.validation import ArrayValidation, Validation


class SweepData:
    def __init__(self, rows: Rows, fold_of_row: np.ndarray | None) -> None:
        (self.rows, self._exponent), self.fold_of_row = with_scaled_weights(rows), fold_of_row
        self.folds = 1 if fold_of_row is None else int(fold_of_row.max()) + 1
        self._placed: dict[Hashable, Dataset | None] = {}

    def training_rows(self, fold: int | None) -> Rows:
        return self.rows if fold is None else self._view(~self._is_held_out(fold))

    def chunks(self, setup: SweepSetup) -> ArrayChunks:
        if setup.fold is None:
            key = "train", setup.placement.row_mesh and setup.pads_batches
            return ArrayChunks(setup, self._once(key, lambda: datasets.training_data(setup)))
        is_needed = setup.batch_size == setup.train.size  # A full batch must go to the device.
        return ArrayChunks(setup, self._on_device(setup, ~self._is_held_out(setup.fold), is_needed))

    def validation(self, setup: SweepSetup) -> Validation:
        if setup.options.validation is None:
            return Validation(setup)
        if setup.fold is None:
            held_out = ArrayValidation.of(setup, setup.options.validation)
            key = "validation", held_out.plan.is_sharded_by_compiler
            held_out.on_device = self._once(key, held_out.placed_if_it_fits)
        else:
            chosen = self._is_held_out(setup.fold)
            held_out = ArrayValidation(setup, self._view(chosen), self._exponent)
            held_out.on_device = self._on_device(setup, chosen, False)
        return held_out

    def _is_held_out(self, fold: int) -> np.ndarray:
        return np.asarray(self.fold_of_row == fold)

    def _view(self, chosen: np.ndarray) -> Rows:
        """Those rows, with no copy of the large arrays."""
        rows, numbers = (
            self.rows.map(devices.to_host_if_on_device),
            np.flatnonzero(chosen).astype(np.int32),
        )
        x, y = jax.tree.map(lambda array: view(array, numbers), (rows.x, rows.y))
        weights = jax.tree.map(lambda a: subset(a, numbers), (rows.weights, rows.term_weights))
        return Rows(x, y, weights[0], term_weights=weights[1])

    def _on_device(self, setup: SweepSetup, chosen: np.ndarray, is_needed: bool) -> Dataset | None:
        """Those rows, as their numbers in the shared copy. None: there is no room for that."""

        def place() -> Dataset | None:
            fits = is_needed or datasets.fits_on_device(self.rows, setup.placement)
            return (
                datasets.on_device(self.rows, setup.placement, is_sharded=False) if fits else None
            )

        if (whole := self._once("all", place)) is None:
            return None
        numbers = np.flatnonzero(chosen).astype(np.int32)
        return whole._replace(numbers=devices.place(numbers, setup.placement.mesh))

    def _once(self, key: Hashable, place: Callable[[], Dataset | None]) -> Dataset | None:
        if self._placed.get(key) is None:
            self._placed[key] = place()
        return self._placed[key]


def assign_folds(
    options: Options, rows: Rows, folds: Unchecked, groups: Unchecked
) -> np.ndarray | None:
    """The fold in which each row is held out. None: there are no folds."""
    if groups is not None and (folds is None or np.ndim(folds)):
        raise ValueError("groups needs a number of folds to deal them into, such as folds=5.")
    if folds is None:
        return None
    if options.validation is not None:
        raise ValueError("with folds, each run is validated on its own fold. Leave out validation.")
    if rows.is_ragged:
        reject_batch_size_for_ragged(1)
    live = np.ones(rows.size, bool)
    if rows.weights is not None:
        live = np.asarray(devices.to_host(rows.weights).reshape(rows.size, -1).any(axis=1))
    if np.ndim(folds):
        return _given_folds(np.asarray(folds), live)
    folds, key = (
        checks.count("folds", folds, least=2),
        jax.random.fold_in(options.key, streams.FOLD),
    )
    if live.sum() < folds:
        raise ValueError(f"{folds} folds need as many live rows, but there are {live.sum()}.")
    if groups is None:
        return splits.fold_of_row(key, rows.y, live, folds)
    return splits.fold_of_group(key, rows.y, live, folds, splits.group_numbers(groups, rows.size))


def _given_folds(folds: np.ndarray, live: np.ndarray) -> np.ndarray:
    if folds.shape != live.shape or folds.dtype.kind not in "iu":
        raise ValueError(
            f"folds must be a number, or an integer for each of the {len(live)} rows, but got "
            f"{folds.dtype} of shape {folds.shape}."
        )
    present = np.unique(folds[live])
    if len(present) < 2 or not np.array_equal(present, range(folds.max() + 1)) or folds.min() < 0:
        raise ValueError(
            "folds must number at least two folds from 0, each with a row of weight above 0, but "
            f"those rows have {present[:20].tolist()}. To keep groups together, pass groups=."
        )
    return folds.astype(np.int32)
