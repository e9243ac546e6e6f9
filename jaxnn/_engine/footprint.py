"""What a pass costs, as its trace shows: the memory and the work of a row, and the FLOPs."""

import functools
import math
from typing import NamedTuple

import jax
from jax.extend import core

from jaxnn._backend import repetition
from jaxnn._backend.cpu import costs
from jaxnn._core import proof, traces
from jaxnn._core.arrays import is_float, widen
from jaxnn._core.formulas import plain
from jaxnn._core.traces import Equation, Mark, Program
from jaxnn._core.types import Array, Leaf
from jaxnn._engine import forward
from jaxnn._engine.model_traces import ModelTrace
from jaxnn._model.structure import frozen_leaves


class Footprint(NamedTuple):
    widest: int  # A row's elements in the largest array.
    total: int  # Its elements in the results of all products.
    positions: int = 1  # How many rows it gives the largest product.
    convolves: bool = False  # Whether that product is a convolution.
    recurs: bool = False  # Whether a loop takes its steps one after the other.
    draws: bool = False  # Whether the pass draws random numbers.
    work: int = 0  # Its floating-point operations, with some for each element that is written.
    operations: int = 0  # The length of the traced program.


@functools.lru_cache(maxsize=128)
def footprint(traced: ModelTrace) -> Footprint:
    draws = traced.trained.key is not None and traces.draws(traced.program)
    if widths := forward.dense_widths(traced.model, traced.x):
        return Footprint(max(widths), sum(widths), draws=draws)
    rows, with_rows = max(1, traced.rows), _reached_by_the_inputs(traced)
    sizes = [math.prod(array.shape[1:]) for array in jax.tree.leaves(traced.x)]
    total, products, recurs = sum(sizes), [], False
    work = operations = 0
    for equation, times in traces.equations(traced.program):
        name = equation.primitive.name
        operations += 1
        recurs = recurs or (name == "scan" and _is_recurrence(equation, rows))
        for array in (v.aval for v in equation.outvars if id(equation) in with_rows):
            sizes.append(array.size // rows)
            if name not in traces.MOVES:
                work += times * sizes[-1] * (2 * traces.terms(equation) + costs.WORK_AN_ELEMENT)
            if traces.terms(equation):
                total += times * array.size // rows
                positions = math.prod(array.shape[:-1]) // rows
                products.append((times * sizes[-1], positions, name.startswith("conv")))
    widest = max(1, *sizes)
    _, positions, convolves = max(products, default=(0, 1, False))
    return Footprint(
        widest, max(widest, total), max(1, positions), convolves, recurs, draws, work, operations
    )


def _reached_by_the_inputs(traced: ModelTrace) -> set[int]:
    """The ids of the equations that work on the rows, and not on the params alone."""
    reached, count = set[int](), len(jax.tree.leaves(traced.x))

    def rule(_name: str, marks: list[Mark], equation: Equation) -> Mark:
        if any(marks):
            reached.add(id(equation))
        return traces.first(marks)

    marks = ["x" if i < count else None for i in range(len(traced.program.in_avals))]
    traces.flow(traced.program, marks, rule)
    return reached


class Held(NamedTuple):
    """A row's bytes, without attention's scores. Those are fused, or go in blocks."""

    products: int  # In the results of all products.
    widest: int  # In the largest of them.
    in_blocks: int  # In those of the products that lie within a `Repeat`.


@functools.lru_cache(maxsize=128)
def held(traced: ModelTrace) -> Held:
    with_rows = _reached_by_the_inputs(traced)

    def sizes(program: Program, times: int = 1) -> list[tuple[int, int]]:
        return [
            (count, -(-array.size * array.dtype.itemsize // max(1, traced.rows)))
            for equation, count in traces.equations(program, times)
            if id(equation) in with_rows
            and repetition.is_product(equation.primitive, **equation.params)
            for array in [equation.outvars[0].aval]
        ]

    every = sizes(traced.program)
    within = [pair for loop in loops_of_blocks(traced) for pair in sizes(loop.body, loop.times)]
    total, in_blocks = (sum(count * size for count, size in each) for each in (every, within))
    return Held(max(1, total), max([1, *(size for _, size in every)]), min(total, in_blocks))


class Blocks(NamedTuple):
    times: int
    elements: int  # Of a block's input.
    body: Program


def loops_of_blocks(traced: ModelTrace) -> list[Blocks]:
    """One for each `Repeat`."""
    return [
        Blocks(
            equation.params["length"],
            sum(v.aval.size for v in equation.outvars[: traces.carried_count(equation)]),
            equation.params["jaxpr"],
        )
        for equation, _ in traces.equations(traced.program)
        if equation.primitive.name == "scan"
        and str(equation.source_info.name_stack).endswith(repetition.SCOPE)
    ]


def largest_product(program: Program) -> int:
    """The bytes of the largest result of a product, outside the parts that have traits.

    Those may compute theirs in blocks, as attention does.
    """
    sizes = [0]
    for equation in traces.bare(program).eqns:
        if traces.terms(equation):
            sizes += [v.aval.size * v.aval.dtype.itemsize for v in equation.outvars]
        elif equation.params.get("name") != proof.DECLARED:
            sizes += map(largest_product, traces.inner_programs(equation))
    return max(sizes)


def _is_recurrence(scan: Equation, rows: int) -> bool:
    """Whether a loop goes through the rows' steps, with a product of one vector a row in each."""
    body = scan.params["jaxpr"]
    reads_steps = any(
        outer.aval.ndim > inner.aval.ndim and inner.aval.shape[:1] == (rows,)
        for outer, inner in zip(scan.invars, traces.bare(body).invars, strict=True)
    )
    products = (e.outvars[0].aval for e, _ in traces.equations(body) if traces.terms(e))
    return reads_steps and any(product.shape[:-1] == (rows,) for product in products)


def flops(traced: ModelTrace) -> int:
    """Of the products in a pass, and in training also in its gradient by the trained params."""
    program = _with_gradient(traced) if traced.training else traced.program
    return sum(times * traces.flops(equation) for equation, times in traces.equations(program))


def _with_gradient(traced: ModelTrace) -> Program:
    arguments, first = jax.tree.leaves((traced.x, traced.trained)), len(jax.tree.leaves(traced.x))
    frozen = frozen_leaves(traced.model, traced.trained.params)
    count = len(jax.tree.leaves(traced.trained.params))

    def total(*arrays: Leaf) -> Array:
        outputs = core.jaxpr_as_fun(traced.program)(*arrays)
        return sum((widen(y).sum() for y in outputs if is_float(y)), jax.numpy.zeros(()))

    trained = tuple(first + i for i in range(count) if i not in frozen)
    with plain():
        return jax.make_jaxpr(jax.grad(total, trained) if trained else total)(*arguments)
