"""Keeps a bounded number of compiled programs."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax

Compiled: TypeAlias = Any  # A jitted function.


def kept(count: int, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Compiled]]:
    """Makes `function(*fixed)(*arrays)` a jitted call, and keeps the `count` last used.

    With static arguments, `jit` keeps every program for good. Each rebuilt optimizer or lambda is
    a new such argument, and a training loop's program takes about 9 MB.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Compiled]:
        @functools.lru_cache(maxsize=count)
        def program(*fixed: Hashable) -> Compiled:
            return jax.jit(functools.partial(function, *fixed), **options)

        return program

    return decorate
