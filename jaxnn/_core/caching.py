"""Remembers what jaxnn has worked out about a model, for as long as that is sure to stay true.

jaxnn's own layers and losses are values, so a fact about one holds for good. The user's code may
read a global that changes between calls. A fact about it is kept in a scope, which ends when the
call of `evaluate`, `fit` or another entry point returns.
"""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxnn._core.arrays import abstract_like
from jaxnn._core.plain_mode import PLAIN_MODE
from jaxnn._core.tracing import is_jit_disabled
from jaxnn._core.types import PyTree

Function = TypeVar("Function", bound=Callable[..., Any])
Scope = dict[Callable[..., Any], Callable[..., Any]]  # Each memoized function's LRU cache.

_IN_32_BITS = {np.dtype(f"{kind}8"): np.dtype(f"{kind}4") for kind in "fiu"}
_PERMANENT: Scope = {}
_LIKE_JIT: Scope = {}
_CURRENT = contextvars.ContextVar[Scope | None]("jaxnn_scope", default=None)


def has_user_code(values: Iterable[object]) -> bool:
    """Whether one of the values, such as a layer or a task, says that it runs the user's code."""
    for value in values:  # noqa: SIM110 (Every call passes here, and `any` takes twice as long.)
        if getattr(value, "_has_user_code", False):
            return True
    return False


class scope:
    """Within `with scope():`, the user's code is looked at afresh.

    Args:
        like_jit: Reuses what earlier such blocks found. This is for functions that are called in
            a loop, and keep their trace as `jax.jit` does.
    """

    def __init__(self, *, like_jit: bool = False) -> None:
        self._caches = _LIKE_JIT if like_jit else {}

    def __enter__(self) -> None:
        self._token = _CURRENT.set(self._caches)

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)


def clear() -> None:
    _PERMANENT.clear()
    _LIKE_JIT.clear()


def memoize(function: Function, size: int = 1024) -> Function:
    """An LRU cache by positional arguments. Results for the user's code end with the scope."""

    @functools.wraps(function)
    def call(*arguments: Hashable) -> Any:
        caches = _CURRENT.get() if has_user_code(arguments) else _PERMANENT
        if caches is None:
            with scope():
                return call(*arguments)
        if function not in caches:
            caches[function] = functools.lru_cache(size)(function)
        return caches[function](*arguments)

    return cast(Function, call)


class Shapes:
    """The shapes and dtypes of a pytree, as a cache key. It keeps none of the arrays alive."""

    def __init__(self, tree: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(tree)
        arrays = [leaf if hasattr(leaf, "dtype") else abstract_like(leaf) for leaf in leaves]
        has_64_bits = jax.enable_x64.value
        in_jit = {} if has_64_bits else _IN_32_BITS
        self._leaves = tuple([(a.shape, in_jit.get(dtype := a.dtype, dtype)) for a in arrays])
        self._key = self._structure, self._leaves, has_64_bits, PLAIN_MODE.value

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shapes) and self._key == other._key

    def abstract(self) -> PyTree:
        """The pytree, with a `ShapeDtypeStruct` for each array."""
        leaves = abstract_like([jax.ShapeDtypeStruct(*leaf) for leaf in self._leaves])
        return jax.tree.unflatten(self._structure, leaves)


def memoize_by_shape(function: Function) -> Function:
    """`memoize` for `function(*values, **trees)`. It gets the keyword pytrees as abstract ones."""

    def with_abstract_trees(shapes: Shapes, *values: Hashable) -> Any:
        return function(*values, **shapes.abstract())

    cached = memoize(with_abstract_trees, size=128)

    @functools.wraps(function, updated=())
    def call(*values: Hashable, **trees: PyTree) -> Any:
        if is_jit_disabled():  # The user's code may then need real values.
            return function(*values, **trees)
        return cached(Shapes(trees), *values)

    return cast(Function, call)
