"""Tests on single equations, for the proof that code is independent along an axis.

`proof.py` follows one axis, the tracked axis, through a jaxpr. It may be the batch axis or the time
axis. To find the batch axis, it traces the code at two batch sizes, so some tests here compare an
equation in the two traces. `axis_rules.py` says how each primitive moves an axis.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import axis_rules, jaxprs
from jaxnn._core.arrays import is_float, key_bits
from jaxnn._core.jaxprs import AnyJaxpr, Equation
from jaxnn._core.types import Array, PyTree, Shape

_LINEAR = {
    *("add", "sub", "neg", "reduce_sum", "stack", "concatenate"),
    *("broadcast_in_dim", "reshape", "squeeze", "copy", "stop_gradient"),
}
# Equation params that hold array sizes, and so may differ between the two traces.
_SIZE_PARAMS = {"shape", "new_sizes", "limit_indices", "slice_sizes", "reps"}


class Operand(NamedTuple):
    """The shape of an equation's input or output, and where the tracked axis is in that shape."""

    shape: Shape
    other_shape: Shape  # The shape in the second trace.
    # The positions of the tracked axis in `shape`: none for params, and two for `x @ x.T`.
    tracked: list[int]


def params_other_than_sizes(equation: Equation) -> dict[str, object]:
    """Returns the params of an equation that must not depend on the size of the tracked axis.

    Inner jaxprs, such as a loop's body, are left out too, since the proof walks them separately.
    """
    has_sub_jaxprs = bool(jaxprs.sub_jaxprs(equation))
    return {
        name: value
        for name, value in equation.params.items()
        if name not in _SIZE_PARAMS
        and not (has_sub_jaxprs and ("jaxpr" in name or name == "branches"))
    }


def are_same_constant(a: Any, b: Any) -> bool:
    """Returns whether a constant is the same in both traces.

    The shapes may differ if both arrays are filled with one value, as `np.ones(len(x))` is.
    """
    if a is b:
        return True
    if isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    a, b = np.asarray(key_bits(a)), np.asarray(key_bits(b))
    if a.shape == b.shape:
        return a.tobytes() == b.tobytes()
    return bool(a.size and b.size and (a == a.flat[0]).all() and (b == a.flat[0]).all())


def _tracked_sizes(operands: list[Operand]) -> set[tuple[int, int]]:
    """Returns the distinct sizes of the tracked axis, each as a pair with one size per trace."""
    return {(o.shape[o.tracked[0]], o.other_shape[o.tracked[0]]) for o in operands}


def preserves_independence(
    equation: Equation, inputs: list[Operand], outputs: list[Operand]
) -> bool:
    """Returns whether slice `i` of the outputs depends only on slice `i` of the inputs."""
    with_axis = [operand for operand in inputs + outputs if operand.tracked]
    if not with_axis:
        return True
    if len(_tracked_sizes(with_axis)) > 1:  # As in `x[1:]`.
        return False
    return any(
        [o.tracked for o in inputs] == [[] if axis is None else [axis] for axis in input_axes]
        and all(o.tracked == [output_axis] for o in outputs)
        for input_axes, output_axis in axis_rules.axis_maps(equation)
    )


def is_safe_reshape(equation: Equation, before: Operand, after: Operand) -> bool:
    """Returns whether a reshape keeps the elements of each slice together.

    It does if the axes in front of the tracked axis have the same total size before and after.
    """
    if equation.params["dimensions"] is not None or not (before.tracked and after.tracked):
        return False
    leading_size = math.prod(before.shape[: before.tracked[0]])
    return leading_size == math.prod(after.shape[: after.tracked[0]])


def gathers_from_own_slice(gather: Equation, inputs: list[Operand], outputs: list[Operand]) -> bool:
    """Returns whether slice `i` of a gather reads only slice `i`, as `x[arange(n), labels]` does.

    The caller has checked that the first index, `arange(n)` here, counts along the tracked axis.
    """
    (array, indices), dims = inputs, gather.params["dimension_numbers"]
    if (
        not all(o.tracked for o in inputs + outputs)
        or len(_tracked_sizes(inputs[:1] + outputs)) > 1
    ):
        return False
    (axis,) = array.tracked
    # Apart from the indexed axis, this must be an ordinary gather with one index vector per slice.
    operands = [array._replace(tracked=[]), indices]
    is_indexed = dims.start_index_map[0] == axis and axis in dims.collapsed_slice_dims
    return is_indexed and preserves_independence(gather, operands, outputs)


def sums_over_tracked_axis(
    equation: Equation, inputs: list[Operand], outputs: list[Operand]
) -> bool:
    """Returns whether an equation adds up one term per slice along the tracked axis."""
    name, with_axis = equation.primitive.name, [bool(operand.tracked) for operand in inputs]
    if any(operand.tracked for operand in outputs):
        return False
    if name == "dot_general" and with_axis == [True, True]:
        contracted_pairs = zip(*equation.params["dimension_numbers"][0], strict=True)
        return (inputs[0].tracked[0], inputs[1].tracked[0]) in contracted_pairs
    return name == "reduce_sum" and with_axis == [True]


def is_bincount(equation: Equation, inputs: list[Operand]) -> bool:
    """Returns whether an equation adds each slice's value to a bin, as `jnp.bincount` does."""
    if equation.primitive.name != "scatter-add":
        return False
    bins, indices, updates = inputs
    is_paired = indices.tracked == updates.tracked == [0] and len(indices.shape) > 1
    window_axes = equation.params["dimension_numbers"].update_window_dims
    return not bins.tracked and is_paired and 0 not in window_axes


def is_linear(equation: Equation, is_sum: list[bool]) -> bool:
    """Returns whether an equation is linear in the inputs that `is_sum` marks.

    A linear function of sums over the tracked axis, such as `2 * sum(x)`, is again such a sum.
    """
    name = equation.primitive.name
    if name in ("mul", "div"):
        is_exact = name == "mul" or is_float(equation.outvars[0].aval)  # Integer division rounds.
        return is_exact and (is_sum == [True, False] or (name == "mul" and is_sum == [False, True]))
    if name == "convert_element_type":
        before, after = equation.invars[0].aval, equation.outvars[0].aval
        return is_float(after) or before.dtype.kind == after.dtype.kind
    return all(is_sum) and name in _LINEAR


def float_arithmetic(jaxpr: AnyJaxpr, skipped_call: str) -> Counter[tuple[str, ...]]:
    """Counts a jaxpr's operations on floats, with their literal operands but without any shapes.

    Operations inside a `jit` named `skipped_call` are left out.
    """
    counts = Counter[tuple[str, ...]]()
    for equation in jaxprs.open_jaxpr(jaxpr).eqns:
        name = equation.primitive.name
        if name in axis_rules.ARITHMETIC and is_float(equation.outvars[0].aval):
            counts[name, *(str(v.val) for v in equation.invars if isinstance(v, core.Literal))] += 1
        elif equation.params.get("name") != skipped_call:
            for body in jaxprs.sub_jaxprs(equation):
                counts += float_arithmetic(body, skipped_call)
    return counts


def is_identity(equation: Equation) -> bool:
    """Returns whether an equation is `1 * x` or `0 + x`, as in an `arange` of symbolic size."""
    neutral = {"mul": 1, "add": 0}.get(equation.primitive.name)
    return any(isinstance(v, core.Literal) and v.val == neutral for v in equation.invars)


def check_linear(jaxpr: AnyJaxpr, first_tangent: int) -> None:
    """Raises unless `jaxpr` is linear in its inputs from the index `first_tangent` on.

    The check tries to transpose the jaxpr, which JAX can only do for a linear function.
    """

    def transpose(*arguments: Array) -> PyTree:
        def function(*tangents: Array) -> PyTree:
            return core.jaxpr_as_fun(jaxpr)(*arguments[:first_tangent], *tangents)

        tangents = arguments[first_tangent:]
        return jax.linear_transpose(function, *tangents)(function(*tangents))

    jax.eval_shape(transpose, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in jaxpr.in_avals))
