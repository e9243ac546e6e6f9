"""A recurrent layer's loop over time."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core.types import Array, PyTree

Carry = tuple[Array, ...]  # Its first entry is the output, and is multiplied by the weight.
Cell = Callable[[Carry, Array, PyTree], Carry]  # Of the carry, its product, and a step's inputs.


def _times(hidden: Array, weight: Array) -> Array:
    return jnp.matmul(hidden.astype(weight.dtype), weight, preferred_element_type=hidden.dtype)


def _scan(cell: Cell, reverse: bool, weight: Array, start: Carry, steps: PyTree) -> PyTree:
    def step(carry: Carry, inputs: PyTree) -> PyTree:
        product = _times(carry[0], weight)
        new = cell(carry, product, inputs)
        return new, (new[0], carry, product)

    return jax.lax.scan(step, start, steps, reverse=reverse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def unroll(
    cell: Cell, reverse: bool, weight: Array, start: Carry, steps: PyTree
) -> tuple[Carry, Array]:
    """The last carry and every step's output. Time is the first axis of `steps`."""
    last, (outputs, _, _) = _scan(cell, reverse, weight, start, steps)
    return last, outputs


@unroll.defjvp
def _unroll_jvp(cell: Cell, reverse: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """The usual derivative, but the weight's is one product over all steps, outside the loop."""
    (weight, _, steps), (d_weight, d_start, d_steps) = primals, tangents
    last, (outputs, carries, products) = _scan(cell, reverse, *primals)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Gates are cheaper to redo than to keep.
    def step(d_carry: Carry, inputs: PyTree) -> PyTree:
        point, (d_product, d_inputs) = inputs
        d_product += _times(d_carry[0], weight)
        new = jax.jvp(cell, point, (d_carry, d_product, d_inputs))[1]
        return new, new[0]

    inputs = (carries, products, steps), (_times(carries[0], d_weight), d_steps)
    return (last, outputs), jax.lax.scan(step, d_start, inputs, reverse=reverse)
