"""Scans a recurrent cell, such as an LSTM's, over time, with a fast gradient for the params."""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxnn._backend.vmap_rules import move_vmap_axis_first
from jaxnn._core.types import Array, Params, PyTree

# `(hidden,)` for a GRU, or `(hidden, cell)` for an LSTM. `hidden` is also the time step's output.
CellState = tuple[Array, ...]


class Cell(Protocol):
    """One time step of a recurrent layer, split into its matmuls and its elementwise gates."""

    def preactivations(self, params: Params, hidden: Array, x: Array, /) -> PyTree:
        """Returns the gates' pre-activations, for `hidden` and `x` of shape `(rows, features)`.

        Only this method uses the params. `rows` is the batch size, or `time * batch`.
        """

    def step(self, state: CellState, preactivations: PyTree, mask: Array | None, /) -> CellState:
        """Returns the next state. Rows for which `mask` is False keep their state."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def scan_cell(
    cell: Cell, reverse: bool, params: Params, initial: CellState, x: Array, mask: Array | None
) -> tuple[CellState, Array]:
    """Runs `cell` over a sequence, and returns the final state and the output of each time step.

    `x` has shape `(time, batch, features)`. `mask` has shape `(time, batch)`, and is False at
    padded time steps.
    """

    def step(state: CellState, inputs: PyTree) -> PyTree:
        x_t, mask_t = inputs
        new_state = cell.step(state, cell.preactivations(params, state[0], x_t), mask_t)
        return new_state, new_state[0]

    # Under `vmap`, this function and its JVP rule must put the mapped axis in the same position.
    return move_vmap_axis_first(jax.lax.scan(step, initial, (x, mask), reverse=reverse))


@scan_cell.defjvp
def _scan_cell_jvp(cell: Cell, reverse: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """Computes the usual JVP, but the tangent due to the params is one matmul over all time.

    The matmuls of the forward pass stay inside the loop, where their results are still in cache
    when they are used. A name that starts with `d_` is a tangent, and `preacts` are the
    pre-activations from `cell.preactivations`.
    """
    params, initial, x, mask = primals
    d_params, d_initial, d_x, _ = tangents

    def step(state: CellState, inputs: PyTree) -> PyTree:
        x_t, mask_t = inputs
        preacts = cell.preactivations(params, state[0], x_t)
        return cell.step(state, preacts, mask_t), (state, preacts)

    # `states` has the state before each time step, so the outputs are shifted by one step from it.
    final, (states, preacts) = jax.lax.scan(step, initial, (x, mask), reverse=reverse)
    hiddens, final_hidden = states[0], final[0][None]
    if reverse:
        y = jnp.concatenate([final_hidden, hiddens])[:-1]
    else:
        y = jnp.concatenate([hiddens, final_hidden])[1:]

    def preacts_of_all_steps(params: Params, x: Array) -> PyTree:
        flat = cell.preactivations(
            params, jax.lax.collapse(hiddens, 0, 2), jax.lax.collapse(x, 0, 2)
        )
        return jax.tree.map(lambda a: a.reshape(*x.shape[:2], a.shape[-1]), flat)

    # The tangent due to the params and `x`. The loop below adds the hidden state's contribution.
    _, d_preacts = jax.jvp(preacts_of_all_steps, (params, x), (d_params, d_x))

    # The gates are cheaper to recompute in the backward pass than to save.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent_step(d_state: CellState, inputs: PyTree) -> PyTree:
        state, preacts, d_preacts, (x_t, mask_t) = inputs
        _, d_from_hidden = jax.jvp(
            lambda h: cell.preactivations(params, h, x_t), state[:1], d_state[:1]
        )
        d_preacts = jax.tree.map(jnp.add, d_preacts, d_from_hidden)
        _, d_new_state = jax.jvp(
            lambda state, preacts: cell.step(state, preacts, mask_t),
            (state, preacts),
            (d_state, d_preacts),
        )
        return d_new_state, d_new_state[0]

    inputs = states, preacts, d_preacts, (x, mask)
    d_final, d_y = jax.lax.scan(tangent_step, d_initial, inputs, reverse=reverse)
    return move_vmap_axis_first(((final, y), (d_final, d_y)))
