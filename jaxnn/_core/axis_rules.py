"""States, for each JAX primitive that the proof trusts, along which axes it acts like `vmap`.

`proof.py` follows one axis, such as the batch axis, through a jaxpr. A primitive may only be
applied to that axis if slice `i` of its outputs is computed from slice `i` of its inputs. A rule
lists every such `AxisMap`: where the axis is in each input, and where it is in the outputs. For
`x @ w`, with `x` of shape `(batch, in)` and `w` of shape `(in, out)`, there are two:

    AxisMap(inputs=(0, None), output=0)    # The rows of `x` give the rows of the result.
    AxisMap(inputs=(None, 1), output=1)    # The columns of `w` give the columns of the result.

The contracted axis is in neither, so the proof rejects `x @ w` along it. A primitive with no rule
is rejected along every axis.

The proof also checks that the axis has the same size wherever it occurs. A rule can therefore say
that `slice` maps each axis to itself, and `table[:len(x)]` is still rejected. Only a map with None
for every input creates the axis, and all slices are then equal, as in a broadcast.

`tests/core/test_axis_rules.py` tests every rule against a Jacobian, and fails for an untested one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxnn._core.jaxprs import Equation
from jaxnn._core.types import Shape


class AxisMap(NamedTuple):
    """The positions of one axis in the inputs and outputs of an equation."""

    inputs: Sequence[int | None]  # None means that every slice reads all of that input.
    output: int  # The position is the same in all outputs.


class Call(NamedTuple):
    """What a rule needs to know about an equation."""

    shapes: list[Shape]  # Of the inputs.
    out_ndim: int
    params: dict[str, Any]


Rule = Callable[[Call], Iterable[AxisMap]]


def axis_maps(equation: Equation) -> list[AxisMap]:
    """Returns the axes along which the equation treats each slice independently."""
    rule = RULES.get(equation.primitive.name)
    if rule is None:
        return []
    shapes = [variable.aval.shape for variable in equation.invars]
    return list(rule(Call(shapes, equation.outvars[0].aval.ndim, equation.params)))


def _without(ndim: int, *excluded: Iterable[int]) -> list[int]:
    """Returns the axes of an array with `ndim` axes, except for the `excluded` ones."""
    dropped = {int(axis) for axes in excluded for axis in axes}
    return [axis for axis in range(ndim) if axis not in dropped]


def _unless_broadcast(shape: Shape, axis: int) -> int | None:
    """Returns `axis`, or None if the input is a scalar or has size 1 there, and so is broadcast."""
    return axis if shape and shape[axis] != 1 else None


def _in_place(call: Call, axes: Iterable[int], num_arrays: int | None = None) -> Iterator[AxisMap]:
    """Maps each of `axes` to itself. Inputs after the first `num_arrays` are scalars."""
    num_arrays = num_arrays or len(call.shapes)
    for axis in axes:
        yield AxisMap([axis] * num_arrays + [None] * (len(call.shapes) - num_arrays), axis)


def _elementwise(call: Call) -> Iterator[AxisMap]:
    for axis in range(call.out_ndim):
        yield AxisMap([_unless_broadcast(shape, axis) for shape in call.shapes], axis)


def _bitcast(call: Call) -> Iterator[AxisMap]:
    # A cast to another width adds or removes a last axis.
    return _in_place(call, range(min(len(call.shapes[0]), call.out_ndim)))


def _works_along(param: str) -> Rule:
    """Returns the rule for a primitive that mixes only the axis or axes named by `param`."""

    def rule(call: Call) -> Iterator[AxisMap]:
        mixed = call.params.get(param, -1)
        axes = mixed if isinstance(mixed, Sequence) else [mixed % call.out_ndim]
        return _in_place(call, _without(call.out_ndim, axes))

    return rule


def _removes(param: str) -> Rule:
    """Returns the rule for a primitive that removes the axis or axes named by `param`."""

    def rule(call: Call) -> Iterator[AxisMap]:
        removed = call.params[param]
        kept = _without(
            len(call.shapes[0]), removed if isinstance(removed, Iterable) else [removed]
        )
        return (AxisMap([axis], position) for position, axis in enumerate(kept))

    return rule


def _stack(call: Call) -> Iterator[AxisMap]:
    for axis, position in enumerate(_without(call.out_ndim, [call.params["axis"]])):
        yield AxisMap([axis] * len(call.shapes), position)


def _transpose(call: Call) -> Iterator[AxisMap]:
    return (AxisMap([axis], position) for position, axis in enumerate(call.params["permutation"]))


def _broadcast(call: Call) -> Iterator[AxisMap]:
    sources = {position: axis for axis, position in enumerate(call.params["broadcast_dimensions"])}
    for position in range(call.out_ndim):
        axis = sources.get(position)
        yield AxisMap([None if axis is None else _unless_broadcast(call.shapes[0], axis)], position)


def _iota(call: Call) -> Iterator[AxisMap]:
    # The slices differ along `dimension`. The proof tracks that case as its status `INDEX`.
    return (AxisMap([], axis) for axis in _without(call.out_ndim, [call.params["dimension"]]))


def _slice(call: Call) -> Iterator[AxisMap]:
    return _in_place(call, range(call.out_ndim), num_arrays=1)


def _update_slice(call: Call) -> Iterator[AxisMap]:
    return _in_place(call, range(call.out_ndim), num_arrays=2)


def _pad(call: Call) -> Iterator[AxisMap]:
    # Padding by (1, -1) keeps the size but shifts the slices, so equal sizes are not enough.
    config = call.params["padding_config"]
    axes = (axis for axis, amounts in enumerate(config) if all(a == 0 for a in amounts))
    return _in_place(call, axes, num_arrays=1)


def _reduce_window(call: Call) -> Iterator[AxisMap]:
    params = call.params
    for axis in range(call.out_ndim):
        sizes = (params[p][axis] for p in ("window_dimensions", "window_strides", "base_dilation"))
        if all(size == 1 for size in sizes) and all(a == 0 for a in params["padding"][axis]):
            yield AxisMap([axis], axis)


def _matmul(call: Call) -> Iterator[AxisMap]:
    # The result has the batch axes, then the free axes of the left operand, then of the right one.
    (left_contracted, right_contracted), (left_batch, right_batch) = call.params[
        "dimension_numbers"
    ]
    left_free = _without(len(call.shapes[0]), left_contracted, left_batch)
    right_free = _without(len(call.shapes[1]), right_contracted, right_batch)
    sources = [
        *zip(left_batch, right_batch, strict=True),
        *((axis, None) for axis in left_free),
        *((None, axis) for axis in right_free),
    ]
    return (AxisMap(inputs, position) for position, inputs in enumerate(sources))


def _convolution(call: Call) -> Iterator[AxisMap]:
    numbers = call.params["dimension_numbers"]  # Each spec starts with the batch axis.
    if call.params["batch_group_count"] == 1:
        yield AxisMap([numbers.lhs_spec[0], None], numbers.out_spec[0])


def _gather(call: Call) -> Iterator[AxisMap]:
    """The inputs are the array and the indices, whose last axis holds one index vector."""
    numbers = call.params["dimension_numbers"]
    array_ndim = len(call.shapes[0])
    # An axis of the array that is copied whole, and not indexed.
    copied = _without(array_ndim, numbers.collapsed_slice_dims, numbers.operand_batching_dims)
    for axis, position in zip(copied, numbers.offset_dims, strict=True):
        if axis not in numbers.start_index_map:
            yield AxisMap([axis, None], position)
    # An axis of the indices. It may be paired with an axis of the array, as under `vmap`.
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for axis, position in enumerate(_without(call.out_ndim, numbers.offset_dims)):
        yield AxisMap([paired.get(axis), axis], position)


def _scatter(call: Call) -> Iterator[AxisMap]:
    """The inputs are the array, the indices and the updates. The output is like the array."""
    numbers = call.params["dimension_numbers"]
    # An axis of the array that is updated whole, and not indexed.
    whole = _without(call.out_ndim, numbers.inserted_window_dims, numbers.operand_batching_dims)
    for axis, update_axis in zip(whole, numbers.update_window_dims, strict=True):
        if axis not in numbers.scatter_dims_to_operand_dims:
            yield AxisMap([axis, None, update_axis], axis)
    # An axis that all three inputs share, as under `vmap`.
    update_axes = _without(len(call.shapes[2]), numbers.update_window_dims)
    pairs = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    for axis, index_axis in pairs:
        yield AxisMap([axis, index_axis, update_axes[index_axis]], axis)


ARITHMETIC = (
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh"),
    *("tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma"),
    *("polygamma", "igamma", "igammac", "bessel_i0e", "bessel_i1e", "floor", "ceil", "round"),
    *("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "is_finite", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("real", "imag", "complex", "conj", "nextafter", "reduce_precision"),
)
_COPIES = (
    *("convert_element_type", "copy", "stop_gradient", "name", "sharding_constraint", "pvary"),
    "tile",  # With equal sizes, it either leaves an axis alone or broadcasts it from size 1.
)
_REDUCTIONS = (
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("argmax", "argmin"),
)
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")
_SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")

RULES: dict[str, Rule] = {
    **dict.fromkeys((*ARITHMETIC, *_COPIES), _elementwise),
    **dict.fromkeys(_REDUCTIONS, _removes("axes")),
    **dict.fromkeys((*_CUMULATIVE, "split", "top_k"), _works_along("axis")),
    **dict.fromkeys(("concatenate", "sort"), _works_along("dimension")),
    **dict.fromkeys(("slice", "dynamic_slice"), _slice),
    **dict.fromkeys(_WINDOWS, _reduce_window),
    **dict.fromkeys(_SCATTERS, _scatter),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _matmul,
    "dynamic_update_slice": _update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "rev": _works_along("dimensions"),
    "squeeze": _removes("dimensions"),
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _removes("axis"),
}
