"""`sweep`: repeats of a grid of optimizer settings, as one vectorized program."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxnn import _checks, _devices, _tuning
from jaxnn._evaluation import tiles
from jaxnn._evaluation.data import Rows
from jaxnn._evaluation.task import Metrics, make_task
from jaxnn._models import running
from jaxnn._models.base import Layer, shapes
from jaxnn._training import driver, loop, setup
from jaxnn._training.fit import DEFAULT_RATE, kept_weights
from jaxnn._training.penalties import Penalty
from jaxnn._training.step import as_arrays
from jaxnn._training.sweep_result import SweepResult
from jaxnn._types import Array, ArrayLike, Loss, Params, Path, State


def sweep(
    model: running.Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    key: Array,
    epochs: int,
    repeats: int = 1,
    make_optimizer: Callable[..., optax.GradientTransformation] = optax.adam,
    grid: Mapping[str, Iterable[float]] | None = None,
    params: Params = None,
    batch_size: int | None = None,
    state: State = None,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
    metrics: Metrics = None,
    validation: tuple[Any, ...] | None = None,
    patience: int | None = None,
    checkpoint: Path | None = None,
    checkpoint_every: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    on_report: setup.OnReport | None = None,
) -> SweepResult:
    """Trains every setting of `grid`, `repeats` times over. Options not listed here are `fit`'s.

    The runs are the product of the grid's values, with the repeats fastest. A repeat has the same
    initialization, shuffles and dropout under every setting. Each run stops, or fails, by itself.

    Args:
        repeats: The runs for each setting.
        make_optimizer: Takes one setting by name, as traced floats. If it requires a
            `learning_rate` that the grid lacks, that is 1e-3.
        grid: Values to try for each name, such as `{"learning_rate": [0.01, 0.1]}`.
        params: One set of parameters for every run to start from. None initializes each repeat.
        mesh: Devices to split the runs over, along the first axis.
        on_report: As in `fit`, with one value for each run in each figure.
    """
    schedule = setup.Schedule(epochs, checkpoint, checkpoint_every, progress, on_report)
    task, key = make_task(model, loss, metrics), _checks.random_key(key)
    layer, repeats = running.as_layer(model), _checks.count("repeats", repeats)
    settings, count = _settings(make_optimizer, grid or {}, repeats)
    if params is None and isinstance(layer, running.Function):
        raise ValueError("a model that is a plain function cannot initialize itself. Pass params.")
    params = as_arrays("params", params)
    like = shapes(layer)[0] if params is None else params
    state = as_arrays("state", layer.init_state() if state is None else state)
    plan, rows, held_out = setup.prepare(
        task,
        like,
        state,
        (x, y, weights),
        validation,
        optimizer=make_optimizer,
        penalty=penalty,
        batch_size=batch_size,
        patience=patience,
        has_metrics=metrics is not None,
        mesh=mesh,
    )
    plan = dataclasses.replace(plan, group=_group(plan, like, state, rows, count))
    with _devices.using(plan.mesh):
        shared = _devices.to_local((params, state, key), plan.mesh)
        start = _new_runs(
            plan, layer, *shared, np.arange(count, dtype=np.int32) % repeats, settings
        )
        runs, history = driver.train(plan, start, rows, held_out, schedule)
    return SweepResult(
        *kept_weights(runs),
        history={name: _by_run(values, epochs) for name, values in history.items()},
        best_epoch=np.asarray(runs.best_epoch),
        epochs_run=np.asarray(runs.epochs_run),
        train_state=runs.train_state,
        settings=settings,
        failed=np.asarray(runs.failed),
        _repeats=repeats,
        _keeps_best=patience is not None,
    )


def _settings(
    make_optimizer: Any, grid: Mapping[str, Iterable[float]], repeats: int
) -> tuple[dict[str, np.ndarray], int]:
    """Each name's value in each run, and the number of runs."""
    if not callable(make_optimizer):
        raise TypeError("make_optimizer must be a function such as optax.adam, not an optimizer.")
    axes = {}
    for name, values in grid.items():
        listed = list(values) if np.iterable(values) and not isinstance(values, str) else []
        if not listed:
            raise ValueError(f"grid[{name!r}] must be a list of numbers, but got {values!r}.")
        axes[name] = [_checks.number(f"each of grid[{name!r}]", v, "finite") for v in listed]
    signature = inspect.signature(make_optimizer)
    rate = signature.parameters.get("learning_rate")
    if rate is not None and rate.default is rate.empty:
        axes.setdefault("learning_rate", [DEFAULT_RATE])
    try:
        signature.bind(**axes)
    except TypeError as error:
        raise TypeError(f"the grid's names do not fit make_optimizer: {error}.") from error
    table = np.repeat(np.array(list(itertools.product(*axes.values()))), repeats, axis=0)
    return {name: table[:, i].copy() for i, name in enumerate(axes)}, len(table)


def _group(plan: loop.Plan, params: Params, state: State, rows: Rows, count: int) -> int:
    """How many runs step together on a device: groups of even size that fit its memory."""
    activations = plan.batch * tiles.row_width(plan.task.body, params, state, rows.x)
    elements = activations + sum(leaf.size for leaf in jax.tree.leaves(params))
    share = -(-count // _devices.shares(plan.mesh))
    return -(-share // -(-share // _tuning.group_runs(elements, cpu=plan.cpu)))


@functools.partial(jax.jit, static_argnums=0)
def _new_runs(
    plan: loop.Plan, model: Layer, params: Params, state: State, key: Array, *per_run: Any
) -> loop.Run:
    def new_run(repeat: Array, setting: dict[str, Array]) -> loop.Run:
        own = jax.random.fold_in(jax.random.fold_in(key, loop.REPEAT_STREAM), repeat)
        start = model.init(jax.random.fold_in(own, loop.INIT_STREAM)) if params is None else params
        return loop.new_run(plan, start, state, own, setting)

    return jax.vmap(new_run)(*jax.tree.map(jnp.asarray, per_run))


def _by_run(values: np.ndarray, epochs: int) -> np.ndarray:
    table = np.full((values.shape[1], epochs, *values.shape[2:]), np.nan, values.dtype)
    table[:, : len(values)] = values.swapaxes(0, 1)
    return table
