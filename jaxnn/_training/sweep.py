"""`sweep`: repeats of a grid of settings, as vectorized training runs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import optax

from jaxnn._backend import devices
from jaxnn._core import checks
from jaxnn._core.errors import entry_point
from jaxnn._core.types import ArrayLike, Inputs, Optimizer, Params, SampleWeights, Unchecked
from jaxnn._data.rows import as_rows, require_nonempty
from jaxnn._model.function import Model
from jaxnn._model.layer import Layer
from jaxnn._model.structure import model_traits
from jaxnn._training import driver, grids
from jaxnn._training.grids import ModelGrid
from jaxnn._training.options import Options, takes_options
from jaxnn._training.state import TrainState
from jaxnn._training.sweep_data import SweepData, assign_folds
from jaxnn._training.sweep_result import SweepOutcome, SweepResult, picked, stacked
from jaxnn._training.sweep_runs import SweepSetup, has_run_axis, start_of_runs
from jaxnn._training.training import Training


@takes_options
@entry_point
def sweep(
    model: Model | ModelGrid,
    x: Inputs,
    y: Inputs = None,
    *,
    repeats: int = 1,
    make_optimizer: Callable[..., Optimizer] = optax.adam,
    grid: Mapping[str, Iterable[float]] | None = None,
    params: Params = None,
    weights: SampleWeights = None,
    folds: int | ArrayLike | None = None,
    groups: ArrayLike | None = None,
    **options: Unchecked,
) -> SweepResult:
    """Trains every setting of `grid`, `repeats` times over.

    The runs are the product of the models, the grid's values, the repeats and the folds, which are
    the fastest. A repeat has the same initialization, shuffles and dropout under every setting.
    Each run stops, or fails, by itself. `on_report` gets one value for each run in each metric.

    Args:
        model: As in `fit`, or a `ModelGrid`.
        x: As in `fit`.
        y: As in `fit`.
        repeats: The runs for each setting and fold.
        make_optimizer: Takes one setting by name, as traced floats. If it requires a
            `learning_rate` that the grid lacks, that is 1e-3.
        grid: Values to try for each name, such as `{"learning_rate": [0.01, 0.1]}`.
        params: The parameters or `TrainState` that every run starts from, or the `train_state` of
            an earlier sweep with as many runs. None initializes each repeat.
        weights: As in `fit`.
        folds: Splits the rows into this many stratified parts, or gives each row's part, from 0.
            Each run is validated on one, and trains on the others.
        groups: With a number of folds, a value for each row. No group is then in two folds.
        **options: Those of `Options`.

    >>> from jaxnn import datasets, mlp
    >>> key, rates = jax.random.key(0), {"learning_rate": [0.01, 0.1]}
    >>> result = sweep(mlp([2, 3]), *datasets.vertical(key), key=key, epochs=4, grid=rates, folds=3)
    >>> result.history["val_accuracy"].shape
    (6, 4)
    """
    checked = Options.of(sweep, options)
    models = grids.model_settings(model)
    rates = grids.optimizer_settings(make_optimizer, grid or {})
    if both := models[0][0].keys() & rates[0].keys():
        raise ValueError(f"{min(both)!r} names a setting of both the model and the optimizer.")
    repeats, layers = checks.count("repeats", repeats), [layer for _, layer in models]
    ragged = all(model_traits(layer).mixes_rows for layer in layers)
    rows = require_nonempty(as_rows(x, y, weights, ragged=ragged))
    fold_of_row = assign_folds(checked, rows, folds, groups)
    if fold_of_row is not None:
        checked = dataclasses.replace(checked, validation=fold_of_row)
    data = SweepData(rows, fold_of_row)
    # The runs of one model on one fold train together, under `vmap`.
    numbers = np.arange(len(layers) * len(rates) * repeats * data.folds)
    by_model_and_fold = numbers.reshape(len(layers), -1, data.folds).swapaxes(1, 2)
    runs = _Runs(params, make_optimizer, grids.table(rates, repeats), repeats, numbers.size)
    trainings = [
        training
        for layer, by_fold in zip(layers, by_model_and_fold, strict=True)
        for training in _trainings(layer, by_fold, runs, data, checked)
    ]
    settings = [first | second for first, _ in models for second in rates]
    outcome = SweepOutcome(
        trainings,
        order=np.argsort(by_model_and_fold, axis=None),
        settings=grids.table(settings, repeats * data.folds),
        models=[layer for layer in layers for _ in range(numbers.size // len(layers))],
        fold_of_row=fold_of_row,
        runs_per_setting=repeats * data.folds,
        as_lists=isinstance(model, ModelGrid),
    )
    with devices.use_mesh(trainings[0].setup.target.mesh):
        return driver.train(trainings, checked, outcome)


@dataclasses.dataclass(frozen=True)
class _Runs:
    """What the runs of each model and fold start from."""

    params: Params
    make_optimizer: Callable[..., Optimizer]
    hyperparams: dict[str, np.ndarray]  # The optimizer's, for each of those runs.
    repeats: int
    count: int  # In the whole sweep.

    def given_for(self, numbers: np.ndarray) -> Params:
        """The params as they were given, or these runs' part of an earlier sweep's state."""
        params = self.params
        is_list = isinstance(params, list) and bool(params) and isinstance(params[0], TrainState)
        if not (is_list or has_run_axis(params)):
            return params
        if (count := len(params if is_list else params.step)) != self.count:
            raise ValueError(f"the train_state has {count} runs, but this sweep has {self.count}.")
        return stacked([params[i] for i in numbers]) if is_list else picked([params], numbers)


def _trainings(
    model: Layer, by_fold: np.ndarray, runs: _Runs, data: SweepData, options: Options
) -> Iterator[Training]:
    """One for each fold. `by_fold` has the numbers of each one's runs among all."""
    for number, run_numbers in enumerate(by_fold):
        fold = None if data.fold_of_row is None else number
        setup = SweepSetup(
            start_of_runs(model, runs.given_for(run_numbers), options),
            runs.make_optimizer,
            data.training_rows(fold),
            runs.hyperparams,
            repeats=np.arange(len(run_numbers), dtype=np.int32) % runs.repeats,
            fold=fold,
            all_rows=data.rows if number == 0 else None,
        )
        with devices.use_mesh(setup.target.mesh):
            setup.prepare()
            training = Training(setup, data.chunks(setup), data.validation(setup))
        yield training
