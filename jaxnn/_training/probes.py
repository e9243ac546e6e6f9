"""What a run's functions give on fixed inputs, to a tolerance that holds across versions.

The probes are part of the checkpoint format: changing one needs a new version.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import devices, programs
from jaxnn._core import padded
from jaxnn._core.arrays import is_float, key_bits, narrow, widen
from jaxnn._core.types import Array, Figures, Inputs, Json, Leaf, Loss, Optimizer, PyTree
from jaxnn._data.rows import Rows
from jaxnn._losses import user_losses
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._training import optimizers
from jaxnn._training.carry import Carry, LoopConfig
from jaxnn._training.frozen import trainable
from jaxnn._training.user_code import augmented

ROWS = 16
# Gradients from far below any epsilon to far above any clipping. The first shows weight decay.
_GRADIENT_SCALES = np.array([0, *np.logspace(-9, 4, 27), 1, 1, 0, 0], np.float32)
_SCHEDULE_STEPS = np.array([0, *(round(2 ** (i / 2)) for i in range(1, 61))], np.int32)
_SOME_STEPS = np.array([1, 2, 3, 10, 64, 100, 1000], np.int32)


def _pattern(like: Leaf, phase: Leaf = 0) -> Array:
    """Fixed values in [-1, 1], with the shape of `like`."""
    index = (jnp.arange(like.size, dtype=jnp.int32) % 1009 * 37 + phase * 11) % 101
    return (index.astype(jnp.float32) / 50.5 - 0.99).reshape(like.shape)


def sketch(tree: PyTree) -> Array:
    """Two sums of sizes for each array. They do not cancel, so they compare relatively."""
    sizes = [abs(widen(leaf)).astype(jnp.float32) for leaf in map(key_bits, jax.tree.leaves(tree))]
    return jnp.array([[a.sum(), (a * (1 + _pattern(a))).sum()] for a in sizes]).ravel()


def _optimizer_probes(optimizer: Optimizer, params: PyTree) -> dict[str, Array]:
    def update(opt_state: PyTree, scale: Leaf, phase: Leaf) -> tuple[PyTree, Array]:
        grads = jax.tree.map(lambda p: scale * _pattern(p, phase), params)
        updates, new = optimizers.made_up_update(optimizer, grads, opt_state, params)
        return new, sketch(updates).sum()

    def at_step(step: Array) -> Array:
        def move(path: Leaf, leaf: Leaf) -> Leaf:
            is_count = path and getattr(path[-1], "name", "") == "count"
            return jnp.full_like(leaf, step) if is_count else leaf

        return update(jax.tree.map_with_path(move, fresh), 1.0, 1)[1]

    fresh = optimizers.start(optimizer, params)
    steps = _GRADIENT_SCALES, jnp.arange(len(_GRADIENT_SCALES), dtype=jnp.int32)
    schedule = jax.lax.map(at_step, _SCHEDULE_STEPS)
    return {
        "optimizer": jax.lax.scan(lambda state, step: update(state, *step), fresh, steps)[1],
        # Near a schedule's zero, rounding is large against the value.
        "optimizer schedule": schedule + 0.1 * schedule.max(),
    }


def _made_up(like: Inputs, offset: float, scale: float) -> Inputs:
    def one(entry: Inputs) -> Inputs:
        values = offset + scale * _pattern(padded.plain(entry))
        return padded.Padded(values, entry.lengths) if padded.is_padded(entry) else values

    return jax.tree.map(one, like, is_leaf=padded.is_padded)


def _loss_on(loss: Loss, outputs: Inputs, y: Inputs) -> PyTree:
    """Files have the loss at the padded steps too, if it takes plain arrays."""
    if user_losses.steps_of_terms(loss, outputs, y) is not None:
        outputs, y = padded.plain((outputs, y))
    return padded.plain(loss(outputs, y))


@programs.kept(4)
def _probes(config: LoopConfig, start: Carry, rows: Rows) -> Figures:
    task, now, penalty = config.task, start.train_state, config.objective.penalty
    params = jax.tree.map(
        lambda p: _pattern(p) / max(1, p.size) ** 0.25 if is_float(p) else p, now.params
    )
    params = config.sharded(params)
    state = jax.tree.map(
        lambda s: 1 + _pattern(s) / 2 if is_float(s) else jnp.zeros_like(s), now.state
    )
    key, results = jax.random.key(0, impl="threefry2x32"), Figures()
    with jax.default_matmul_precision("highest"):
        if config.augment is not None:
            rows = augmented(config.augment, rows, key)
            results["augment"] = sketch(padded.cleaned(rows))
        if config.after_step is not None:
            after = jax.lax.map(lambda step: sketch(config.after_step(params, step)), _SOME_STEPS)
            results["after_step"] = after.sum(axis=1)
        x = jax.tree.map(lambda array: widen(array) if is_float(array) else array, rows.x)
        try:
            scores = run_model(task.body, params, state, x, Context())[0]
        except Exception:  # It samples at inference. Format 1 probed with no key.
            scores = run_model(task.body, params, state, x, Context(key=key))[0]
        tried = (_made_up(scores, *offset_and_scale) for offset_and_scale in ((0.5, 0.4), (0, 20)))
        y = padded.cleaned(rows.y)
        return results | {
            "model's function": sketch(padded.plain(scores)),
            "loss": jnp.stack([sketch(_loss_on(task.loss, outputs, y)) for outputs in tried]),
            "penalty": sketch(penalty(params) if penalty else jnp.zeros(())),
            **_optimizer_probes(
                config.make_optimizer(start.setting), trainable(params, now.frozen)
            ),
        }


def first_rows(train: Rows) -> Rows:
    if train.is_ragged:
        return Rows(train.x, train.y).ready()
    live = np.arange(min(train.size, ROWS))
    if train.term_weights is not None and (complete := train.live_in_all_terms()).any():
        live = np.resize(np.flatnonzero(complete), ROWS)
    elif train.weights is not None:
        weights = devices.to_host(train.weights).reshape(train.size, -1)
        live = np.resize(np.flatnonzero(weights.any(axis=1)), ROWS)
    rows = Rows(train.x, train.y)
    return rows.map(lambda a: narrow(devices.off_device(a)[live]))


def probes(config: LoopConfig, start: Carry, rows: Rows) -> dict[str, list[float]]:
    """`start` is a single run."""
    results = _probes(config)(start, rows)
    return {
        name: np.asarray(values, np.float64).ravel().tolist() for name, values in results.items()
    }


def agree(a: Json, b: Json, tolerance: float = 3e-4) -> bool:
    return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=tolerance, atol=0, equal_nan=True)
