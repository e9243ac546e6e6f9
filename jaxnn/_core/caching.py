"""Remembers what jaxnn has worked out about a model, for as long as that is sure to stay true.

jaxnn's own layers and losses are values, so a fact about one holds for good. The user's code may
read a global that changes between calls. A fact about it is kept in a scope, which ends when the
call of `evaluate`, `fit` or another entry point returns.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar, cast

import jax

from jaxnn._core.arrays import structs
from jaxnn._core.formulas import PLAIN
from jaxnn._core.tracing import is_jit_disabled
from jaxnn._core.types import PyTree

Function = TypeVar("Function", bound=Callable[..., Any])
Scope = dict[Callable[..., Any], Callable[..., Any]]  # Each memoized function's LRU cache.

_PERMANENT: Scope = {}
_LIKE_JIT: Scope = {}
_CURRENT = contextvars.ContextVar[Scope | None]("jaxnn_scope", default=None)


def has_user_code(values: Iterable[object]) -> bool:
    """Whether one of the values, such as a layer or a task, says that it runs the user's code."""
    return any(getattr(value, "_has_user_code", False) for value in values)


@contextlib.contextmanager
def scope(*, like_jit: bool = False) -> Iterator[None]:
    """Within this block, the user's code is looked at afresh.

    Args:
        like_jit: Reuses what earlier such blocks found. This is for functions that are called in
            a loop, and keep their trace as `jax.jit` does.
    """
    token = _CURRENT.set(_LIKE_JIT if like_jit else {})
    try:
        yield
    finally:
        _CURRENT.reset(token)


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
        arrays = [leaf if hasattr(leaf, "dtype") else structs(leaf) for leaf in leaves]
        self._leaves = tuple([(array.shape, array.dtype) for array in arrays])
        self._key = self._structure, self._leaves, jax.enable_x64.value, PLAIN.value

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shapes) and self._key == other._key

    def abstract(self) -> PyTree:
        """The pytree, with a `ShapeDtypeStruct` for each array."""
        leaves = structs([jax.ShapeDtypeStruct(*leaf) for leaf in self._leaves])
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
        # Narrowing float64 first spares the user's code a second trace, but takes time.
        return cached(Shapes(structs(trees) if has_user_code(values) else trees), *values)

    return cast(Function, call)
