"""One step of gradient training, as a pure function."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxnn import _checks, _means, _sums, _tuning
from jaxnn._arrays import as_array, is_float, narrow, widen
from jaxnn._evaluation import data
from jaxnn._evaluation.data import Rows
from jaxnn._evaluation.task import Task, make_task
from jaxnn._models import running
from jaxnn._models.base import Context, checked_state
from jaxnn._training.penalties import Penalty
from jaxnn._types import Array, ArrayLike, Loss, Params, PyTree, State


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainState:
    """All that a run carries from step to step. It is a pytree.

    Args:
        params: The model's parameters.
        state: The model's running statistics.
        opt_state: The optimizer's state, in float32 at least.
        key: The run's random key. Each step folds in `step`.
        step: How many steps have been taken.
    """

    params: Params
    state: State
    opt_state: PyTree
    key: Array
    step: Array


def _float32_at_least(tree: PyTree) -> PyTree:
    # In bfloat16 Adam's second moment never decays, and in float16 its epsilon is 0.
    return jax.tree.map(widen, tree)


def _update(optimizer: Any, grads: PyTree, opt_state: PyTree, params: Params) -> tuple[Any, Any]:
    try:
        return optimizer.update(_float32_at_least(grads), opt_state, _float32_at_least(params))
    except (TypeError, AttributeError) as error:
        raise _unsupported(error) from error


def _unsupported(error: Exception) -> TypeError:
    return TypeError(
        "the optimizer must work from the gradients and params alone. One that needs the loss or "
        f"more, such as lbfgs or reduce_on_plateau, needs a loop of your own. It said: {error}"
    )


def check_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.adam(1e-3), but got {optimizer!r}.")


def as_arrays(name: str, tree: PyTree) -> PyTree:
    # A Python scalar's weak type would change after one step, and compile the loop again.
    arrays = jax.tree.map(lambda leaf: as_array(name, leaf), tree)
    return jax.tree.map(lambda a: a.astype(a.dtype) if a.weak_type else a, arrays)


def init_train_state(
    model: running.Model,
    params: Params,
    optimizer: optax.GradientTransformation,
    *,
    key: Array,
    state: State = None,
) -> TrainState:
    """The `TrainState` before the first step. `state=None` starts from `model.init_state()`."""
    layer = running.as_layer(model)
    check_optimizer(optimizer)
    params = as_arrays("params", params)
    if not all(map(is_float, jax.tree.leaves(params))):
        raise TypeError("params must all be floats to be trained. Keep integers in the state.")
    state = checked_state(layer, params, layer.init_state() if state is None else state)
    try:
        opt_state = optimizer.init(_float32_at_least(params))
    except (TypeError, AttributeError) as error:
        raise _unsupported(error) from error
    jax.eval_shape(functools.partial(_update, optimizer), params, opt_state, params)
    state = as_arrays("state", state)
    return TrainState(params, state, opt_state, _checks.random_key(key), jnp.zeros((), jnp.int32))


def select(condition: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def _same_types(new: PyTree, old: PyTree) -> PyTree:
    def cast(a: Any, b: Any) -> Any:
        return a if a is b else jnp.asarray(a).astype(jnp.asarray(b).dtype)

    return jax.tree.map(cast, new, old)


def take_step(
    task: Task,
    optimizer: Any,
    penalty: Penalty | None,
    old: TrainState,
    batch: Rows,
    *,
    cpu: bool | None,
    weighted: bool = True,
) -> tuple[TrainState, Array]:
    """The next state, and the batch's loss as a weighted sum and a sum of weights.

    `weighted=False` promises that weights only mask real rows which fill up the batch.
    """
    x, y, weights = batch
    live = None if weights is None else _sums.is_live(weights)
    if live is not None and weighted:
        x = running.without_dead_rows(task.body, x, live, running.stand_ins(x, live))
    context = Context(key=jax.random.fold_in(old.key, old.step), training=True, mask=live)
    widths = running.dense_widths(task.body, x)
    tuned = _tuning.training_layout(widths, len(x)) if widths else "plain"

    def objective(params: Params, cpu: bool) -> tuple[Array, tuple[State, Array]]:
        layout = tuned if cpu else "plain"
        scores, state = running.forward(task.body, params, old.state, x, context, layout)
        parts = task.loss_parts(scores, y, weights)
        value = _means.mean_of(parts)
        if penalty is not None:
            extra = jnp.asarray(penalty(params))
            _checks.shape("the penalty", extra.shape, ())
            value += extra.astype(value.dtype)
        return value, (state, parts)

    gradient = functools.partial(jax.grad(objective, has_aux=True), old.params)
    grads, (state, parts) = _tuning.for_platform(gradient, False if tuned == "plain" else cpu)
    updates, opt_state = _update(optimizer, grads, old.opt_state, old.params)
    params = jax.tree.map(lambda p, u: widen(p) + widen(u), old.params, updates)
    # If optax.apply_if_finite skips this step, the running statistics must skip it too.
    state = select(jnp.isfinite(parts[0]), jax.tree.unflatten(*_like(state, old.state)), old.state)
    new = _same_types(TrainState(params, state, opt_state, old.key, old.step + 1), old)
    return select(live.any(), new, old) if live is not None and weighted else new, parts


def _like(state: State, old: State) -> tuple[Any, list[Any]]:
    """The new state's leaves in the caller's own containers, which may be tuples."""
    return jax.tree.structure(old), jax.tree.leaves(state)


def train_step(
    model: running.Model,
    optimizer: optax.GradientTransformation,
    train_state: TrainState,
    x: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    penalty: Penalty | None = None,
) -> tuple[TrainState, dict[str, Array]]:
    """Takes one optimizer step on a batch. It is pure and compiled.

    `weights` and `loss` are as in `evaluate`. `penalty(params)` is added to the objective. Under
    `jit`, make `optimizer`, `loss` and `penalty` static. A batch with no live row changes nothing.

    Returns:
        The next state, and `{"loss": ...}`: the batch's loss before the step, without the penalty.
    """
    task = make_task(model, loss, ())
    check_optimizer(optimizer)
    batch = data.refuse_empty(data.as_labelled_rows("the batch", (x, y, weights)))
    task.refuse_bad_labels(train_state.params, train_state.state, batch)
    cpu = _tuning.on_cpu((batch.x, train_state.step))
    return _train_step(task, optimizer, penalty, cpu, train_state, batch.map(narrow))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _train_step(
    task: Task,
    optimizer: Any,
    penalty: Penalty | None,
    cpu: bool | None,
    old: TrainState,
    batch: Rows,
) -> tuple[TrainState, dict[str, Array]]:
    new, parts = take_step(task, optimizer, penalty, old, batch, cpu=cpu)
    return new, {"loss": _means.mean_of(parts)}
