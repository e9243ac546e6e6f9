"""Calls of one function that a program makes many times, such as a `Repeat`'s blocks."""

from collections.abc import Callable

import jax

from jaxnn._core.types import PyTree


def shared(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function`, traced once for all its calls."""

    def jaxnn_shared(*arguments: PyTree) -> PyTree:
        return function(*arguments)

    return jax.jit(jaxnn_shared)
