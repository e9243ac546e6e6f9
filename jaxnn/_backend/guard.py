"""Applies an update only if its result is finite, at a small cost in time and none in memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._core import traces, tracing
from jaxnn._core.arrays import is_float, select
from jaxnn._core.types import Array, PyTree

# Of the old state and further inputs. It gives the new state, whether to keep that, and any more.
Update = Callable[[PyTree, PyTree], tuple[PyTree, Array, PyTree]]


@jax.jit
def all_finite(tree: PyTree) -> Array:
    leaves = list(filter(is_float, jax.tree.leaves(tree)))
    flags = [jnp.isfinite(leaf).all() for leaf in leaves]
    return jnp.array([True, *flags]).all()


def update_if_accepted(
    update: Update, old: PyTree, inputs: PyTree, *, in_place: bool, cpu: bool
) -> tuple[PyTree, Array, PyTree]:
    """`update(old, inputs)`, with `old` in the place of a new state that is not accepted.

    Choosing between two states holds both in memory. So a large state, which is updated `in_place`,
    gets its update computed twice: first only to be checked, and then to be written.
    """
    if in_place:
        update = tracing.trace(update, old, inputs)
    new, is_accepted, more = update(old, inputs)
    if not (isinstance(update, tracing.Traced) and _is_cheap(update.jaxpr)):
        return select(is_accepted, new, old), is_accepted, more
    if tuning.branches_cheaply(cpu=cpu):
        new = jax.lax.cond(is_accepted, lambda *a: update(*a)[0], lambda old, _: old, old, inputs)
        return new, is_accepted, more
    # The barrier keeps the compiler from merging the two computations again.
    is_accepted, old, inputs = jax.lax.optimization_barrier((is_accepted, old, inputs))
    return select(is_accepted, update(old, inputs)[0], old), is_accepted, more


def _is_cheap(jaxpr: traces.Program) -> bool:
    """Whether it may run twice: it has no matmul, line search or call of Python."""
    return not any(
        traces.terms(equation) or any(word in equation.primitive.name for word in _COSTLY)
        for equation, _ in traces.equations(jaxpr)
    )


_COSTLY = ("while", "scan", "callback", "print")
