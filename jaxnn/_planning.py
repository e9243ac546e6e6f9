"""`plan`: what a call would do, without doing it."""

import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import tuning
from jaxnn._core import checks
from jaxnn._core.arrays import structs
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Inputs, Leaf, Loss, Optimizer, Params, State
from jaxnn._data.rows import Rows, as_rows, refuse_batches_of_ragged, refuse_empty
from jaxnn._engine import data_checks, scoring, versions
from jaxnn._engine.model_traces import Trained
from jaxnn._engine.plan import Job, choose
from jaxnn._engine.report import Plan
from jaxnn._engine.route import Target
from jaxnn._engine.task import Task, make_task
from jaxnn._model.function import Model, as_layer
from jaxnn._model.structure import frozen_leaves, promises, state_outline
from jaxnn._training import optimizers
from jaxnn._training.frozen import trainable
from jaxnn._training.objective import Objective
from jaxnn._training.planning import step_plan


@entry_point
def plan(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    optimizer: Optimizer | None = None,
    state: State = None,
    loss: Loss | None = None,
    batch_size: int | None = None,
    micro_batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Plan:
    """What `fit` would do, given an optimizer. Otherwise `evaluate`, given `y`, or else `predict`.

    The arguments are those of these functions. Any array may be a `jax.ShapeDtypeStruct`, with a
    sharding or without. Nothing is allocated or run, so `mesh` may be made of devices that can
    only be compiled for. Buckets follow from real lengths, so an outline of those gets none.

    >>> from jaxnn import mlp
    >>> model, x = mlp([2, 64, 3]), jax.ShapeDtypeStruct((1000, 2), np.float32)
    >>> plan(model, jax.eval_shape(model.init, jax.random.key(0)), x).flops
    640000
    """
    batch_size = checks.optional_count("batch_size", batch_size)
    micro_batch_size = checks.optional_count("micro_batch_size", micro_batch_size)
    if micro_batch_size and optimizer is None:
        raise ValueError("micro_batch_size is for training. Pass optimizer=, or use batch_size.")
    is_scored = any(option is not None for option in (y, loss, optimizer))
    task = (
        dataclasses.replace(make_task(model, loss, None), is_versioned=True) if is_scored else None
    )
    layer = task.body if task else as_layer(model)
    rows = _as_rows(x, y, ragged=promises(layer).mixes_rows)
    target, key = Target.of(rows.arrays[0], params, mesh), jax.eval_shape(jax.random.key, 0)
    trained = Trained(
        structs(params), state_outline(layer) if state is None else structs(state), key
    )
    if task and optimizer is not None:
        if rows.is_ragged:
            refuse_batches_of_ragged(batch_size)
        batch = rows.outline(batch_size or rows.size)
        return _of_a_step(
            task, optimizer, Job(layer, task, trained, batch, target, True, micro_batch_size, rows)
        )
    trained = versions.for_scoring(layer, task, trained, rows)
    job = Job(layer, task, trained, rows, target, most_rows=batch_size, epoch=rows)
    decision = choose(job)
    if task:
        data_checks.check_shapes(task, decision.traced, trained.version, rows)
    job = job._replace(rows=rows.outline(rows.size), epoch=None)
    return Plan(decision, functools.partial(scoring.lowered, job, decision.route))


def _of_a_step(task: Task, optimizer: Optimizer, job: Job) -> Plan:
    optimizers.check(optimizer)
    digests, params = versions.Digests(derivatives=True), job.trained.params
    digests.add_task(task, job.trained, job.rows, training=True)
    trained = job.trained._replace(version=digests.version())
    opt_state = optimizers.traced(job.model, optimizer, params, None).state
    carried = jax.tree.leaves((trainable(params, frozen_leaves(job.model, params)), opt_state))
    is_large = tuning.is_updated_in_place(sum(a.size * a.dtype.itemsize for a in carried))
    decision = choose(job._replace(trained=trained, may_use_threads=not is_large))
    data_checks.check_shapes(task, decision.traced, trained.version, job.rows)
    return step_plan(
        decision, Objective(task, None, decision.route, trained.version), optimizer, job.rows
    )


def _as_rows(x: Inputs, y: Inputs, *, ragged: bool) -> Rows:
    """`as_rows`, which also takes outlines. It checks a view of a single zero in their place."""

    def stand_in(leaf: Leaf) -> Leaf:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    def restored(checked: Leaf, given: Leaf) -> Leaf:
        return given if isinstance(given, jax.ShapeDtypeStruct) else checked

    def has_outlines(tree: Inputs) -> bool:
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))

    given = [jax.tree.map(stand_in, tree) if has_outlines(tree) else tree for tree in (x, y)]
    rows = refuse_empty(as_rows(*given, ragged=ragged))
    pairs = zip((rows.x, rows.y), (x, y), strict=True)
    return Rows(*(jax.tree.map(restored, a, b) if has_outlines(b) else a for a, b in pairs))
