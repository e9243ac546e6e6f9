"""What training needs to know of optax's optimizers."""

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

from jaxnn._core.arrays import is_key, key_bits, match_dtypes, total_size, tree_where, upcast
from jaxnn._core.types import AnyArray, Array, Optimizer, Params, PyTree, Unchecked

Flag: TypeAlias = Any  # A boolean array. It is NumPy's if the kind of optimizer decides it.
DEFAULT_RATE = 1e-3
DEFAULT = optax.adam(DEFAULT_RATE)


def check(optimizer: Unchecked) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.adam(1e-3), but got {optimizer!r}.")


def constant(optimizer: Unchecked) -> Callable[[], Optimizer]:
    """The user's optimizer, or the default, as one that is made from no hyperparams."""
    optimizer = DEFAULT if optimizer is None else optimizer
    check(optimizer)
    return lambda: optimizer


def _float32_at_least(tree: PyTree) -> PyTree:
    # In bfloat16 Adam's second moment never decays, and in float16 its epsilon is 0.
    return jax.tree.map(upcast, tree)


@contextlib.contextmanager
def _noted() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            "This arose in the optimizer. It gets the model's own params, with None at frozen "
            "leaves. To pair them with a whole tree, such as one of scales, put that first: "
            "jax.tree.map(lambda s, u: u if u is None else s * u, scales, updates). An optimizer "
            "that needs another kind of params, such as lookahead, needs a loop of your own."
        )
        raise


def init_opt_state(optimizer: Optimizer, trainable: Params) -> PyTree:
    with _noted():
        opt_state = optimizer.init(_float32_at_least(trainable))
    if _states(opt_state, "DifferentiallyPrivateAggregateState"):
        raise ValueError(
            "this optimizer needs a gradient for each row, and jaxnn gives it the batch's. Write a "
            "loop of your own, with jax.vmap of jax.grad around apply_training."
        )
    return opt_state


def update(
    optimizer: Optimizer,
    grads: Params,
    opt_state: PyTree,
    trainable: Params,
    value: Array,
    value_fn: Callable[[Params], Array],
) -> tuple[Params, PyTree]:
    """The updates and the next state. The optimizer gets each extra argument that it accepts."""
    grads, trainable = _float32_at_least((grads, trainable))
    extras = {"value": value, "grad": grads, "value_fn": value_fn}
    # A signature does not tell which, since a chain passes on to its links what they refuse.
    choices = [names for n in (3, 2, 1, 0) for names in itertools.combinations(extras, n)]
    errors = []
    with _noted():
        for names in choices:
            try:
                return optimizer.update(
                    grads, opt_state, trainable, **{n: extras[n] for n in names}
                )
            except TypeError as error:
                errors.append(error)
        # The attempt that came furthest has the real fault, and not one over an argument.
        raise max(errors, key=lambda error: len(traceback.extract_tb(error.__traceback__)))


def _states(opt_state: PyTree, name: str) -> list[PyTree]:
    """The parts of a state that have the type of this name, outermost first."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: type(node).__name__ == name)
    return [node for node in nodes if type(node).__name__ == name]


def skipped(opt_state: PyTree) -> Array | None:
    """How many steps `optax.apply_if_finite` has skipped. None: it is not in use."""
    return next((part.total_notfinite for part in _states(opt_state, "ApplyIfFiniteState")), None)


def _skip_flags(opt_state: PyTree) -> list[Array]:
    """For each `optax.MultiSteps` that may skip a step, whether it skipped the last."""
    states = (part.skip_state for part in _states(opt_state, "MultiStepsState"))
    return [s["should_skip"] for s in states if isinstance(s, dict) and "should_skip" in s]


def multi_steps_may_skip(opt_state: PyTree) -> bool:
    """Whether an `optax.MultiSteps` may skip steps. Its state keeps no count of them."""
    return bool(_skip_flags(opt_state))


def may_skip(opt_state: PyTree) -> bool:
    return skipped(opt_state) is not None or multi_steps_may_skip(opt_state)


def did_multi_steps_skip(opt_state: PyTree) -> Flag:
    return functools.reduce(operator.or_, _skip_flags(opt_state), np.False_)


def did_skip(old: PyTree, new: PyTree) -> Flag:
    before, after = skipped(old), skipped(new)
    return did_multi_steps_skip(new) | (before is not None and before != after)


def accumulates(opt_state: PyTree) -> bool:
    """Whether it is an `optax.MultiSteps` that is sure to update once it has enough gradients."""
    return bool(_states(opt_state, "MultiStepsState")) and not may_skip(opt_state)


def did_update(opt_state: PyTree) -> Flag:
    """False while `optax.MultiSteps` only gathers gradients."""
    gathering = _states(opt_state, "MultiStepsState")
    return functools.reduce(operator.or_, [part.mini_step == 0 for part in gathering] or [np.True_])


def updates_so_far(opt_state: PyTree, steps: Array) -> Array:
    if gathering := _states(opt_state, "MultiStepsState"):
        return gathering[0].gradient_step
    skips = skipped(opt_state)
    return steps if skips is None else steps - skips


def averages(opt_state: PyTree) -> bool:
    """Whether the params that the optimizer means are an average, far from those that train."""
    return bool(_states(opt_state, "ScheduleFreeState"))


def evaluation_params(opt_state: PyTree, trainable: Params) -> Params:
    """Some optimizers train at another point than the one that they mean."""
    meant = trainable
    for part in _states(opt_state, "SAMState"):
        meant = tree_where(part.steps_since_sync == 0, meant, _matching(part.cache, meant))
    for part in _states(opt_state, "ScheduleFreeState"):
        part = part._replace(z=_matching(part.z, meant))
        meant = optax.contrib.schedule_free_eval_params(part, _float32_at_least(meant))
    return match_dtypes(meant, trainable)


def _matching(part: PyTree, params: Params) -> Params:
    """`part` of a masked optimizer's state, with the params themselves where it has nothing."""
    if getattr(part, "shape", None) == (total_size(params),):  # As `optax.flatten` keeps it.
        part = ravel_pytree(_float32_at_least(params))[1](part)
    elif isinstance(part, jax.Array) and not isinstance(params, jax.Array):
        raise ValueError(
            "this optimizer keeps a flat copy of only some params, so those that it means cannot "
            "be found. Put optax.flatten outermost, or leave it out."
        )

    def is_absent(node: PyTree) -> bool:
        return node is None or isinstance(node, optax.MaskedNode)

    return jax.tree.map(
        lambda kept, p: p if is_absent(kept) else kept.astype(p.dtype),
        part,
        params,
        is_leaf=is_absent,
    )


def with_settings(opt_state: PyTree, fresh: PyTree) -> PyTree:
    """`opt_state` with the hyperparameters of `fresh`, where optax keeps them in the state."""

    def one(old: PyTree, new: PyTree) -> PyTree:
        return old._replace(hyperparams=new.hyperparams) if hasattr(old, "hyperparams") else old

    return jax.tree.map(one, opt_state, fresh, is_leaf=lambda node: hasattr(node, "hyperparams"))


def kind(opt_state: PyTree) -> list[str]:
    """The names of a state's parts. Optimizers that differ only in a schedule have the same."""
    names = []

    def note(node: PyTree) -> bool:
        if hasattr(node, "_fields") and jax.tree.leaves(node) and not _is_schedule(node):
            names.append(type(node).__name__)
        return False

    jax.tree.leaves(opt_state, is_leaf=note)
    return names


def _is_schedule(node: PyTree) -> bool:
    return isinstance(node, optax.ScaleByScheduleState)


def sources(old: Sequence[AnyArray], new: PyTree) -> list[int | None] | None:
    """For each leaf of the state `new`, which of the leaves `old` it takes. None: they do not fit.

    Either may have schedules that the other lacks. The count of a new one has no source.
    """

    def is_count(leaf: AnyArray) -> bool:
        return jnp.issubdtype(leaf.dtype, jnp.integer) and not leaf.shape

    left, found = list(range(len(old))), list[int | None]()
    for node in jax.tree.leaves(new, is_leaf=_is_schedule):
        if _is_schedule(node):
            found.append(left.pop(0) if left and is_count(old[left[0]]) else None)
            continue
        while left and is_count(old[left[0]]) and not is_count(node):
            left.pop(0)
        if not left or _bits_shape(old[left[0]]) != _bits_shape(node):
            return None
        found.append(left.pop(0))
    return found if all(is_count(old[i]) for i in left) else None


def carried_over(old: Sequence[AnyArray], fresh: PyTree, steps: Array) -> PyTree:
    """An earlier state's leaves in the form of `fresh`. A new schedule goes on from `steps`."""
    if (chosen := sources(old, fresh)) is None:
        raise another_kind()

    def built(count: Array) -> PyTree:
        leaves = [count if i is None else old[i] for i in chosen]
        return jax.tree.unflatten(jax.tree.structure(fresh), leaves)

    return built(updates_so_far(built(steps), steps))


def another_kind() -> ValueError:
    return ValueError(
        "this TrainState comes from another kind of optimizer. Pass that one, with any learning "
        "rate or schedule, or start afresh from its .params and .state."
    )


def _bits_shape(leaf: AnyArray) -> tuple[int, ...]:
    return jax.eval_shape(key_bits, leaf).shape if is_key(leaf) else leaf.shape
