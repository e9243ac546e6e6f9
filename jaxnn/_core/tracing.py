"""Turns the user's Python code into a jaxpr, which then runs in its place.

Two traces that compute the same are equal, whichever Python functions they came from. So the jaxpr
can be the key of a compile cache, and that cache cannot go stale.
"""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs
from jaxnn._core.arrays import abstract_like, is_key, key_bits
from jaxnn._core.types import AnyArray, PyTree

# These options of an equation do not change what it computes, and are new objects in each trace.
# A derivative that is needed is already part of the jaxpr.
_IGNORED_OPTIONS = {"name", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}


class Computation:
    """A jaxpr without the arrays that it closed over. It is equal and hashed by what it does."""

    def __init__(self, closed: jaxprs.AnyJaxpr, inputs: PyTree, outputs: PyTree) -> None:
        self.jaxpr = core.ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr
        self.inputs: PyTree = jax.tree.structure(inputs)
        self.outputs = abstract_like(outputs)

    @functools.cached_property
    def _key(self) -> Hashable:
        return _structure_of(self.jaxpr), self.inputs, jax.tree.structure(self.outputs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._key == other._key


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced function. It can be called on arguments of the shapes that it was traced for."""

    computation: Computation
    constants: Sequence[AnyArray]  # The arrays that the function closed over.
    function: Callable[..., PyTree] | None = None  # It is only called under `jax.disable_jit`.

    @property
    def outputs(self) -> PyTree:
        """The shapes and dtypes of the results."""
        return self.computation.outputs

    @property
    def jaxpr(self) -> jaxprs.AnyJaxpr:
        return core.ClosedJaxpr(self.computation.jaxpr, self.constants)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if self.function is not None and is_jit_disabled():
            return self.function(*arguments)
        leaves = self.computation.inputs.flatten_up_to(arguments)
        results = jax.core.eval_jaxpr(self.computation.jaxpr, self.constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(self.outputs), results)


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Traced:
    """Runs `function` once on abstract values. Arguments may be arrays or `ShapeDtypeStruct`s."""
    try:
        closed, outputs = _make_jaxpr(function, arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        if not is_jit_disabled():
            raise
        closed, outputs = _make_jaxpr(_as_callback(function, arguments), arguments)
    return Traced(Computation(closed, arguments, outputs), closed.consts, function)


def _make_jaxpr(function: Callable[..., PyTree], arguments: PyTree) -> PyTree:
    with jax.disable_jit(False):
        # JAX keeps its trace of a function that it has seen, so it gets a new function.
        return jax.make_jaxpr(lambda *trees: function(*trees), return_shape=True)(*arguments)


def _as_callback(function: Callable[..., PyTree], arguments: PyTree) -> Callable[..., PyTree]:
    """For code that needs real values, which `jax.disable_jit` allows. A real run gives shapes."""

    def real(leaf: AnyArray) -> AnyArray:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf if is_key(leaf) else jax.numpy.asarray(leaf)
        return jax.random.key(0) if is_key(leaf) else jax.numpy.ones(leaf.shape, leaf.dtype)

    outputs = abstract_like(function(*jax.tree.map(real, arguments)))
    return functools.partial(jax.pure_callback, function, outputs)


class _Structure:
    """A nested tuple whose hash is computed once."""

    def __init__(self, parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self.parts == other.parts


# JAX reuses the jaxpr of a jitted function, so most of a new trace has been seen before.
_STRUCTURES = weakref.WeakKeyDictionary[jaxprs.AnyJaxpr, _Structure]()


def _structure_of(jaxpr: jaxprs.AnyJaxpr) -> _Structure:
    if jaxpr in _STRUCTURES:
        return _STRUCTURES[jaxpr]
    numbers: dict[object, int] = {}

    def define(variables: Sequence[Any]) -> None:
        for variable in variables:
            numbers[variable] = len(numbers)

    def read(variables: Sequence[Any]) -> Hashable:
        return tuple(
            (v.aval, _comparable(np.asarray(v.val))) if isinstance(v, core.Literal) else numbers[v]
            for v in variables
        )

    inputs, equations = [*jaxpr.constvars, *jaxpr.invars], []
    define(inputs)
    for equation in jaxpr.eqns:
        options = {k: v for k, v in equation.params.items() if k not in _IGNORED_OPTIONS}
        operands = read(equation.invars)
        equations.append((equation.primitive, operands, _comparable(options), equation.ctx))
        define(equation.outvars)
    parts = tuple(v.aval for v in inputs), tuple(equations), read(jaxpr.outvars)
    return _STRUCTURES.setdefault(jaxpr, _Structure(parts))


def _comparable(value: Any) -> Hashable:
    """An option or a constant as a key. A Python callback is equal only to itself."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _structure_of(jaxprs.open_jaxpr(value)), _comparable(getattr(value, "consts", ()))
    if isinstance(value, dict):
        return tuple((name, _comparable(item)) for name, item in value.items())
    if type(value) in (tuple, list) or hasattr(value, "_fields"):
        return tuple(map(_comparable, value))
    if hasattr(value, "__array__") and not isinstance(value, jax.core.Tracer):
        array = np.asarray(key_bits(value))
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:  # It cannot be compared, so it equals nothing.
        return object()
    return value
