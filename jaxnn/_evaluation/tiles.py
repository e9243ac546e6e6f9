"""The compiled loops, which take a piece of data through the model one tile at a time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn import _devices, _rows, _sums, _tuning
from jaxnn._arrays import pad_dims
from jaxnn._evaluation.data import Rows, structs
from jaxnn._evaluation.task import Task, output_struct
from jaxnn._models import running
from jaxnn._models.base import Context, Layer, checked_state
from jaxnn._types import Array, Params, PyTree, State


@dataclasses.dataclass(frozen=True)
class Tiling:
    batch_size: int | None = None
    cpu: bool | None = None
    mesh: Mesh | None = None


def row_width(model: Layer, params: Params, state: State, x: Any) -> int:
    """The most elements that one row takes up at any point in the model."""
    if widths := running.dense_widths(model, x):
        return max(widths)
    rows = 11  # Rare as a layer's width, so it marks the arrays that grow with the rows.
    probe = jax.ShapeDtypeStruct((rows, *x.shape[1:]), structs(x).dtype)
    jaxpr = jax.make_jaxpr(model.forward)(*structs((params, state)), probe, Context()).jaxpr
    arrays = [probe, *(out.aval for equation in jaxpr.eqns for out in equation.outvars)]
    return max(1, *(array.size // rows for array in arrays if rows in getattr(array, "shape", ())))


def _plan(
    model: Layer, params: Params, state: State, x: Array, batch_size: int | None, cpu: bool
) -> tuple[Callable[[Array], Array], int, int]:
    """The tuned forward pass, the number of tiles, and the rows in each."""
    widths = running.dense_widths(model, x)
    layout = _tuning.scoring_layout(widths) if widths and cpu else "plain"
    most = batch_size or _tuning.tile_rows(row_width(model, params, state, x), cpu=cpu)

    def forward(x: Array) -> Array:
        return running.forward(model, params, state, x, Context(), layout)[0]

    return forward, *_tuning.even_tiles(len(x), most, cpu=cpu)


def _tally_share(
    task: Task,
    batch_size: int | None,
    params: Params,
    state: State,
    rows: Rows,
    count: Any,
    cpu: bool,
) -> PyTree:
    total_rows = len(rows.x)
    if rows.weights is not None:
        donors = running.stand_ins(rows.x, _sums.is_live(rows.weights))
        params = _rows.gradient_only_if(_sums.is_live(rows.weights).any(), params)
    forward, tiles, size = _plan(task.body, params, state, rows.x, batch_size, cpu)

    def tile_statistics(i: Any) -> PyTree:
        # The last tile reaches back over the one before, and the rows seen twice get weight 0.
        start = jnp.minimum(i * size, total_rows - size)
        x, y, weights = rows.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size))
        if weights is not None:
            x = running.without_dead_rows(task.body, x, _sums.is_live(weights), donors)
        if count is not None or total_rows % size:
            index = start + jnp.arange(size, dtype=jnp.int32)
            new = (index >= i * size) & (index < (total_rows if count is None else count))
            weights = new if weights is None else only(new, weights)
        return task.statistics(forward(x), y, weights)

    if tiles == 1:
        return tile_statistics(jnp.int32(0))
    one_tile = jax.jit(tile_statistics)  # Traced once, for its shapes and for the loop.
    indices = jnp.arange(tiles, dtype=jnp.int32)
    start = _sums.start_total(jax.eval_shape(one_tile, indices[0]))
    total, _ = jax.lax.scan(lambda t, i: (_sums.add_to_total(t, one_tile(i)), None), start, indices)
    return total[0]


def only(keep: Array, weights: Array) -> Array:
    return jnp.where(pad_dims(keep, weights.ndim), weights, jnp.zeros_like(weights))


def _on_shares(
    function: Callable[..., Any], mesh: Mesh | None, out_spec: Any
) -> Callable[..., Any]:
    """Runs `function(shared, rows)` on each device's share of the rows."""
    if mesh is None:
        return functools.partial(_devices.unpinned, function)
    specs = _devices.WHOLE, _devices.SPLIT
    return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_spec, check_vma=False)


@functools.partial(jax.jit, static_argnums=(0, 1))
def tally(
    task: Task, tiling: Tiling, params: Params, state: State, rows: Rows, count: Any
) -> PyTree:
    """The statistics of the first `count` rows, or of all of them if it is None."""
    output_struct(task.body, params, state, rows.x)
    state = checked_state(task.body, params, state)
    _check_row_shapes(task, params, state, rows)

    def local(shared: tuple[Params, State, Any], rows: Rows) -> PyTree:
        params, state, count = shared
        if tiling.mesh is not None and count is not None:
            count -= jax.lax.axis_index(_devices.AXIS) * len(rows.x)
        share = functools.partial(_tally_share, task, tiling.batch_size, params, state, rows, count)
        totals = _tuning.for_platform(share, tiling.cpu)
        return totals if tiling.mesh is None else jax.lax.psum(totals, _devices.AXIS)

    return _on_shares(local, tiling.mesh, _devices.WHOLE)((params, state, count), rows)


def _check_row_shapes(task: Task, params: Params, state: State, rows: Rows) -> None:
    """Raises in terms of the caller's shapes, not a tile's, and refuses statistics per row."""
    task.refuse_bad_labels(params, state, rows)
    if task.own_metrics:
        whole = output_struct(task.body, params, state, rows.x), *structs(rows[1:])
        one, two = (jax.eval_shape(task.statistics, *_resized(whole, size)) for size in (1, 2))
        for metric in task.own_metrics:
            if one[metric.name] != two[metric.name]:
                raise ValueError(f"the statistics of {metric.name!r} must be summed over the rows.")


def _resized(tree: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), tree)


@functools.partial(jax.jit, static_argnums=0)
def finish(task: Task, totals: PyTree) -> dict[str, Array]:
    return task.figures(totals)


@functools.partial(jax.jit, static_argnums=(0, 1))
def score(task: Task, tiling: Tiling, params: Params, state: State, *rows: Any) -> dict[str, Array]:
    """`finish` of `tally`, in a single call."""
    return task.figures(tally(task, tiling, params, state, Rows(*rows), None))


@functools.partial(jax.jit, static_argnums=(0, 1))
def outputs(model: Layer, tiling: Tiling, params: Params, state: State, x: Array) -> Array:
    output_struct(model, params, state, x)
    state = checked_state(model, params, state)

    def share(params: Params, state: State, x: Array, cpu: bool) -> Array:
        forward, tiles, size = _plan(model, params, state, x, tiling.batch_size, cpu)
        if tiles == 1:
            return forward(x)

        def write(buffer: Array, start: Array) -> tuple[Array, None]:
            # Both ends clamp the start, so the last tile reaches back over the one before.
            tile = forward(jax.lax.dynamic_slice_in_dim(x, start, size))
            return jax.lax.dynamic_update_slice_in_dim(buffer, tile, start, 0), None

        like = output_struct(model, params, state, x)
        return jax.lax.scan(write, jnp.zeros(like.shape, like.dtype), size * jnp.arange(tiles))[0]

    def local(shared: tuple[Params, State], x: Array) -> Array:
        return _tuning.for_platform(functools.partial(share, *shared, x), tiling.cpu)

    return _on_shares(local, tiling.mesh, _devices.SPLIT)((params, state), x)
