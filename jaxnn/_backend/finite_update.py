"""Applies an update only if the new params are finite, at a small cost in time and none in memory.

The plain way is to compute the whole new state, and then select it or the old one. That holds both
in memory, and on a CPU adds a third to the step of a small network. So where the update is cheap,
it is computed twice: first only as far as the check needs, and then to be written in place.
"""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._backend.compiling import compiled
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core import jaxprs
from jaxnn._core.arrays import accumulation_dtype, total_size, tree_where, upcast
from jaxnn._core.tracing import Traced, trace
from jaxnn._core.types import Array, Params, PyTree

ParamsAndOptState = tuple[
    Params, PyTree
]  # The params to check, and all else that the update changes.
_NOT_TO_REPEAT = ("while", "scan", "callback", "print")  # Parts of the names of primitives.


class Proposal(NamedTuple):
    new: ParamsAndOptState
    is_allowed: Array  # A further condition.
    aux: PyTree  # Anything else that the caller needs.


def update_if_finite(
    update: Callable[[ParamsAndOptState, PyTree], Proposal],
    old: ParamsAndOptState,
    inputs: PyTree,
    *,
    is_large: bool,
    cpu: bool,
) -> tuple[ParamsAndOptState, Array, PyTree]:
    """The state that `update(old, inputs)` proposes or else `old`, which of them it is, and `aux`.

    Args:
        update: It is traced once, however often it runs.
        old: The state before.
        inputs: Further arrays for `update`.
        is_large: Whether there is no room for a second copy even of the params.
        cpu: Whether the code is for a CPU. A GPU's `cond` waits for the host.
    """
    # Only the update is traced anew for each run. What is built around it is cached.
    return compiled(_guarded, trace(update, old, inputs), is_large, cpu)(old, inputs)


def _guarded(
    update: Traced, is_large: bool, cpu: bool, old: ParamsAndOptState, inputs: PyTree
) -> tuple[ParamsAndOptState, Array, PyTree]:
    new, is_allowed, aux = update(old, inputs)
    is_accepted = is_allowed & _all_finite(new[0], by_matmul=cpu and not is_large)
    is_worth_repeating = is_large or (cpu and total_size(old[0]) > cpu_rules.COPIED_PARAMS)
    if not (is_worth_repeating and _may_repeat(update.computation.jaxpr)):
        return (_copied_if if cpu else tree_where)(is_accepted, new, old), is_accepted, aux
    if not cpu:  # The barrier keeps the compiler from merging the two computations.
        is_accepted, old, inputs = jax.lax.optimization_barrier((is_accepted, old, inputs))
        return tree_where(is_accepted, update(old, inputs).new, old), is_accepted, aux

    def accepted(old: ParamsAndOptState, inputs: PyTree) -> ParamsAndOptState:
        params, rest = update(old, inputs).new
        return params if is_large else new[0], rest  # Copying the params is quicker than dividing.

    return jax.lax.cond(is_accepted, accepted, lambda old, _: old, old, inputs), is_accepted, aux


def _copied_if(is_new: Array, new: PyTree, old: PyTree) -> PyTree:
    """`select` for a CPU, in groups of so few arrays that XLA stays on one thread."""
    (news, structure), olds, chosen = jax.tree.flatten(new), jax.tree.leaves(old), []
    for i in range(0, len(news), size := cpu_rules.KERNELS_ON_ONE_THREAD):
        group = news[i : i + size], olds[i : i + size]
        chosen += jax.lax.cond(is_new, lambda new, _: new, lambda _, old: old, *group)
    return jax.tree.unflatten(structure, chosen)


def _may_repeat(jaxpr: jaxprs.AnyJaxpr) -> bool:
    """Whether it has no matmul, line search or call of Python."""
    return not any(
        jaxprs.contraction_size(equation)
        or any(word in equation.primitive.name for word in _NOT_TO_REPEAT)
        for equation, _ in jaxprs.equations(jaxpr)
    )


def _all_finite(params: Params, *, by_matmul: bool) -> Array:
    """On a CPU, a matmul finds a NaN sooner than a reduction, but needs its operand whole."""

    def summed(array: Array) -> Array:
        # The factor keeps the sum from overflowing.
        return array @ jnp.full(array.shape[-1], 2.0**-32, array.dtype) if by_matmul else array

    arrays = [upcast(leaf) for leaf in jax.tree.leaves(params)]
    arrays = [summed(a) if a.size > tuning.JOINED_ELEMENTS else a for a in arrays]
    flags = [jnp.isfinite(a).all() for a in arrays if a.size > tuning.JOINED_ELEMENTS]
    # Small arrays are joined, so that they need one reduction between them.
    if small := [a.ravel() for a in arrays if a.size <= tuning.JOINED_ELEMENTS]:
        joined = jnp.concatenate(small, dtype=accumulation_dtype(*small))
        flags.append(jnp.isfinite(summed(joined)).all())
    return functools.reduce(operator.and_, flags, jnp.bool_(True))
