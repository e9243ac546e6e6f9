"""Estimates a model's memory use and FLOPs from its jaxpr.

These estimates decide how many rows (examples of a batch) are processed at once. A `Repeat` is a
layer that scans over identical blocks, such as a transformer's.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
from jax.extend import core

from jaxnn._backend import repetition
from jaxnn._backend.cpu import costs
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core import jaxprs, proof
from jaxnn._core.arrays import is_float, total_bytes, upcast
from jaxnn._core.jaxprs import AnyJaxpr, Equation, Mark
from jaxnn._core.plain_mode import plain
from jaxnn._core.tracing import Computation
from jaxnn._core.types import Array
from jaxnn._engine.dense_stack import dense_widths
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._model.structure import frozen_leaves


@dataclasses.dataclass
class Cost:
    """The cost of a forward pass, per row unless noted. A convolution counts as a matmul.

    Residuals are the matmul results that the backward pass needs. They exclude attention scores,
    which are fused or computed in blocks. An array that is larger than every matmul result, such as
    the output of an embedding, counts as one more residual.

    Attributes:
        max_elements: Number of elements in the largest array.
        total_elements: Number of elements in the inputs and in all matmul results together.
        uses_randomness: Whether the model uses random numbers.
        positions: Number of vectors (time steps or pixels) that enter the largest matmul.
        is_convolution: Whether the largest matmul is a convolution.
        recurrent_steps: Number of time steps that a loop processes one after another, or 0.
        operations: Floating-point operations, plus a fixed charge for each element written.
        num_equations: Number of equations in the jaxpr, which does not depend on the rows.
        residual_bytes: Size of all residuals.
        repeat_residual_bytes: Size of the residuals inside `Repeat` layers.
        max_residual_bytes: Size of the largest residual.
        largest_undeclared_bytes: Size, for the full batch, of the largest matmul result in code
            that does not declare, with `Traits`, that it is independent across rows.
        repeats: For each `Repeat` layer, its number of blocks and the number of elements in a
            block's input for the full batch.
    """

    max_elements: int
    total_elements: int
    uses_randomness: bool
    positions: int = 1
    is_convolution: bool = False
    recurrent_steps: int = 0
    operations: int = 0
    num_equations: int = 0
    residual_bytes: int = 0
    repeat_residual_bytes: int = 0
    max_residual_bytes: int = 1
    largest_undeclared_bytes: int = 0
    repeats: tuple[tuple[int, int], ...] = ()


def estimate(trace: ModelTrace) -> Cost:
    """Estimates the cost of the traced model's forward pass."""
    num_inputs = len(jax.tree.leaves(trace.x))
    cost = _estimate_from_jaxpr(trace.traced.computation, num_inputs, max(1, trace.num_rows))
    if widths := dense_widths(trace.model, trace.x):  # A simple MLP, whose sizes are known.
        return dataclasses.replace(cost, max_elements=max(widths), total_elements=sum(widths))
    return cost


@functools.lru_cache(maxsize=128)
def _estimate_from_jaxpr(computation: Computation, num_inputs: int, num_rows: int) -> Cost:
    """Estimates the cost of a jaxpr whose first `num_inputs` arguments are the batch."""
    jaxpr = computation.jaxpr
    input_dependent_ids = _find_input_dependent_equations(jaxpr, num_inputs)
    input_sizes = [math.prod(variable.aval.shape[1:]) for variable in jaxpr.invars[:num_inputs]]
    cost = Cost(max(1, *input_sizes), sum(input_sizes), jaxprs.uses_randomness(jaxpr))
    matmuls = [(0, 1, False)]  # (elements in the result, positions, is a convolution)
    float_bytes: dict[int, int] = {}  # The bytes per row of each float array, by its elements.
    residual_sizes, score_sizes = {0}, set[int]()  # In elements per row.

    def add_equation(equation: Equation, num_runs: int, in_repeat: bool) -> None:
        # The contraction size is the multiplications per output element, or 0 if not a matmul.
        name, contraction_size = equation.primitive.name, jaxprs.contraction_size(equation)
        for result in (variable.aval for variable in equation.outvars):
            size = result.size // num_rows
            cost.max_elements = max(cost.max_elements, size)
            if is_float(result):
                float_bytes[size] = total_bytes(result) // num_rows
            if name not in jaxprs.DATA_MOVEMENT_PRIMITIVES:  # Reshapes and the like are free.
                per_element = 2 * contraction_size + costs.FLOPS_PER_ELEMENT
                cost.operations += num_runs * size * per_element
            if contraction_size:
                cost.total_elements += num_runs * result.size // num_rows
                positions = math.prod(result.shape[:-1]) // num_rows
                matmuls.append((num_runs * size, positions, name.startswith("conv")))
        if repetition.is_matmul(equation.primitive, **equation.params):  # The result is a residual.
            num_bytes = -(-total_bytes(equation.outvars[0].aval) // num_rows)  # Rounded up.
            cost.residual_bytes += num_runs * num_bytes
            if in_repeat:
                cost.repeat_residual_bytes += num_runs * num_bytes
            cost.max_residual_bytes = max(cost.max_residual_bytes, num_bytes)
            residual_sizes.add(equation.outvars[0].aval.size // num_rows)
        elif contraction_size:
            score_sizes.add(equation.outvars[0].aval.size // num_rows)

    def walk(jaxpr: AnyJaxpr, num_runs: int, in_repeat: bool, is_declared: bool) -> None:
        """Adds a jaxpr that runs `num_runs` times. `is_declared` means in a layer with `Traits`."""
        for equation in jaxprs.open_jaxpr(jaxpr).eqns:
            is_repeat, scan_length = _is_repeat(equation), equation.params.get("length", 1)
            if not jaxprs.is_call(equation):
                cost.num_equations += 1
                if _is_recurrence(equation, num_rows):
                    cost.recurrent_steps += scan_length
                if id(equation) in input_dependent_ids:
                    add_equation(equation, num_runs, in_repeat)
            if is_repeat:
                carry = equation.outvars[: jaxprs.num_carry(equation)]
                cost.repeats += ((scan_length, sum(variable.aval.size for variable in carry)),)
            if jaxprs.contraction_size(equation) and not is_declared:
                size = total_bytes(equation.outvars[0].aval)
                cost.largest_undeclared_bytes = max(cost.largest_undeclared_bytes, size)
            has_traits = equation.params.get("name") == proof.DECLARED_ROWWISE
            for inner in jaxprs.sub_jaxprs(equation):
                walk(
                    inner, num_runs * scan_length, in_repeat or is_repeat, is_declared or has_traits
                )

    walk(jaxpr, num_runs=1, in_repeat=False, is_declared=False)
    largest = max(float_bytes.keys() - score_sizes, default=0)
    if largest > max(residual_sizes):
        cost.residual_bytes += float_bytes[largest]
        cost.max_residual_bytes = max(cost.max_residual_bytes, float_bytes[largest])
    _, positions, cost.is_convolution = max(matmuls)
    cost.positions, cost.total_elements = (
        max(1, positions),
        max(cost.max_elements, cost.total_elements),
    )
    return cost


def _find_input_dependent_equations(jaxpr: AnyJaxpr, num_inputs: int) -> set[int]:
    """Returns the `id` of each equation that depends on the batch, and not only on the params."""
    ids = set[int]()

    def rule(_name: str, marks: list[Mark], equation: Equation) -> Mark:
        if any(marks):
            ids.add(id(equation))
        return jaxprs.first_mark(marks)

    # `propagate` passes a label (a "mark") from the arguments to every value computed from them.
    input_marks = ["x" if i < num_inputs else None for i in range(len(jaxpr.invars))]
    jaxprs.propagate(jaxpr, input_marks, rule)
    return ids


def _is_repeat(equation: Equation) -> bool:
    """Returns whether the equation is the scan over the blocks of a `Repeat` layer."""
    is_scan = equation.primitive.name == "scan"
    return is_scan and str(equation.source_info.name_stack).endswith(repetition.SCOPE)


def _is_recurrence(equation: Equation, num_rows: int) -> bool:
    """Returns whether the equation scans over time steps, with a matmul of one vector per row."""
    if equation.primitive.name != "scan":
        return False
    body = equation.params["jaxpr"]
    scans_over_time = any(
        outer.aval.ndim > inner.aval.ndim and inner.aval.shape[:1] == (num_rows,)
        for outer, inner in zip(equation.invars, jaxprs.open_jaxpr(body).invars, strict=True)
    )
    matmul_results = (
        inner.outvars[0].aval
        for inner, _ in jaxprs.walk_equations(body)
        if jaxprs.contraction_size(inner)
    )
    return scans_over_time and any(result.shape[:-1] == (num_rows,) for result in matmul_results)


def count_flops(trace: ModelTrace) -> int:
    """Counts the matmul FLOPs of the forward pass, plus those of the backward pass in training."""
    jaxpr = _make_gradient_jaxpr(trace) if trace.training else trace.jaxpr
    return sum(
        num_runs * jaxprs.flops(equation) for equation, num_runs in jaxprs.walk_equations(jaxpr)
    )


def _make_gradient_jaxpr(trace: ModelTrace) -> AnyJaxpr:
    """Returns the jaxpr of the summed outputs' gradient with respect to the trainable params."""
    num_inputs, params = len(jax.tree.leaves(trace.x)), trace.variables.params
    frozen = frozen_leaves(trace.model, params)
    argnums = tuple(num_inputs + i for i in range(len(jax.tree.leaves(params))) if i not in frozen)

    def sum_outputs(*arrays: Array) -> Array:
        outputs = core.jaxpr_as_fun(trace.jaxpr)(*arrays)
        return sum((upcast(y).sum() for y in outputs if is_float(y)), jax.numpy.zeros(()))

    with plain():
        function = jax.grad(sum_outputs, argnums) if argnums else sum_outputs
        return jax.make_jaxpr(function)(*jax.tree.leaves((trace.x, trace.variables)))


class MemoryBudget(NamedTuple):
    """An estimate of how many rows fit in an accelerator's memory.

    It only chooses the first plan to try. `memory.approve` checks that plan with the compiler.
    """

    trace: ModelTrace
    free_bytes: int  # Per device, after the params, their gradient and two optimizer moments.
    num_shards: int  # Number of devices that the rows are sharded over.
    gathered_bytes: int  # Of the sharded params, which blocks that save everything keep whole.

    @classmethod
    def from_trace(cls, trace: ModelTrace, hardware: Hardware) -> "MemoryBudget":
        """Returns the budget for running the traced model on the hardware."""
        params = trace.variables.params
        frozen, leaves = frozen_leaves(trace.model, params), jax.tree.leaves(params)
        trainable = [leaf for i, leaf in enumerate(leaves) if trace.training and i not in frozen]
        used_bytes = total_bytes(params) + 3 * total_bytes(trainable)
        mesh = hardware.mesh or (hardware.param_sharding.mesh if hardware.param_sharding else None)
        gathered_bytes = 0
        if mesh and hardware.param_sharding and mesh.size > 1:  # The params are sharded.
            gathered_bytes = total_bytes(params)
            used_bytes //= mesh.size
        num_shards = mesh.devices.shape[0] if mesh else 1
        free_bytes = gpu_rules.spare_bytes(hardware.memory, used_bytes)
        return cls(trace, free_bytes, num_shards, gathered_bytes)

    def max_inference_rows(self) -> int:
        """Returns how many rows fit on one device when no gradient is computed."""
        return gpu_rules.inference_tile_size(
            self.free_bytes, estimate(self.trace).max_residual_bytes
        )

    def max_training_rows(
        self, remat_policy: gpu_rules.RematPolicy = "all", head_rows: int | None = None
    ) -> int:
        """Returns how many rows of a training batch fit on all the devices together.

        Args:
            remat_policy: What the blocks of a `Repeat` save for the backward pass, by default all.
            head_rows: If given, the last layer processes only this many rows at a time.
        """
        row_cost, num_rows = estimate(self.trace), self.trace.num_rows
        outside_repeats = max(1, row_cost.residual_bytes) - row_cost.repeat_residual_bytes
        if head_rows is not None:
            head_bytes = min(outside_repeats, row_cost.max_residual_bytes)
            outside_repeats -= head_bytes * (num_rows - head_rows) // num_rows
        bytes_per_row = gpu_rules.residual_bytes(outside_repeats, keep="all")
        bytes_per_row += gpu_rules.residual_bytes(row_cost.repeat_residual_bytes, remat_policy)
        free_bytes = self.free_bytes - (self.gathered_bytes if remat_policy == "all" else 0)
        return self.num_shards * max(0, free_bytes) // max(1, bytes_per_row)
