"""Marks the calls of a repeated block in a jaxpr, so that the block can be compiled only once.

The mark is the name of a `jit` call. When a large model decodes on CPU, `_generation/staging.py`
cuts its jaxpr at these marks into functions that are compiled separately.
"""

from collections.abc import Callable

import jax

from jaxnn._core.jaxprs import Equation
from jaxnn._core.types import PyTree


def trace_once(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Jits `function` under a special name, so that all its calls use one trace and are marked."""

    def jaxnn_shared(*arguments: PyTree) -> PyTree:
        return function(*arguments)

    return jax.jit(jaxnn_shared)


def is_trace_once_call(equation: Equation) -> bool:
    """Returns whether `equation` calls a function that `trace_once` returned."""
    return equation.primitive.name == "jit" and equation.params["name"] == "jaxnn_shared"
