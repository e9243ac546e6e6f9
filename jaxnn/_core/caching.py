"""Memoizes analyses of a model, such as its jaxprs, for only as long as they stay valid.

jaxnn's own layers and losses are immutable, so results about them are cached permanently. The
user's code may read a global variable that changes between calls. Results about user code are
therefore cached in a `scope`, which ends when `evaluate`, `fit` or another public function returns.
"""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxnn._core.arrays import abstract_like
from jaxnn._core.padded import has_padding
from jaxnn._core.plain_mode import PLAIN_MODE
from jaxnn._core.tracing import is_jit_disabled
from jaxnn._core.types import PyTree

Function = TypeVar("Function", bound=Callable[..., Any])
# Maps each memoized function to its `functools.lru_cache` wrapper.
Caches = dict[Callable[..., Any], Callable[..., Any]]

_DTYPE_64_TO_32 = {np.dtype(f"{kind}8"): np.dtype(f"{kind}4") for kind in "fiu"}
_PERMANENT_CACHES: Caches = {}
_LIKE_JIT_CACHES: Caches = {}  # Shared by every `scope(like_jit=True)`.
_SCOPE_CACHES = contextvars.ContextVar[Caches | None]("jaxnn_scope", default=None)


def has_user_code(values: Iterable[object]) -> bool:
    """Returns whether any value, such as a layer, declares that it runs code of the user's."""
    for value in values:  # noqa: SIM110 (Every memoized call runs this, and `any` is twice as slow.)
        if getattr(value, "_has_user_code", False):
            return True
    return False


class scope:
    """A context manager that starts empty caches for user code, and drops them on exit.

    Args:
        like_jit: If True, the scope instead uses lasting caches, which all such scopes share.
            This is for functions that users call in a loop, such as `train_step`. Like `jax.jit`,
            they reuse their trace and do not notice a changed global variable.
    """

    def __init__(self, *, like_jit: bool = False) -> None:
        self._caches = _LIKE_JIT_CACHES if like_jit else {}

    def __enter__(self) -> None:
        self._token = _SCOPE_CACHES.set(self._caches)

    def __exit__(self, *_: object) -> None:
        _SCOPE_CACHES.reset(self._token)


def clear() -> None:
    """Empties the caches that outlive a scope."""
    _PERMANENT_CACHES.clear()
    _LIKE_JIT_CACHES.clear()


def memoize(function: Function, size: int = 1024) -> Function:
    """Wraps a function of hashable positional arguments in an LRU cache of `size` results.

    If an argument contains user code, the result is kept only until the current `scope` ends.
    """

    @functools.wraps(function)
    def call(*arguments: Hashable) -> Any:
        caches = _SCOPE_CACHES.get() if has_user_code(arguments) else _PERMANENT_CACHES
        if caches is None:  # No scope is open, so open one for this call alone.
            with scope():
                return call(*arguments)
        if function not in caches:
            caches[function] = functools.lru_cache(size)(function)
        return caches[function](*arguments)

    return cast(Function, call)


class Shapes:
    """A cache key made of a pytree's structure, shapes and dtypes. It holds none of the arrays.

    The key includes two settings that change a trace: `jax.enable_x64`, and `jaxnn.plain`, which
    turns off jaxnn's optimizations.
    """

    def __init__(self, tree: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        arrays = [leaf if hasattr(leaf, "dtype") else abstract_like(leaf) for leaf in leaves]
        has_64_bits = jax.enable_x64.value
        jit_dtypes = {} if has_64_bits else _DTYPE_64_TO_32  # `jit` would narrow these dtypes.
        self._leaves = tuple([(a.shape, jit_dtypes.get(dtype := a.dtype, dtype)) for a in arrays])
        self._key = self._structure, self._leaves, has_64_bits, PLAIN_MODE.value

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shapes) and self._key == other._key

    def abstract(self) -> PyTree:
        """Rebuilds the pytree with a `ShapeDtypeStruct` in place of each array."""
        leaves = abstract_like([jax.ShapeDtypeStruct(*leaf) for leaf in self._leaves])
        return jax.tree.unflatten(self._structure, leaves)


def _describe_placed(tree: PyTree) -> Hashable | None:
    """Returns the shapes, dtypes and devices of `tree`, or None unless it has only real arrays."""
    leaves, structure = jax.tree_util.default_registry.flatten(tree)
    key = [structure, jax.enable_x64.value, PLAIN_MODE.value, jax.default_device.value]
    for leaf in leaves:
        kind: type = type(leaf)
        if _is_device_array(kind):  # One that is not committed follows the other arrays.
            key += leaf.aval, leaf.committed and leaf.sharding
        elif isinstance(leaf, np.ndarray):
            key += leaf.shape, leaf.dtype
        else:
            return None
    return tuple(key)


@functools.cache
def _is_device_array(kind: type) -> bool:
    return hasattr(kind, "committed") and not issubclass(kind, jax.core.Tracer)


def memoize_by_placement(function: Function) -> Function:
    """Memoizes `function(arrays, *values)` by the shapes, dtypes and devices of a pytree `arrays`.

    This is how a function that users call in a loop checks, plans and compiles once per shape.
    `function` gets the real arrays, but its result must neither hold them nor depend on their
    contents. Nothing is cached for tracers, or for a `Padded`, whose lengths may shape a plan.
    Keyword arguments are no part of the key, so their shapes must follow from the other arguments.
    """
    get_slot: Callable[..., list[Any]] = memoize(lambda *_: [], size=64)

    @functools.wraps(function)
    def call(arrays: PyTree, *values: Hashable, **implied: PyTree) -> Any:
        key = None if is_jit_disabled() else _describe_placed(arrays)
        slot = [] if key is None else get_slot(key, *values)
        if slot:
            return slot[0]
        result = function(arrays, *values, **implied)
        if not has_padding(arrays):
            slot.append(result)
        return result

    return cast(Function, call)


def memoize_by_shape(function: Function) -> Function:
    """Memoizes a function that needs only the shapes and dtypes of its keyword arguments.

    Positional arguments must be hashable, as for `memoize`. Keyword arguments are pytrees of
    arrays, and `function` receives them with a `ShapeDtypeStruct` in place of each array.
    """

    def call_with_abstract_trees(shapes: Shapes, *values: Hashable) -> Any:
        return function(*values, **shapes.abstract())

    cached = memoize(call_with_abstract_trees, size=128)

    @functools.wraps(function, updated=())
    def call(*values: Hashable, **trees: PyTree) -> Any:
        if is_jit_disabled():  # User code may then need concrete values.
            return function(*values, **trees)
        return cached(Shapes(trees), *values)

    return cast(Function, call)
