"""`fit` and `fit_batches`: one training run."""

import contextlib

from jax.sharding import Mesh

from jaxnn._backend import devices, programs
from jaxnn._core.errors import naming
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    Loss,
    Optimizer,
    Params,
    Path,
    Penalty,
    State,
)
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._layers.function import Model
from jaxnn._layers.structure import promises
from jaxnn._scoring.model_traces import Trained
from jaxnn._scoring.task import Metrics, Task, make_task
from jaxnn._training import driver, jobs, optimizers, setup
from jaxnn._training.jobs import Job
from jaxnn._training.options import Augment, OnReport, Options
from jaxnn._training.plan import Plan, Run, new_run
from jaxnn._training.results import FitResult, kept_weights, skipped_steps, warn_if_statistics_lean
from jaxnn._training.sources import Batches, Source
from jaxnn._training.stream import Stream

_new_run = programs.kept(12)(new_run)


def fit(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    key: Array,
    epochs: int,
    optimizer: Optimizer | None = None,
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
) -> FitResult:
    """Trains a model, many steps to a compiled call. The caller's arrays are never changed.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The parameters to start from, or a `TrainState` to go on from.
        x: As in `evaluate`. Large host data is fed in pieces.
        y: As in `evaluate`.
        key: Decides the shuffles and the dropout.
        epochs: The most passes over the data.
        optimizer: Any of optax's. It gets `value`, `grad` and `value_fn` if it takes them. None is
            `optax.adam(1e-3)`. Reuse the object: a rebuilt one compiles the loop again.
        batch_size: None is the full batch. Each epoch reshuffles and keeps the partial batch.
        state: The running statistics to start from. None is `model.init_state()`.
        weights: As in `evaluate`. A weight means the same at every batch size.
        loss: As in `evaluate`.
        penalty: `penalty(params)` is added to the objective, and left out of the reported loss.
        metrics: As in `evaluate`, computed on `validation`.
        validation: `(x, y)` or `(x, y, weights)`, scored after each epoch.
        patience: Stop after this many epochs without improvement, and keep the best one.
        checkpoint: A file to write, and to continue from if it exists. One from another run is
            refused and left alone.
        checkpoint_every: The epochs between writes. None is about twice a minute.
        mesh: Devices to split each batch over, along the first axis.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.
        on_report: `on_report(epoch, figures)` is called on the host for each epoch, from 0.
            It may raise `StopTraining`.
        monitor: The key of the history that decides `best_epoch` and `patience`. None is
            `val_loss`. Losses fall, and a metric knows its direction.
        min_delta: By how much a figure must beat the best one to count as an improvement.
        augment: `augment(key, x, y) -> (x, y)` runs on the device for each training batch.
        ema: A decay. Validation and the result then have the debiased average of the params.
        micro_batch_size: Sums the same gradient over pieces of at most this many rows.
        drop_last: Whether to leave out each epoch's partial batch.

    Raises:
        FloatingPointError: The loss became non-finite. This error, a `KeyboardInterrupt` and any
            other that ends training have `.result`: the run up to its last whole, finite epoch.

    >>> from jaxnn import datasets, mlp
    >>> key, model = jax.random.key(0), mlp([2, 16, 3])
    >>> result = fit(model, model.init(key), *datasets.vertical(key), key=key, epochs=20)
    >>> result.history["loss"].shape
    (20,)
    """
    options = Options.among(locals())
    task, optimizer, start, trained = _begin(model, params, optimizer, options)
    rows = refuse_empty(as_rows(x, y, weights, ragged=promises(task.body).mixes_rows))
    trained = setup.with_version(task, trained, rows, options)
    with naming("in the training data"):
        finite = not setup.skips_bad_steps(optimizer, trained.params)
        setup.admit(task, trained, rows, setup.as_trained_on(rows, options), finite=finite)
    held_out = setup.admit_validation(task, trained, validation)
    plan, data = setup.plan_for_arrays(task, trained, rows, held_out, optimizer, options)
    with devices.using(plan.mesh):
        return _train(jobs.for_arrays(plan, _fresh(plan, start, trained), data, held_out), options)


def fit_batches(
    model: Model,
    params: Params,
    batches: Batches,
    *,
    key: Array,
    epochs: int,
    steps_per_epoch: int | None = None,
    optimizer: Optimizer | None = None,
    state: State = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
    metrics: Metrics = None,
    validation: tuple[Inputs, ...] | Batches | None = None,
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
) -> FitResult:
    """`fit` for batches that arrive one by one. Options not listed here are `fit`'s.

    The next batch is fetched while one trains. With declared code and no `augment`, the rows and
    the steps of a `Padded` are filled up to the first batch's number or to a power of two, so few
    programs are compiled. A weight is measured against the mean live weight so far.

    Args:
        batches: Gives `(x, y)` or `(x, y, weights)`. It is something that can be iterated again,
            such as a data loader, or `batches(epoch) -> iterable`. An iterator needs
            `steps_per_epoch`, or `epochs=1`.
        steps_per_epoch: None makes an epoch one pass. Otherwise an epoch goes on where the last
            one stopped, and a source that ends starts again. A function is called for each epoch.
        validation: `(x, y)`, `(x, y, weights)`, or batches as above, which each epoch reads whole.
        checkpoint: To resume, the batches so far are drawn again and passed over. Of a function,
            only those of the current epoch are. The data itself is not compared.
        drop_last: Whether to leave out a last batch that is smaller than the first.

    >>> from jaxnn import Dense, squared_error
    >>> key, model = jax.random.key(0), Dense(1, 1)
    >>> stream = [(np.ones((rows, 1)), np.zeros((rows, 1))) for rows in (4, 4, 3)]
    >>> result = fit_batches(model, model.init(key), stream, key=key, epochs=2, loss=squared_error)
    >>> int(result.train_state.step)
    6
    """
    options = Options.among(locals())
    task, optimizer, start, trained = _begin(model, params, optimizer, options)
    with contextlib.closing(Source(batches, options, promises(task.body).mixes_rows)) as source:
        feed = Stream(task, trained, source, optimizer, options)
        held_out = feed.held_out if isinstance(feed.held_out, Rows) else None
        with devices.using(feed.plan.mesh):
            return _train(
                Job(feed.plan, _fresh(feed.plan, start, trained), feed, feed.first, held_out),
                options,
            )


def _begin(
    model: Model, params: Params, optimizer: Optimizer | None, options: Options
) -> tuple[Task, Optimizer, Params, Trained]:
    task = make_task(model, options.loss, options.metrics)
    optimizer = optimizers.DEFAULT if optimizer is None else optimizer
    optimizers.check(optimizer)
    start, trained = setup.starting_point(task.body, params, options.state)
    return task, optimizer, start, trained._replace(key=options.key)


def _fresh(plan: Plan, start: Params, trained: Trained) -> Run:
    return _new_run(plan)(*devices.to_local((start, trained.state, trained.key), plan.mesh), {})


def _train(job: Job, options: Options) -> FitResult:
    def finish() -> FitResult:
        run = job.runs()
        history = jobs.joint_history([job], options.validation is not None, 0, options.epochs)
        counts = int(run.best_epoch), int(run.epochs_run)
        return FitResult(
            *kept_weights(job.plan, run), history, *counts, run.train_state, int(skipped_steps(run))
        )

    result = driver.train([job], options, finish)
    warn_if_statistics_lean(job.plan, job.start, job.runs())
    return result
