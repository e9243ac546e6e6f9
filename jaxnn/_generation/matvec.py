"""Faster matrix-vector multiplication on CPU, for decoding one token at a time.

Decoding spends most of its time reading weights from memory. XLA reads a float32 weight with only
one core, and converts a 16-bit weight to float32 in memory before using it. `eval_equation` spots
such matmuls in a jaxpr, and computes them in forms that avoid both problems.
"""

import functools
import os
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_low_precision
from jaxnn._core.jaxprs import Equation
from jaxnn._core.types import Array

# `matvec_16bit` adds up each dot product in groups of this many terms while it reads the weight.
_FUSED_TERMS = 8


def eval_equation(
    equation: Equation, operands: Sequence[Array], argument_ids: Container[int]
) -> Sequence[Array]:
    """Evaluates a jaxpr equation, using a faster form if it is a large matrix-vector product.

    `argument_ids` has the `id` of each argument of the function that is being compiled.
    """
    # The weight must be an argument. To halve a computed weight, XLA would have to copy it.
    if _is_large_float32_matvec(equation) and id(operands[1]) in argument_ids:
        return [matvec_on_two_cores(*operands)]
    weight_index = _find_16bit_weight(equation)
    if weight_index is not None:
        return [_eval_16bit_matmul(equation, operands, weight_index)]
    return jaxprs.eval_equation(equation, operands)


def matvec_on_two_cores(x: Array, weight: Array) -> Array:
    """Computes `x @ weight` for `x` of shape `(1, in)`, as the sum of two halves.

    XLA runs a single matrix-vector product on one core, but runs a batch of two on two cores.
    """
    halves = x.reshape(2, 1, -1) @ weight.reshape(2, -1, weight.shape[1])
    return halves.sum(axis=0)


def should_use_two_cores(in_features: int, out_features: int) -> bool:
    """Returns whether a weight suits `matvec_on_two_cores`, which is then about 10% faster."""
    is_large = in_features * out_features >= 2**16
    return in_features % 2 == 0 and is_large and (os.cpu_count() or 1) > 1


def matvec_16bit(x: Array, weight: Array, input_axis: int) -> Array:
    """Multiplies `x` of shape `(batch, in)` by a 16-bit weight, and returns float32.

    `weight` has shape `(in, out)` if `input_axis` is 0, and `(out, in)` if it is 1. One fused loop
    converts the weight as it reads it, and adds up a few terms of each dot product. A matmul with a
    vector of ones then adds up the partial sums.
    """
    x = x.astype(jnp.float32)
    if weight.dtype == jnp.bfloat16:
        weight = jax.lax.bitcast_convert_type(weight, jnp.uint16)
    ones = jnp.ones(x.shape[1] // _FUSED_TERMS, x.dtype)
    if input_axis == 0:
        x = x.reshape(len(x), -1, _FUSED_TERMS, 1)
        weight = weight.reshape(1, len(ones), _FUSED_TERMS, -1)
    else:
        x = x.reshape(len(x), 1, _FUSED_TERMS, -1)
        weight = weight.reshape(1, len(weight), _FUSED_TERMS, -1)
    terms = (x[:, :, i] * _to_float32(weight[:, :, i]) for i in range(_FUSED_TERMS))
    partial_sums = functools.reduce(jnp.add, terms)
    if input_axis == 0:
        return jnp.stack([ones @ matrix for matrix in partial_sums])
    return partial_sums @ ones


def _to_float32(array: Array) -> Array:
    """Converts float16, or the bits of bfloat16 as uint16, to float32.

    bfloat16 is converted by a bit shift, because with `astype`, XLA would convert the entire weight
    before slicing it.
    """
    if array.dtype != jnp.uint16:
        return array.astype(jnp.float32)
    return jax.lax.bitcast_convert_type(array.astype(jnp.uint32) << 16, jnp.float32)


def _is_large_float32_matvec(equation: Equation) -> bool:
    """Returns whether `equation` is an `x @ weight` that suits `matvec_on_two_cores`."""
    if equation.primitive.name != "dot_general":
        return False
    x, weight, y = (variable.aval for variable in (*equation.invars, *equation.outvars))
    return (
        equation.params["dimension_numbers"] == (((1,), (0,)), ((), ()))  # `x @ weight`
        and x.dtype == weight.dtype == y.dtype == np.float32
        and x.ndim == weight.ndim == 2
        and x.shape[0] == 1
        and should_use_two_cores(*weight.shape)
    )


def _find_16bit_weight(equation: Equation) -> int | None:
    """Returns which operand is the weight, or None if `equation` does not suit `matvec_16bit`."""
    if equation.primitive.name != "dot_general":
        return None
    contracting_axes, batch_axes = equation.params["dimension_numbers"]
    operands = [variable.aval for variable in equation.invars]
    if batch_axes[0] or len(contracting_axes[0]) != 1:
        return None
    if any(operand.ndim != 2 or operand.dtype.itemsize > 4 for operand in operands):
        return None
    weight_index = 1 if operands[1].size > operands[0].size else 0
    weight, x = operands[weight_index], operands[1 - weight_index]
    in_features = weight.shape[contracting_axes[weight_index][0]]
    if not is_low_precision(weight) or weight.size < 2**14 or in_features % _FUSED_TERMS:
        return None
    # With more than 4 rows in `x`, the matmul takes longer than converting the weight.
    return weight_index if x.size // in_features <= 4 else None


def _eval_16bit_matmul(equation: Equation, operands: Sequence[Array], weight_index: int) -> Array:
    """Evaluates a `dot_general` with `matvec_16bit`, transposing its input and output as needed."""
    contracting_axes = [axis for (axis,) in equation.params["dimension_numbers"][0]]
    x_index = 1 - weight_index
    x = operands[x_index] if contracting_axes[x_index] == 1 else operands[x_index].T
    y = matvec_16bit(x, operands[weight_index], contracting_axes[weight_index])
    return (y if weight_index == 1 else y.T).astype(equation.outvars[0].aval.dtype)
