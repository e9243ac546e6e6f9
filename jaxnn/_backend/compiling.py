"""The compile cache: a bounded number of jitted functions, each keyed by what it computes.

`jax.jit` alone has two problems. It keeps every compiled function forever, at about 9 MB for
a training loop. It also reuses an old trace when a global variable in the user's code has changed.
So here the user's code is traced again on each use, and the resulting jaxpr is the cache key.

Two classes from `_core/tracing.py` appear below. A `Computation` is a jaxpr that is hashed and
compared by content. A `Traced` is a callable made of a `Computation` and the arrays it closed over.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxnn._core import caching
from jaxnn._core.arrays import is_traced
from jaxnn._core.tracing import Computation, Traced, is_jit_disabled, trace
from jaxnn._core.types import PyTree

Compiled: TypeAlias = Any  # A jitted function, or a `functools.partial` of one.
CACHE_SIZE = 64


def compiled(function: Callable[..., PyTree], *static: Any, donate: bool = False) -> Compiled:
    """Returns a jitted function of `*arrays` that computes `function(*static, *arrays)`.

    If a static argument contains user code, such as a custom layer, the returned function traces
    that code again, once for each set of input shapes. The new trace is what runs, so it sees the
    current value of every global.

    Args:
        function: One of jaxnn's own functions.
        *static: Hashable values, such as a model, and `Traced` functions.
        donate: Whether the result may reuse the memory of the first array argument.
    """
    if not caching.has_user_code(static):
        return cached_jit(function, *static, donate=donate)
    return _TracedByShape(functools.partial(function, *static), donate)


class _TracedByShape:
    """A function with user code, which is traced and jitted once for each set of input shapes."""

    def __init__(self, function: Callable[..., PyTree], donate: bool) -> None:
        self._function, self._donate = function, donate
        self._by_shape: dict[caching.Shapes, Compiled] = {}

    def __call__(self, *arrays: PyTree) -> PyTree:
        return self.specialize(*arrays)(*arrays)

    def specialize(self, *arrays: PyTree) -> Compiled:
        """Returns the function that runs for `arrays`."""
        # A cached jaxpr holds the custom derivative rules of an earlier call, which may be stale.
        # So the cache is bypassed under transformations such as `grad`.
        if is_traced(arrays) or is_jit_disabled():
            return self._function
        shapes = caching.Shapes(arrays)
        if shapes not in self._by_shape:
            traced = trace(self._function, *arrays)
            if is_traced(traced.constants):  # The user's code closed over a tracer.
                self._by_shape[shapes] = traced
            else:
                self._by_shape[shapes] = cached_jit(call_traced, traced, donate=self._donate)
        return self._by_shape[shapes]


def call_traced(traced: Traced, *arrays: PyTree) -> PyTree:
    """Calls `traced`. Pass this to `compiled` to jit a function that is already traced."""
    return traced(*arrays)


def cached_jit(function: Callable[..., PyTree], *static: Any, donate: bool = False) -> Compiled:
    """Works like `compiled`, but reuses earlier traces of user code, as `jax.jit` does."""
    if is_jit_disabled():
        return functools.partial(function, *static)
    # The arrays that a `Traced` closed over become arguments, so changing them never recompiles.
    key = tuple([value.computation if type(value) is Traced else value for value in static])
    constants = [value.constants for value in static if type(value) is Traced]
    return functools.partial(_make_jitted(function, key, donate), constants)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _make_jitted(
    function: Callable[..., PyTree], key: tuple[Hashable, ...], donate: bool
) -> Compiled:
    """Jits `function`, with a first argument for the closed-over arrays of each `Computation`."""

    def call(constants: list[PyTree], *arrays: PyTree) -> PyTree:
        remaining = iter(constants)
        static = [Traced(v, next(remaining)) if isinstance(v, Computation) else v for v in key]
        with caching.scope():  # Starts empty caches for user code, and drops them afterwards.
            return function(*static, *arrays)

    call.__name__ = function.__name__
    jitted = jax.jit(call, donate_argnums=1 if donate else ())
    _MEMORY_USE[jitted] = {}
    return jitted


class MemoryUse(NamedTuple):
    """The bytes that a compiled function needs on each device, as the compiler reports them."""

    arrays: int  # The arguments and the results.
    temporary: int  # Everything in between, such as activations.

    @property
    def total(self) -> int:
        return self.arrays + self.temporary

    @classmethod
    def from_compiled(cls, executable: jax.stages.Compiled) -> "MemoryUse":
        """Reads the compiler's report. Both numbers are 0 if the back end makes none."""
        sizes: Any = executable.memory_analysis()
        if sizes is None:
            return cls(0, 0)
        arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        return cls(int(arrays - sizes.alias_size_in_bytes), int(sizes.temp_size_in_bytes))


# For each function in the compile cache, its memory for the arguments that it has been given.
_MEMORY_USE = weakref.WeakKeyDictionary[Compiled, dict[Hashable, MemoryUse]]()


def memory_use(function: Compiled, *arrays: PyTree, key: Hashable = None) -> MemoryUse:
    """Compiles a result of `compiled` or `cached_jit` for `arrays`, and returns its memory.

    Nothing runs. JAX keeps the executable, so calling `function(*arrays)` does not compile again.
    The result is 0 if the call has no executable of its own, as under the user's `jit` or `grad`.

    Args:
        function: The function to compile.
        *arrays: Its arguments.
        key: Identifies the shapes and shardings of `arrays`, which saves looking at each of them.
    """
    if isinstance(function, _TracedByShape):
        function = function.specialize(*arrays)
    jitted = getattr(function, "func", None)
    known = None if jitted is None else _MEMORY_USE.get(jitted)
    if jitted is None or known is None:
        return MemoryUse(0, 0)
    if key in known:
        return known[key]
    leaves = jax.tree.leaves((function.args, arrays))
    if is_traced(leaves):
        return MemoryUse(0, 0)
    key = key or (caching.Shapes(arrays), *[getattr(leaf, "sharding", None) for leaf in leaves])
    if key not in known:
        known[key] = MemoryUse.from_compiled(jitted.lower(*function.args, *arrays).compile())
    return known[key]
