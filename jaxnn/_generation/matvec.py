"""Faster multiplication by a 16-bit weight on CPU, for decoding one token at a time.

Decoding spends most of its time reading weights from memory, and XLA converts a 16-bit weight to
float32 in memory before using it. `eval_equation` spots such matmuls in a jaxpr, and computes them
in a form that converts the weight as it reads it.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_low_precision
from jaxnn._core.jaxprs import Equation
from jaxnn._core.types import Array

# `matvec_16bit` adds up each dot product in groups of this many terms while it reads the weight.
_FUSED_TERMS = 8


def eval_equation(equation: Equation, operands: Sequence[Array]) -> Sequence[Array]:
    """Evaluates a jaxpr equation, in a faster form if it is a matmul that suits `matvec_16bit`."""
    weight_index = _find_16bit_weight(equation)
    if weight_index is not None:
        return [_eval_16bit_matmul(equation, operands, weight_index)]
    return jaxprs.eval_equation(equation, operands)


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
