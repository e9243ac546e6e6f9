"""What training must find out about the user's own layers, loss, penalty and `augment`."""

import jax

from jaxnn._core import traces
from jaxnn._core.arrays import widen
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs, Params, Penalty, PyTree
from jaxnn._data.rows import Rows
from jaxnn._layers.calls import Intercept
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import frozen_leaves, is_built_in, places, traits_of
from jaxnn._layers.wrappers import FROZEN_TAG
from jaxnn._losses import penalties
from jaxnn._scoring import row_trials, versions
from jaxnn._scoring.model_traces import Trained, Version, trace
from jaxnn._scoring.task import Task
from jaxnn._training.gradient import BATCH_STATISTICS
from jaxnn._training.options import Augment


def present_version(
    task: Task, trained: Trained, batch: Rows, penalty: Penalty | None, augment: Augment | None
) -> Version:
    """Of all the user's functions in a step. Derivative rules may read changing values too."""
    if task.is_built_in and augment is None and penalties.is_built_in(penalty):
        return Version()

    def total(params: Params, intercept: Intercept, trained: Trained, batch: Rows) -> PyTree:
        if augment is not None:
            x, y = augment(trained.key, batch.x, batch.y)
            batch = batch._replace(x=x, y=y)
        trained = trained._replace(params=params)
        scores, state = versions.scores_with(intercept, task.body, trained, batch, training=True)
        terms = task.loss_terms(scores, batch.y)
        extra = penalty(params) if penalty and not penalties.is_built_in(penalty) else 0
        return widen(terms["loss"]).sum() + extra, (terms, state)

    def gradient(intercept: Intercept, trained: Trained, batch: Rows) -> PyTree:
        return jax.grad(total, has_aux=True, allow_int=True)(
            trained.params, intercept, trained, batch
        )

    return versions.version_of(gradient, trained, batch.without_filler())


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
