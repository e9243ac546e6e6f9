"""The compile cache: a bounded number of jitted functions, each found by what it computes.

`jax.jit` alone would keep every compiled function for good, and a training loop takes about 9 MB.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import jax

from jaxnn._core import caching
from jaxnn._core.arrays import is_traced
from jaxnn._core.tracing import Computation, Traced, is_jit_disabled, trace
from jaxnn._core.types import PyTree

Compiled: TypeAlias = Any  # A jitted function.
CACHE_SIZE = 64


def compiled(function: Callable[..., PyTree], *fixed: Any, donate: bool = False) -> Compiled:
    """`function(*fixed, *arrays)`, jitted, as a function of the arrays.

    If a fixed argument has user code, that code is traced again for the function that is returned,
    once for each shape. The trace is what runs, so it has the present value of every global.

    Args:
        function: One of jaxnn's own functions.
        *fixed: Hashable values, such as a model or a plan, and `Traced` functions.
        donate: Whether the result may reuse the memory of the first array argument.
    """
    if not caching.has_user_code(fixed):
        return cached_jit(function, *fixed, donate=donate)
    by_shape: dict[caching.Shapes, Compiled] = {}

    def call(*arrays: PyTree) -> PyTree:
        # A cached jaxpr has the derivative rules of an earlier call, so none is used under `grad`.
        if is_traced(arrays) or is_jit_disabled():
            return function(*fixed, *arrays)
        if (shapes := caching.Shapes(arrays)) not in by_shape:
            traced = trace(functools.partial(function, *fixed), *arrays)
            is_inline = is_traced(traced.constants)
            by_shape[shapes] = (
                traced if is_inline else cached_jit(call_traced, traced, donate=donate)
            )
        return by_shape[shapes](*arrays)

    return call


def call_traced(traced: Traced, *arrays: PyTree) -> PyTree:
    return traced(*arrays)


def cached_jit(function: Callable[..., PyTree], *fixed: Any, donate: bool = False) -> Compiled:
    """`compiled` that keeps its trace of user code too, as `jax.jit` does."""
    if is_jit_disabled():
        return functools.partial(function, *fixed)
    key = tuple([value.computation if type(value) is Traced else value for value in fixed])
    constants = [value.constants for value in fixed if type(value) is Traced]
    return functools.partial(_jitted(function, key, donate), constants)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _jitted(function: Callable[..., PyTree], key: tuple[Hashable, ...], donate: bool) -> Compiled:
    def call(constants: list[PyTree], *arrays: PyTree) -> PyTree:
        each = iter(constants)
        fixed = [Traced(v, next(each)) if isinstance(v, Computation) else v for v in key]
        with caching.scope():
            return function(*fixed, *arrays)

    call.__name__ = function.__name__
    return jax.jit(call, donate_argnums=1 if donate else ())
