"""Analyses jaxprs, to learn what a function computes without running it.

A jaxpr is JAX's record of a traced function: a list of equations, each of which applies one
primitive to earlier variables. For example, `lambda x, y: (jnp.sin(x) * 2, y + 1)` becomes

    a = sin x
    b = mul a 2
    c = add y 1

with the outputs `b` and `c`. Most analyses here attach a string, called a mark, to some inputs, and
follow the marks through the equations with `propagate`. A mark on `x` reaches `b` but not `c`, so
only the first output depends on `x`:

>>> jaxpr = jax.make_jaxpr(lambda x, y: (jnp.sin(x) * 2, y + 1))(1.0, 1.0)
>>> depends_on(jaxpr, [0])
[True, False]

The equation for a `jit`, `cond` or `scan` holds further jaxprs in its params, called sub-jaxprs.
The module also counts a jaxpr's floating-point operations, and hashes a jaxpr.
"""

import hashlib
import math
import secrets
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from jaxnn._core.arrays import is_inexact, is_key, key_bits
from jaxnn._core.checks import is_function
from jaxnn._core.types import AnyArray, Array

# These three are `Any`, because JAX's classes for them change between versions.
AnyJaxpr: TypeAlias = Any  # A `Jaxpr`, or a `ClosedJaxpr`, which also holds the constants.
Equation: TypeAlias = Any  # A `JaxprEqn`.
Variable: TypeAlias = Any  # An input or output of an equation: a `Var` or a `Literal`.
# A label that an analysis attaches to a variable. None means that the variable is unmarked.
Mark: TypeAlias = str | None
# `rule(primitive_name, input_marks, equation)` returns the mark for the equation's outputs.
Rule: TypeAlias = Callable[[str, list[Mark], Equation], Mark]

# Primitives with these prefixes hold a sub-jaxpr, but do not simply call it on their own inputs.
_NON_CALL_PREFIXES = ("while", "reduce", "scatter", "select_and")
# Primitives that only move, copy or convert values, and do no arithmetic.
DATA_MOVEMENT_PRIMITIVES = frozenset(
    [
        *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice", "rev"),
        *("convert_element_type", "copy", "stop_gradient", "name", "sharding_constraint"),
    ]
)


# Reading and evaluating equations.


def open_jaxpr(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """Returns the `Jaxpr` inside a `ClosedJaxpr`. A `Jaxpr` is returned unchanged."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def sub_jaxprs(equation: Equation) -> list[AnyJaxpr]:
    """Returns the jaxprs in an equation's params, such as a loop's body, with their constants."""
    found = []
    for param in equation.params.values():
        items = param if isinstance(param, tuple | list) else [param]
        found += [item for item in items if isinstance(item, core.Jaxpr | core.ClosedJaxpr)]
    return found


def read_operands(
    values: Mapping[Variable, AnyArray], operands: Sequence[Variable]
) -> list[AnyArray]:
    """Looks up each operand in `values`, except for literals, which hold their own value."""
    return [v.val if isinstance(v, core.Literal) else values[v] for v in operands]


def eval_equation(equation: Equation, operands: Sequence[AnyArray]) -> Sequence[AnyArray]:
    """Applies an equation's primitive to the arrays `operands`, and returns all its outputs."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def trace_custom_derivative(equation: Equation) -> AnyJaxpr | None:
    """Traces the derivative rule of a `custom_jvp` or `custom_vjp` equation.

    Returns:
        A jaxpr that takes the equation's inputs, followed by one tangent per float input (for
        `custom_jvp`) or one cotangent per float output (for `custom_vjp`). Returns None for any
        other equation.
    """
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    inputs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    num_consts = equation.params.get("num_consts", 0)
    differentiable = [i for i, array in enumerate(inputs) if i >= num_consts and is_inexact(array)]
    is_jvp = equation.primitive.name == "custom_jvp_call"

    def derivative(inputs: list[Array], tangents: list[Array]) -> Sequence[Array]:
        def function(*primals: Array) -> list[Array]:
            operands = list(inputs)
            for i, primal in zip(differentiable, primals, strict=True):
                operands[i] = primal
            return list(filter(is_inexact, eval_equation(equation, operands)))

        primals = [inputs[i] for i in differentiable]
        if is_jvp:
            return jax.jvp(function, primals, tangents)[1]
        return jax.vjp(function, *primals)[1](tangents)

    outputs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.outvars]
    tangents = [inputs[i] for i in differentiable] if is_jvp else list(filter(is_inexact, outputs))
    return jax.make_jaxpr(derivative)(inputs, tangents)


def is_call(equation: Equation) -> bool:
    """Returns whether an equation only runs a sub-jaxpr once, as `jit` and `cond` do."""
    has_sub_jaxpr = any(True for _ in core.jaxprs_in_params(equation.params))
    return has_sub_jaxpr and not equation.primitive.name.startswith((*_NON_CALL_PREFIXES, "scan"))


def walk_equations(jaxpr: AnyJaxpr, repeats: int = 1) -> Iterator[tuple[Equation, int]]:
    """Yields every equation at any depth, with the number of times that enclosing scans run it.

    A call such as `jit` is not yielded itself, but the equations inside it are.
    """
    for equation in open_jaxpr(jaxpr).eqns:
        if not is_call(equation):
            yield equation, repeats
        for body in core.jaxprs_in_params(equation.params):
            yield from walk_equations(body, repeats * equation.params.get("length", 1))


def num_carry(scan: Equation) -> int:
    """Returns how many outputs of a `scan` are its carry. They precede the stacked outputs."""
    # A stacked output has one more axis outside the loop body than inside.
    pairs = zip(scan.outvars, open_jaxpr(scan.params["jaxpr"]).outvars, strict=True)
    return sum(outer.aval.shape == inner.aval.shape for outer, inner in pairs)


# Following marks from inputs to outputs.


def propagate(jaxpr: AnyJaxpr, marks: Sequence[Mark], rule: Rule) -> list[Mark]:
    """Returns the mark of each output of a jaxpr, given the `marks` of its inputs.

    `rule(primitive_name, input_marks, equation)` decides the mark of each equation's outputs. For
    calls, branches and scans, the marks follow the equations of the sub-jaxprs instead.
    """
    jaxpr = open_jaxpr(jaxpr)
    mark_by_variable = dict(zip(jaxpr.invars, marks, strict=True))

    def get_marks(variables: Sequence[Variable]) -> list[Mark]:
        return [None if isinstance(v, core.Literal) else mark_by_variable.get(v) for v in variables]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, get_marks(equation.invars)
        may_call = not name.startswith(_NON_CALL_PREFIXES)
        bodies = list(core.jaxprs_in_params(equation.params)) if may_call else []
        if name == "scan":
            outputs = _propagate_through_scan(equation, inputs, rule)
        elif bodies and all(_has_matching_signature(body, equation) for body in bodies):
            # A body takes the last inputs: the first input of a `cond` only selects the branch.
            by_body = [propagate(b, inputs[len(inputs) - len(b.invars) :], rule) for b in bodies]
            outputs = [first_mark(candidates) for candidates in zip(*by_body, strict=True)]
        else:
            outputs = [rule(name, inputs, equation)] * len(equation.outvars)
        mark_by_variable.update(zip(equation.outvars, outputs, strict=True))
    return get_marks(jaxpr.outvars)


def _has_matching_signature(body: AnyJaxpr, equation: Equation) -> bool:
    """Returns whether `body` can take the equation's inputs and produce all of its outputs."""
    return len(body.invars) <= len(equation.invars) and len(body.outvars) == len(equation.outvars)


def _propagate_through_scan(scan: Equation, marks: list[Mark], rule: Rule) -> list[Mark]:
    """Feeds the marks of the carry back into the loop body until no mark changes."""
    body, carry_count = scan.params["jaxpr"], num_carry(scan)
    # The inputs are the constants, the carry, and then the scanned arrays, which lose an axis.
    pairs = zip(scan.invars, open_jaxpr(body).invars, strict=True)
    carry_start = sum(outer.aval.shape == inner.aval.shape for outer, inner in pairs) - carry_count
    while True:
        outputs, previous = propagate(body, marks, rule), list(marks)
        for i in range(carry_count):
            marks[carry_start + i] = marks[carry_start + i] or outputs[i]
        if marks == previous:
            return outputs


def first_mark(marks: Sequence[Mark]) -> Mark:
    """Returns the first mark that is not None, or None if there is no such mark."""
    return next(filter(None, marks), None)


def depends_on(jaxpr: AnyJaxpr, inputs: Collection[int]) -> list[bool]:
    """Returns, for each output, whether it depends on any input whose index is in `inputs`."""

    def rule(name: str, marks: list[Mark], equation: Equation) -> Mark:
        return first_mark(marks)

    marks = ["reached" if i in inputs else None for i in range(len(open_jaxpr(jaxpr).invars))]
    return [mark is not None for mark in propagate(jaxpr, marks, rule)]


def uses_randomness(jaxpr: AnyJaxpr) -> bool:
    """Returns whether any output depends on random numbers generated from a key argument."""

    def rule(name: str, marks: list[Mark], equation: Equation) -> Mark:
        only_derives_keys = name in DATA_MOVEMENT_PRIMITIVES or name in (
            "random_fold_in",
            "random_split",
            "iota",
        )
        if "random" in marks or ("key" in marks and not only_derives_keys):
            return "random"
        return first_mark(marks)

    marks = ["key" if is_key(v.aval) else None for v in open_jaxpr(jaxpr).invars]
    return "random" in propagate(jaxpr, marks, rule)


# Counting operations.


def contraction_size(equation: Equation) -> int:
    """Returns the multiplications per output element of a matmul or convolution, otherwise 0."""
    params, shapes = equation.params, [getattr(v.aval, "shape", ()) for v in equation.invars]
    if equation.primitive.name == "dot_general":
        (contracted_axes, _), _ = params["dimension_numbers"]
        return math.prod(shapes[0][axis] for axis in contracted_axes)
    if equation.primitive.name == "conv_general_dilated":
        kernel_shape, out_channel_axis = shapes[1], params["dimension_numbers"][1][0]
        weights_per_output = math.prod(kernel_shape) // kernel_shape[out_channel_axis]
        # Dilating the input inserts zeros, and multiplications by those zeros are not counted.
        return max(1, weights_per_output // math.prod(params["lhs_dilation"]))
    return 0


def flops(equation: Equation) -> int:
    """Returns the floating-point operations of a matmul or convolution, otherwise 0."""
    size = contraction_size(equation)
    return int(2 * size * equation.outvars[0].aval.size) if size else 0


# Hashing and comparing. Checkpoints store these hashes, so `_describe`'s results must not change.


def digest(jaxpr: AnyJaxpr) -> str:
    """Returns a hash of a jaxpr and its constants, which is the same in every process."""
    return _sha256(_describe(jaxpr))


def have_same_params(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Returns whether two dicts of equation params are equal, ignoring names and callables."""
    return _describe(dict(a)) == _describe(dict(b))


def _sha256(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


# JAX reuses the jaxpr of a jitted function, so most sub-jaxprs of a new trace hit this cache.
_DIGEST_CACHE = weakref.WeakKeyDictionary[AnyJaxpr, str]()


def _describe_jaxpr(jaxpr: AnyJaxpr) -> object:
    """Describes a jaxpr as nested lists, with its variables numbered in order of appearance."""
    numbers = dict[object, int]()

    def describe_variables(variables: Sequence[Variable]) -> list[object]:
        return [
            _describe(v.val)
            if isinstance(v, core.Literal)
            else (numbers.setdefault(v, len(numbers)), v.aval.shape, str(v.aval.dtype))
            for v in variables
        ]

    inputs = describe_variables([*jaxpr.constvars, *jaxpr.invars])
    body = [
        (
            equation.primitive.name,
            describe_variables(equation.invars),
            _describe(equation.params),
            describe_variables(equation.outvars),
        )
        for equation in jaxpr.eqns
    ]
    return inputs, body, describe_variables(jaxpr.outvars)


def _describe(value: Any) -> object:
    """Converts a jaxpr, a constant or a param to data whose `repr` has no memory addresses."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr = open_jaxpr(value)
        if jaxpr not in _DIGEST_CACHE:
            _DIGEST_CACHE[jaxpr] = _sha256(_describe_jaxpr(jaxpr))
        return _describe(getattr(value, "consts", ())), _DIGEST_CACHE[jaxpr]
    if isinstance(value, jax.core.Tracer):
        return secrets.token_hex()  # A closed-over tracer has unknown values, so it equals nothing.
    if isinstance(value, dict):
        return [(key, _describe(value[key])) for key in sorted(value) if key != "name"]
    if isinstance(value, tuple | list):
        return list(map(_describe, value))
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        array = np.asarray(key_bits(value))
        return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    text = repr(value)
    return None if is_function(value) or " at 0x" in text else text
