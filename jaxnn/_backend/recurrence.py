"""A recurrent layer's loop over time."""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxnn._backend.vmap_rules import mapped_axis_first
from jaxnn._core.types import Array, Params, PyTree

CellState = tuple[Array, ...]  # Its first entry is the output.


class Cell(Protocol):
    def sums(self, params: Params, hidden: Array, x: Array) -> PyTree:
        """All that involves the params, for matrices with any number of rows."""

    def step(self, carry: CellState, sums: PyTree, real: Array | None) -> CellState: ...


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def scan_cell(
    cell: Cell, reverse: bool, params: Params, start: CellState, x: Array, real: Array | None
) -> tuple[CellState, Array]:
    """The last carry and every step's output. Time is the first axis of `x` and `real`."""

    def step(carry: CellState, inputs: PyTree) -> PyTree:
        new = cell.step(carry, cell.sums(params, carry[0], inputs[0]), inputs[1])
        return new, new[0]

    return mapped_axis_first(jax.lax.scan(step, start, (x, real), reverse=reverse))


@scan_cell.defjvp
def _unroll_jvp(cell: Cell, reverse: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """The usual derivative, but the params' is one product over all steps, outside the loop.

    The forward products stay inside, where their results are still in cache when they are used.
    """
    (params, start, x, real), (d_params, d_start, d_x, _) = primals, tangents

    def step(carry: CellState, inputs: PyTree) -> PyTree:
        sums = cell.sums(params, carry[0], inputs[0])
        return cell.step(carry, sums, inputs[1]), (carry, sums)

    def all_sums(params: Params, x: Array) -> PyTree:
        matrices = (jax.lax.collapse(array, 0, 2) for array in (carries[0], x))
        flat = cell.sums(params, *matrices)
        return jax.tree.map(lambda a: a.reshape(*x.shape[:2], a.shape[-1]), flat)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Gates are cheaper to redo than to keep.
    def d_step(d_carry: CellState, inputs: PyTree) -> PyTree:
        carry, sums, d_sums, (x_now, is_real) = inputs
        fed_back = jax.jvp(lambda h: cell.sums(params, h, x_now), carry[:1], d_carry[:1])[1]
        changes = d_carry, jax.tree.map(jnp.add, d_sums, fed_back)
        new = jax.jvp(functools.partial(cell.step, real=is_real), (carry, sums), changes)[1]
        return new, new[0]

    last, (carries, sums) = jax.lax.scan(step, start, (x, real), reverse=reverse)
    ends = [carries[0], last[0][None]]
    y = jnp.concatenate(ends[::-1])[:-1] if reverse else jnp.concatenate(ends)[1:]
    inputs = carries, sums, jax.jvp(all_sums, (params, x), (d_params, d_x))[1], (x, real)
    return mapped_axis_first(((last, y), jax.lax.scan(d_step, d_start, inputs, reverse=reverse)))
