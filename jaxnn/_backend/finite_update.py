"""Applies an optimizer update only if the new params are finite, without using extra memory.

The obvious method computes the entire new state, and then selects the new or the old one. That
holds both in memory, and on a CPU adds a third to the training step of a small network. So a cheap
update is computed twice instead: once to check the new params, and again to overwrite the state.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend.compiling import compiled
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core import jaxprs
from jaxnn._core.arrays import total_size, tree_where
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import Array, Params, PyTree

# The params, and everything else that the update changes. Only the params must be finite.
ParamsAndOptState = tuple[Params, PyTree]
# An update is not computed twice if the name of any of its primitives contains one of these.
_NOT_RECOMPUTED = ("while", "scan", "callback", "print")


class Proposal(NamedTuple):
    """The result of an update, which `update_if_finite` may still reject."""

    new: ParamsAndOptState
    is_allowed: Array  # If False, the update is rejected even though the params are finite.
    aux: PyTree  # Returned to the caller in either case.


def update_if_finite(
    update: Callable[[ParamsAndOptState, PyTree], Proposal],
    old: ParamsAndOptState,
    inputs: PyTree,
    *,
    is_large: bool,
    cpu: bool,
) -> tuple[ParamsAndOptState, Array, PyTree]:
    """Applies `update(old, inputs)` if its new params are finite, and otherwise keeps `old`.

    Args:
        update: Computes the new state. It is traced once, even if it is computed twice.
        old: The state before the update.
        inputs: Further arrays for `update`, such as the gradients.
        is_large: Whether the model is too large to hold a second copy even of its params.
        cpu: Whether the code is for a CPU. A GPU avoids `lax.cond`, which waits for the host.

    Returns:
        The resulting state, whether the update was accepted, and the proposal's `aux`.
    """
    # `compiled` is a cached `jit` with static arguments, so only `update` is traced on each call.
    return compiled(_checked_update, trace(update, old, inputs), is_large, cpu)(old, inputs)


def _checked_update(
    update: Traced, is_large: bool, cpu: bool, old: ParamsAndOptState, inputs: PyTree
) -> tuple[ParamsAndOptState, Array, PyTree]:
    new, is_allowed, aux = update(old, inputs)
    new_params, old_params = new[0], old[0]
    is_accepted = is_allowed & _all_finite(new_params)
    recomputing_pays = is_large or (cpu and total_size(old_params) > cpu_rules.MAX_COPIED_PARAMS)
    if not (recomputing_pays and _can_recompute(update.computation.jaxpr)):
        select = _select_on_cpu if cpu else tree_where
        return select(is_accepted, new, old), is_accepted, aux
    if not cpu:  # The barrier keeps the compiler from merging the two computations.
        is_accepted, old, inputs = jax.lax.optimization_barrier((is_accepted, old, inputs))
        return tree_where(is_accepted, update(old, inputs).new, old), is_accepted, aux

    def recompute(old: ParamsAndOptState, inputs: PyTree) -> ParamsAndOptState:
        params, opt_state = update(old, inputs).new
        # If memory allows, reuse the checked params: a copy is cheaper than computing them again.
        return (params if is_large else new_params), opt_state

    return jax.lax.cond(is_accepted, recompute, lambda old, _: old, old, inputs), is_accepted, aux


def _select_on_cpu(use_new: Array, new: PyTree, old: PyTree) -> PyTree:
    """Returns `new` or `old`, copying so few arrays at a time that XLA stays on one thread."""
    new_leaves, treedef = jax.tree.flatten(new)
    old_leaves = jax.tree.leaves(old)
    group_size = cpu_rules.MAX_KERNELS_ON_ONE_THREAD
    selected = []
    for i in range(0, len(new_leaves), group_size):
        groups = new_leaves[i : i + group_size], old_leaves[i : i + group_size]
        selected += jax.lax.cond(use_new, lambda new, _: new, lambda _, old: old, *groups)
    return jax.tree.unflatten(treedef, selected)


def _can_recompute(jaxpr: jaxprs.AnyJaxpr) -> bool:
    """Returns whether `jaxpr` has no matmul, no loop (as in a line search) and no callback."""
    return not any(
        jaxprs.contraction_size(equation)  # Nonzero for a matmul or a convolution.
        or any(word in equation.primitive.name for word in _NOT_RECOMPUTED)
        for equation, _ in jaxprs.walk_equations(jaxpr)
    )


def _all_finite(params: Params) -> Array:
    flags = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]
    return functools.reduce(operator.and_, flags, jnp.bool_(True))
