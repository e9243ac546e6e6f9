"""Calls optax optimizers, and inspects their states.

Some optax wrappers change what a training step means. `apply_if_finite` and `MultiSteps` may skip
or delay an update, and with schedule-free and SAM optimizers, the params to evaluate are not the
params being trained. This module recognizes those wrappers by the type names in their states.
"""

import contextlib
import functools
import itertools
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxnn._core import paths
from jaxnn._core.arrays import (
    is_complex,
    is_key,
    key_bits,
    match_dtypes,
    total_size,
    tree_where,
    upcast,
)
from jaxnn._core.errors import describe_mismatch
from jaxnn._core.types import AnyArray, Array, Optimizer, Params, PyTree

# A JAX boolean scalar, or a NumPy constant if the optimizer's type alone determines the value.
BoolArray: TypeAlias = Any
DEFAULT_LEARNING_RATE = 1e-3
DEFAULT_OPTIMIZER = optax.adam(DEFAULT_LEARNING_RATE)


def check_optimizer(optimizer: object) -> None:
    """Raises unless `optimizer` has the `init` and `update` functions of an optax optimizer."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(describe_mismatch("optimizer", "one such as optax.adam(1e-3)", optimizer))


def as_factory(optimizer: Optimizer | None) -> Callable[[], Optimizer]:
    """Returns a function of no arguments that returns `optimizer`, or the default if it is None."""
    optimizer = DEFAULT_OPTIMIZER if optimizer is None else optimizer
    check_optimizer(optimizer)
    return lambda: optimizer


def _upcast_to_float32(tree: PyTree) -> PyTree:
    # In bfloat16 Adam's second moment never decays, and in float16 its epsilon is 0.
    return jax.tree.map(upcast, tree)


@contextlib.contextmanager
def _add_note_to_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            "This error arose in the optimizer, which receives the params with None at frozen "
            "leaves. To combine them with a tree that has every leaf, put that tree first: "
            "jax.tree.map(lambda s, u: u if u is None else s * u, scales, updates). An optimizer "
            "that wraps the params, such as optax.lookahead, needs a loop of your own."
        )
        raise


def init_opt_state(optimizer: Optimizer, params: Params) -> PyTree:
    """Initializes the optimizer for the trainable params, in at least float32."""
    with _add_note_to_errors():
        opt_state = optimizer.init(_upcast_to_float32(params))
    if _find_states(opt_state, "DifferentiallyPrivateAggregateState"):
        raise ValueError(
            "this optimizer needs a gradient for each row, but gets one per batch. Write a "
            "loop of your own, with jax.vmap of jax.grad around jaxnn.apply_training."
        )
    complex_paths = {path for path, a in paths.leaves_by_path(params).items() if is_complex(a)}
    for substate in _find_states(opt_state, "MultiStepsState"):
        sums = paths.leaves_by_path(substate.acc_grads)
        if any(not is_complex(sums[path]) for path in complex_paths & sums.keys()):
            raise ValueError(
                "this optax.MultiSteps sums gradients as real numbers, which drops the imaginary "
                "parts of complex params. Wrap it in optax.contrib.split_real_and_imaginary, or "
                "use micro_batch_size instead."
            )
    return opt_state


def conjugate(grads: Params) -> Params:
    """Converts the result of `jax.grad` to the direction of steepest ascent, which optax expects.

    For a complex param, `jax.grad` gives the conjugate of that direction. A real one is unchanged.
    """
    return jax.tree.map(lambda grad: grad.conj() if is_complex(grad) else grad, grads)


def update(
    optimizer: Optimizer,
    grads: Params,
    opt_state: PyTree,
    params: Params,
    value: Array,
    value_fn: Callable[[Params], Array],
) -> tuple[Params, PyTree]:
    """Returns the updates and the next state. `value` is the loss, and `value_fn` computes it."""
    grads, params = _upcast_to_float32((grads, params))
    extras = {"value": value, "grad": grads, "value_fn": value_fn}
    required = _required_functions(opt_state, value_fn)
    # The signature does not show which extras are accepted, since `optax.chain` forwards them all
    # to transformations that may reject some. So try each subset, largest first.
    choices = [names for n in (3, 2, 1, 0) for names in itertools.combinations(extras, n)]
    errors = []
    with _add_note_to_errors():
        for names in choices:
            try:
                chosen = {name: extras[name] for name in names}
                return optimizer.update(grads, opt_state, params, **chosen, **required)
            except TypeError as error:
                errors.append(error)
        # The deepest traceback has the real error. The other attempts only had the wrong extras.
        raise max(errors, key=lambda error: len(traceback.extract_tb(error.__traceback__)))


def _required_functions(
    opt_state: PyTree, value_fn: Callable[[Params], Array]
) -> dict[str, Callable[..., PyTree]]:
    """Returns the keyword arguments for optimizers that differentiate the objective themselves."""
    functions: dict[str, Callable[..., PyTree]] = {}
    if _find_states(opt_state, "SophiaState"):  # It estimates the diagonal of the Hessian.
        functions["obj_fn"] = value_fn
    if any(sam.cache is None for sam in _find_states(opt_state, "SAMState")):  # The opaque mode.
        functions["grad_fn"] = lambda params, _index: conjugate(jax.grad(value_fn)(params))
    return functions


def _find_states(opt_state: PyTree, name: str) -> list[PyTree]:
    """Returns the outermost nodes of an optimizer state whose type is called `name`."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: type(node).__name__ == name)
    return [node for node in nodes if type(node).__name__ == name]


def count_non_finite_skips(opt_state: PyTree) -> Array | None:
    """Returns how many steps `optax.apply_if_finite` has skipped, or None if it is not in use."""
    return next(
        (substate.total_notfinite for substate in _find_states(opt_state, "ApplyIfFiniteState")),
        None,
    )


def _skip_flags(opt_state: PyTree) -> list[Array]:
    """Returns, for each `optax.MultiSteps` that can skip steps, whether it skipped the last one."""
    states = (substate.skip_state for substate in _find_states(opt_state, "MultiStepsState"))
    return [s["should_skip"] for s in states if isinstance(s, dict) and "should_skip" in s]


def multi_steps_may_skip(opt_state: PyTree) -> bool:
    """Returns whether an `optax.MultiSteps` can skip steps. Its state does not count them."""
    return bool(_skip_flags(opt_state))


def may_skip(opt_state: PyTree) -> bool:
    """Returns whether the optimizer can skip a step, for example one with a NaN gradient."""
    return count_non_finite_skips(opt_state) is not None or multi_steps_may_skip(opt_state)


def did_multi_steps_skip(opt_state: PyTree) -> BoolArray:
    return functools.reduce(operator.or_, _skip_flags(opt_state), np.False_)


def did_skip(old: PyTree, new: PyTree) -> BoolArray:
    """Returns whether the optimizer skipped the step that led from state `old` to `new`."""
    before, after = count_non_finite_skips(old), count_non_finite_skips(new)
    return did_multi_steps_skip(new) | (before is not None and before != after)


def did_update(opt_state: PyTree) -> BoolArray:
    """Returns False if `optax.MultiSteps` only accumulated the last gradient, and else True."""
    multi_steps = _find_states(opt_state, "MultiStepsState")
    return functools.reduce(
        operator.or_, [substate.mini_step == 0 for substate in multi_steps] or [np.True_]
    )


def count_updates(opt_state: PyTree, steps: Array) -> Array:
    """Returns how many of the `steps` training steps have updated the params."""
    if multi_steps := _find_states(opt_state, "MultiStepsState"):
        return multi_steps[0].gradient_step
    skips = count_non_finite_skips(opt_state)
    return steps if skips is None else steps - skips


def is_schedule_free(opt_state: PyTree) -> bool:
    """Returns whether the optimizer is schedule-free, and so averages the params itself."""
    return bool(_find_states(opt_state, "ScheduleFreeState"))


def evaluation_params(opt_state: PyTree, params: Params) -> Params:
    """Returns the params to evaluate, which differ from `params` with SAM or schedule-free."""
    eval_params = params
    for substate in _find_states(opt_state, "SAMState"):
        # In the middle of SAM's cycle the params are perturbed, and `cache` has the true params.
        eval_params = tree_where(
            substate.steps_since_sync == 0,
            eval_params,
            _fill_like_params(substate.cache, eval_params),
        )
    for substate in _find_states(opt_state, "ScheduleFreeState"):
        substate = substate._replace(z=_fill_like_params(substate.z, eval_params))
        eval_params = optax.contrib.schedule_free_eval_params(
            substate, _upcast_to_float32(eval_params)
        )
    return match_dtypes(eval_params, params)


def _fill_like_params(substate: PyTree, params: Params) -> Params:
    """Returns an optimizer's copy of the params, with masked leaves filled in from `params`."""
    # `optax.flatten` stores the params as a single vector.
    if getattr(substate, "shape", None) == (total_size(params),):
        _, unravel = ravel_pytree(_upcast_to_float32(params))
        substate = unravel(substate)
    elif isinstance(substate, jax.Array) and not isinstance(params, jax.Array):
        raise ValueError(
            "this optimizer keeps a flat copy of only some params, so the params to evaluate "
            "cannot be recovered. Put optax.flatten outermost, or leave it out."
        )

    def is_absent(node: PyTree) -> bool:
        return node is None or isinstance(node, optax.MaskedNode)

    return jax.tree.map(
        lambda kept, p: p if is_absent(kept) else kept.astype(p.dtype),
        substate,
        params,
        is_leaf=is_absent,
    )


def copy_hyperparams(opt_state: PyTree, fresh: PyTree) -> PyTree:
    """Returns `opt_state` with the `optax.inject_hyperparams` values of `fresh`."""

    def copy_node(old: PyTree, new: PyTree) -> PyTree:
        return old._replace(hyperparams=new.hyperparams) if hasattr(old, "hyperparams") else old

    return jax.tree.map(
        copy_node, opt_state, fresh, is_leaf=lambda node: hasattr(node, "hyperparams")
    )


def state_type_names(opt_state: PyTree) -> list[str]:
    """Returns the type names in an optimizer state, ignoring schedules and empty states."""
    names = []

    def visit(node: PyTree) -> bool:  # As `is_leaf`, this is called on every node.
        if hasattr(node, "_fields") and jax.tree.leaves(node) and not _is_schedule(node):
            names.append(type(node).__name__)
        return False

    jax.tree.leaves(opt_state, is_leaf=visit)
    return names


def _is_schedule(node: PyTree) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def match_leaves(old: Sequence[AnyArray], new: PyTree) -> list[int | None] | None:
    """Returns, for each leaf of the state `new`, the index of the matching leaf in `old`.

    Either state may have schedules that the other lacks. The step count of a new schedule has no
    match, so its index is None. The entire result is None if the states are incompatible.
    """

    def is_count(leaf: AnyArray) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.integer) and not leaf.shape

    unused, found = list(range(len(old))), list[int | None]()
    for node in jax.tree.leaves(new, is_leaf=_is_schedule):
        if _is_schedule(node):
            found.append(unused.pop(0) if unused and is_count(old[unused[0]]) else None)
            continue
        while unused and is_count(old[unused[0]]) and not is_count(node):
            unused.pop(0)
        if not unused or _bits_shape(old[unused[0]]) != _bits_shape(node):
            return None
        found.append(unused.pop(0))
    return found if all(is_count(old[i]) for i in unused) else None


def transfer_state(old: Sequence[AnyArray], fresh: PyTree, steps: Array) -> PyTree:
    """Returns the state leaves `old` in the structure of the newly initialized state `fresh`.

    A schedule that `old` lacks starts at the number of updates made in `steps` training steps.
    """
    if (chosen := match_leaves(old, fresh)) is None:
        raise wrong_optimizer_error()

    def build_state(count: Array) -> PyTree:
        leaves = [count if i is None else old[i] for i in chosen]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves)

    return build_state(count_updates(build_state(steps), steps))


def wrong_optimizer_error() -> ValueError:
    """Returns the error for a `TrainState` that does not fit the optimizer."""
    return ValueError(
        "this TrainState comes from another kind of optimizer. Pass the same kind, with any "
        "learning rate or schedule, or start a new run from its .params and .state."
    )


def _bits_shape(leaf: AnyArray) -> tuple[int, ...]:
    """Returns the shape of an array, or of the raw data of a random key."""
    return jax.eval_shape(key_bits, leaf).shape if is_key(leaf) else leaf.shape
