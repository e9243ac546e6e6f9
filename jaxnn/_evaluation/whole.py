"""`evaluate` and `predict`, for a data set that is given as arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn import _checks, _devices, _tuning
from jaxnn._arrays import narrow
from jaxnn._evaluation import data, tiles, totals
from jaxnn._evaluation.task import Metrics, Task, make_task, output_struct
from jaxnn._models import running
from jaxnn._types import Array, ArrayLike, Loss, Params, PyTree, State


def make_tiling(batch_size: int | None, mesh: Mesh | None, x: Any, params: Params) -> tiles.Tiling:
    mesh = _devices.working_mesh(mesh, x)
    if mesh is not None:
        cpu: bool | None = _devices.is_cpu(mesh)
    else:
        cpu = _tuning.on_cpu(x if isinstance(x, jax.Array) else params)
    return tiles.Tiling(_checks.optional_count("batch_size", batch_size), cpu, mesh)


def on_mesh(tree: PyTree, tiling: tiles.Tiling) -> PyTree:
    return tree if tiling.mesh is None else _devices.place(tree, tiling.mesh)


def finish(task: Task, total: PyTree) -> dict[str, Array]:
    figures = tiles.finish(task, jax.tree.map(narrow, total))
    return {name: figures[name] for name in task.names}


def evaluate(
    model: running.Model,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    state: State = None,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> dict[str, Array]:
    """Scores a model on a data set, in one pass whose working memory does not grow with the rows.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs` that keeps rows apart.
        params: The model's parameters.
        x: Inputs, with the rows on the first axis. Host data is fed in pieces.
        y: Labels or targets.
        state: The running statistics, if the model has any.
        weights: A leading part of the loss's shape. A row of weight 0 is gone.
        loss: A function of `apply`'s outputs and `y`, with one value for each row. None is the
            cross-entropy of the logits: sigmoid after a final sigmoid, and softmax otherwise.
        metrics: Names, or `Metric` objects. None is `accuracy` or `binary_accuracy` to match a
            built-in cross-entropy, and no metric for any other loss.
        batch_size: The most rows to compute at once. None is tuned for the back end.
        mesh: Devices to split the rows over, along the first axis.

    Returns:
        `"loss"` and each metric, by name.

    >>> from jaxnn import Dense
    >>> params = {"weight": np.eye(2), "bias": np.zeros(2)}
    >>> float(evaluate(Dense(2, 2), params, [[3.0, 1.0], [2.0, 0.0]], [0, 1])["accuracy"])
    0.5
    """
    task = make_task(model, loss, metrics)
    rows = data.refuse_empty(data.as_labelled_rows("the data", (x, y, weights)))
    tiling = make_tiling(batch_size, mesh, rows.x, params)
    on_host = rows.on_host
    # Looking at labels on a device costs a transfer, so there a NaN result is awaited as the sign.
    # It only comes if the loss reads the labels in the way that the metrics do.
    check_first = on_host or metrics is not None
    if check_first:
        task.refuse_bad_labels(params, state, rows)
    if tiling.mesh is None and (not on_host or len(rows.x) <= data.piece_rows(rows)):
        figures = tiles.score(task, tiling, params, state, *(rows.map(narrow) if on_host else rows))
        figures = {name: figures[name] for name in task.names}
    else:
        with _devices.using(tiling.mesh):
            total, shared = None, on_mesh((params, state), tiling)
            for piece, count in data.pieces(rows, tiling.mesh):
                total = totals.add(total, tiles.tally(task, tiling, *shared, piece, count))
            figures = finish(task, total)
    traced = isinstance(figures["loss"], jax.core.Tracer)
    if traced or math.isnan(np.asarray(figures["loss"])):
        if not check_first:
            task.refuse_bad_labels(params, state, rows)
        if not traced:
            task.try_own_loss(params, state, rows)
    return figures


def predict(
    model: running.Model,
    params: Params,
    x: ArrayLike,
    *,
    state: State = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Array:
    """`model.apply`, in tiles. The arguments are those of `evaluate`."""
    layer = running.as_layer(model)
    rows = data.as_rows(x)
    tiling = make_tiling(batch_size, mesh, rows.x, params)
    if not len(rows.x):
        like = output_struct(layer, params, state, rows.x)
        return jnp.zeros(like.shape, like.dtype)
    with _devices.using(tiling.mesh):
        parts, shared = [], on_mesh((params, state), tiling)
        for piece, count in data.pieces(rows, tiling.mesh):
            part = _devices.to_local(tiles.outputs(layer, tiling, *shared, piece.x), tiling.mesh)
            # Waiting keeps the pieces that are still to come off the device.
            parts.append(jax.block_until_ready(part if count is None else part[:count]))
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts)
