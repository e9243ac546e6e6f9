"""Rules that say whether one JAX primitive keeps the slices along an axis independent.

`proof.py` proves that a function treats each row of a batch, or each time step of a sequence,
independently. It follows that axis, the tracked axis, through the function's jaxpr, and consults
these rules for each equation. For example, if `x` has shape `(batch, features)` and the batch axis
is tracked:

    exp(x)               is independent, because it is elementwise.
    cumsum(x, axis=1)    is independent, because it works along another axis.
    cumsum(x, axis=0)    is not, because it works along the tracked axis.
    max(x, axis=0)       is not, because the output has lost the tracked axis.

A primitive that no rule names is assumed to mix the slices. To find the batch axis, the proof
traces the function at two batch sizes, so some rules compare an equation in the two traces.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs
from jaxnn._core.arrays import key_bits
from jaxnn._core.jaxprs import AnyJaxpr, Equation
from jaxnn._core.types import Array, PyTree, Shape

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"),
    *("tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma"),
    *("polygamma", "igamma", "igammac", "bessel_i0e", "bessel_i1e", "floor", "ceil", "round"),
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "is_finite", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("real", "imag", "complex", "conj", "nextafter", "reduce_precision", "convert_element_type"),
    *("bitcast_convert_type", "copy", "stop_gradient", "name", "sharding_constraint", "pvary"),
}
# Primitives that keep slices independent whenever their outputs have the whole tracked axis.
_SAFE_IF_AXIS_IS_KEPT = {
    *("broadcast_in_dim", "transpose", "squeeze", "dot_general", "slice", "dynamic_slice"),
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("argmax", "argmin", "stack", "unstack", "tile", "iota", "random_bits"),
}
# Primitives that work along a given axis, and are independent unless that is the tracked axis.
_SAFE_ALONG_OTHER_AXES = {
    *("concatenate", "split", "sort", "rev", "top_k"),
    *("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"),
}
# Equation params that hold array sizes, and so may differ between the two traces.
_SIZE_PARAMS = {"shape", "new_sizes", "limit_indices", "slice_sizes"}


class Operand(NamedTuple):
    """The shape of an equation's input or output, and where the tracked axis is in that shape."""

    shape: Shape
    other_shape: Shape  # The shape in the second trace.
    # The positions of the tracked axis in `shape`: none for params, and two for `x @ x.T`.
    tracked: list[int]


def differ_only_in_sizes(a: Equation, b: Equation) -> bool:
    """Returns whether an equation has the same params in both traces, except for sizes.

    Inner jaxprs, such as a loop's body, are not compared, since the proof walks them separately.
    """

    def params_to_compare(equation: Equation) -> dict[str, object]:
        has_sub_jaxprs = bool(jaxprs.sub_jaxprs(equation))
        return {
            name: value
            for name, value in equation.params.items()
            if name not in _SIZE_PARAMS
            and not (has_sub_jaxprs and ("jaxpr" in name or name == "branches"))
        }

    return a is b or jaxprs.have_same_params(params_to_compare(a), params_to_compare(b))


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
    name, params = equation.primitive.name, equation.params
    if name == "dim_as_value" or "callback" in name:  # Both can reveal the size of the axis.
        return False
    with_axis = [operand for operand in inputs + outputs if operand.tracked]
    if not with_axis:
        return True
    has_axis_twice = any(len(operand.tracked) > 1 for operand in with_axis)  # As in `x @ x.T`.
    changes_size = len(_tracked_sizes(with_axis)) > 1  # As in `x[1:]`.
    if has_axis_twice or changes_size or not all(operand.tracked for operand in outputs):
        return False
    first = with_axis[0]
    axis = first.tracked[0]
    first_input_has_axis = bool(inputs) and first is inputs[0]
    if name in _SAFE_ALONG_OTHER_AXES:
        working_axes = params.get("dimensions", params.get("dimension", params.get("axis", -1)))
        return axis not in np.ravel(working_axes) % len(first.shape)
    if name == "gather":  # The inputs are the array and the indices.
        is_batch_axis = axis in params["dimension_numbers"].operand_batching_dims
        takes_full_axis = params["slice_sizes"][axis : axis + 1] == first.shape[axis : axis + 1]
        indices_have_axis = bool(inputs[1].tracked)
        return (
            not first_input_has_axis or is_batch_axis or (takes_full_axis and not indices_have_axis)
        )
    if name.startswith("scatter"):
        _, indices, updates = inputs
        dims = params["dimension_numbers"]
        updates_full_axis = axis not in dims.scatter_dims_to_operand_dims and not indices.tracked
        return bool(updates.tracked) and (updates_full_axis or axis in dims.operand_batching_dims)
    if name == "dynamic_update_slice":  # The update, which is the second input, must span the axis.
        return bool(inputs[1].tracked)
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "conv_general_dilated":  # The inputs are the images and the kernel.
        is_batch_axis = first_input_has_axis and axis == params["dimension_numbers"].lhs_spec[0]
        return is_batch_axis and not inputs[1].tracked and params["batch_group_count"] == 1
    if name in ("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        window, stride = params["window_dimensions"][axis], params["window_strides"][axis]
        return {window, stride} == {1} and not any(params["padding"][axis])
    return name in _ELEMENTWISE or name in _SAFE_IF_AXIS_IS_KEPT


def gathers_from_own_slice(gather: Equation, inputs: list[Operand], outputs: list[Operand]) -> bool:
    """Returns whether slice `i` of a gather reads only slice `i`, as `x[arange(n), labels]` does.

    The caller has checked that the first index, `arange(n)` here, counts along the tracked axis.
    """
    operands, dims = [*inputs, *outputs], gather.params["dimension_numbers"]
    if any(len(operand.tracked) != 1 for operand in operands):
        return False
    (axis,) = inputs[0].tracked
    return (
        len(_tracked_sizes(operands)) == 1
        and dims.start_index_map[0] == axis
        and axis in dims.collapsed_slice_dims
    )


def sums_over_tracked_axis(
    equation: Equation, inputs: list[Operand], outputs: list[Operand]
) -> bool:
    """Returns whether an equation adds up one term per slice along the tracked axis."""
    axis_counts = [len(operand.tracked) for operand in inputs]
    if any(operand.tracked for operand in outputs) or max(axis_counts, default=0) != 1:
        return False
    if equation.primitive.name == "dot_general" and axis_counts == [1, 1]:
        contracted_pairs = zip(*equation.params["dimension_numbers"][0], strict=True)
        return (inputs[0].tracked[0], inputs[1].tracked[0]) in contracted_pairs
    is_bincount = equation.primitive.name == "scatter-add" and axis_counts == [0, 1, 1]
    return is_bincount or equation.primitive.name == "reduce_sum"


def is_linear(name: str, is_sum: list[bool]) -> bool:
    """Returns whether a primitive is linear in the inputs that `is_sum` marks.

    A linear function of sums over the tracked axis, such as `2 * sum(x)`, is again such a sum.
    """
    if name in ("mul", "div"):
        return is_sum == [True, False] or (name == "mul" and is_sum == [False, True])
    return all(is_sum) and name in ("add", "sub", "neg", "reduce_sum", "stack", "concatenate")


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
