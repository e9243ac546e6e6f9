"""Reads traced programs, to learn what a user's function does without looking at any value."""

import hashlib
import math
import secrets
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from jaxnn._core.arrays import is_float, key_bits
from jaxnn._core.types import AnyArray

AnyJaxpr: TypeAlias = Any  # A jaxpr, with or without its constants.
Equation: TypeAlias = Any
Mark: TypeAlias = str | None
Rule: TypeAlias = Callable[[str, list[Mark], Equation], Mark]
# These hold a program too, but do not call it on their own arguments.
_NO_CALLS = ("while", "reduce", "scatter", "select_and")
# These only move or convert values.
MOVES = frozenset(
    [
        *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice", "rev"),
        *("convert_element_type", "copy", "stop_gradient", "name", "sharding_constraint"),
    ]
)


def open_jaxpr(program: AnyJaxpr) -> AnyJaxpr:
    return getattr(program, "jaxpr", program)


def sub_jaxprs(equation: Equation) -> list[AnyJaxpr]:
    """The programs that an equation holds, such as a loop's body, each with its constants."""
    options = (o if isinstance(o, tuple | list) else [o] for o in equation.params.values())
    return [p for each in options for p in each if isinstance(p, core.Jaxpr | core.ClosedJaxpr)]


def read_operands(known: Mapping[Any, AnyArray], operands: Sequence[Any]) -> list[AnyArray]:
    """The values of an equation's variables and literals."""
    return [v.val if isinstance(v, core.Literal) else known[v] for v in operands]


def eval_equation(equation: Equation, operands: Sequence[AnyArray]) -> Sequence[AnyArray]:
    """Computes an equation's results."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def derivative_rule(equation: Equation) -> AnyJaxpr | None:
    """The trace of the rule of a `custom_jvp` or `custom_vjp`. None: the equation has none.

    Its arguments are the equation's operands, and then a tangent for each float among them, or
    for a `custom_vjp` a cotangent for each float result.
    """
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    operands = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    first = equation.params.get("num_consts", 0)
    moving = [i for i, operand in enumerate(operands) if i >= first and is_float(operand)]
    is_forward = equation.primitive.name == "custom_jvp_call"

    def rule(operands: list[AnyArray], changes: list[AnyArray]) -> Sequence[AnyArray]:
        def function(*moved: AnyArray) -> list[AnyArray]:
            given = dict(enumerate(operands)) | dict(zip(moving, moved, strict=True))
            return list(filter(is_float, eval_equation(equation, list(given.values()))))

        at = [operands[i] for i in moving]
        if is_forward:
            return jax.jvp(function, at, changes)[1]
        return jax.vjp(function, *at)[1](changes)

    results = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.outvars]
    changes = [operands[i] for i in moving] if is_forward else list(filter(is_float, results))
    return jax.make_jaxpr(rule)(operands, changes)


def is_call(equation: Equation) -> bool:
    """Whether it only runs an inner jaxpr once, as `jit` and `cond` do."""
    has_inner = any(True for _ in core.jaxprs_in_params(equation.params))
    return has_inner and not equation.primitive.name.startswith((*_NO_CALLS, "scan"))


def equations(program: AnyJaxpr, times: int = 1) -> Iterator[tuple[Equation, int]]:
    """Every equation at any depth, and how often it runs."""
    for equation in open_jaxpr(program).eqns:
        if not is_call(equation):
            yield equation, times
        for body in core.jaxprs_in_params(equation.params):
            yield from equations(body, times * equation.params.get("length", 1))


def propagate(program: AnyJaxpr, marks: Sequence[Mark], rule: Rule) -> list[Mark]:
    """Carries marks from a program's inputs to its outputs, through inner programs too.

    `rule(primitive, marks of its inputs, equation)` gives the mark of an equation's results.
    """
    program = open_jaxpr(program)
    known = dict(zip(program.invars, marks, strict=True))

    def marks_of(variables: Sequence[AnyArray]) -> list[Mark]:
        return [None if isinstance(v, core.Literal) else known.get(v) for v in variables]

    for equation in program.eqns:
        name, inputs = equation.primitive.name, marks_of(equation.invars)
        inner = [] if name.startswith(_NO_CALLS) else list(core.jaxprs_in_params(equation.params))
        fits = (
            len(p.invars) <= len(inputs) and len(p.outvars) == len(equation.outvars) for p in inner
        )
        if name == "scan":
            outputs = _flow_through_scan(equation, inputs, rule)
        elif inner and all(fits):
            results = (propagate(p, inputs[len(inputs) - len(p.invars) :], rule) for p in inner)
            outputs = [first_mark(branches) for branches in zip(*results, strict=True)]
        else:
            outputs = [rule(name, inputs, equation)] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return marks_of(program.outvars)


def num_carry(scan: Equation) -> int:
    """How many of a loop's results are carried. They come first, and the others are stacked."""
    pairs = zip(scan.outvars, open_jaxpr(scan.params["jaxpr"]).outvars, strict=True)
    return sum(outer.aval.shape == inner.aval.shape for outer, inner in pairs)


def _flow_through_scan(scan: Equation, marks: list[Mark], rule: Rule) -> list[Mark]:
    body, carried = scan.params["jaxpr"], num_carry(scan)
    pairs = zip(scan.invars, open_jaxpr(body).invars, strict=True)
    start = sum(outer.aval.shape == inner.aval.shape for outer, inner in pairs) - carried
    while True:  # What one turn carries out, the next takes in.
        outputs, before = propagate(body, marks, rule), list(marks)
        for i in range(carried):
            marks[start + i] = marks[start + i] or outputs[i]
        if marks == before:
            return outputs


def first_mark(marks: Sequence[Mark]) -> Mark:
    return next(filter(None, marks), None)


def depends_on(program: AnyJaxpr, inputs: Collection[int]) -> list[bool]:
    """For each result of a program, whether the inputs at these positions reach it."""
    marks = ["reached" if i in inputs else None for i in range(len(open_jaxpr(program).invars))]
    return [
        mark is not None
        for mark in propagate(program, marks, lambda _, marks, __: first_mark(marks))
    ]


def uses_randomness(program: AnyJaxpr) -> bool:
    """Whether a program draws random numbers from one of its arguments."""

    def rule(name: str, marks: list[Mark], _: Equation) -> Mark:
        derives = name in MOVES or name in ("random_fold_in", "random_split", "iota")
        return (
            "drawn" if "drawn" in marks or ("key" in marks and not derives) else first_mark(marks)
        )

    is_key = (
        jax.dtypes.issubdtype(v.aval.dtype, jax.dtypes.prng_key) for v in open_jaxpr(program).invars
    )
    return "drawn" in propagate(program, ["key" if key else None for key in is_key], rule)


def digest(program: AnyJaxpr) -> str:
    """A hash of what a program computes, constants included, that holds across processes."""
    return _hashed(_plain(program))


def same_options(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    return _plain(dict(a)) == _plain(dict(b))


def _hashed(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


# JAX reuses the program of a jitted function, so a new trace mostly holds ones that are known.
_DIGESTS = weakref.WeakKeyDictionary[AnyJaxpr, str]()


def _described(program: AnyJaxpr) -> object:
    numbers = dict[object, int]()

    def named(variables: Sequence[AnyArray]) -> list[object]:
        return [
            _plain(v.val)
            if isinstance(v, core.Literal)
            else (numbers.setdefault(v, len(numbers)), v.aval.shape, str(v.aval.dtype))
            for v in variables
        ]

    arguments = named([*program.constvars, *program.invars])
    body = [
        (e.primitive.name, named(e.invars), _plain(e.params), named(e.outvars))
        for e in program.eqns
    ]
    return arguments, body, named(program.outvars)


def _plain(value: Any) -> object:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        if (program := open_jaxpr(value)) not in _DIGESTS:
            _DIGESTS[program] = _hashed(_described(program))
        return _plain(getattr(value, "consts", ())), _DIGESTS[program]
    if isinstance(value, jax.core.Tracer):  # It is closed over, so its values cannot be compared.
        return secrets.token_hex()
    if isinstance(value, dict):
        return [(key, _plain(value[key])) for key in sorted(value) if key != "name"]
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        array = np.asarray(key_bits(value))
        return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    text = repr(value)
    return None if callable(value) or " at 0x" in text else text


def contraction_size(equation: Equation) -> int:
    """How many products go into each element of the result. 0: it is no matmul or convolution."""
    options, shapes = equation.params, [getattr(v.aval, "shape", ()) for v in equation.invars]
    if equation.primitive.name == "dot_general":
        return math.prod(shapes[0][axis] for axis in options["dimension_numbers"][0][0])
    if equation.primitive.name == "conv_general_dilated":
        taps = math.prod(shapes[1]) // shapes[1][options["dimension_numbers"][1][0]]
        return max(1, taps // math.prod(options["lhs_dilation"]))  # The others meet zeros.
    return 0


def flops(equation: Equation) -> int:
    return int(
        contraction_size(equation)
        and 2 * contraction_size(equation) * equation.outvars[0].aval.size
    )
