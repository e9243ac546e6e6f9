"""Builds the error message for a training run that produced NaN or infinity.

The usual advice is to lower the learning rate. That cannot help if the last finite params already
give NaN, so this module reruns the model with those params to find the layer or loss at fault.
"""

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
from jaxnn._core.arrays import is_inexact
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import Array, OutputsAndState, Params, PyTree
from jaxnn._data.rows import Rows
from jaxnn._engine.plan import Plan
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.structure import part_label, short_name
from jaxnn._training.objective import BatchLoss, WeightScale
from jaxnn._training.run import get_counters, with_frozen
from jaxnn._training.setup import Setup
from jaxnn._training.state import TrainState, get_trainable_params
from jaxnn._training.step import StepConfig, prepare_batch_and_key
from jaxnn._training.trainer import Trainer

_SEARCH_SECONDS = 10  # How long to search for a batch that gives NaN, after the first batch.


def explain_divergence(trainer: Trainer) -> str:
    """Returns a message that says when the run diverged, why if that is known, and what to do."""
    # `reports` is the length of the history: one item per epoch, or per `report_every` steps.
    options, (reports, _, steps) = trainer.setup.options, get_counters(trainer.run)
    where = f"in epoch {reports} (counting from 0)"
    if every := options.report_every:
        first = int(devices.to_host(trainer.run.first_step)) + reports * every
        where = f"within steps {first + 1} to {first + every}"
    cause = None
    # A failure of the search must not hide the divergence itself.
    with contextlib.suppress(Exception):
        cause = (
            None if devices.spans_processes(trainer.setup.hardware.mesh) else _find_cause(trainer)
        )
    advice = "Lower the learning rate, standardize the features or clip the gradients."
    if cause and not steps:
        advice = f"Before any update, {cause}. Look there for a logarithm, a root or a division."
        if trainer.setup.task.has_user_loss and trainer.setup.train_data.weights is not None:
            advice += (
                " If your loss combines positions, as a Dice loss does, it also reads the labels "
                "of weight 0. To ignore invalid labels there, give each term of the loss its own "
                'weights, as in weights={"cross_entropy": y != 255}.'
            )
    elif cause:
        advice = f"With the last finite params, {cause}. {advice}"
    return (
        f"training diverged {where}: a loss, the monitored metric or an update is not finite. "
        f"{advice} This error's .result is the run up to its last finite step."
    )


def _find_cause(trainer: Trainer) -> str | None:
    """Returns a phrase that names the source of the NaN, or None if no batch reproduces it."""
    setup, recorder = trainer.setup, _NonFiniteRecorder()
    # `trainer.run` holds the last finite params. Frozen params are kept outside it, so add them.
    train_state = with_frozen(trainer.run, setup.constants.frozen_params).learner.train_state
    # A `Plan` holds the execution choices. The new one drops the optimizations of `tuned`.
    tuned = setup.plan
    plan = Plan(
        tuned.info,
        tuned.hardware,
        masking=tuned.masking,
        collects_side_outputs=tuned.collects_side_outputs,
    )
    config = dataclasses.replace(
        setup.make_step_config(setup.train_data), objective=setup.make_objective(plan)
    )
    find_non_finite, deadline = jax.jit(functools.partial(_flag_non_finite, config, recorder)), None
    for batch in _iter_batches(setup):
        with plain():  # Layers use their reference formulas instead of fast kernels.
            loss_flags, grad_flags = jax.device_get(find_non_finite(train_state, batch))
        jax.effects_barrier()  # Waits for the recorder's callbacks.
        if non_finite := [name for name, flag in loss_flags.items() if flag]:
            if recorder.culprits:
                return f"{min(recorder.culprits)[1]} gives NaN or infinity from finite inputs"
            # Prefer a named term of the loss to "loss", which is the total.
            term = non_finite[-1] if non_finite[-1] != "loss" else non_finite[0]
            return f"{term!r} is not finite, though every layer's outputs are"
        if non_finite := [path for path, flag in paths.leaves_by_path(grad_flags).items() if flag]:
            names = ", ".join(non_finite[-3:])
            return f"the loss is finite, but not its gradient with respect to {names}"
        recorder.culprits.clear()  # These did no harm, as when -inf masks a class.
        deadline = deadline or time.monotonic() + _SEARCH_SECONDS
        if time.monotonic() > deadline:
            break
    return None


def _iter_batches(setup: Setup) -> Iterator[Rows]:
    """Yields the training data in batches. For a loader, only the first batch is available."""
    rows, size = setup.train_data, setup.options.micro_batch_size or setup.batch_size
    for start in range(0, rows.size, size):
        first = max(0, min(start, rows.size - size))
        yield (rows if size >= rows.size else rows.cut(first, first + size)).load_and_cast()


def _flag_non_finite(
    config: StepConfig, recorder: "_NonFiniteRecorder", train_state: TrainState, batch: Rows
) -> PyTree:
    """Returns a flag for each loss term and each gradient, which is true if it is not finite."""
    batch, key = prepare_batch_and_key(config, train_state, batch)
    loss = BatchLoss(config.objective, train_state, batch, key, WeightScale())
    params: Params = get_trainable_params(train_state)
    # This forward pass runs only so that the recorder sees every layer.
    loss.scores(params, batch, key, hooks=(recorder,))
    grads, (losses, _) = jax.grad(loss, has_aux=True)(params)
    return {name: _has_non_finite(term) for name, term in losses.items()}, jax.tree.map(
        _has_non_finite, grads
    )


def _has_non_finite(tree: PyTree) -> Array:
    leaves = jax.tree.leaves(padded.strip_lengths(tree))
    floats = [leaf for leaf in leaves if hasattr(leaf, "dtype") and is_inexact(leaf)]
    return jnp.any(jnp.array([~jnp.isfinite(array).all() for array in floats] or [False]))


@dataclasses.dataclass(eq=False)
class _NonFiniteRecorder:
    """A hook around every layer call that records which layers turn finite inputs non-finite."""

    # `(rank, name)` of each such layer, ranked by the order in which the layers returned.
    culprits: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    order: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        y, state = proceed(call)
        path = call.context._path
        name = f"{part_label(path)}, {short_name(call.layer)}," if path else short_name(call.layer)
        culprit = next(self.order), name  # A sublayer returns before its container.

        def record(is_culprit: Array) -> None:
            if is_culprit:
                self.culprits.append(culprit)

        jax.debug.callback(record, _has_non_finite(y) & ~_has_non_finite(call.x))
        return y, state
