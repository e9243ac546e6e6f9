"""The compiled programs that score rows, or give their outputs, along a route."""

from collections.abc import Callable

import jax
import numpy as np

from jaxnn._backend import devices, programs
from jaxnn._core import dead_rows, padded, sums
from jaxnn._core.arrays import resized, structs, unpinned
from jaxnn._core.types import Figures, Inputs, Leaf, PyTree
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets, plan, report
from jaxnn._engine.footprint import footprint, largest_product
from jaxnn._engine.model_traces import Trained
from jaxnn._engine.pieces import key_for, over_pieces
from jaxnn._engine.plan import Job
from jaxnn._engine.preparation import Preparation
from jaxnn._engine.route import Route
from jaxnn._engine.side_sums import side_sums
from jaxnn._engine.task import Task, Totals
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state


def tally(task: Task, route: Route, trained: Trained, rows: Rows) -> Totals:
    """The statistics of the real rows."""

    def of_share(trained: Trained, rows: Rows) -> Totals:
        if rows.weights is not None:
            live = sums.is_live(rows.weights).any()
            trained = trained._replace(params=dead_rows.gradient_only_if(live, trained.params))
        scores_of = _scorer(task.body, route, trained, rows)

        def statistics(tile: Rows, number: Leaf, time: int | None) -> tuple[Totals, None]:
            (scores, weights, _, added), y = scores_of(tile, number, time), tile.y
            if time is not None:
                scores, y, weights = buckets.for_loss(
                    task, route.output_steps, tile, scores, weights
                )
            totals = task.statistics(scores, y, weights, tile.term_weights)
            totals["loss"] |= side_sums(added, weights, tile.size)
            return totals, None

        return over_pieces(statistics, rows, route.cut, compensated=True)[0]

    return _on_shares(of_share, task.body, route, trained, rows, summed=True)


compiled_tally = programs.kept(64)(tally)


@programs.kept(64)
def finish(task: Task, _version: object, totals: Totals) -> Figures:
    return task.figures(totals)


@programs.kept(64)
def score(task: Task, route: Route, trained: Trained, rows: Rows) -> Figures:
    """`finish` of `tally`, in a single call."""
    return task.figures(tally(task, route, trained, rows))


@programs.kept(64)
def outputs(model: Layer, route: Route, trained: Trained, rows: Rows) -> Inputs:
    def of_share(trained: Trained, rows: Rows) -> Inputs:
        scores_of = _scorer(model, route, trained, rows)
        return over_pieces(
            lambda *piece: (None, padded.plain(scores_of(*piece)[0])), rows, route.cut
        )[1]

    return _on_shares(of_share, model, route, trained, rows, summed=False)


def _scorer(model: Layer, route: Route, trained: Trained, rows: Rows) -> Callable[..., PyTree]:
    """A function from a piece of these rows to what the model gives for it."""
    preparation = Preparation.of(model, route, rows, training=False)

    def scores_of(tile: Rows, number: Leaf, time: int | None) -> PyTree:
        tile = devices.split_rows(tile, route.target.mesh if route.is_unsplit else None)
        key = key_for(trained.key, number)
        return preparation.run(trained.params, trained.state, tile, key, time=time)

    return scores_of


def _on_shares(
    function: Callable[[Trained, Rows], PyTree],
    model: Layer,
    route: Route,
    trained: Trained,
    rows: Rows,
    *,
    summed: bool,
) -> PyTree:
    """Runs `function` on each device's share of the rows, and sums or joins the results."""
    trained = trained._replace(state=checked_state(model, trained.params, trained.state))
    if route.target.mesh is None or route.is_unsplit:
        return unpinned(function, trained, rows)

    def on_device(trained: Trained, rows: Rows) -> PyTree:
        result = function(trained, rows)
        return sums.across_devices(result, devices.AXIS) if summed else result

    result_spec = devices.WHOLE if summed else devices.SPLIT
    specs: PyTree = {"in_specs": (devices.WHOLE, devices.SPLIT), "out_specs": result_spec}
    return jax.shard_map(on_device, mesh=route.target.mesh, check_vma=False, **specs)(trained, rows)


def for_piece(trained: Trained, number: Leaf) -> Trained:
    """With the key of the host's piece `number`, which differs from those of the first's tiles."""
    return trained._replace(key=key_for(trained.key, -number))


def lowered(job: Job, route: Route) -> jax.stages.Lowered:
    """The program for all the job's rows, as if they were on the device."""
    rows, target = structs(job.rows.without_filler()), route.target
    if (size := devices.round_up(rows.size, target.mesh)) != rows.size and not route.is_unsplit:
        rows = resized(rows, size)._replace(real=jax.ShapeDtypeStruct((size,), np.bool_))
    rows = report.on_target(rows, target, devices.WHOLE if route.is_unsplit else devices.SPLIT)
    program = outputs(job.model, route) if job.task is None else score(job.task, route)
    return program.lower(report.on_target(job.trained, target), rows)


def route_that_fits(job: Job) -> Route:
    """The job's route. It raises if that takes all rows at once, and they cannot fit in memory."""
    route, reasons, traced = plan.choose(job)
    if route.cut.rows is not None or job.target.device is None:
        return route
    memory = devices.memory_bytes(job.target.device)
    # XLA may never hold the widest array, so that only tells when to ask the compiler.
    if not memory or 16 * job.rows.size * footprint(traced).total <= memory:
        return route
    # The compiler does not count what a library of its own allocates for a product.
    needed = largest_product(traced.program) // devices.shares(job.target.mesh)
    if needed > memory or (needed := report.peak_bytes(lowered(job, route).compile())) > memory:
        raise ValueError(
            f"all {job.rows.size:,} rows go through the model at once, since {reasons['tiles']}. "
            f"That needs {needed / 2**30:,.1f} GiB, but the device has {memory / 2**30:,.1f}. If "
            "your layers and loss compute each row alone, declare that with Traits(). Otherwise "
            "pass batch_size, and the code gets batches of that size."
        )
    return route
