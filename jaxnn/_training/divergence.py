"""Says why a run diverged. If its last finite params already give NaN, no learning rate helps."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxnn._backend import devices
from jaxnn._core import padded, paths
from jaxnn._core.arrays import is_float
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import Array, OutputsAndState, Params, PyTree
from jaxnn._data.rows import Rows
from jaxnn._engine.plan import Plan
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.structure import part_label, short_name
from jaxnn._training.frozen import trainable
from jaxnn._training.objective import BatchLoss, WeightScale
from jaxnn._training.run import counts_of, with_frozen
from jaxnn._training.setup import Setup
from jaxnn._training.state import TrainState
from jaxnn._training.step import StepConfig, batch_and_key
from jaxnn._training.training import Training

_SEARCH_SECONDS = 10  # For a batch that gives NaN, after the first.


def explanation(training: Training) -> str:
    options, (reports, _, steps) = training.setup.options, counts_of(training.run)
    where = f"in epoch {reports} (counting from 0)"
    if every := options.report_every:
        first = int(devices.to_host(training.run.first_step)) + reports * every
        where = f"within steps {first + 1} to {first + every}"
    cause = None
    with contextlib.suppress(Exception):  # The divergence is the error to show.
        cause = None if devices.spans_processes(training.setup.target.mesh) else _cause(training)
    advice = "Lower the learning rate, standardize the features or clip the gradients."
    if cause and not steps:
        advice = f"Before any update, {cause}. Look there for a log, a root or a division."
    elif cause:
        advice = f"With the last finite params, {cause}. {advice}"
    return (
        f"training diverged {where}: a loss, the monitored metric or an update is not finite. "
        f"{advice} This error's .result is the run up to its last finite step."
    )


def _cause(training: Training) -> str | None:
    setup, watcher = training.setup, _Watcher()
    now = with_frozen(training.run, setup.constants.frozen_params).learner.train_state
    old = setup.plan
    plan = Plan(old.background, old.target, masking=old.masking, collects=old.collects)
    config = dataclasses.replace(setup.step_config(setup.train), objective=setup.objective(plan))
    examine, deadline = jax.jit(functools.partial(_examined, config, watcher)), None
    for batch in _batches(setup):
        with plain():
            losses, grads = jax.device_get(examine(now, batch))
        jax.effects_barrier()
        if bad := [name for name, is_bad in losses.items() if is_bad]:
            if watcher.culprits:
                return f"{min(watcher.culprits)[1]} gives NaN or infinity from finite inputs"
            term = bad[-1] if bad[-1] != "loss" else bad[0]
            return f"{term!r} is not finite, though every layer's outputs are"
        if bad := [path for path, is_bad in paths.leaves_by_path(grads).items() if is_bad]:
            return f"the loss is finite, but not its gradient by {', '.join(bad[-3:])}"
        watcher.culprits.clear()  # Such as a -inf that masks a class.
        deadline = deadline or time.monotonic() + _SEARCH_SECONDS
        if time.monotonic() > deadline:
            break
    return None


def _batches(setup: Setup) -> Iterator[Rows]:
    """Of a loader, only the first is at hand."""
    rows, size = setup.train, setup.options.micro_batch_size or setup.batch_size
    for start in range(0, rows.size, size):
        first = max(0, min(start, rows.size - size))
        yield (rows if size >= rows.size else rows.cut(first, first + size)).ready()


def _examined(config: StepConfig, watcher: "_Watcher", now: TrainState, batch: Rows) -> PyTree:
    """Which losses, and which params' gradients, are not finite."""
    batch, key = batch_and_key(config, now, batch)
    loss = BatchLoss(config.objective, now, batch, key, WeightScale())
    params: Params = trainable(now.params, now.frozen)
    loss.scores(params, batch, key, hooks=(watcher,))
    grads, (losses, _) = jax.grad(loss, has_aux=True)(params)
    return {name: _is_bad(term) for name, term in losses.items()}, jax.tree.map(_is_bad, grads)


def _is_bad(tree: PyTree) -> Array:
    floats = [
        a
        for a in jax.tree.leaves(padded.strip_lengths(tree))
        if hasattr(a, "dtype") and is_float(a)
    ]
    return jnp.any(jnp.array([~jnp.isfinite(array).all() for array in floats] or [False]))


@dataclasses.dataclass(eq=False)
class _Watcher:
    """A hook that notes each layer that gives non-finite outputs from finite inputs."""

    culprits: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    order: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        y, state = proceed(call)
        path = call.context._path
        name = f"{part_label(path)}, {short_name(call.layer)}," if path else short_name(call.layer)
        culprit = next(self.order), name  # A part returns before its container.

        def note(is_culprit: Array) -> None:
            self.culprits += [culprit] * bool(is_culprit)

        jax.debug.callback(note, _is_bad(y) & ~_is_bad(call.x))
        return y, state
