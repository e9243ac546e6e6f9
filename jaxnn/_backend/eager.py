"""Runs a layer's function under `jax.jit` when it is called outside of any transformation.

Its checks of shapes and options then run once per shape, and its formula is one dispatch.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
_FLOAT_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.float16, jnp.bfloat16)))
_SCALAR_TYPES = frozenset((bool, int, float, str, type(None)))


def jit_eager_calls(num_arrays: int, *, unless: str = "") -> Callable[[Function], Function]:
    """Decorates a function whose first `num_arrays` arguments are pytrees of arrays.

    The call is compiled if those hold only floats, and the other arguments are plain options. Other
    inputs, such as integers or the lengths of a `Padded`, have checks that must see their values.

    Args:
        num_arrays: The number of leading arguments that hold arrays.
        unless: An option that may differ in every call. Each value would compile again, so a call
            that passes this option is not compiled.
    """

    def decorate(function: Function) -> Function:
        options = list(inspect.signature(function).parameters)[num_arrays:]
        jitted = jax.jit(function, static_argnames=options)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            is_compiled = (
                len(arguments) >= num_arrays
                and unless not in keywords
                and all(map(_is_float_array, jax.tree_util.tree_leaves(arguments[:num_arrays])))
                and _is_plain((*arguments[num_arrays:], *keywords.values()))
            )
            return (jitted if is_compiled else function)(*arguments, **keywords)

        return cast(Function, call)

    return decorate


def _is_float_array(leaf: Any) -> bool:
    is_jax_array = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return (is_jax_array or type(leaf) is np.ndarray) and leaf.dtype in _FLOAT_DTYPES


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _SCALAR_TYPES
