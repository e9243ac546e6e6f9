"""Keeps what a trace has shown, by the shapes and dtypes that it was made for."""

import functools
from collections.abc import Callable, Hashable

import jax

from jaxnn._core.arrays import structs
from jaxnn._core.formulas import PLAIN
from jaxnn._core.types import PyTree


def outline_key(tree: PyTree) -> tuple[PyTree, tuple[Hashable, ...], Hashable]:
    """Equal for trees that `jit` would treat alike, under the settings that change a trace."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if hasattr(leaf, "dtype") else structs(leaf) for leaf in leaves]
    settings = jax.enable_x64.value, PLAIN.value
    return structure, tuple([(array.shape, array.dtype) for array in arrays]), settings


def by_outline(function: Callable[..., PyTree], count: int = 128) -> Callable[..., PyTree]:
    """Keeps the last `count` results of `function(fixed, *trees)`, which gets their outlines."""

    @functools.lru_cache(maxsize=count)
    def kept(fixed: object, structure: PyTree, leaves: tuple[PyTree, ...], _: Hashable) -> PyTree:
        outlines = structs([jax.ShapeDtypeStruct(*leaf) for leaf in leaves])
        return function(fixed, *jax.tree.unflatten(structure, outlines))

    @functools.wraps(function)
    def call(fixed: object, *trees: PyTree) -> PyTree:
        return kept(fixed, *outline_key(trees))

    return call
