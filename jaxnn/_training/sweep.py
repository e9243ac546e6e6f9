"""`sweep`: repeats of a grid of settings, as vectorized programs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnn._backend import devices, layouts, programs, tuning
from jaxnn._core import checks
from jaxnn._core.arrays import key_bits, total_size
from jaxnn._core.errors import entry_point, naming
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Figures,
    Inputs,
    Optimizer,
    Params,
    PyTree,
    State,
    Unchecked,
    Weights,
)
from jaxnn._data import splits
from jaxnn._data.rows import Rows, as_rows, refuse_batches_of_ragged, refuse_empty
from jaxnn._data.sliced import subset, view
from jaxnn._engine.footprint import footprint
from jaxnn._model.function import Model
from jaxnn._model.layer import Layer
from jaxnn._model.structure import promises
from jaxnn._training import driver, feeds, grids, loop
from jaxnn._training.carry import (
    FOLD_STREAM,
    INIT_STREAM,
    REPEAT_STREAM,
    Carry,
    LoopConfig,
    new_carry,
)
from jaxnn._training.grids import ModelGrid
from jaxnn._training.options import Options, takes_options
from jaxnn._training.setup import Setup
from jaxnn._training.state import TrainState
from jaxnn._training.sweep_result import SweepResult, collected, picked, stacked
from jaxnn._training.trainer import Trainer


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
    weights: Weights = None,
    folds: int | ArrayLike | None = None,
    groups: ArrayLike | None = None,
    **options: Unchecked,
) -> SweepResult:
    """Trains every setting of `grid`, `repeats` times over.

    The runs are the product of the models, the grid's values, the repeats and the folds, which are
    the fastest. A repeat has the same initialization, shuffles and dropout under every setting.
    Each run stops, or fails, by itself. `on_report` gets one value for each run in each figure.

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
    ragged = all(promises(layer).mixes_rows for layer in layers)
    rows = refuse_empty(as_rows(x, y, weights, ragged=ragged))
    fold_of_row = _fold_of_row(checked, rows, folds, groups)
    if fold_of_row is not None:
        checked = dataclasses.replace(checked, validation=fold_of_row)
    data = _SharedData(rows, fold_of_row)
    numbers = np.arange(len(layers) * len(rates) * repeats * data.folds)
    runs = _Runs(params, make_optimizer, grids.table(rates, repeats), repeats, numbers.size)
    trainers = [
        trainer
        for layer, of_model in zip(
            layers, numbers.reshape(len(layers), -1, data.folds), strict=True
        )
        for trainer in _trainers(layer, of_model.T, runs, data, checked)
    ]
    every = [first | second for first, _ in models for second in rates]
    result = functools.partial(
        collected,
        trainers,
        grids.table(every, repeats * data.folds),
        [layer for layer in layers for _ in range(numbers.size // len(layers))],
        fold_of_row,
        len(every),
        listed=isinstance(model, ModelGrid),
    )
    with devices.using(trainers[0].config.mesh):
        return driver.train(trainers, checked, result)


def _fold_of_row(
    options: Options, rows: Rows, folds: Unchecked, groups: Unchecked
) -> np.ndarray | None:
    if groups is not None and (folds is None or np.ndim(folds)):
        raise ValueError("groups needs a number of folds to deal them into, such as folds=5.")
    if folds is None:
        return None
    if options.validation is not None:
        raise ValueError("with folds, each run is validated on its own fold. Leave out validation.")
    if rows.is_ragged:
        refuse_batches_of_ragged(1)
    live = np.ones(rows.size, bool)
    if rows.weights is not None:
        live = np.asarray(devices.to_host(rows.weights).reshape(rows.size, -1).any(axis=1))
    if np.ndim(folds):
        return _given_folds(np.asarray(folds), live)
    folds, key = checks.count("folds", folds, least=2), jax.random.fold_in(options.key, FOLD_STREAM)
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


class _SharedData:
    """The sweep's rows. All its models and folds use one copy of them on the device."""

    def __init__(self, rows: Rows, fold_of_row: np.ndarray | None) -> None:
        self.rows, self.fold_of_row = rows, fold_of_row
        self.folds = 1 if fold_of_row is None else int(fold_of_row.max()) + 1
        self._placed: dict[object, Rows] = {}
        self.split = functools.cache(self._split)

    def _split(self, fold: int) -> tuple[Rows, Rows]:
        """The fold's training and validation rows, as views of the host's."""
        rows = self.rows.map(devices.off_device)

        def part(numbers: np.ndarray) -> Rows:
            x, y = jax.tree.map(lambda array: view(array, numbers), (rows.x, rows.y))
            weights = None if rows.weights is None else subset(rows.weights, numbers)
            by_term = jax.tree.map(lambda array: subset(array, numbers), rows.term_weights)
            return Rows(x, y, weights, exponent=self.rows.exponent, term_weights=by_term)

        train, validation = map(part, self._numbers(fold))
        return train, validation

    def _numbers(self, fold: int) -> list[np.ndarray]:
        is_held_out = self.fold_of_row == fold
        return [np.flatnonzero(chosen).astype(np.int32) for chosen in (~is_held_out, is_held_out)]

    def _once(self, kind: object, place: Callable[[], Rows]) -> Rows:
        if kind not in self._placed:
            self._placed[kind] = place()
        return self._placed[kind]

    def feed(
        self, config: LoopConfig, fold: int, train: Rows, validation: Rows | None
    ) -> feeds.Feed:
        has_folds = self.fold_of_row is not None
        if not feeds.fits_the_device(config, train, self.rows if has_folds else validation):
            return feeds.host_feed(config, train, validation)
        place = functools.partial(
            feeds.place_for_training, config, self.rows, is_drawn_from=has_folds
        )
        rows = self._once(("train", config.row_mesh and config.fills), place)
        if has_folds:
            fit_on, score_on = (
                loop.Data(rows, devices.place(numbers, config.mesh))
                for numbers in self._numbers(fold)
            )
            return feeds.DeviceFeed(config, fit_on, score_on, self.rows.exponent)
        if validation is None:
            return feeds.DeviceFeed(config, loop.Data(rows), None, None)
        held_out = self._once("validation", lambda: feeds.place_for_validation(config, validation))
        return feeds.DeviceFeed(config, loop.Data(rows), loop.Data(held_out), validation.exponent)


@dataclasses.dataclass(frozen=True)
class _Runs:
    """What the runs of each model and fold start from."""

    params: Params
    make_optimizer: Callable[..., Optimizer]
    settings: dict[str, np.ndarray]  # The optimizer's, for each of those runs.
    repeats: int
    count: int  # In the whole sweep.

    def start(self, numbers: np.ndarray) -> Params:
        """The params as they were given, or these runs' part of an earlier sweep's state."""
        params = self.params
        is_list = isinstance(params, list) and bool(params) and isinstance(params[0], TrainState)
        if not (is_list or (isinstance(params, TrainState) and np.ndim(params.step))):
            return params
        if (count := len(params if is_list else params.step)) != self.count:
            raise ValueError(f"the train_state has {count} runs, but this sweep has {self.count}.")
        return stacked([params[i] for i in numbers]) if is_list else picked([params], numbers)


def _trainers(
    model: Layer, numbers: np.ndarray, runs: _Runs, data: _SharedData, options: Options
) -> Iterator[Trainer]:
    """One for each fold. `numbers` has, for each, the numbers of its runs among all."""
    first_setting = {name: np.asarray(values[0], float) for name, values in runs.settings.items()}
    has_folds, optimizer = data.fold_of_row is not None, None
    for fold, run_numbers in enumerate(numbers):
        setup = Setup(model, runs.start(run_numbers), runs.make_optimizer, options, first_setting)
        validation: Rows | None
        if has_folds:
            train, validation = data.split(fold)
        else:
            train, validation = data.rows, setup.validation_rows(options.validation)
        setup.trace_user_code(train, validation, optimizer)
        optimizer = setup.traced_optimizer
        if fold == 0:  # On all rows, so that a message has the user's row number.
            with naming("in the training data"):
                setup.check(data.rows, is_scored=has_folds)
        if not has_folds:
            setup.check_validation(validation)
        config = setup.loop_config(train, validation, rows=train.size)
        config = dataclasses.replace(
            config,
            group=_group(config, setup, train, len(run_numbers)),
            is_large=tuning.is_updated_in_place(setup.carried_bytes * len(run_numbers)),
        )
        repeat = np.arange(len(run_numbers), dtype=np.int32) % runs.repeats
        each = np.int32(fold) if has_folds else None, repeat, runs.settings
        with devices.using(config.mesh):
            feed = data.feed(config, fold, train, validation)
            make_runs = functools.partial(_make_runs, config, model, setup, each)
            trainer = Trainer(config, setup, feed, train, validation, make_runs, run_numbers)
        yield trainer


def _group(config: LoopConfig, setup: Setup, train: Rows, count: int) -> int:
    """How many runs step together on a device: groups of even size that fit its memory."""
    batch = min(config.batch, setup.options.micro_batch_size or config.batch)
    row = footprint(setup.decide(train).traced)
    elements = batch * row.total + total_size(setup.trained.params)
    share = -(-count // devices.shares(None if config.layout else config.mesh))
    groups = -(-share // tuning.group_runs(elements, cpu=config.cpu))
    return -(-share // groups)


def _make_runs(config: LoopConfig, model: Layer, setup: Setup, each: PyTree) -> Carry:
    shared = setup.start_for_the_loop(), setup.trained.state, setup.options.key
    if config.layout:
        return _new_runs(config, model)(*layouts.place(shared, config.layout, config.mesh), *each)
    return _new_runs(config, model)(*devices.to_local(shared, config.mesh), *each)


@programs.kept(12)
def _new_runs(
    config: LoopConfig,
    model: Layer,
    start: Params,
    state: State,
    key: Array,
    fold: Array | None,
    repeats: Array,
    settings: Figures,
) -> Carry:
    has_own_start = isinstance(start, TrainState) and start.step.ndim > 0

    def one(run: tuple[Params, Array, Figures]) -> Carry:
        run_start, repeat, setting = run
        seed = jax.random.fold_in(jax.random.fold_in(key, REPEAT_STREAM), repeat)
        seed = seed if fold is None else jax.random.fold_in(seed, fold)
        if not has_own_start:
            run_start = (
                model.init(jax.random.fold_in(seed, INIT_STREAM)) if start is None else start
            )
        return new_carry(config, run_start, state, seed, setting)

    runs: PyTree = start if has_own_start else None, *jax.tree.map(jnp.asarray, (repeats, settings))
    # Under vmap, rbg keys draw every run's numbers from the first run's key.
    return config.sharded(
        jax.vmap(one)(runs) if key_bits(key).size == 2 else jax.lax.map(one, runs)
    )
