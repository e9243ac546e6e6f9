"""How much memory a row takes in a model, and what else decides the size of its tiles."""

import math
from typing import NamedTuple

import jax

from jaxnn._backend import costs
from jaxnn._core import independence, traces
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs
from jaxnn._layers.protocol import Layer
from jaxnn._scoring import forward
from jaxnn._scoring.model_traces import Trained, trace_at_rare_rows


class Footprint(NamedTuple):
    widest: int  # A row's elements in the largest array.
    total: int  # Its elements in the results of all products.
    positions: int = 1  # How many rows it gives the largest product.
    convolves: bool = False  # Whether that product is a convolution.
    recurs: bool = False  # Whether a loop takes its steps one after the other.
    draws: bool = False  # Whether the pass draws random numbers.
    work: int = 0  # Its floating-point operations, with some for each element that is written.
    operations: int = 0  # The length of the traced program.


def footprint(model: Layer, trained: Trained, x: Inputs, *, training: bool = False) -> Footprint:
    if widths := forward.dense_widths(model, x):
        return Footprint(max(widths), sum(widths), draws=training and forward.drops_out(model))
    return _traced((model, training), trained, x)


@by_outline
def _traced(options: tuple[Layer, bool], trained: Trained, x: Inputs) -> Footprint:
    model, training = options
    (program, _), rows = trace_at_rare_rows(model, trained, x, training=training)
    sizes = [math.prod(array.shape[1:]) for array in jax.tree.leaves(x)]
    total, products, recurs = sum(sizes), [], False
    work = operations = 0
    for equation, times in traces.equations(program):
        name = equation.primitive.name
        operations += 1
        recurs = recurs or (name == "scan" and _is_recurrence(equation, rows))
        for array in (variable.aval for variable in equation.outvars):
            if independence.marked_axes(array, rows):
                sizes.append(array.size // rows)
                if name not in traces.MOVES and name != "scan":
                    work += times * sizes[-1] * _work_an_element(equation)
                if name.startswith(("dot", "conv_general")):
                    total += times * sizes[-1]
                    positions = math.prod(array.shape[:-1]) // rows
                    products.append((times * sizes[-1], positions, name.startswith("conv")))
    widest = max(1, *sizes)
    _, positions, convolves = max(products, default=(0, 1, False))
    draws = trained.key is not None and traces.draws(program)
    total = max(widest, total)
    return Footprint(widest, total, positions, convolves, recurs, draws, work, operations)


def _work_an_element(equation: traces.Equation) -> int:
    terms, shapes = 0, [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    if equation.primitive.name == "dot_general":
        terms = math.prod(shapes[0][axis] for axis in equation.params["dimension_numbers"][0][0])
    elif equation.primitive.name == "conv_general_dilated":
        terms = math.prod(shapes[1]) // shapes[1][equation.params["dimension_numbers"][1][0]]
    return 2 * terms + costs.WORK_AN_ELEMENT


def _is_recurrence(scan: traces.Equation, rows: int) -> bool:
    """Whether a loop goes through the rows' steps, with a product of one vector a row in each."""
    body = scan.params["jaxpr"]
    reads_steps = any(
        outer.aval.ndim > inner.aval.ndim and independence.marked_axes(inner.aval, rows)
        for outer, inner in zip(scan.invars, traces.bare(body).invars, strict=True)
    )
    products = (
        e.outvars[0].aval for e, _ in traces.equations(body) if e.primitive.name == "dot_general"
    )
    return reads_steps and any(product.shape[:-1] == (rows,) for product in products)
