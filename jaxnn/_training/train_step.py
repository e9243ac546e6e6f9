"""Defines `train_step`, a single compiled training step for users who write their own loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax

from jaxnn._backend import devices, param_sharding
from jaxnn._backend.compiling import Compiled, MemoryUse, cached_jit, memory_use
from jaxnn._backend.param_sharding import ParamSharding
from jaxnn._core import caching
from jaxnn._core.errors import describe_mismatch
from jaxnn._core.types import (
    Array,
    Inputs,
    Loss,
    MetricValues,
    Optimizer,
    Penalty,
    PyTree,
    SampleWeights,
)
from jaxnn._data import batches
from jaxnn._data.rows import (
    Rows,
    check_row_counts,
    convert_rows,
    require_nonempty,
    rescale_sample_weights,
)
from jaxnn._engine import data_checks, memory
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._engine.plan import NO_CAPS, MemoryCaps
from jaxnn._engine.planner import Planner
from jaxnn._engine.task import Task, make_task
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._training import compile_step, optimizers
from jaxnn._training.frozen import check_no_hidden_frozen
from jaxnn._training.objective import Objective
from jaxnn._training.state import TrainState, check_same_frozen_params
from jaxnn.losses import _penalties as penalties
from jaxnn.losses._means import make_loss_comparable


@api_boundary
def train_step(
    model: Model,
    optimizer: Optimizer,
    train_state: TrainState,
    x: Inputs,
    y: Inputs = None,
    *,
    weights: SampleWeights = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
) -> tuple[TrainState, MetricValues]:
    """Takes one optimizer step on a batch, for a training loop of your own.

    It computes the mean loss and its gradient, and updates the params, the running statistics and
    the optimizer's state. Sharded params stay sharded.

    The function is pure, and is already compiled: as with `jax.jit`, the model is traced once per
    input shape. If you call it inside your own jitted function, make `optimizer`, `loss` and
    `penalty` static.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        optimizer: An optax optimizer.
        train_state: The state from `init_train_state`, or from the previous step.
        x: Inputs of shape `(batch, ...)`: an array, a `Padded`, or a pytree of them.
        y: Labels or targets of shape `(batch, ...)`. Pass None if your own loss needs no targets.
        weights: Sample weights of shape `(batch,)`, or `(batch, time)` for one weight per token. A
            batch whose weights are all 0 changes nothing.
        loss: A function `loss(outputs, y)` with one value per example, as in `evaluate`. The
            default is cross-entropy.
        penalty: A function of the params that returns a scalar, such as `l2_penalty(1e-4)`. It is
            added to the batch's weighted mean loss.

    Returns:
        A pair of the next `TrainState` and a dict. The dict has the batch's mean `"loss"` as a
        scalar, any other named terms that the loss returns, and the losses and logs that layers
        add. These values are from before the update, and exclude the penalty.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> optimizer = optax.sgd(1)
    >>> train_state = jaxnn.init_train_state(model, model.init(key), optimizer, key=key)
    >>> for _ in range(3):
    ...     train_state, losses = jaxnn.train_step(model, optimizer, train_state, x, y)
    ...     print(f"{losses['loss']:.2f}")
    0.70
    0.29
    0.20
    """
    optimizers.check_optimizer(optimizer)
    if not isinstance(train_state, TrainState):
        expected = "a TrainState, from init_train_state or the first result of train_step"
        raise TypeError(describe_mismatch("train_state", expected, train_state))
    with caching.scope(like_jit=True):  # Reuses traces from earlier calls, as `jax.jit` does.
        # Extreme weights are rescaled to fit in float32. `_prepare` compares the numbers of rows.
        batch, _ = rescale_sample_weights(convert_rows(x, y, weights))
        loss = None if loss is None else make_loss_comparable(loss)
        options = as_layer(model), optimizer, loss, penalties.check_penalty(penalty)
        # `progress` is what `fit` saves in order to continue. A step changes neither it nor the
        # key, and a compiled call would copy their arrays.
        progress, old = train_state.progress, train_state
        old = old if progress is None else dataclasses.replace(old, progress=None)
        arrays = batch, old.params, old.state, old.step
        step, check_values = _prepare(arrays, *options, train_state=old, given=(x, y))
        check_values(old, batch)
    new, losses = step(old, batch)
    vars(new).update(key=old.key, progress=progress)  # `dataclasses.replace` is much slower.
    return new, losses


@caching.memoize_by_placement
def _prepare(
    arrays: PyTree,
    model: Layer,
    optimizer: Optimizer,
    loss: Loss | None,
    penalty: Penalty | None,
    *,
    train_state: TrainState,
    given: tuple[Inputs, Inputs],
) -> tuple[Compiled, Callable[[TrainState, Rows], None]]:
    """Does the work that depends only on shapes. Returns the step, and the check of its data."""
    task = make_task(model, loss, metrics=())  # Bundles the model with its loss.
    penalty = penalties.bind_model(penalty, task.model)
    batch = require_nonempty(check_row_counts(arrays[0], *given, ragged=task.takes_ragged_rows))
    variables = Variables(train_state.params, train_state.state, train_state.key)
    trace = trace_model(task.model, variables, batch, training=True)
    data_checks.check_shapes(task, trace, batch)
    layout = ParamSharding.from_params(train_state.params)  # None unless the params are sharded.
    hardware = Hardware.from_device(
        devices.device_of((batch.x, train_state.step)), param_sharding=layout
    )
    mesh = layout.mesh if layout else None
    shards_rows = (mesh is not None and mesh.size > 1) or devices.may_be_sharded(batch.x)
    hardware = hardware._replace(shards_rows=shards_rows)
    if hardware.device and (hardware.shards_rows or devices.may_be_sharded(train_state.params)):
        meshes = (devices.working_mesh(None, a) for a in jax.tree.leaves((batch, variables)))
        mesh = mesh or next(filter(None, meshes), None)
        hardware = hardware._replace(memory=devices.memory_limit(hardware.device, mesh))
    arguments = train_state, batch.load_and_cast()

    def compile_with(caps: MemoryCaps) -> tuple[Compiled, MemoryUse]:
        step = cached_jit(_step, task, penalty, optimizer, hardware, caps)
        return step, memory_use(step, *arguments, key=(trace, mesh))

    step, use = compile_with(NO_CAPS)
    if hardware.memory and use.total > hardware.memory:
        plan = Planner(trace, task, batch.abstract(batch.size), hardware).plan()
        _, step = memory.approve(plan, lambda plan: compile_with(plan.info.caps))
    return batches.with_casts(step, batch), data_checks.make_value_check(task, trace, batch)


def _step(
    task: Task,
    penalty: Penalty | None,
    optimizer: Optimizer,
    hardware: Hardware,
    caps: MemoryCaps,
    old: TrainState,
    batch: Rows,
) -> tuple[TrainState, MetricValues]:
    """The body of `train_step` under `jit`. `hardware` describes the devices that it runs on."""
    check_same_frozen_params(task.model, old)
    trace = trace_model(task.model, Variables(old.params, old.state, old.key), batch, training=True)
    check_no_hidden_frozen(trace)  # Raises for a `Frozen` that a custom layer does not declare.
    layout = hardware.param_sharding

    def step_on(
        old: TrainState, batch: Rows, hardware: Hardware
    ) -> tuple[TrainState, MetricValues]:
        # The plan holds execution choices, such as how many examples are processed at a time.
        plan = Planner(trace, task, batch, hardware).with_caps(caps).plan()
        return compile_step.basic_step(Objective(task, penalty, plan), optimizer, old, batch)

    def step(old: TrainState, batch: Rows) -> tuple[TrainState, MetricValues]:
        batch = devices.shard_rows(batch, devices.with_auto_axes(layout.mesh) if layout else None)
        # Supplies the `hardware` argument. If the device is not yet known, both kinds are traced.
        return hardware.run(functools.partial(step_on, old, batch))

    new, losses = param_sharding.call_keeping_sharding(step, old, batch)
    if layout and not param_sharding.is_explicit(layout.mesh):
        new = layout.constrain(new, layout.mesh)
    return dataclasses.replace(new, key=cast(Array, None)), losses
