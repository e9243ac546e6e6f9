"""Keeps a bounded number of compiled programs."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax

Compiled: TypeAlias = Any  # A jitted function.


def kept(
    count: int, donates: Callable[..., bool] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Compiled]]:
    """Makes `function(*fixed)(*arrays)` a jitted call, and keeps the `count` last used.

    With static arguments, `jit` keeps every program for good, and a training loop's takes about
    9 MB. If `donates(*fixed)`, the program reuses the memory of its first array argument.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Compiled]:
        @functools.lru_cache(maxsize=count)
        def cached(*fixed: Hashable) -> tuple[Compiled, list[Hashable]]:
            latest = list(fixed)

            def call(*arrays: Any) -> Any:
                return function(*latest, *arrays)

            call.__name__ = function.__name__
            return jax.jit(call, donate_argnums=0 if donates and donates(*fixed) else ()), latest

        def program(*fixed: Hashable) -> Compiled:
            compiled, latest = cached(*fixed)
            # Equal arguments may hold other functions, which computed the same when they were
            # compared. Only the newest are sure to do so still, if another shape needs a trace.
            latest[:] = fixed
            return compiled

        return program

    return decorate
