"""What training must find out about the user's own layers, loss and hooks."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxnn._core import checks, padded, traces
from jaxnn._core.arrays import structs, widen
from jaxnn._core.errors import naming
from jaxnn._core.outlines import by_outline
from jaxnn._core.signatures import as_it_is
from jaxnn._core.types import Array, Inputs, Params, PyTree, Unchecked
from jaxnn._data.rows import Rows, as_rows
from jaxnn._layers.calls import Intercept
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import frozen_leaves, is_built_in, places, traits_of
from jaxnn._layers.wrappers import FROZEN_TAG
from jaxnn._losses import penalties
from jaxnn._scoring import passes, row_trials, versions
from jaxnn._scoring.model_traces import Trained, Version, trace
from jaxnn._scoring.task import Task
from jaxnn._training.gradient import BATCH_STATISTICS
from jaxnn._training.optimizers import TracedOptimizer
from jaxnn._training.options import Augment, Options
from jaxnn._training.state import TrainState


def augmented(augment: Augment, batch: Rows, key: Array, keeps_dead_rows: bool = False) -> Rows:
    x, y = padded.cleaned((batch.x, batch.y))
    if stand_in := passes.live_row(batch):  # It may mix rows, and a dead one may hold NaN.
        whole = not keeps_dead_rows
        x, y = passes.without_dead_rows(
            (x, y), batch.weights, (stand_in.x, stand_in.y), whole=whole
        )
    result = augment(key, x, y)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"augment must return (x, y), but gave a {type(result).__name__}.")
    with naming("after augment"):
        new = as_rows(*result, ragged=batch.is_ragged)
        checks.shape("the rows", (new.size,), (batch.size,))
    return batch._replace(x=new.x, y=new.y)


def present_version(
    task: Task, trained: Trained, batch: Rows, optimizer: TracedOptimizer, options: Options
) -> tuple[Version, tuple[str, ...]]:
    """Of all the user's functions in a training call, and the names that `track` gives."""
    digests, tracked = [optimizer.digest], tuple[str, ...]()
    if not (
        task.is_built_in and options.augment is None and penalties.is_built_in(options.penalty)
    ):
        digests.append(_version_of_gradient(task, trained, batch, options))
    if options.validation is not None and not task.is_built_in:
        with contextlib.suppress(Exception):  # The checks of the data have this error, if any.
            if options.augment is not None:
                batch = jax.eval_shape(
                    functools.partial(augmented, options.augment), batch, options.key
                )
            digests.append(versions.for_scoring(task, trained, batch).version)
    if options.track or options.after_step:
        program, tracked = traced_hooks(task.body, trained, optimizer, options)
        hooks = options.track, options.after_step
        digests.append(
            (traces.digest(program), tracked, traces.calls_back(program) and as_it_is(hooks))
        )
    return Version(tuple(digests)), tracked


def _version_of_gradient(task: Task, trained: Trained, batch: Rows, options: Options) -> Version:
    """The gradient is traced too, since a derivative rule may also read values that change."""
    augment, penalty = options.augment, options.penalty

    def total(params: Params, intercept: Intercept, trained: Trained, batch: Rows) -> PyTree:
        if augment is not None and trained.key is not None:
            x, y = augment(trained.key, batch.x, batch.y)
            batch = batch._replace(x=x, y=y)
        trained = trained._replace(params=params)
        scores, state = versions.scores_with(intercept, task.body, trained, batch, training=True)
        terms = task.loss_terms(scores, batch.y)
        extra = penalty(params) if penalty and not penalties.is_built_in(penalty) else 0
        return widen(terms["loss"]).sum() + extra, (terms, state, batch.y)

    def gradient(intercept: Intercept, trained: Trained, batch: Rows) -> PyTree:
        return jax.grad(total, has_aux=True, allow_int=True)(
            trained.params, intercept, trained, batch
        )

    return versions.version_of(gradient, (task.functions, augment, penalty), trained, batch)


def traced_hooks(
    model: Layer, trained: Trained, optimizer: TracedOptimizer, options: Options
) -> tuple[traces.Program, tuple[str, ...]]:
    """Checks what `track` and `after_step` give. Returns their trace, and the tracked names."""
    frozen = frozen_leaves(model, trained.params)
    step: PyTree = jax.ShapeDtypeStruct((), np.int32)
    now = TrainState(
        trained.params, trained.state, optimizer.state, options.key, step, frozen=frozen
    )
    names: list[str] = []

    def hooks(now: TrainState, updates: Params) -> PyTree:
        figures: Unchecked = options.track(now, updates, updates) if options.track else {}
        if not isinstance(figures, Mapping) or any(
            not isinstance(name, str) or np.shape(value) for name, value in figures.items()
        ):
            shapes = jax.tree.map(np.shape, figures)
            raise ValueError(
                f"track must give a dict of single numbers by name, but gave {shapes}."
            )
        names.extend(figures)
        params = options.after_step(now.params, now.step) if options.after_step else now.params
        before, after = (jax.tree.map(np.shape, tree) for tree in (now.params, params))
        if before != after:
            raise ValueError(f"after_step must give params of shapes {before}, but gave {after}.")
        return dict(figures), params

    return jax.make_jaxpr(hooks)(*structs((now, optimizer.updates))), tuple(names)


def refuse_taken_names(tracked: Sequence[str], taken: Sequence[str]) -> None:
    for name in tracked:
        if name in taken or name.startswith("val_"):
            raise ValueError(f"track gives {name!r}, which is a name of the history. Rename it.")


def refuse_hidden_frozen(model: Layer, trained: Trained, x: Inputs) -> None:
    """Raises if params that the optimizer would change go into a `Frozen`."""
    if not is_built_in(model):
        _refuse_hidden_frozen(model, trained, x)


@by_outline
def _refuse_hidden_frozen(model: Layer, trained: Trained, x: Inputs) -> None:
    def rule(name: str, marks: list[traces.Mark], equation: traces.Equation) -> traces.Mark:
        if name == "name" and equation.params["name"] == FROZEN_TAG and any(marks):
            raise ValueError(
                "the model runs a Frozen layer from code of its own, so training cannot tell "
                "which params to leave alone. Make the Frozen a part of a Composite or Sequential."
            )
        return marks[0] if marks and name in traces.MOVES else None

    program, first = trace(model, trained, x, training=True).program, len(jax.tree.leaves(x))
    params = range(len(jax.tree.leaves(trained.params)))
    free = {first + i for i in params} - {first + i for i in frozen_leaves(model, trained.params)}
    traces.flow(
        program, ["free" if i in free else None for i in range(len(program.in_avals))], rule
    )


def safe_micro_batch_size(task: Task, trained: Trained, batch: Rows, size: int) -> int | None:
    """`size`, or None if it cannot be told that micro-batches give the whole batch's gradient."""
    for place in places(task.body):
        traits = traits_of(place.layer)
        if traits and traits.rowwise is None and not place.frozen:
            raise ValueError(BATCH_STATISTICS)
    tile = max(size, 2)
    verdicts = {
        "model": row_trials.model_keeps_rows_apart(task.body, trained, batch.x, tile, training=True)
    }
    if verdicts["model"] is not False:
        verdicts["loss"] = row_trials.loss_keeps_rows_apart(task, trained, batch, tile)
    for name, verdict in verdicts.items():
        if verdict is False:
            raise ValueError(
                f"the {name} lets the rows of a batch interact, so micro_batch_size would change "
                "the gradient. Leave it out, and use a smaller batch_size or Remat to save memory."
            )
    return size if all(verdicts.values()) else None
