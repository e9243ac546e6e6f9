"""The compiled loops, which take a piece of data through the model one tile at a time."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxnn._backend import devices, programs, tuning
from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.arrays import unpinned
from jaxnn._core.types import Array, Figures, Inputs, Leaf, PyTree
from jaxnn._data import passes
from jaxnn._data.rows import Rows
from jaxnn._layers import running
from jaxnn._layers.base import Layer, checked_state
from jaxnn._scoring.admission import Trained, outputs_like
from jaxnn._scoring.task import Task, Totals

_TILE_STREAM = 2**30 + 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    batch_size: int | None = None
    cpu: bool | None = None
    mesh: Mesh | None = None


def key_for(key: Leaf, number: Leaf) -> Leaf:
    """The key of a tile, piece or device. The first has the caller's own, as `apply` would."""
    if key is None or (isinstance(number, int) and not number):
        return key
    derived = jax.random.fold_in(jax.random.fold_in(key, _TILE_STREAM), jnp.int32(number))
    return jnp.where(number == 0, key, derived)


def for_piece(trained: Trained, number: Leaf) -> Trained:
    """With the key of piece `number`, which differs from those of the first piece's tiles."""
    return trained._replace(key=key_for(trained.key, -number))


def most_rows(model: Layer, trained: Trained, x: Inputs, batch_size: int | None, cpu: bool) -> int:
    if batch_size:
        return batch_size
    params, state, key = trained
    state = checked_state(model, params, state)
    each = running.footprint(model, params, state, x, key)
    return tuning.tile_rows(
        each.widest, cpu=cpu, positions=each.positions, convolves=each.convolves
    )


def _even_tiles(
    model: Layer, trained: Trained, rows: Rows, tiling: Tiling, cpu: bool
) -> tuple[int, int]:
    widths = cpu and not tiling.batch_size and running.dense_widths(model, rows.x)
    if widths and tuning.is_better_whole(widths, rows.size):
        return 1, rows.size
    most = most_rows(model, trained, rows.x, tiling.batch_size, cpu)
    return tuning.even_tiles(rows.size, most, cpu=cpu)


def _forward(
    model: Layer, trained: Trained, tile: Rows, donor: Rows | None, number: Leaf, cpu: bool
) -> tuple[Inputs, Array | None]:
    """A tile's scores, and its weights."""
    widths = running.dense_widths(model, tile.x)
    layout = tuning.scoring_layout(widths, tile.size) if widths and cpu else "plain"
    key = key_for(trained.key, number)
    x, weights, context = passes.prepare(model, tile, donor, key=key, training=False)
    return running.forward(model, *trained[:2], x, context, layout)[0], weights


def _tally_share(task: Task, tiling: Tiling, trained: Trained, rows: Rows, cpu: bool) -> Totals:
    count, donor = rows.size, passes.live_row(rows)
    if donor is not None:
        live = sums.is_live(rows.weights).any()
        trained = trained._replace(params=dead_rows.gradient_only_if(live, trained.params))
    if task.has_own_loss:
        size = min(most_rows(task.body, trained, rows.x, tiling.batch_size, cpu), count)
        tiles = count // size
    else:
        tiles, size = _even_tiles(task.body, trained, rows, tiling, cpu)

    def statistics(tile: Rows, number: Leaf) -> Totals:
        tile = devices.split_rows(tile, tiling.mesh if task.has_own_loss else None)
        scores, weights = _forward(task.body, trained, tile, donor, number, cpu)
        return task.statistics(scores, tile.y, weights)

    @jax.jit  # Traced once, for its shapes and for the loop.
    def one_tile(i: Array) -> Totals:
        # The last tile reaches back over the one before, and the rows seen twice are its filler.
        start = jnp.minimum(i * size, count - size)
        tile = rows.map(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size))
        if tiles * size > count:
            new = start + jnp.arange(size, dtype=jnp.int32) >= i * size
            tile = tile._replace(real=sums.only(new, tile.real))
        return statistics(tile, i)

    if size == count:
        return statistics(rows, 0)
    indices = jnp.arange(tiles, dtype=jnp.int32)
    start = sums.start_total(jax.eval_shape(one_tile, indices[0]))
    total, _ = jax.lax.scan(lambda t, i: (sums.add_to_total(t, one_tile(i)), None), start, indices)
    if tiles * size < count:
        total = sums.add_to_total(total, statistics(rows.cut(tiles * size, count), tiles))
    return total[0]


def _on_shares(
    function: Callable[[Trained, Rows], PyTree], mesh: Mesh | None, out_spec: PartitionSpec
) -> Callable[[Trained, Rows], PyTree]:
    """Runs `function` on each device's share of the rows."""
    if mesh is None:
        return functools.partial(unpinned, function)

    def local(trained: Trained, rows: Rows) -> PyTree:
        key = key_for(trained.key, jax.lax.axis_index(devices.AXIS) * 2**16)
        return function(trained._replace(key=key), rows)

    specs = devices.WHOLE, devices.SPLIT
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=out_spec, check_vma=False)


def tally(task: Task, tiling: Tiling, trained: Trained, rows: Rows) -> Totals:
    """The statistics of the real rows."""
    trained = trained._replace(state=checked_state(task.body, *trained[:2]))
    # A loss that compares rows needs the whole batch, so there the compiler shares out the work.
    mesh = None if task.has_own_loss else tiling.mesh

    def local(trained: Trained, rows: Rows) -> Totals:
        share = functools.partial(_tally_share, task, tiling, trained, rows)
        totals = tuning.for_platform(share, tiling.cpu)
        return totals if mesh is None else sums.across_devices(totals, devices.AXIS)

    return _on_shares(local, mesh, devices.WHOLE)(trained, rows)


compiled_tally = programs.kept(64)(tally)
finish = programs.kept(64)(Task.figures)


@programs.kept(64)
def score(task: Task, tiling: Tiling, trained: Trained, rows: Rows) -> Figures:
    """`finish` of `tally`, in a single call."""
    return task.figures(tally(task, tiling, trained, rows))


@programs.kept(64)
def outputs(model: Layer, tiling: Tiling, trained: Trained, rows: Rows) -> Inputs:
    outputs_like(model, trained, rows)
    trained = trained._replace(state=checked_state(model, *trained[:2]))

    def share(trained: Trained, rows: Rows, cpu: bool) -> Inputs:
        tiles, size = _even_tiles(model, trained, rows, tiling, cpu)

        def forward(tile: Rows, number: Leaf) -> Inputs:
            return padded.plain(_forward(model, trained, tile, None, number, cpu)[0])

        def write(buffers: Inputs, i: Array) -> tuple[Inputs, None]:
            # Both ends clamp the start, so the last tile reaches back over the one before.
            tile = forward(rows.map(lambda a: jax.lax.dynamic_slice_in_dim(a, i * size, size)), i)
            put = functools.partial(
                jax.lax.dynamic_update_slice_in_dim, start_index=i * size, axis=0
            )
            return jax.tree.map(put, buffers, tile), None

        if tiles == 1:
            return forward(rows, 0)
        like = padded.plain(outputs_like(model, trained, rows))
        empty = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like)
        # Backwards, so that a row seen twice has the sample that `evaluate` scores.
        return jax.lax.scan(write, empty, jnp.arange(tiles, dtype=jnp.int32), reverse=True)[0]

    def local(trained: Trained, rows: Rows) -> Inputs:
        return tuning.for_platform(functools.partial(share, trained, rows), tiling.cpu)

    return _on_shares(local, tiling.mesh, devices.SPLIT)(trained, rows)
