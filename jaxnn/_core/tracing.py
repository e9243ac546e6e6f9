"""Traces the user's Python function to a jaxpr, which jaxnn then runs instead of the function.

`jax.jit` caches by the identity of a function, so it recompiles for each new lambda, and it misses
a changed global variable. Here two traces are equal if they have the same equations, whichever
Python functions they came from. A compile cache that is keyed by the trace cannot go stale.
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

# These params of an equation are new objects in each trace, and do not change its outputs. Ignoring
# the derivative rules is safe, since any derivative that is needed is already part of the jaxpr.
_IGNORED_PARAMS = {"name", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"}


class Computation:
    """A hashable jaxpr, without the arrays that it closed over, for use as a cache key.

    Attributes:
        jaxpr: The equations.
        inputs: The tree structure of the arguments.
        outputs: The results, as a pytree of `ShapeDtypeStruct`s.
    """

    def __init__(self, closed: jaxprs.AnyJaxpr, inputs: PyTree, outputs: PyTree) -> None:
        # None replaces each constant, so that the cache key does not keep the arrays alive.
        self.jaxpr = core.ClosedJaxpr(closed.jaxpr, [None] * len(closed.consts)).jaxpr
        self.inputs: PyTree = jax.tree.structure(inputs)
        self.outputs = abstract_like(outputs)

    @functools.cached_property
    def _key(self) -> Hashable:
        return _get_jaxpr_key(self.jaxpr), self.inputs, jax.tree.structure(self.outputs)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Computation) and self._key == other._key


@dataclasses.dataclass(frozen=True, eq=False)
class Traced:
    """A traced function, which can be called on arguments of the shapes that it was traced for.

    Attributes:
        computation: The jaxpr.
        constants: The arrays that the function closed over.
        function: The original Python function, which is only called under `jax.disable_jit`.
    """

    computation: Computation
    constants: Sequence[AnyArray]
    function: Callable[..., PyTree] | None = None

    @property
    def outputs(self) -> PyTree:
        """The shapes and dtypes of the results."""
        return self.computation.outputs

    @property
    def jaxpr(self) -> jaxprs.AnyJaxpr:
        """The jaxpr together with its constants, as a `ClosedJaxpr`."""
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
    """Traces `function` for `arguments`, which are pytrees of arrays or `ShapeDtypeStruct`s."""
    try:
        closed, outputs = _make_jaxpr(function, arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        if not is_jit_disabled():
            raise
        closed, outputs = _make_jaxpr(_wrap_in_callback(function, arguments), arguments)
    return Traced(Computation(closed, arguments, outputs), closed.consts, function)


def _make_jaxpr(function: Callable[..., PyTree], arguments: PyTree) -> PyTree:
    with jax.disable_jit(False):
        # JAX would reuse its old trace of `function`. A new lambda forces a new trace.
        return jax.make_jaxpr(lambda *trees: function(*trees), return_shape=True)(*arguments)


def _wrap_in_callback(function: Callable[..., PyTree], arguments: PyTree) -> Callable[..., PyTree]:
    """Wraps a function that cannot be traced in a `jax.pure_callback`, which can.

    Under `jax.disable_jit`, user code may need concrete values, as `if x > 0:` does. The function
    is run once on concrete arrays to find the shapes of its outputs.
    """

    def make_concrete(leaf: AnyArray) -> AnyArray:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf if is_key(leaf) else jax.numpy.asarray(leaf)
        return jax.random.key(0) if is_key(leaf) else jax.numpy.ones(leaf.shape, leaf.dtype)

    outputs = abstract_like(function(*jax.tree.map(make_concrete, arguments)))
    return functools.partial(jax.pure_callback, function, outputs)


class _JaxprKey:
    """A nested tuple that describes a jaxpr. Its hash is computed only once."""

    def __init__(self, description: Hashable) -> None:
        self.description, self.hash = description, hash(description)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _JaxprKey) and self.description == other.description


# JAX reuses the jaxpr of a jitted function, so most inner jaxprs of a new trace hit this cache.
_KEY_CACHE = weakref.WeakKeyDictionary[jaxprs.AnyJaxpr, _JaxprKey]()


def _get_jaxpr_key(jaxpr: jaxprs.AnyJaxpr) -> _JaxprKey:
    """Returns a key that is equal for jaxprs that differ only in their variable objects."""
    if jaxpr in _KEY_CACHE:
        return _KEY_CACHE[jaxpr]
    numbers: dict[object, int] = {}  # Each variable is described by its order of definition.

    def assign_numbers(variables: Sequence[jaxprs.Variable]) -> None:
        for variable in variables:
            numbers[variable] = len(numbers)

    def describe(variables: Sequence[jaxprs.Variable]) -> Hashable:
        return tuple(
            (v.aval, _to_hashable(np.asarray(v.val))) if isinstance(v, core.Literal) else numbers[v]
            for v in variables
        )

    inputs, equations = [*jaxpr.constvars, *jaxpr.invars], []
    assign_numbers(inputs)
    for equation in jaxpr.eqns:
        params = {k: v for k, v in equation.params.items() if k not in _IGNORED_PARAMS}
        operands = describe(equation.invars)
        equations.append((equation.primitive, operands, _to_hashable(params), equation.ctx))
        assign_numbers(equation.outvars)
    description = tuple(v.aval for v in inputs), tuple(equations), describe(jaxpr.outvars)
    return _KEY_CACHE.setdefault(jaxpr, _JaxprKey(description))


def _to_hashable(value: Any) -> Hashable:
    """Converts an equation's param or a constant to a key. Python callbacks compare by identity."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _get_jaxpr_key(jaxprs.open_jaxpr(value)), _to_hashable(getattr(value, "consts", ()))
    if isinstance(value, dict):
        return tuple((name, _to_hashable(item)) for name, item in value.items())
    if type(value) in (tuple, list) or hasattr(value, "_fields"):  # A named tuple has `_fields`.
        return tuple(map(_to_hashable, value))
    if hasattr(value, "__array__") and not isinstance(value, jax.core.Tracer):
        array = np.asarray(key_bits(value))
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:  # The value cannot be compared, so its key must equal no other key.
        return object()
    return value
