"""What the proof knows of each of JAX's operations. One that is not named here is not trusted."""

from typing import NamedTuple

import numpy as np
from jax.extend import core

from jaxnn._core import jaxprs
from jaxnn._core.jaxprs import Equation
from jaxnn._core.types import Shape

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
# These are safe wherever the axis passes through them whole.
_PASSING = {
    *("broadcast_in_dim", "transpose", "squeeze", "dot_general", "slice", "dynamic_slice"),
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("argmax", "argmin", "stack", "unstack", "tile", "iota", "random_bits"),
}
# These are safe unless they work along the axis.
_ALONG_AN_AXIS = {
    *("concatenate", "split", "sort", "rev", "top_k"),
    *("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"),
}
_OPTIONS_WITH_SIZES = {"shape", "new_sizes", "limit_indices", "slice_sizes"}


class Operand(NamedTuple):
    """An argument or a result of an operation."""

    shape: Shape
    other_shape: Shape  # In the second trace.
    axes: list[int]  # Those whose size follows the axis in question.


def differ_only_in_sizes(p: Equation, q: Equation) -> bool:
    """Whether one operation in two traces has the same options, apart from shapes and bodies."""

    def options(equation: Equation) -> dict[str, object]:
        has_bodies = bool(jaxprs.sub_jaxprs(equation))
        return {
            name: value
            for name, value in equation.params.items()
            if name not in _OPTIONS_WITH_SIZES
            and not (has_bodies and ("jaxpr" in name or name == "branches"))
        }

    return p is q or jaxprs.same_options(options(p), options(q))


def keeps_the_axis_apart(equation: Equation, inputs: list[Operand], outputs: list[Operand]) -> bool:
    name, options = equation.primitive.name, equation.params
    if name == "dim_as_value" or "callback" in name:  # Each may give the size of the axis.
        return False
    with_axis = [operand for operand in inputs + outputs if operand.axes]
    if not with_axis:
        return True
    pairs_entries = any(len(operand.axes) > 1 for operand in with_axis)
    sizes = {(o.shape[o.axes[0]], o.other_shape[o.axes[0]]) for o in with_axis}
    if pairs_entries or len(sizes) > 1 or not all(operand.axes for operand in outputs):
        return False
    first = with_axis[0]
    axis, is_first_operand = first.axes[0], bool(inputs) and first is inputs[0]
    if name in _ALONG_AN_AXIS:
        along = options.get("dimensions", options.get("dimension", options.get("axis", -1)))
        return axis not in np.ravel(along) % len(first.shape)
    if name == "gather":
        is_batched = axis in options["dimension_numbers"].operand_batching_dims
        is_whole = options["slice_sizes"][axis:][:1] == first.shape[axis:][:1]
        return not is_first_operand or is_batched or (is_whole and not inputs[1].axes)
    if name.startswith("scatter"):
        numbers = options["dimension_numbers"]
        is_whole = axis not in numbers.scatter_dims_to_operand_dims and not inputs[1].axes
        return bool(inputs[2].axes) and (is_whole or axis in numbers.operand_batching_dims)
    if name == "dynamic_update_slice":
        return bool(inputs[1].axes)
    if name == "pad":
        return not any(options["padding_config"][axis])
    if name == "conv_general_dilated":
        is_batch = is_first_operand and axis == options["dimension_numbers"].lhs_spec[0]
        return is_batch and not inputs[1].axes and options["batch_group_count"] == 1
    if name in ("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        steps = (options[key][axis] for key in ("window_dimensions", "window_strides"))
        return set(steps) == {1} and not any(options["padding"][axis])
    return name in _ELEMENTWISE or name in _PASSING


def picks_own_entries(gather: Equation, inputs: list[Operand], outputs: list[Operand]) -> bool:
    """Whether each entry reads its own, given that its first index counts along the axis."""
    every, numbers = [*inputs, *outputs], gather.params["dimension_numbers"]
    if any(len(operand.axes) != 1 for operand in every):
        return False
    sizes = {(o.shape[o.axes[0]], o.other_shape[o.axes[0]]) for o in every}
    (axis,) = inputs[0].axes
    return len(sizes) == 1 and numbers.start_index_map[0] == axis in numbers.collapsed_slice_dims


def sums_along_the_axis(equation: Equation, inputs: list[Operand], outputs: list[Operand]) -> bool:
    """Whether it adds up one term for each entry along the axis."""
    counts = [len(operand.axes) for operand in inputs]
    if any(operand.axes for operand in outputs) or max(counts, default=0) != 1:
        return False
    if equation.primitive.name == "dot_general" and counts == [1, 1]:
        pairs = zip(*equation.params["dimension_numbers"][0], strict=True)
        return (inputs[0].axes[0], inputs[1].axes[0]) in pairs
    is_counting = equation.primitive.name == "scatter-add" and counts == [0, 1, 1]
    return is_counting or equation.primitive.name == "reduce_sum"


def is_linear(name: str, among: list[bool]) -> bool:
    """Whether an operation on sums, at these places among its operands, gives a sum again."""
    if name in ("mul", "div"):
        return among == [True, False] or (name == "mul" and among == [False, True])
    return all(among) and name in ("add", "sub", "neg", "reduce_sum", "stack", "concatenate")


def changes_nothing(equation: Equation) -> bool:
    """Whether it is the `1 *` or the `0 +` with which JAX spells a symbolic `arange`."""
    neutral = {"mul": 1, "add": 0}.get(equation.primitive.name)
    return any(isinstance(v, core.Literal) and v.val == neutral for v in equation.invars)
