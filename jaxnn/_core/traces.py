"""Reads traced programs, to learn what a user's function does without looking at any value."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from jaxnn._core.arrays import key_bits
from jaxnn._core.types import Leaf

Program: TypeAlias = Any  # A jaxpr, with or without its constants.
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


def bare(program: Program) -> Program:
    return getattr(program, "jaxpr", program)


def read(known: Mapping[Any, Leaf], operands: Sequence[Any]) -> list[Leaf]:
    """The values of an equation's variables and literals."""
    return [v.val if isinstance(v, core.Literal) else known[v] for v in operands]


def apply(equation: Equation, operands: Sequence[Leaf]) -> Sequence[Leaf]:
    """Computes an equation's results."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def equations(program: Program, times: int = 1) -> Iterator[tuple[Equation, int]]:
    """Every equation at any depth, and how often it runs."""
    for equation in bare(program).eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        if not inner or equation.primitive.name.startswith((*_NO_CALLS, "scan")):
            yield equation, times
        for body in inner:
            yield from equations(body, times * equation.params.get("length", 1))


def flow(program: Program, marks: Sequence[Mark], rule: Rule) -> list[Mark]:
    """Carries marks from a program's inputs to its outputs, through inner programs too.

    `rule(primitive, marks of its inputs, equation)` gives the mark of an equation's results.
    """
    program = bare(program)
    known = dict(zip(program.invars, marks, strict=True))

    def marks_of(variables: Sequence[Leaf]) -> list[Mark]:
        return [None if isinstance(v, core.Literal) else known.get(v) for v in variables]

    for equation in program.eqns:
        name, inputs = equation.primitive.name, marks_of(equation.invars)
        inner = [] if name.startswith(_NO_CALLS) else list(core.jaxprs_in_params(equation.params))
        fits = (
            len(p.invars) <= len(inputs) and len(p.outvars) == len(equation.outvars) for p in inner
        )
        if inner and all(fits):
            results = (flow(p, inputs[len(inputs) - len(p.invars) :], rule) for p in inner)
            outputs = [first(branches) for branches in zip(*results, strict=True)]
        else:
            outputs = [rule(name, inputs, equation)] * len(equation.outvars)
        known.update(zip(equation.outvars, outputs, strict=True))
    return marks_of(program.outvars)


def first(marks: Sequence[Mark]) -> Mark:
    return next(filter(None, marks), None)


def depends_on(program: Program, inputs: Collection[int]) -> list[bool]:
    """For each result of a program, whether the inputs at these positions reach it."""
    marks = ["reached" if i in inputs else None for i in range(len(bare(program).invars))]
    return [mark is not None for mark in flow(program, marks, lambda _, marks, __: first(marks))]


def draws(program: Program) -> bool:
    """Whether a program draws random numbers from one of its arguments."""

    def rule(name: str, marks: list[Mark], _: Equation) -> Mark:
        derives = name in MOVES or name in ("random_fold_in", "random_split", "iota")
        return "drawn" if "drawn" in marks or ("key" in marks and not derives) else first(marks)

    is_key = (
        jax.dtypes.issubdtype(v.aval.dtype, jax.dtypes.prng_key) for v in bare(program).invars
    )
    return "drawn" in flow(program, ["key" if key else None for key in is_key], rule)


def calls_back(program: Program) -> bool:
    """Whether it calls Python while it runs. A digest cannot tell one callback from another."""
    return any("callback" in equation.primitive.name for equation, _ in equations(program))


def digest(program: Program) -> str:
    """A hash of what a program computes, constants included, that holds across processes."""
    return hashlib.sha256(repr(_plain(program)).encode()).hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        program, numbers = bare(value), dict[object, int]()

        def named(variables: Sequence[Leaf]) -> list[object]:
            return [
                _plain(v.val)
                if isinstance(v, core.Literal)
                else (numbers.setdefault(v, len(numbers)), v.aval.str_short())
                for v in variables
            ]

        head = _plain(getattr(value, "consts", ())), named([*program.constvars, *program.invars])
        body = [
            (e.primitive.name, named(e.invars), _plain(e.params), named(e.outvars))
            for e in program.eqns
        ]
        return head, body, named(program.outvars)
    if isinstance(value, dict):
        return [(key, _plain(value[key])) for key in sorted(value) if key != "name"]
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if hasattr(value, "shape") and hasattr(value, "__array__"):
        array = np.asarray(key_bits(value))
        return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    text = repr(value)
    return None if callable(value) or " at 0x" in text else text
