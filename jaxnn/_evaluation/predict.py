"""Defines `predict`, which computes a model's outputs for a data set of any size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.compiling import Compiled, compiled
from jaxnn._core import checks, padded
from jaxnn._core.caching import memoize_by_placement
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, Params, State
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import data_checks, final_activation, scoring
from jaxnn._engine.hardware import Hardware
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._engine.plan import Plan
from jaxnn._evaluation.transfer import (
    approve_one_piece,
    approve_pieces,
    is_one_piece,
    place_variables,
)
from jaxnn._model.apply import has_input_checks
from jaxnn._model.boundary import api_boundary
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.structure import model_traits


@overload
def predict(
    model: Layer | Callable[[Params, Inputs], ArrayLike | Padded],
    params: Params,
    x: Inputs,
    *,
    state: State = None,
    batch_size: int | np.integer | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
    logits: bool = False,
) -> Array: ...


@overload
def predict(
    model: Callable[[Params, Inputs], Mapping[str, Inputs]],
    params: Params,
    x: Inputs,
    *,
    state: State = None,
    batch_size: int | np.integer | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
    logits: bool = False,
) -> dict[str, Array]: ...


@api_boundary
def predict(
    model: Model,
    params: Params,
    x: Inputs,
    *,
    state: State = None,
    batch_size: int | np.integer | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
    logits: bool = False,
) -> Array | dict[str, Array]:
    """Computes a model's outputs for a data set of any size, a few rows (examples) at a time.

    The model runs in inference mode, so the outputs are those of `model.apply(params, x)`. Use
    `predict` when the data set is too large to pass through the model at once.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(rows, ...)`: an array, a `Padded` batch of sequences, or a pytree of
            them. NumPy, h5py and zarr arrays are sent to the device one slice at a time.
        state: The model's state, such as batch norm's running statistics. Leave it out if the model
            has none.
        batch_size: The maximum number of rows to compute at once, as in `evaluate`. By default,
            jaxnn picks a size that suits the device.
        mesh: A `jax.sharding.Mesh`, to use several devices. The rows are sharded over its first
            axis.
        key: A random key, for layers that sample at inference.
        logits: Whether to return the values before a final softmax or sigmoid. Logits can still
            rank rows whose probabilities round to 0 or 1.

    Returns:
        The outputs, of shape `(rows, ...)`, in any dict or other pytree that the model returns.
        A `Padded` output is returned as a plain array with zeros in its padding.

    >>> import jaxnn
    >>> key, model = jax.random.key(0), jaxnn.Dense(2, 2)
    >>> x = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]])
    >>> outputs = jaxnn.predict(model, model.init(key), x)
    >>> outputs.shape
    (4, 2)
    >>> print(np.asarray(jaxnn.softmax(outputs)[0]).round(2))  # The first row's probabilities.
    [0.43 0.57]
    """
    layer, removed_activation = as_layer(model), None
    if checks.flag("logits", logits):
        layer, removed_activation = layer._split_final_activation()
    # Ragged inputs differ in their number of rows, as a graph's nodes and edges do.
    rows = as_rows(x, ragged=model_traits(layer).mixes_rows)
    max_rows = checks.optional_integer("batch_size", batch_size)
    variables = Variables(params, state, checks.optional_key(key))
    if logits and not removed_activation:
        _check_outputs_are_logits(trace_model(layer, variables, rows))
    return _prepare((variables, rows), layer, max_rows, mesh)(variables, rows)


@memoize_by_placement
def _prepare(
    arrays: tuple[Variables, Rows], layer: Layer, max_rows: int | None, mesh: Mesh | None
) -> Callable[[Variables, Rows], Inputs]:
    """Does the work that depends only on shapes, and returns a function that does the rest."""
    variables, rows = arrays
    if not rows.size and not rows.is_ragged:
        outputs = padded.strip_lengths(trace_model(layer, variables, rows).outputs)
        return lambda *_: jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), outputs)
    checks_inputs, on_host = has_input_checks(layer, rows.x), rows.on_host

    def prepare_on(hardware: Hardware) -> Callable[[Variables, Rows], Inputs]:
        # The plan says how many rows to compute at once. None means no loss and no metrics.
        plan = scoring.choose_plan(layer, None, hardware, variables, rows, max_rows)
        make_function = functools.partial(compiled, scoring.outputs, layer)
        if is_one_piece(rows, hardware):
            run = approve_one_piece(plan, make_function, variables, rows)
        else:
            run = functools.partial(_predict_in_pieces, plan, make_function)

        def check_and_run(variables: Variables, rows: Rows) -> Inputs:
            if checks_inputs:
                data_checks.check_inputs(layer, variables, rows)
            outputs = run(variables, rows)
            if on_host:  # JAX may read a NumPy array in place, and the caller may refill it.
                jax.block_until_ready(jax.tree.leaves(outputs)[0])
            return outputs

        return check_and_run

    return Hardware.from_arrays(rows.arrays[0], variables.params, mesh).prepare(prepare_on)


def _predict_in_pieces(
    plan: Plan, make_function: Callable[[Plan], Compiled], variables: Variables, rows: Rows
) -> Inputs:
    """Sends the rows to the devices in slices ("pieces"), and concatenates the outputs."""
    with devices.unset_user_mesh(plan.hardware.mesh):
        placed = place_variables(variables, plan.hardware)
        run_piece, pieces = approve_pieces(
            plan, make_function, placed, rows, select=lambda piece: Rows(piece.x)
        )
        piece_outputs, rows_left = [], rows.size
        for index, piece in enumerate(pieces):
            outputs = run_piece(scoring.with_piece_key(placed, index), Rows(piece.x))
            outputs = devices.to_local(outputs, plan.hardware.mesh)
            if rows_left < piece.size:  # Drop the padding rows that fill up the last piece.
                outputs = Rows(outputs).cut(0, rows_left).x
            rows_left -= piece.size
            # Without blocking, async dispatch would put every piece on the device at once.
            piece_outputs.append(jax.block_until_ready(outputs))
        if len(piece_outputs) == 1:
            return piece_outputs[0]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *piece_outputs)


def _check_outputs_are_logits(trace: ModelTrace) -> None:
    """Raises if the model's own code ends in a softmax or sigmoid, which cannot be removed."""
    if activation := final_activation.find_in_trace(trace):
        raise ValueError(
            f"logits=True cannot remove the final {activation} from this model. Have the model "
            f"return logits, or end a Sequential with Activation({activation!r})."
        )
