"""A `fori_loop` that can end early, and that stays fast on a GPU and under `vmap`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core.types import Array, PyTree

_IndexAndState = tuple[Array, PyTree]


def fori_loop_until(
    body: Callable[[Array, PyTree], PyTree],
    start: jax.typing.ArrayLike,
    stop: jax.typing.ArrayLike,
    state: PyTree,
    until: Callable[[PyTree], Array],
    *,
    unroll: int = 1,
) -> PyTree:
    """Works like `jax.lax.fori_loop`, but may end early once `until(state)` is True.

    A GPU waits for the host each time that it tests a loop condition, so `until` is tested only
    every `unroll` iterations. Under `vmap`, the loop ends when `until` is True for the entire
    mapped axis. So `body` can still be called after `until(state)` is True, and must then return
    the state unchanged.
    """

    def should_continue(iterations: int, loop: _IndexAndState) -> Array:
        i, state = loop
        return (i + iterations <= stop) & ~_all_under_vmap(until(state))

    def run(iterations: int, loop: _IndexAndState) -> _IndexAndState:
        if iterations == 1:
            i, state = loop
            return i + 1, body(i, state)
        return jax.lax.scan(lambda loop, _: (run(1, loop), None), loop, length=iterations)[0]

    loop = jnp.asarray(start, jnp.int32), state
    # Groups of `unroll` iterations run first, and then the remaining ones run singly.
    for iterations in [1] if unroll == 1 else [unroll, 1]:
        condition = functools.partial(should_continue, iterations)
        loop = jax.lax.while_loop(condition, functools.partial(run, iterations), loop)
    return loop[1]


@jax.custom_batching.custom_vmap
def _all_under_vmap(flag: Array) -> Array:
    """Returns `flag`, or under `vmap`, whether `flag` is True along the entire mapped axis.

    If a loop's condition were mapped, JAX would map the loop's counter too. Indexing the data by
    that counter would become a gather, and each iteration would select between the old and the new
    copy of the entire state.
    """
    return flag


@_all_under_vmap.def_vmap
def _all_under_vmap_rule(_size: int, _is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _all_under_vmap(flags.all()), False  # False says that the result is not mapped.
