"""A compiled loop that can end early, and that stays fast on a GPU and under `vmap`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core.types import AnyArray, Array, PyTree


def fori_loop_until(
    body: Callable[[Array, PyTree], PyTree],
    start: AnyArray,
    stop: AnyArray,
    state: PyTree,
    until: Callable[[PyTree], Array],
    *,
    unroll: int = 1,
) -> PyTree:
    """`jax.lax.fori_loop`, which may end as soon as `until(state)`.

    It may also go on a little, so from then on `body` must leave the state as it is. A GPU waits
    for the host each time that it tests the condition, so it tests only every `unroll` turns.
    """

    def goes_on(turns: int, loop: tuple[Array, PyTree]) -> Array:
        return (loop[0] + turns <= stop) & ~_for_all(until(loop[1]))

    def take(turns: int, loop: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        if turns == 1:
            return loop[0] + 1, body(*loop)
        return jax.lax.scan(lambda loop, _: (take(1, loop), None), loop, length=turns)[0]

    loop = jnp.asarray(start, jnp.int32), state
    for turns in dict.fromkeys((unroll, 1)):
        condition, turn = functools.partial(goes_on, turns), functools.partial(take, turns)
        loop = jax.lax.while_loop(condition, turn, loop)
    return loop[1]


@jax.custom_batching.custom_vmap
def _for_all(flag: Array) -> Array:
    """`flag`. Under `vmap`, whether it holds for the whole mapped axis.

    With a mapped condition, JAX would map the loop's counter too. Each turn would then gather its
    own batch for each entry of the axis, and select between two copies of the whole state.
    """
    return flag


@_for_all.def_vmap
def _over_the_mapped_axis(_size: int, _is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return _for_all(flags.all()), False
