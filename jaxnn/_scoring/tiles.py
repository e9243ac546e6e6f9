"""The compiled loops, which take a piece of data through the model one tile of rows at a time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxnn._backend import devices, programs, tuning
from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.arrays import unpinned
from jaxnn._core.types import Array, Figures, Inputs, Leaf, PyTree
from jaxnn._data.rows import Rows
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer
from jaxnn._scoring import buckets, forward
from jaxnn._scoring.model_traces import Trained, outputs_like
from jaxnn._scoring.passes import Preparation
from jaxnn._scoring.task import Task, Totals
from jaxnn._scoring.tiling import Tiling, tuned_rows

_TILE_STREAM = 2**30 + 8


def key_for(key: Leaf, number: Leaf) -> Leaf:
    """The key of a tile, piece or device. The first has the caller's own, as `apply` would."""
    if key is None or (isinstance(number, int) and not number):
        return key
    derived = jax.random.fold_in(jax.random.fold_in(key, _TILE_STREAM), jnp.int32(number))
    return jnp.where(number == 0, key, derived)


def for_piece(trained: Trained, number: Leaf) -> Trained:
    """With the key of piece `number`, which differs from those of the first piece's tiles."""
    return trained._replace(key=key_for(trained.key, -number))


def _count_and_size(
    model: Layer, trained: Trained, rows: Rows, tiling: Tiling, cpu: bool
) -> tuple[int, int]:
    """Exact tiles may leave a rest. The others cover all rows, and the last may overlap."""
    if tiling.exact:
        size = min(tiling.batch_size or rows.size, rows.size)
        return rows.size // size, size
    widths = cpu and not tiling.batch_size and forward.dense_widths(model, rows.x)
    if widths and tuning.is_better_whole(widths, rows.size):
        return 1, rows.size
    most = tiling.batch_size or tuned_rows(model, trained, rows.x, cpu) * devices.shares(
        tiling.mesh if tiling.layout else None
    )
    return tuning.even_tiles(rows.size, most, cpu=cpu)


def _scores(
    preparation: Preparation,
    trained: Trained,
    tile: Rows,
    number: Leaf,
    tiling: Tiling,
    cpu: bool,
    time: int | None = None,
) -> tuple[Inputs, Array | None]:
    """A tile's scores, and its weights. With `time`, the model gets only that many steps."""
    tile = devices.split_rows(tile, tiling.mesh if tiling.is_unsplit else None)
    widths = forward.dense_widths(preparation.model, tile.x)
    layout = tuning.scoring_layout(widths, tile.size) if widths and cpu else "plain"
    x, weights, context = preparation.inputs(tile, key_for(trained.key, number))
    x, context = buckets.shortened(x, context, time)
    scores, _ = forward.run(preparation.model, trained.params, trained.state, x, context, layout)
    return scores, weights


def _tile_at(rows: Rows, start: Array, size: int) -> Rows:
    return rows.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size))


def _tally_share(task: Task, tiling: Tiling, trained: Trained, rows: Rows, cpu: bool) -> Totals:
    preparation = Preparation.of(task, trained, rows, training=False)
    if rows.weights is not None:
        live = sums.is_live(rows.weights).any()
        trained = trained._replace(params=dead_rows.gradient_only_if(live, trained.params))
    if tiling.by_length:
        return _tally_by_length(task, tiling, preparation, trained, rows)
    count, size = _count_and_size(task.body, trained, rows, tiling, cpu)

    def statistics(tile: Rows, number: Leaf) -> Totals:
        scores, weights = _scores(preparation, trained, tile, number, tiling, cpu)
        return task.statistics(scores, tile.y, weights)

    @jax.jit  # Traced once, for its shapes and for the loop.
    def one_tile(i: Array) -> Totals:
        # The last tile reaches back over the one before, and the rows seen twice are its filler.
        start = jnp.minimum(i * size, rows.size - size)
        tile = _tile_at(rows, start, size)
        if count * size > rows.size:
            is_new = start + jnp.arange(size, dtype=jnp.int32) >= i * size
            tile = tile._replace(real=sums.only(is_new, tile.real))
        return statistics(tile, i)

    if size == rows.size:
        return statistics(rows, 0)
    numbers = jnp.arange(count, dtype=jnp.int32)
    zero = sums.start_total(jax.eval_shape(one_tile, numbers[0]))
    total, _ = jax.lax.scan(lambda t, i: (sums.add_to_total(t, one_tile(i)), None), zero, numbers)
    if count * size < rows.size:
        total = sums.add_to_total(total, statistics(rows.cut(count * size, rows.size), count))
    return total[0]


def _tally_by_length(
    task: Task, tiling: Tiling, preparation: Preparation, trained: Trained, rows: Rows
) -> Totals:
    def statistics(tile: Rows, time: int) -> Totals:
        scores, weights = _scores(preparation, trained, tile, 0, tiling, True, time)
        return task.statistics(*buckets.for_loss(task, trained, tile, scores, weights))

    return buckets.summed(statistics, rows, tiling.by_length, exact=True)


def _outputs_by_length(model: Layer, tiling: Tiling, trained: Trained, rows: Rows) -> Inputs:
    preparation = Preparation(model, training=False)

    def write(buffers: Inputs, tile: Rows, numbers: Array, time: int) -> Inputs:
        def put(buffer: Array, new: Array) -> Array:
            corner = tuple(slice(size) for size in new.shape[1:])
            return buffer.at[numbers, *corner].set(new, mode="drop")

        scores, _ = _scores(preparation, trained, tile, 0, tiling, True, time)
        return jax.tree.map(put, buffers, padded.plain(scores))

    return buckets.over_tiles(write, _zero_outputs(model, trained, rows), rows, tiling.by_length)


def _zero_outputs(model: Layer, trained: Trained, rows: Rows) -> Inputs:
    like = padded.plain(outputs_like(model, trained, rows.x))
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like)


def _outputs_share(model: Layer, tiling: Tiling, trained: Trained, rows: Rows, cpu: bool) -> Inputs:
    if tiling.by_length:
        return _outputs_by_length(model, tiling, trained, rows)
    preparation = Preparation(model, training=False)
    count, size = _count_and_size(model, trained, rows, tiling, cpu)

    def of_tile(tile: Rows, number: Leaf) -> Inputs:
        return padded.plain(_scores(preparation, trained, tile, number, tiling, cpu)[0])

    def write(buffers: Inputs, i: Array) -> tuple[Inputs, None]:
        # Both ends clamp the start, so the last tile reaches back over the one before.
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=i * size, axis=0)
        return jax.tree.map(put, buffers, of_tile(_tile_at(rows, i * size, size), i)), None

    if size == rows.size:
        return of_tile(rows, 0)
    numbers = jnp.arange(count, dtype=jnp.int32)
    if tiling.exact:
        stacked = jax.lax.map(lambda i: of_tile(_tile_at(rows, i * size, size), i), numbers)
        parts = [jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), stacked)]
        if count * size < rows.size:
            parts.append(of_tile(rows.cut(count * size, rows.size), count))
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
    # Backwards, so that a row seen twice has the sample that `evaluate` scores.
    return jax.lax.scan(write, _zero_outputs(model, trained, rows), numbers, reverse=True)[0]


def _on_shares(
    function: Callable[[Trained, Rows, bool], PyTree],
    tiling: Tiling,
    trained: Trained,
    rows: Rows,
    *,
    summed: bool,
) -> PyTree:
    """Runs `function` on each device's share of the rows, and sums or joins the results."""

    def on_platform(trained: Trained, rows: Rows) -> PyTree:
        return tuning.for_platform(functools.partial(function, trained, rows), tiling.cpu)

    def on_device(trained: Trained, rows: Rows) -> PyTree:
        key = key_for(trained.key, jax.lax.axis_index(devices.AXIS) * 2**16)
        result = on_platform(trained._replace(key=key), rows)
        return sums.across_devices(result, devices.AXIS) if summed else result

    if tiling.mesh is None or tiling.is_unsplit:
        return unpinned(on_platform, trained, rows)
    result_spec: PartitionSpec = devices.WHOLE if summed else devices.SPLIT
    specs: PyTree = {"in_specs": (devices.WHOLE, devices.SPLIT), "out_specs": result_spec}
    return jax.shard_map(on_device, mesh=tiling.mesh, check_vma=False, **specs)(trained, rows)


def tally(task: Task, tiling: Tiling, trained: Trained, rows: Rows) -> Totals:
    """The statistics of the real rows."""
    trained = trained._replace(state=checked_state(task.body, trained.params, trained.state))
    share = functools.partial(_tally_share, task, tiling)
    return _on_shares(share, tiling, trained, rows, summed=True)


compiled_tally = programs.kept(64)(tally)


@programs.kept(64)
def finish(task: Task, _version: object, totals: Totals) -> Figures:
    return task.figures(totals)


@programs.kept(64)
def score(task: Task, tiling: Tiling, trained: Trained, rows: Rows) -> Figures:
    """`finish` of `tally`, in a single call."""
    return task.figures(tally(task, tiling, trained, rows))


@programs.kept(64)
def outputs(model: Layer, tiling: Tiling, trained: Trained, rows: Rows) -> Inputs:
    trained = trained._replace(state=checked_state(model, trained.params, trained.state))
    share = functools.partial(_outputs_share, model, tiling)
    return _on_shares(share, tiling, trained, rows, summed=False)
