"""Checks the data and options of a training call against each other, and makes its plan."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxnn._backend import devices, tuning
from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import is_float, is_traced, narrow, pad_dims, resized, structs
from jaxnn._core.errors import naming
from jaxnn._core.inputs import named
from jaxnn._core.types import Figures, Inputs, Leaf, Optimizer, Params, State, Unchecked
from jaxnn._data.rows import Rows, as_batch, refuse_empty
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import is_built_in, promises
from jaxnn._losses import means, penalties
from jaxnn._scoring import data_checks, row_trials, tiles, versions
from jaxnn._scoring import tiling as tilings
from jaxnn._scoring.model_traces import Trained, Version, outputs_like, outputs_with_lengths
from jaxnn._scoring.task import Task
from jaxnn._training import feeds, loop, optimizers, user_code
from jaxnn._training.epochs import augmented
from jaxnn._training.gradient import Objective
from jaxnn._training.options import Options
from jaxnn._training.plan import Plan
from jaxnn._training.state import TrainState, as_arrays, warn_if_narrow, warn_of_shared_weights


def starting_point(model: Layer, params: Params, state: State) -> tuple[Params, Trained]:
    """The params or `TrainState` as arrays, and the params and state that either holds."""
    if not isinstance(params, TrainState):
        warn_of_shared_weights(model, params)
        params = as_arrays("params", params)
        return params, Trained(
            params, as_arrays("state", model.init_state() if state is None else state)
        )
    if state is not None:
        raise ValueError("a TrainState has its own state. Leave out state=.")
    start = as_arrays("the TrainState", params)
    return start, Trained(start.params, start.state)


def as_trained_on(rows: Rows, options: Options) -> Rows:
    """The rows that the model will get. An array that `augment` reshapes is only an outline."""
    if options.augment is None:
        return rows
    size = min(rows.size, options.batch_size or rows.size)
    batch = rows.outline(size)
    new = jax.eval_shape(
        functools.partial(augmented, options.augment, whole_rows=False), batch, options.key
    )
    x, y = (
        own
        if jax.tree.flatten(after) == jax.tree.flatten(before)
        else (after if rows.is_ragged else resized(after, rows.size))
        for own, before, after in zip(rows[:2], batch, new, strict=False)
    )
    return rows._replace(x=x, y=y)


def admit(task: Task, trained: Trained, rows: Rows, given: Rows, *, finite: bool) -> None:
    """Refuses what would spoil training. `given` are the rows as the model will get them."""
    if is_traced(rows):
        raise TypeError("fit and sweep compile their own loop. Under jit or vmap, use train_step.")
    data_checks.check_shapes(task, trained, given)
    data_checks.check_values(task, trained, given)
    for name, entry in (*named("x", rows.x), *named("y", rows.y)) if finite else ():
        if is_float(padded.plain(entry)):
            if (
                name == "y"
                and padded.is_padded(rows.x)
                and _has_steps_of(entry, rows.x, task, trained, given)
            ):
                entry = padded.Padded(entry, rows.x.lengths)
            has_weights = padded.plain(entry).shape[0] == rows.size
            values.refuse(name, entry, values.FINITE, rows.weights if has_weights else None)
    data_checks.try_user_loss(task, trained, given)


def _has_steps_of(y: Inputs, x: padded.Padded, task: Task, trained: Trained, rows: Rows) -> bool:
    outputs = outputs_like(task.body, trained, rows.x)
    return (
        padded.is_padded(outputs) and not padded.is_padded(y) and y.shape[:2] == x.values.shape[:2]
    )


def admit_validation(task: Task, trained: Trained, validation: Unchecked) -> Rows | None:
    if validation is None:
        return None
    rows = refuse_empty(as_batch("validation", validation, ragged=promises(task.body).mixes_rows))
    with naming("in validation"):
        admit(task, trained, rows, rows, finite=True)
    return rows


def skips_bad_steps(optimizer: Optimizer, params: Params) -> bool:
    """Whether non-finite features are the optimizer's business."""
    try:
        return optimizers.skipped(jax.eval_shape(optimizer.init, params)) is not None
    except Exception:  # The run itself will raise, with its own params.
        return False


def _term_shapes(task: Task, trained: Trained, rows: Rows) -> dict[str, tuple[int, ...]]:
    scores = outputs_like(task.body, trained, rows.x)
    return means.term_shapes(task.loss, *structs((scores, rows.y)))


def _watched(
    task: Task, terms: Sequence[str], options: Options, like: Callable[[], Figures]
) -> tuple[str | None, int]:
    """The figure that decides the best epoch, and -1 if a higher one is better."""
    monitor, validated = options.monitor, options.validation is not None
    wants_metrics = options.metrics is not None and len(task.names) > 1
    if not validated and (
        wants_metrics or (monitor is None and (options.patience or options.min_delta))
    ):
        raise ValueError(
            "patience, min_delta and metrics work on validation data. Pass validation=(x, y), or "
            'watch the training loss with monitor="loss".'
        )
    if monitor is None:
        return "val_loss" if validated else None, 1
    checks.choice("monitor", monitor, history_names(task, terms, validated))
    for metric in task.named_metrics + task.user_metrics:
        if monitor == f"val_{metric.name}":
            if like()[metric.name].shape:
                raise ValueError(
                    f"monitor needs one number for each epoch, but {monitor} has many."
                )
            if metric.higher_is_better is None:
                raise ValueError(f"to monitor {monitor}, give its Metric a higher_is_better.")
            return monitor, -1 if metric.higher_is_better else 1
    return monitor, 1


def history_names(task: Task, terms: Sequence[str], validated: bool) -> list[str]:
    return [*terms, *(f"val_{name}" for name in task.in_order(terms) if validated)]


def _validation_batch(
    task: Task, trained: Trained, validation: Rows | None, batch_size: int | None, cpu: bool
) -> int | None:
    """The size of exact batches, if the validation data needs them."""
    if validation is None:
        return None
    batch_size = None if validation.is_ragged else batch_size
    tiling = tilings.safe(tilings.Tiling(batch_size, cpu), task.body, task, trained, validation)
    return tiling.batch_size if tiling.exact else None


def with_version(task: Task, trained: Trained, rows: Rows, options: Options) -> Trained:
    batch = rows.outline(options.batch_size or rows.size)
    version = user_code.present_version(task, trained, batch, options.penalty, options.augment)
    if options.validation is not None and not task.is_built_in:
        scored = versions.for_scoring(task, trained, as_trained_on(batch, options))
        version = Version((version, scored.version))
    return trained._replace(version=version)


def make_plan(
    task: Task,
    trained: Trained,
    given: Rows,
    optimizer: Unchecked,
    options: Options,
    *,
    rows: int,
    streamed: bool,
    validation: Rows | None,
) -> Plan:
    """The plan for a single run. For a stream `rows` is 0, and `given` is its first batch."""
    if rows >= 2**31 - 2**24:
        raise ValueError(f"training takes fewer than 2**31 - 2**24 rows, but got {rows}.")
    batch = min(rows, options.batch_size or rows)
    if options.drop_last and 0 < rows < (options.batch_size or 0):
        raise ValueError(f"drop_last would leave no batch: batch_size is above the {rows} rows.")
    one_batch = given.outline(batch or given.size)
    user_code.refuse_hidden_frozen(task.body, trained, one_batch.x)
    micro_batch_size = options.micro_batch_size
    if micro_batch_size and (not rows or micro_batch_size < batch):
        micro_batch_size = user_code.safe_micro_batch_size(task, trained, given, micro_batch_size)
    warn_if_narrow(task.body, trained.params)
    names = _term_shapes(task, trained, given) if task.has_user_loss else ()
    terms = ("loss", *(name for name in names if name != "loss"))

    def figures() -> Figures:
        score = tiles.score(task, tilings.Tiling(cpu=False).in_batches_of(tilings.ALL_ROWS))
        return jax.eval_shape(score, *structs((trained, Rows(*given[:3]))))

    watched, sign = _watched(task, terms, options, figures)
    mesh = devices.working_mesh(options.mesh, given.arrays[0])
    cpu = devices.is_cpu(mesh) if mesh else bool(tuning.on_cpu((given.x, trained.params)))
    return Plan(
        Objective(
            task,
            penalties.for_model(options.penalty, task.body),
            micro_batch_size,
            cpu,
            spread=mesh is not None,
            first_order=is_built_in(task.body),
            version=trained.version,
        ),
        optimizer,
        terms,
        rows,
        batch,
        drop_last=options.drop_last,
        augment=options.augment,
        ema=options.ema,
        patience=options.patience,
        watched=watched,
        sign=sign,
        min_delta=options.min_delta,
        validation_batch=_validation_batch(task, trained, validation, options.batch_size, cpu),
        keeps_dead_rows=options.augment is not None
        and not row_trials.is_known_apart(task.body, trained, one_batch.x, training=True),
        streamed=streamed,
        mesh=mesh,
    )


def plan_for_arrays(
    task: Task,
    trained: Trained,
    train: Rows,
    validation: Rows | None,
    optimizer: Unchecked,
    options: Options,
) -> tuple[Plan, loop.Data]:
    given = as_trained_on(train, options)
    if train.is_ragged:
        tilings.refuse_batches_of_ragged(options.batch_size)
    in_batches = (options.batch_size or train.size) < train.size
    streamed = (in_batches and feeds.too_large(train)) or feeds.too_large(validation)
    plan = make_plan(
        task,
        trained,
        given,
        optimizer,
        options,
        rows=train.size,
        streamed=streamed,
        validation=validation,
    )
    if train.weights is None or train.weights.dtype == bool or not in_batches:
        return plan, loop.Data(train, None)
    return plan, loop.Data(train, _mean_live_weight(task, trained, train, given))


def _mean_live_weight(task: Task, trained: Trained, train: Rows, given: Rows) -> Leaf:
    """Over the entries of the loss, so a sequence's weight counts once for each real step."""
    weights = devices.to_host(train.weights).astype(np.float64)
    entries = (weights > 0).astype(np.float64)
    if padded.has_padding(train[:2]):
        shape = _term_shapes(task, trained, given)["loss"]
        outputs = outputs_with_lengths(task.body, trained, given.x)
        for sequence in filter(padded.is_padded, padded.entries((outputs, train.y))):
            if sequence.values.shape[:2] == shape[:2] and not isinstance(
                sequence.lengths, jax.ShapeDtypeStruct
            ):
                real = np.arange(shape[1]) < devices.to_host(sequence.lengths)[:, None]
                counts = real if weights.ndim > 1 else real.sum(axis=1)
                entries = (entries > 0) * pad_dims(counts, entries.ndim)
    return narrow(np.asarray((weights * entries).sum() / max(1, entries.sum())))
