"""Proves from a traced program that it computes each entry along some axis alone.

The program is traced with a rare prime as that axis's size, so the axis shows in every array that
has it. Then each operation can be judged by itself. The proof compiles nothing and needs no data.
It is cautious: a program that it cannot prove may still be independent.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend import core

from jaxnn._core import traces
from jaxnn._core.traces import Equation, Program
from jaxnn._core.types import Leaf, PyTree

TRUSTED = "jaxnn_trusted"  # Operations in a named scope of this name need no proof.
_RARE_SIZES = 1009, 1013, 1019, 1021
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "remat2", "cond", "scan", "while"}
# These are safe once it is known that the axis passes through whole.
_SAFE = {
    *("broadcast_in_dim", "transpose", "squeeze", "dot_general", "slice", "dynamic_slice"),
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"),
    *("argmax", "argmin", "optimization_barrier", "random_bits", "stack", "unstack"),
}
# These are safe unless they work along the axis.
_ALONG_AN_AXIS = {
    *("concatenate", "split", "sort", "rev", "iota", "top_k"),
    *("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"),
}
_ELEMENTWISE_OPTIONS = {"accuracy", "y", "new_dtype", "out_dtype", "weak_type", "sharding", "name"}


def rare_sizes(tree: PyTree) -> list[int]:
    """At least two sizes of which no axis in `tree` is a multiple."""
    sizes = {size for leaf in jax.tree.leaves(tree) for size in np.shape(leaf) if size}
    return [*(rare for rare in _RARE_SIZES if all(size % rare for size in sizes)), 997, 991]


def marked_axes(array: Leaf, rare: int) -> list[int]:
    """A multiple of the rare size is that axis, merged with others."""
    return [i for i, size in enumerate(getattr(array, "shape", ())) if size and size % rare == 0]


def is_proven(program: Program, rare: int, at_another_size: Program) -> bool:
    """The second trace shows constants that depend on the size, as in `x / len(x)`."""
    return _is_independent(program, rare) and set(_constants(program)) == set(
        _constants(at_another_size)
    )


def _untrusted(program: Program) -> Iterator[Equation]:
    return (e for e in traces.bare(program).eqns if TRUSTED not in str(e.source_info.name_stack))


def _constants(program: Program) -> Iterator[bytes]:
    for equation in _untrusted(program):
        for operand in equation.invars:
            if isinstance(operand, core.Literal):
                yield np.asarray(operand.val).tobytes()
        for inner in core.jaxprs_in_params(equation.params):
            yield from _constants(inner)


def _is_independent(program: Program, rare: int) -> bool:
    constants = set(traces.bare(program).constvars)
    for equation in _untrusted(program):
        marked = [v for v in equation.invars if marked_axes(v.aval, rare)]
        if any(isinstance(v, core.Literal) or v in constants for v in marked):
            return False  # A constant with an entry for each position.
        if equation.primitive.name in _CALLS:
            steps_through_it = equation.params.get("length", 1) % rare == 0
            inner = core.jaxprs_in_params(equation.params)
            if steps_through_it or not all(_is_independent(body, rare) for body in inner):
                return False
        elif not _is_safe(equation, rare):
            return False
    return True


def _is_safe(equation: Equation, rare: int) -> bool:
    name, options = equation.primitive.name, equation.params
    inputs, outputs = ([v.aval for v in side] for side in (equation.invars, equation.outvars))
    marked = [(array, axes) for array in inputs + outputs if (axes := marked_axes(array, rare))]
    if not marked:
        return True
    pairs_entries = any(len(axes) > 1 for _, axes in marked)
    if pairs_entries or not outputs or not all(marked_axes(array, rare) for array in outputs):
        return False
    if name == "reshape":
        leading = {math.prod(array.shape[: axes[0]]) for array, axes in marked}
        return len(leading) == 1 and options["dimensions"] is None
    if len({array.shape[axes[0]] for array, axes in marked}) > 1:
        return False
    first, (axis,) = marked[0]
    is_operand_marked = bool(inputs) and first is inputs[0]
    if name in _ALONG_AN_AXIS:
        along = options.get("dimensions", options.get("dimension", options.get("axis", -1)))
        return axis not in np.ravel(along) % first.ndim
    if name == "gather":
        is_whole = is_operand_marked and options["slice_sizes"][axis] == first.shape[axis]
        batched = options["dimension_numbers"].operand_batching_dims
        return not is_operand_marked or is_whole or axis in batched
    if name.startswith("scatter"):
        is_indexed = axis in options["dimension_numbers"].scatter_dims_to_operand_dims
        return not is_indexed and bool(marked_axes(inputs[2], rare))
    if name == "dynamic_update_slice":
        return bool(marked_axes(inputs[1], rare))
    if name == "pad":
        return not any(options["padding_config"][axis])
    if name == "conv_general_dilated":
        return is_operand_marked and axis == options["dimension_numbers"].lhs_spec[0]
    if name.startswith("reduce_window"):
        return options["window_dimensions"][axis] == 1 and not any(options["padding"][axis])
    is_elementwise = options.keys() <= _ELEMENTWISE_OPTIONS and all(
        (array.ndim, axes) == (first.ndim, [axis]) for array, axes in marked
    )
    return name in _SAFE or is_elementwise
