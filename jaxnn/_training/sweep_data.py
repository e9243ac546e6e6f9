"""Assigns the rows (examples) of a sweep to cross-validation folds, and puts them on the device.

A sweep trains many runs at once. All its models and folds share one copy of the data on the device,
and a fold is a list of indices into that copy. A `SweepSetup` describes one model and fold.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._data import batches, splits
from jaxnn._data.lazy_arrays import take_rows, take_rows_lazily
from jaxnn._data.rows import Rows, reject_batch_size_for_ragged, rescale_sample_weights
from jaxnn._training import device_data, streams
from jaxnn._training.array_chunks import ArrayChunks
from jaxnn._training.chunk import DeviceData
from jaxnn._training.options import Options
from jaxnn._training.sweep_runs import SweepSetup
from jaxnn._training.validation import ArrayValidation, Validation, check_validation_arrays


class SweepData:
    """The data of a sweep, which hands out each fold's training and validation rows.

    Args:
        rows: All the data.
        fold_of_row: The fold in which each row is held out, or None without cross-validation.
    """

    def __init__(self, rows: Rows, fold_of_row: np.ndarray | None) -> None:
        # Extreme sample weights are divided by `2**_weight_exponent`, to fit in float32.
        self.rows, self._weight_exponent = rescale_sample_weights(rows)
        self.fold_of_row = fold_of_row
        self.num_folds = 1 if fold_of_row is None else int(fold_of_row.max()) + 1
        self._cache: dict[Hashable, DeviceData | None] = {}

    def training_rows(self, fold: int | None) -> Rows:
        return self.rows if fold is None else self._select_on_host(~self._is_held_out(fold))

    def make_chunks(self, setup: SweepSetup) -> ArrayChunks:
        """Returns the source of chunks: series of training steps that run in one compiled call."""
        if setup.fold is None:
            # How the rows are sharded depends on the mesh for batches (`row_mesh`), if there is
            # one, and on whether padding rows are allowed. So both are in the cache key.
            key = "train", setup.placement.row_mesh and setup.pads_batches
            data = self._get_cached(key, lambda: device_data.place_training_data(setup))
            return ArrayChunks(setup, data, self._weight_exponent)
        # Full-batch training needs the data on the device, however large it is.
        is_required = setup.batch_size == setup.train_data.size
        data = self._select_on_device(setup, ~self._is_held_out(setup.fold), is_required)
        return ArrayChunks(setup, data, self._weight_exponent)

    def make_validation(self, setup: SweepSetup) -> Validation:
        if setup.options.validation is None:
            return Validation(setup)
        if setup.fold is None:
            validation = check_validation_arrays(setup, setup.options.validation)
            key = "validation", validation.plan.is_sharded_by_compiler
            validation.device_rows = self._get_cached(key, validation.place_if_it_fits)
        else:
            mask = self._is_held_out(setup.fold)
            validation = ArrayValidation(setup, self._select_on_host(mask), self._weight_exponent)
            validation.device_rows = self._select_on_device(setup, mask, is_required=False)
        return validation

    def _is_held_out(self, fold: int) -> np.ndarray:
        return np.asarray(self.fold_of_row == fold)

    def _select_on_host(self, mask: np.ndarray) -> Rows:
        """Returns the rows where `mask` is true, without copying the large arrays."""
        rows = self.rows.map(devices.to_host_if_on_device)
        indices = np.flatnonzero(mask).astype(np.int32)
        x, y = jax.tree.map(lambda array: take_rows_lazily(array, indices), (rows.x, rows.y))
        # `term_weights` are the separate sample weights of the terms of a multi-term loss.
        weights = jax.tree.map(lambda a: take_rows(a, indices), (rows.weights, rows.term_weights))
        return Rows(x, y, weights[0], term_weights=weights[1])

    def _select_on_device(
        self, setup: SweepSetup, mask: np.ndarray, is_required: bool
    ) -> DeviceData | None:
        """Returns the rows in `mask` as indices into the shared copy, or None if too large."""

        def place() -> DeviceData | None:
            fits = is_required or device_data.fits_on_device(self.rows, setup.placement)
            if not fits:
                return None
            return device_data.place_rows(self.rows, setup.placement, is_sharded=False)

        if (shared := self._get_cached("all", place)) is None:
            return None
        indices = np.flatnonzero(mask).astype(np.int32)
        return shared._replace(indices=devices.place(indices, setup.placement.mesh))

    def _get_cached(
        self, key: Hashable, place: Callable[[], DeviceData | None]
    ) -> DeviceData | None:
        if self._cache.get(key) is None:
            self._cache[key] = place()
        return self._cache[key]


def assign_folds(options: Options, rows: Rows, folds: Any, groups: Any) -> np.ndarray | None:
    """Returns the fold in which each row is held out, or None if `folds` is None."""
    if groups is not None and (folds is None or np.ndim(folds)):
        raise ValueError("groups= needs a number of folds, such as folds=5.")
    if folds is None:
        return None
    if options.validation is not None:
        raise ValueError("with folds=, each run is validated on its own fold. Omit validation=.")
    if rows.is_ragged:  # Arrays that differ in length, as in a graph, cannot be cut into folds.
        reject_batch_size_for_ragged(batch_size=1)  # Always raises.
    has_weight = batches.rows_with_weight(rows)
    if np.ndim(folds):
        return _check_given_folds(np.asarray(folds), has_weight)
    folds = checks.integer("folds", folds, minimum=2)
    key = jax.random.fold_in(options.key, streams.FOLD)
    if has_weight.sum() < folds:
        raise ValueError(
            f"{folds} folds need as many rows with nonzero weight, but got {has_weight.sum()}."
        )
    if groups is None:
        return splits.assign_rows_to_folds(key, rows.y, has_weight, folds)
    return splits.assign_groups_to_folds(
        key, rows.y, has_weight, folds, splits.group_numbers(groups, rows.size)
    )


def _check_given_folds(folds: np.ndarray, has_weight: np.ndarray) -> np.ndarray:
    """Checks the user's array of fold indices, and returns it as int32."""
    if folds.shape != has_weight.shape or folds.dtype.kind not in "iu":
        raise ValueError(
            f"folds must be a number, or an integer for each of the {len(has_weight)} rows, "
            f"but got {folds.dtype} of shape {folds.shape}."
        )
    present = np.unique(folds[has_weight])
    if len(present) < 2 or not np.array_equal(present, range(folds.max() + 1)) or folds.min() < 0:
        raise ValueError(
            "folds= must give two or more folds, numbered from 0, each with a row of nonzero "
            f"weight, but those rows are in the folds {present[:20].tolist()}. To keep groups "
            "together, pass groups=."
        )
    return folds.astype(np.int32)
