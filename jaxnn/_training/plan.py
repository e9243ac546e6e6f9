"""Shows how `fit`, `evaluate` or `predict` would run a model, without running it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import tuning
from jaxnn._backend.compiling import MemoryUse
from jaxnn._core import checks
from jaxnn._core.arrays import abstract_like, abstract_with_rows, total_bytes
from jaxnn._core.types import AnyArray, Inputs, Loss, Optimizer, Params, State
from jaxnn._data import batches
from jaxnn._data.rows import Rows, as_rows, reject_batch_size_for_ragged, require_nonempty
from jaxnn._engine import data_checks, memory, scoring
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import Variables, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._engine.planner import Planner
from jaxnn._engine.task import make_task
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model, as_layer
from jaxnn._model.structure import abstract_state, frozen_leaves, model_traits
from jaxnn._training import compile_step, optimizers
from jaxnn._training.frozen import require_floats, without_frozen_leaves
from jaxnn._training.objective import Objective


@api_boundary
def plan(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    optimizer: Optimizer | None = None,
    state: State = None,
    loss: Loss | None = None,
    batch_size: int | np.integer | None = None,
    micro_batch_size: int | np.integer | None = None,
    mesh: Mesh | None = None,
) -> Plan:
    """Reports how `fit`, `evaluate` or `predict` would run a model, without running it.

    Use it to learn the FLOPs and the memory of a call in advance. With `optimizer`, the plan is for
    one training step of `fit`. Otherwise it is for `evaluate` if `y` or `loss` is given, and for
    `predict` if not.

    Any array may be a `jax.ShapeDtypeStruct`, with or without a sharding, so the params and the
    data need not exist. The plan groups padded sequences by length only if it gets their real
    lengths.

    On a GPU or TPU, the computation is compiled to check that it fits in the device's memory, as
    the real call would do. On a mesh that spans processes, every process must call this function.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(rows, ...)`, with one row per example.
        y: Labels or targets of shape `(rows, ...)`.
        optimizer: The optax optimizer, to plan a training step.
        state: The model's state, such as running statistics. The default has the shapes of
            `model.init_state()`.
        loss: A function `loss(outputs, y)` with one value per row, as in `evaluate`. The default is
            cross-entropy.
        batch_size: The number of rows per training step, or the most to evaluate at once.
        micro_batch_size: The maximum number of rows whose gradient is computed at once.
        mesh: The devices to shard the rows over. Nothing is allocated, so they may be compile-only
            devices, which this machine does not have.

    Returns:
        A `Plan`. Print it to see the choices, or read its `flops` and `memory`.

    Raises:
        ValueError: If no plan fits in an accelerator's memory. The message says how much is needed.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> params = jax.eval_shape(model.init, key)  # Shapes and dtypes only.
    >>> x = jax.ShapeDtypeStruct((1_000_000, 2), np.float32)
    >>> jaxnn.plan(model, params, x).flops
    8000000
    """
    batch_size = checks.optional_integer("batch_size", batch_size)
    micro_batch_size = checks.optional_integer("micro_batch_size", micro_batch_size)
    if micro_batch_size and optimizer is None:
        raise ValueError("micro_batch_size is for training. Pass optimizer=, or use batch_size.")
    has_loss = any(option is not None for option in (y, loss, optimizer))
    task = make_task(model, loss, metrics=None) if has_loss else None  # The model and its loss.
    layer = task.model if task else as_layer(model)
    # If rows interact, as a graph's nodes do, the arrays may be "ragged": of different lengths.
    rows = _as_rows(x, y, ragged=model_traits(layer).mixes_rows)
    hardware, key = (
        Hardware.from_arrays(rows.arrays[0], params, mesh),
        jax.eval_shape(jax.random.key, 0),
    )
    variables = abstract_like(
        Variables(params, abstract_state(layer) if state is None else state, key)
    )
    if task is None or optimizer is None:
        chosen = scoring.choose_plan(layer, task, hardware, variables, rows, batch_size)

        def attach_lowering(plan: Plan) -> Plan:
            on_device = abstract_like(rows)
            if not any(isinstance(array, jax.ShapeDtypeStruct) for array in rows.arrays):
                # Data on the host reaches the device one piece at a time.
                tile_size = (plan.tiling.rows or rows.size) if plan.tiling.exact else 1
                size = max(batches.piece_size(rows, hardware.mesh), tile_size)
                on_device = abstract_with_rows(rows, size) if size < rows.size else on_device
            lower = functools.partial(scoring.lower, layer, task, plan, on_device)
            return plan._with_lowering(lower)

        return _approve(chosen, attach_lowering)

    optimizers.check_optimizer(optimizer)
    if rows.is_ragged:
        reject_batch_size_for_ragged(batch_size)
    batch = rows.abstract(batch_size or rows.size)
    trace = trace_model(layer, variables, batch, training=True)
    data_checks.check_shapes(task, trace, batch)
    trained = without_frozen_leaves(variables.params, frozen_leaves(layer, params))
    require_floats(trained)
    opt_state = jax.eval_shape(
        lambda trained: optimizers.init_opt_state(optimizer, trained), trained
    )
    # A large training state is donated to the compiled step, which rules out using two threads.
    is_small = not tuning.is_too_large_to_copy(total_bytes((trained, opt_state)))
    planner = Planner(
        trace, task, batch, hardware, micro_batch_size, lengths_from=rows, may_use_threads=is_small
    )
    return _approve(
        planner.plan(),
        lambda plan: compile_step.attach_step_lowering(
            Objective(task, penalty=None, plan=plan), optimizer, batch
        ),
    )


def _approve(chosen: Plan, attach_lowering: Callable[[Plan], Plan]) -> Plan:
    """Returns the first plan that fits, able to compile itself."""
    # A CPU may stand in for a larger machine, so its plan is compiled only on demand.
    if chosen.hardware.cpu or chosen.hardware.memory is None:
        return attach_lowering(chosen)

    def prepare(plan: Plan) -> tuple[Plan, MemoryUse]:
        plan = attach_lowering(plan)
        return plan, MemoryUse.from_compiled(plan.compiled)

    return memory.approve(chosen, prepare)[1]


def _as_rows(x: Inputs, y: Inputs, *, ragged: bool) -> Rows:
    """Checks and converts data like `as_rows`, but also accepts abstract arrays.

    Each abstract array is checked through a placeholder of the same shape that takes no memory.
    """

    def to_placeholder(leaf: AnyArray) -> AnyArray:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    def restore_abstract(checked: AnyArray, given: AnyArray) -> AnyArray:
        return given if isinstance(given, jax.ShapeDtypeStruct) else checked

    def is_abstract(tree: Inputs) -> bool:
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))

    given = [jax.tree.map(to_placeholder, tree) if is_abstract(tree) else tree for tree in (x, y)]
    rows = require_nonempty(as_rows(*given, ragged=ragged))
    pairs = zip((rows.x, rows.y), (x, y), strict=True)
    return Rows(
        *(
            jax.tree.map(restore_abstract, checked, original) if is_abstract(original) else checked
            for checked, original in pairs
        )
    )
