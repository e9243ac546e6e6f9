"""`evaluate` and `predict`, for a data set that is given as arrays."""

import dataclasses
import math
from collections.abc import Hashable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices, layouts, programs
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.types import Array, ArrayLike, Figures, Inputs, Leaf, Loss, Params, State
from jaxnn._core.weights import in_users_units
from jaxnn._data import batches
from jaxnn._data.rows import Rows, as_rows, refuse_empty
from jaxnn._layers.function import Model, as_layer
from jaxnn._layers.protocol import Layer
from jaxnn._layers.structure import promises
from jaxnn._scoring import data_checks, tiles, totals, versions
from jaxnn._scoring import tiling as tilings
from jaxnn._scoring.model_traces import Trained, outputs_like
from jaxnn._scoring.task import Metrics, Task, make_task
from jaxnn._scoring.tiling import Tiling

# Calls that have passed the checks, which take longer than scoring a few hundred rows. Their
# params are checked whenever the program is traced.
_CHECKED_CALLS: dict[Hashable, tuple[Task, programs.Compiled]] = {}


def on_mesh(trained: Trained, tiling: Tiling) -> Trained:
    return layouts.place(trained, tiling.layout, tiling.mesh)


def pieces_for(tiling: Tiling, rows: Rows, size: int | None = None) -> Iterator[Rows]:
    """Pieces that are ready for the device. With exact tiles, each piece holds whole ones."""
    whole = (tiling.batch_size or 0) if tiling.exact else 0
    return batches.pieces(rows, tiling.mesh, size, whole=whole)


def tally_rows(task: Task, tiling: Tiling, trained: Trained, rows: Rows) -> totals.Total:
    total = None
    for number, piece in enumerate(pieces_for(tiling, rows)):
        sums = tiles.compiled_tally(task, tiling)(tiles.for_piece(trained, number), piece)
        total = totals.add(total, totals.Total(sums))
    assert total is not None
    return total._replace(exponent=rows.exponent)


def reported(task: Task, figures: Figures, exponent: Leaf) -> Figures:
    if exponent is not None and "confusion_matrix" in (m.name for m in task.named_metrics):
        cells = in_users_units(figures["confusion_matrix"], exponent)
        figures = figures | {"confusion_matrix": jnp.asarray(cells)}
    return {name: figures[name] for name in task.in_order(figures)}


def _plain_call(model: Model, x: Inputs, y: Inputs) -> Hashable:
    """All that the checks of a call depend on, if it has a layer and two arrays on a device."""
    is_plain = isinstance(model, Layer) and all(
        isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) for array in (x, y)
    )
    return (model, x.shape, x.dtype, x.sharding, y.shape, y.dtype) if is_plain else None


def _may_be_nan(loss: Array) -> bool:
    return isinstance(loss, jax.core.Tracer) or math.isnan(np.asarray(loss))


def evaluate(
    model: Model,
    params: Params,
    x: Inputs,
    y: Inputs = None,
    *,
    state: State = None,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    metrics: Metrics = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
) -> Figures:
    """Scores a model on a data set, in one pass whose working memory does not grow with the rows.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: An array, a `Padded` or a dict of them, with the rows on the first axis. Host data and
            h5py or zarr arrays are fed in pieces.
        y: Labels or targets, of the same kinds. None is for a loss of your own that needs none.
        state: The running statistics, if the model has any.
        weights: A leading part of the loss's shape. A row of weight 0 is gone.
        loss: A function of `apply`'s outputs and `y`, with one value for each row. None is the
            cross-entropy of the logits: sigmoid after a final sigmoid, and softmax otherwise. It
            may give a dict of terms, with the objective under `"loss"`.
        metrics: Names, or `Metric` objects. None is `accuracy` or `binary_accuracy` to match a
            built-in cross-entropy, and no metric for any other loss.
        batch_size: The most rows to compute at once. A model or loss whose rows interact gets
            batches of exactly this size, and then the rest. None is tuned for the back end, and
            gives such code all the rows at once.
        mesh: Devices to split the rows over, along the first axis.
        key: For layers that sample at inference. Each tile of rows draws from a key of its own.

    Returns:
        `"loss"`, its other terms and each metric, by name.

    >>> from jaxnn import Dense
    >>> params = {"weight": np.eye(2), "bias": np.zeros(2)}
    >>> float(evaluate(Dense(2, 2), params, [[3.0, 1.0], [2.0, 0.0]], [0, 1])["accuracy"])
    0.5
    """
    options = weights, loss, metrics, batch_size, mesh, key
    call = _plain_call(model, x, y) if all(option is None for option in options) else None
    if call in _CHECKED_CALLS and not devices.may_be_spread(params):
        task, score = _CHECKED_CALLS[call]
        figures = score(Trained(params, state), Rows(x, y))
        if not _may_be_nan(figures["loss"]):
            return {name: figures[name] for name in task.names}
    task = make_task(model, loss, metrics)
    rows = refuse_empty(as_rows(x, y, weights, ragged=promises(task.body).mixes_rows))
    tiling = tilings.requested(batch_size, mesh, rows.arrays[0], params)
    trained = versions.for_scoring(task, Trained(params, state, checks.optional_key(key)), rows)
    if not task.is_built_in:
        task = dataclasses.replace(task, is_versioned=True)
    is_sound = data_checks.check_shapes(task, trained, rows)
    # Labels on the device are not copied back to be checked. A bad one makes the loss NaN, so we
    # check only then. Other metrics may read labels that the loss does not.
    check_first = rows.on_host or metrics is not None or padded.has_padding(rows.x)
    if check_first:
        data_checks.check_values(task, trained, rows)
    tiling = tilings.safe(tiling, task.body, task, trained, rows)
    if tiling.mesh is None and (not rows.on_host or rows.size <= batches.piece_rows(rows)):
        figures = tiles.score(task, tiling)(trained, rows.ready())
    else:
        with devices.using(tiling.mesh):
            total = tally_rows(task, tiling, on_mesh(trained, tiling), rows)
            figures = tiles.finish(task, trained.version)(totals.for_device(total))
    if _may_be_nan(figures["loss"]):
        if not check_first:
            data_checks.check_values(task, trained, rows)
        if not is_traced(figures["loss"]):
            data_checks.try_user_loss(task, trained, rows)
    elif call and tiling.mesh is None and is_sound and task.is_built_in:
        if len(_CHECKED_CALLS) >= 32:
            _CHECKED_CALLS.clear()
        _CHECKED_CALLS[call] = task, tiles.score(task, tiling)
    return reported(task, figures, rows.exponent)


def predict(
    model: Model,
    params: Params,
    x: Inputs,
    *,
    state: State = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
    logits: bool = False,
) -> Inputs:
    """`model.apply`, in tiles. Like `jax.jit`, it keeps its trace.

    The other arguments are those of `evaluate`.

    Args:
        logits: Whether to give the values before a final softmax or sigmoid. They keep the order
            of rows whose probabilities round to 0 or 1.

    Returns:
        An array or a dict of them, with zeros at padded steps.

    >>> from jaxnn import Activation
    >>> predict(Activation("sigmoid"), {}, [[20.0], [23.0]], logits=True).tolist()
    [[20.0], [23.0]]
    """
    layer = as_layer(model)
    rows = as_rows(x, ragged=promises(layer).mixes_rows)
    trained = Trained(params, state, checks.optional_key(key))
    tiling = tilings.requested(batch_size, mesh, rows.arrays[0], params)
    if checks.flag("logits", logits):
        layer, head = layer._split_head()
        if not head and (hidden := data_checks.hidden_head(layer, trained, rows.x)):
            raise ValueError(
                f"logits=True cannot take the {hidden} off this model. Have it return logits, or "
                f"end a Sequential with Activation({hidden!r})."
            )
    data_checks.check_inputs(layer, trained, rows)
    like = padded.plain(outputs_like(layer, trained, rows.x))
    if not rows.size and not rows.is_ragged:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like)
    tiling = tilings.safe(tiling, layer, None, trained, rows)
    with devices.using(tiling.mesh):
        parts, shared, left = [], on_mesh(trained, tiling), rows.size
        for number, piece in enumerate(pieces_for(tiling, rows)):
            part = tiles.outputs(layer, tiling)(tiles.for_piece(shared, number), Rows(piece.x))
            part = devices.to_local(part, tiling.mesh)
            part = Rows(part).cut(0, left).x if left < piece.size else part
            left -= piece.size
            # Waiting keeps the pieces that are still to come off the device.
            parts.append(jax.block_until_ready(part))
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: jnp.concatenate(a), *parts)
