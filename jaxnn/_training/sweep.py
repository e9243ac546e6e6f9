"""`sweep`: repeats of a grid of settings, as vectorized programs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxnn._backend import devices, programs, tuning
from jaxnn._core import checks
from jaxnn._core.arrays import key_bits
from jaxnn._core.errors import naming
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Figures,
    Inputs,
    Leaf,
    Loss,
    Optimizer,
    Params,
    Path,
    Penalty,
    PyTree,
    State,
)
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._data.sliced import subset
from jaxnn._data.splits import fold_of_row
from jaxnn._layers.function import Function, Model
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import params_outline, promises
from jaxnn._scoring import tiling
from jaxnn._scoring.footprint import footprint
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import Metrics, make_task
from jaxnn._training import driver, grids, jobs, setup
from jaxnn._training.grids import ModelGrid
from jaxnn._training.options import Augment, OnReport, Options
from jaxnn._training.plan import FOLD_STREAM, INIT_STREAM, REPEAT_STREAM, Plan, Run, new_run
from jaxnn._training.results import warn_if_statistics_lean
from jaxnn._training.state import TrainState
from jaxnn._training.sweep_result import SweepResult, collected, picked, stacked


def sweep(
    model: Model | ModelGrid,
    x: Inputs,
    y: Inputs = None,
    *,
    key: Array,
    epochs: int,
    repeats: int = 1,
    make_optimizer: Callable[..., Optimizer] = optax.adam,
    grid: Mapping[str, Iterable[float]] | None = None,
    params: Params = None,
    batch_size: int | None = None,
    state: State = None,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
    metrics: Metrics = None,
    validation: tuple[Inputs, ...] | None = None,
    patience: int | None = None,
    checkpoint: Path | None = None,
    checkpoint_every: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    on_report: OnReport | None = None,
    monitor: str | None = None,
    min_delta: float = 0.0,
    augment: Augment | None = None,
    ema: float | None = None,
    micro_batch_size: int | None = None,
    drop_last: bool = False,
    folds: int | None = None,
) -> SweepResult:
    """Trains every setting of `grid`, `repeats` times over. Options not listed here are `fit`'s.

    The runs are the product of the models, the grid's values, the repeats and the folds, which are
    the fastest. A repeat has the same initialization, shuffles and dropout under every setting.
    Each run stops, or fails, by itself.

    Args:
        model: As in `fit`, or a `ModelGrid`.
        repeats: The runs for each setting and fold.
        make_optimizer: Takes one setting by name, as traced floats. If it requires a
            `learning_rate` that the grid lacks, that is 1e-3.
        grid: Values to try for each name, such as `{"learning_rate": [0.01, 0.1]}`.
        params: The parameters or `TrainState` that every run starts from, or the `train_state` of
            an earlier sweep with as many runs. None initializes each repeat.
        mesh: Devices to split the runs over, along the first axis.
        on_report: As in `fit`, with one value for each run in each figure.
        folds: Splits the rows into this many stratified parts. Each run is validated on one, and
            trains on the others.

    >>> from jaxnn import datasets, mlp
    >>> key, rates = jax.random.key(0), {"learning_rate": [0.01, 0.1]}
    >>> result = sweep(mlp([2, 3]), *datasets.vertical(key), key=key, epochs=4, grid=rates, folds=3)
    >>> result.history["val_accuracy"].shape
    (6, 4)
    """
    options = Options.among(locals())
    models, rates = (
        grids.model_settings(model),
        grids.optimizer_settings(make_optimizer, grid or {}),
    )
    if both := models[0][0].keys() & rates[0].keys():
        raise ValueError(f"{min(both)!r} names a setting of both the model and the optimizer.")
    ragged = all(promises(layer).mixes_rows for _, layer in models)
    repeats, rows = (
        checks.count("repeats", repeats),
        refuse_empty(as_rows(x, y, weights, ragged=ragged)),
    )
    if rows.is_ragged:
        tiling.refuse_batches_of_ragged(folds)
    fold = None if folds is None else _folds(options, rows, checks.count("folds", folds, least=2))
    if fold is not None:
        options = dataclasses.replace(options, validation=fold)
    numbers = np.arange(len(models) * len(rates) * repeats * (folds or 1)).reshape(
        len(models), -1, folds or 1
    )
    splits = (
        [(rows, None)] if fold is None else [_split(rows, fold == i) for i in range(folds or 1)]
    )
    settings, work = grids.table(rates, repeats), []
    for (_, layer), own in zip(models, numbers, strict=True):
        task = make_task(layer, loss, options.metrics)
        for (train, held_out), indices in zip(splits, own.T, strict=True):
            start, trained = _starting_point(layer, params, options, indices, numbers.size)
            trained = setup.with_version(task, trained, train, options)
            if indices[0] == own[0, 0]:  # On all rows, so that a message has the user's row number.
                optimizer = make_optimizer(
                    **jax.tree.map(lambda own: jnp.asarray(own[0]), settings)
                )
                finite = fold is not None or not setup.skips_bad_steps(optimizer, trained.params)
                with naming("in the training data"):
                    setup.admit(
                        task, trained, rows, setup.as_trained_on(rows, options), finite=finite
                    )
            held_out = held_out or setup.admit_validation(task, trained, validation)
            plan, data = setup.plan_for_arrays(
                task, trained, train, held_out, make_optimizer, options
            )
            plan = dataclasses.replace(
                plan, group=_group(plan, trained, setup.as_trained_on(train, options), len(indices))
            )
            with devices.using(plan.mesh):
                shared = devices.to_local((start, trained.state, options.key), plan.mesh)
                repeat = np.arange(len(indices), dtype=np.int32) % repeats
                part = None if fold is None else np.int32(indices[0] - own[0, 0])
                fresh = _new_runs(plan, layer)(*shared, part, repeat, settings)
                work.append(jobs.for_arrays(plan, fresh, data, held_out, indices))

    def finish() -> SweepResult:
        every = [first | second for first, _ in models for second in rates]
        table = grids.table(every, repeats * (folds or 1))
        layers = [layer for _, layer in models for _ in range(numbers[0].size)]
        return collected(
            work, options, table, layers, fold, len(every), listed=isinstance(model, ModelGrid)
        )

    with devices.using(work[0].plan.mesh):
        result = driver.train(work, options, finish)
        for job in work:
            warn_if_statistics_lean(job.plan, job.start, job.runs())
    return result


def _folds(options: Options, rows: Rows, folds: int) -> np.ndarray:
    if options.validation is not None:
        raise ValueError("with folds, each run is validated on its own fold. Leave out validation.")
    live: Leaf = np.ones(rows.size, bool)
    if rows.weights is not None:
        live = devices.to_host(rows.weights).reshape(rows.size, -1).any(axis=1)
    if live.sum() < folds:
        raise ValueError(f"{folds} folds need as many live rows, but there are {live.sum()}.")
    return fold_of_row(jax.random.fold_in(options.key, FOLD_STREAM), rows.y, live, folds)


def _split(rows: Rows, held_out: np.ndarray) -> tuple[Rows, Rows | None]:
    def part(chosen: np.ndarray) -> Rows:
        own = rows.map(
            lambda a: subset(
                devices.to_host(a) if isinstance(a, jax.Array) else a, np.flatnonzero(chosen)
            )
        )
        return own._replace(exponent=rows.exponent)

    return part(~held_out), part(held_out)


def _starting_point(
    model: Layer, params: Params, options: Options, indices: np.ndarray, count: int
) -> tuple[Params, Trained]:
    """What the runs `indices` start from, and one run's params and state."""
    if params is None and isinstance(model, Function):
        raise ValueError("a model that is a plain function cannot initialize itself. Pass params.")
    listed = isinstance(params, list) and bool(params) and isinstance(params[0], TrainState)
    if listed or (isinstance(params, TrainState) and np.ndim(params.step)):
        if (found := len(params if listed else params.step)) != count:
            raise ValueError(f"the train_state has {found} runs, but this sweep has {count}.")
        params = stacked([params[i] for i in indices]) if listed else picked([params], indices)
        first = jax.tree.map(lambda a: np.asarray(a)[0], (params.params, params.state))
        one = setup.starting_point(
            model, dataclasses.replace(params, params=first[0], state=first[1]), options.state
        )[1]
        return params, one._replace(key=options.key)
    start, trained = setup.starting_point(model, params, options.state)
    return start, Trained(
        params_outline(model) if params is None else trained.params, trained.state, options.key
    )


def _group(plan: Plan, trained: Trained, rows: Rows, count: int) -> int:
    """How many runs step together on a device: groups of even size that fit its memory."""
    batch = min(plan.batch, plan.objective.micro_batch_size or plan.batch)
    try:
        activations = batch * footprint(plan.task.body, trained, rows.x).total
    except Exception:  # It takes only some numbers of rows, so its size is unknown.
        return 1
    elements = activations + sum(leaf.size for leaf in jax.tree.leaves(trained.params))
    share = -(-count // devices.shares(plan.mesh))
    return -(-share // -(-share // tuning.group_runs(elements, cpu=bool(plan.objective.cpu))))


@programs.kept(12)
def _new_runs(
    plan: Plan,
    model: Layer,
    start: Params,
    state: State,
    key: Array,
    fold: Array | None,
    *per_run: PyTree,
) -> Run:
    each = isinstance(start, TrainState) and start.step.ndim > 0

    def one(own: tuple[Params, Array, Figures]) -> Run:
        given, repeat, setting = own
        seed = jax.random.fold_in(jax.random.fold_in(key, REPEAT_STREAM), repeat)
        seed = seed if fold is None else jax.random.fold_in(seed, fold)
        first = model.init(jax.random.fold_in(seed, INIT_STREAM)) if start is None else start
        return new_run(plan, given if each else first, state, seed, setting)

    runs: PyTree = start if each else None, *jax.tree.map(jnp.asarray, per_run)
    # Under vmap, rbg keys draw every run's numbers from the first run's key.
    return jax.vmap(one)(runs) if key_bits(key).size == 2 else jax.lax.map(one, runs)
