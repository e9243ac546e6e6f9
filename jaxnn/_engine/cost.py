"""What a model costs, as its jaxpr shows: the memory and the work of a row, and the FLOPs."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
from jax.extend import core

from jaxnn._backend import devices, repetition
from jaxnn._backend.cpu import costs
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core import jaxprs, proof
from jaxnn._core.arrays import is_float, total_bytes, upcast
from jaxnn._core.jaxprs import AnyJaxpr, Equation, Mark
from jaxnn._core.plain_mode import plain
from jaxnn._core.tracing import Computation
from jaxnn._core.types import AnyArray, Array
from jaxnn._engine.dense_stack import dense_widths
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._engine.target import Target
from jaxnn._model.structure import frozen_leaves


@dataclasses.dataclass
class Cost:
    """Sizes are those of one row. A convolution counts as a matmul."""

    widest: int  # The elements in the largest array.
    total: int  # The elements in the inputs and in the results of all matmuls.
    samples: bool  # Whether the model draws random numbers.
    positions: int = 1  # How many vectors a row gives the largest matmul: its steps or pixels.
    convolves: bool = False  # Whether that matmul is a convolution.
    recurs: bool = False  # Whether a loop takes the time steps one after the other.
    work: int = 0  # Floating-point operations, with some for each element that is written.
    equations: int = 0  # The length of the jaxpr.
    # The bytes that a gradient keeps, but for attention's scores, which are fused or go in blocks.
    kept_bytes: int = 0  # In the results of all matmuls.
    kept_in_blocks: int = 0  # In those that lie within a `Repeat`.
    widest_kept: int = 1  # In the largest.
    # For all the rows, the largest result of a matmul in code that has no traits.
    largest_undeclared_bytes: int = 0
    repeats: tuple[tuple[int, int], ...] = ()  # Each `Repeat`'s blocks, and their input's elements.


def estimate(trace: ModelTrace) -> Cost:
    cost = _of_jaxpr(trace.traced.computation, len(jax.tree.leaves(trace.x)), max(1, trace.rows))
    if widths := dense_widths(trace.model, trace.x):
        return dataclasses.replace(cost, widest=max(widths), total=sum(widths))
    return cost


@functools.lru_cache(maxsize=128)
def _of_jaxpr(computation: Computation, inputs: int, rows: int) -> Cost:
    """The first `inputs` arguments of the jaxpr have the rows."""
    jaxpr, on_rows = computation.jaxpr, _equations_on_rows(computation.jaxpr, inputs)
    sizes = [math.prod(variable.aval.shape[1:]) for variable in jaxpr.invars[:inputs]]
    cost = Cost(max(1, *sizes), sum(sizes), jaxprs.uses_randomness(jaxpr))
    matmuls = [(0, 1, False)]

    def add(equation: Equation, times: int, in_block: bool) -> None:
        name, terms = equation.primitive.name, jaxprs.contraction_size(equation)
        for array in (variable.aval for variable in equation.outvars):
            size = array.size // rows
            cost.widest = max(cost.widest, size)
            if name not in jaxprs.MOVES:
                cost.work += times * size * (2 * terms + costs.FLOPS_PER_ELEMENT)
            if terms:
                cost.total += times * array.size // rows
                positions = math.prod(array.shape[:-1]) // rows
                matmuls.append((times * size, positions, name.startswith("conv")))
        if repetition.is_matmul(equation.primitive, **equation.params):
            kept = -(-total_bytes(equation.outvars[0].aval) // rows)
            cost.kept_bytes += times * kept
            cost.kept_in_blocks += times * kept * in_block
            cost.widest_kept = max(cost.widest_kept, kept)

    def walk(jaxpr: AnyJaxpr, times: int, in_block: bool, is_declared: bool) -> None:
        for equation in jaxprs.open_jaxpr(jaxpr).eqns:
            is_repeat, length = _is_repeat(equation), equation.params.get("length", 1)
            if not jaxprs.is_call(equation):
                cost.equations += 1
                cost.recurs |= _is_recurrence(equation, rows)
                if id(equation) in on_rows:
                    add(equation, times, in_block)
            if is_repeat:
                carried = equation.outvars[: jaxprs.num_carry(equation)]
                cost.repeats += ((length, sum(variable.aval.size for variable in carried)),)
            if jaxprs.contraction_size(equation) and not is_declared:
                size = total_bytes(equation.outvars[0].aval)
                cost.largest_undeclared_bytes = max(cost.largest_undeclared_bytes, size)
            has_traits = equation.params.get("name") == proof.DECLARED
            for inner in jaxprs.sub_jaxprs(equation):
                walk(inner, times * length, in_block or is_repeat, is_declared or has_traits)

    walk(jaxpr, 1, False, False)
    _, positions, cost.convolves = max(matmuls)
    cost.positions, cost.total = max(1, positions), max(cost.widest, cost.total)
    return cost


def _equations_on_rows(jaxpr: AnyJaxpr, inputs: int) -> set[int]:
    """The ids of the equations that work on the rows, and not on the params alone."""
    reached = set[int]()

    def rule(_name: str, marks: list[Mark], equation: Equation) -> Mark:
        if any(marks):
            reached.add(id(equation))
        return jaxprs.first_mark(marks)

    jaxprs.propagate(jaxpr, ["x" if i < inputs else None for i in range(len(jaxpr.invars))], rule)
    return reached


def _is_repeat(equation: Equation) -> bool:
    is_scan = equation.primitive.name == "scan"
    return is_scan and str(equation.source_info.name_stack).endswith(repetition.SCOPE)


def _is_recurrence(equation: Equation, rows: int) -> bool:
    """Whether it is a loop over time steps, each with a matmul of one vector for each row."""
    if equation.primitive.name != "scan":
        return False
    body = equation.params["jaxpr"]
    reads_steps = any(
        outer.aval.ndim > inner.aval.ndim and inner.aval.shape[:1] == (rows,)
        for outer, inner in zip(equation.invars, jaxprs.open_jaxpr(body).invars, strict=True)
    )
    results = (e.outvars[0].aval for e, _ in jaxprs.equations(body) if jaxprs.contraction_size(e))
    return reads_steps and any(result.shape[:-1] == (rows,) for result in results)


def flops(trace: ModelTrace) -> int:
    """Of the matmuls in a pass, and in training also in its gradient by the trained params."""
    jaxpr = _with_gradient(trace) if trace.training else trace.jaxpr
    return sum(times * jaxprs.flops(equation) for equation, times in jaxprs.equations(jaxpr))


def _with_gradient(trace: ModelTrace) -> AnyJaxpr:
    first, params = len(jax.tree.leaves(trace.x)), trace.variables.params
    frozen = frozen_leaves(trace.model, params)
    trained = tuple(first + i for i in range(len(jax.tree.leaves(params))) if i not in frozen)

    def total(*arrays: AnyArray) -> Array:
        outputs = core.jaxpr_as_fun(trace.jaxpr)(*arrays)
        return sum((upcast(y).sum() for y in outputs if is_float(y)), jax.numpy.zeros(()))

    with plain():
        function = jax.grad(total, trained) if trained else total
        return jax.make_jaxpr(function)(*jax.tree.leaves((trace.x, trace.variables)))


class MemoryBudget(NamedTuple):
    """An estimate of how many rows fit in an accelerator's memory."""

    trace: ModelTrace
    spare: int  # One device's bytes beside the params, their gradient and two moments.
    shards: int  # How many devices the rows are sharded over.

    @classmethod
    def of(cls, trace: ModelTrace, target: Target) -> "MemoryBudget":
        params = trace.variables.params
        frozen, leaves = frozen_leaves(trace.model, params), jax.tree.leaves(params)
        trained = [leaf for i, leaf in enumerate(leaves) if trace.training and i not in frozen]
        taken = total_bytes(params) + 3 * total_bytes(trained)
        mesh = target.mesh or (target.layout.mesh if target.layout else None)
        taken //= mesh.size if mesh and target.layout else 1
        memory = target.device and devices.memory_bytes(target.device)
        shards = mesh.devices.shape[0] if mesh else 1
        return cls(trace, gpu_rules.spare_bytes(memory, taken), shards)

    def scored_rows(self) -> int:
        """On one device, with no gradient."""
        return gpu_rules.scoring_rows(self.spare, estimate(self.trace).widest_kept)

    def trained_rows(
        self, keep: gpu_rules.RematPolicy = "all", head_rows: int | None = None
    ) -> int:
        """On all the devices. With `head_rows`, the last layer takes so many rows at a time."""
        row, rows = estimate(self.trace), self.trace.rows
        outside = max(1, row.kept_bytes) - row.kept_in_blocks
        if head_rows is not None:
            outside -= min(outside, row.widest_kept) * (rows - head_rows) // rows
        needed = gpu_rules.residual_bytes(outside, "all")
        needed += gpu_rules.residual_bytes(row.kept_in_blocks, keep)
        return self.shards * max(0, self.spare) // max(1, needed)
