"""Defines `sweep`, which trains a grid of settings as vectorized training runs.

A setting is one combination of hyperparameter values, and a run is one training with a setting.
The runs that share a model and a cross-validation fold train together under `vmap`, and share one
`Trainer` (the host-side state of the training loop).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import SupportsFloat, Unpack

import numpy as np
import optax

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.types import ArrayLike, Inputs, Optimizer, Params, SampleWeights
from jaxnn._data.rows import as_rows, require_nonempty
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model
from jaxnn._model.layer import Layer
from jaxnn._model.structure import model_traits
from jaxnn._training import driver, grids
from jaxnn._training.grids import ModelGrid
from jaxnn._training.keywords import SweepOptions, parse_options, takes_options
from jaxnn._training.options import Options
from jaxnn._training.result_builders import SweepResultBuilder
from jaxnn._training.state import TrainState
from jaxnn._training.sweep_data import SweepData, assign_folds
from jaxnn._training.sweep_result import SweepResult, select_runs, stack_trees
from jaxnn._training.sweep_runs import SweepSetup, check_sweep_args, has_run_axis
from jaxnn._training.trainer import Trainer


@takes_options(SweepOptions)
@api_boundary
def sweep(
    model: Model | ModelGrid,
    x: Inputs,
    y: Inputs = None,
    *,
    repeats: int | np.integer = 1,
    make_optimizer: Callable[..., Optimizer] = optax.adam,
    grid: Mapping[str, Iterable[SupportsFloat]] | None = None,
    params: Params = None,
    weights: SampleWeights = None,
    folds: int | ArrayLike | None = None,
    groups: ArrayLike | None = None,
    **options: Unpack[SweepOptions],
) -> SweepResult:
    """Trains a model many times at once, to compare hyperparameters or to cross-validate.

    A setting is one combination of the values in the grid, and a run is one training of a model.
    There is one run for each combination of model, setting, repeat and fold, in that order, so the
    fold varies fastest. The runs of one model and fold train together, under `jax.vmap`.

    A given repeat has the same initialization, shuffling and dropout under every setting. Each run
    stops early or fails independently of the others. The `on_report` callback gets each metric as
    an array of shape `(runs, ...)`.

    Args:
        model: A `Layer`, a pure function `(params, x) -> outputs`, or a `ModelGrid` of models.
        x: Inputs of shape `(rows, ...)`, with one row per example, as in `fit`.
        y: Labels or targets of shape `(rows, ...)`, as in `fit`.
        repeats: The number of runs for each setting and fold, each with its own random seed.
        make_optimizer: A function such as `optax.adam` that returns an optimizer. It gets a traced
            float for each name in `grid`, as a keyword argument. A required `learning_rate` that
            the grid lacks is set to 1e-3.
        grid: The values to try for each argument of `make_optimizer`, such as `{"learning_rate":
            [0.01, 0.1]}`.
        params: The parameters or `TrainState` that every run starts from, or the `train_state` of
            an earlier sweep with the same number of runs. None initializes each repeat separately.
        weights: Sample weights of shape `(rows,)` or `(rows, time)`, as in `evaluate`.
        folds: The number of stratified cross-validation folds, or an array of shape `(rows,)` with
            each row's fold, counting from 0. Each run validates on one fold and trains on the rest.
        groups: A group label for each row, such as a patient id, of shape `(rows,)`. Each group
            stays in one fold. `folds` must then be a number.
        **options: See `Options`. `takes_options` replaces this line with their descriptions.

    Returns:
        A `SweepResult` with the params, the history and the setting of every run.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> grid = {"learning_rate": [0.1, 1.0]}
    >>> result = jaxnn.sweep(model, x, y, make_optimizer=optax.sgd, grid=grid, key=key, epochs=3)
    >>> print(result.settings["learning_rate"])
    [0.1 1. ]
    >>> print(result.history["loss"].round(2))  # Shape (runs, epochs).
    [[2.72 2.52 2.34]
     [2.72 1.02 0.35]]
    """
    checked_options = parse_options("sweep", SweepOptions, options)
    models = grids.model_settings(model)  # Pairs of a setting and its layer.
    optimizer_settings = grids.optimizer_settings(make_optimizer, grid or {})
    first_model_setting, _ = models[0]
    if shared_names := first_model_setting.keys() & optimizer_settings[0].keys():
        raise ValueError(
            f"{min(shared_names)!r} names a setting of both the model and the optimizer."
        )
    repeats, layers = checks.integer("repeats", repeats), [layer for _, layer in models]
    # Ragged arrays differ in their number of rows, as a graph's nodes and edges do.
    ragged = all(model_traits(layer).mixes_rows for layer in layers)
    rows = require_nonempty(as_rows(x, y, weights, ragged=ragged))
    fold_of_row = assign_folds(checked_options, rows, folds, groups)
    if fold_of_row is not None:
        checked_options = dataclasses.replace(checked_options, validation=fold_of_row)
    data = SweepData(rows, fold_of_row)
    run_indices = np.arange(len(layers) * len(optimizer_settings) * repeats * data.num_folds)
    # `by_model_and_fold[m, f]` has the indices of the runs of model `m` on fold `f`.
    by_model_and_fold = run_indices.reshape(len(layers), -1, data.num_folds).swapaxes(1, 2)
    inputs = _SweepInputs(
        params,
        make_optimizer,
        grids.settings_per_run(optimizer_settings, repeats),
        repeats,
        run_indices.size,
    )
    trainers = [
        trainer
        for layer, by_fold in zip(layers, by_model_and_fold, strict=True)
        for trainer in _make_trainers(layer, by_fold, inputs, data, checked_options)
    ]
    settings = [
        model_setting | optimizer_setting
        for model_setting, _ in models
        for optimizer_setting in optimizer_settings
    ]
    builder = SweepResultBuilder(
        trainers,
        order=np.argsort(by_model_and_fold, axis=None),
        settings=grids.settings_per_run(settings, repeats * data.num_folds),
        models=[layer for layer in layers for _ in range(run_indices.size // len(layers))],
        fold_of_row=fold_of_row,
        runs_per_setting=repeats * data.num_folds,
        as_lists=isinstance(model, ModelGrid),  # Different models' params cannot be stacked.
    )
    with devices.unset_user_mesh(trainers[0].setup.hardware.mesh):
        return driver.train(trainers, checked_options, builder)


@dataclasses.dataclass(frozen=True)
class _SweepInputs:
    """The arguments of `sweep` from which the runs of each model and fold are initialized."""

    params: Params
    make_optimizer: Callable[..., Optimizer]
    # The optimizer's arguments, with one value per run of a single model and fold.
    hyperparams: dict[str, np.ndarray]
    repeats: int
    count: int  # The number of runs in the entire sweep.

    def get_initial(self, run_indices: np.ndarray) -> Params:
        """Returns the user's `params`, or the slice of an earlier sweep's state for these runs."""
        params = self.params
        is_list = isinstance(params, list) and bool(params) and isinstance(params[0], TrainState)
        if not (is_list or has_run_axis(params)):
            return params
        if (count := len(params if is_list else params.step)) != self.count:
            raise ValueError(f"the train_state has {count} runs, but this sweep has {self.count}.")
        if is_list:
            return stack_trees([params[i] for i in run_indices])
        return select_runs([params], run_indices)


def _make_trainers(
    model: Layer, by_fold: np.ndarray, inputs: _SweepInputs, data: SweepData, options: Options
) -> Iterator[Trainer]:
    """Yields one trainer per fold. `by_fold[i]` has the indices of fold i's runs in the sweep."""
    for fold_index, run_indices in enumerate(by_fold):
        fold = None if data.fold_of_row is None else fold_index
        setup = SweepSetup(
            check_sweep_args(model, inputs.get_initial(run_indices), options),
            inputs.make_optimizer,
            data.training_rows(fold),
            inputs.hyperparams,
            repeats=np.arange(len(run_indices), dtype=np.int32) % inputs.repeats,
            fold=fold,
            all_rows=data.rows if fold_index == 0 else None,  # The data is checked only once.
        )
        with devices.unset_user_mesh(setup.hardware.mesh):
            setup.prepare()
            trainer = Trainer(setup, data.make_chunks(setup), data.make_validation(setup))
        yield trainer
