"""`predict`: a model's outputs for a data set of any size."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._backend.compiling import compiled
from jaxnn._core import checks, padded
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import data_checks, final_activation, scoring
from jaxnn._engine.model_trace import ModelTrace, Variables, trace_model
from jaxnn._engine.target import Target
from jaxnn._evaluation.sending import on_mesh, pieces_for
from jaxnn._model.function import Model, as_layer
from jaxnn._model.structure import model_traits


@entry_point
def predict(
    model: Model,
    params: Params,
    x: Inputs,
    *,
    state: State = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    key: Array | None = None,
    logits: bool = False,
) -> Inputs:
    """Runs a model on a data set of any size, a few rows at a time.

    The other arguments are those of `evaluate`.

    Args:
        logits: Whether to give the values before a final softmax or sigmoid. They keep the order
            of rows whose probabilities round to 0 or 1.

    Returns:
        An array or a dict of them, with zeros at padded steps.

    >>> from jaxnn import Activation
    >>> predict(Activation("sigmoid"), {}, [[20.0], [23.0]], logits=True).tolist()
    [[20.0], [23.0]]
    """
    layer, removed = as_layer(model), None
    if checks.flag("logits", logits):
        layer, removed = layer._split_final_activation()
    rows = as_rows(x, ragged=model_traits(layer).mixes_rows)
    batch_size = checks.optional_count("batch_size", batch_size)
    variables = Variables(params, state, checks.optional_key(key))
    if logits and not removed:
        _refuse_hidden_activation(trace_model(layer, variables, rows))
    if not rows.size and not rows.is_ragged:
        outputs = padded.strip_lengths(trace_model(layer, variables, rows).outputs)
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), outputs)

    def outputs_on(target: Target) -> Inputs:
        plan = scoring.choose_plan(layer, None, target, variables, rows, batch_size)
        scoring.check_fits_in_memory(plan)
        data_checks.check_inputs(layer, variables, rows)
        outputs_of, placed = compiled(scoring.outputs, layer, plan), on_mesh(variables, target)
        parts, left = [], rows.size
        for number, piece in enumerate(pieces_for(plan, rows)):
            part = outputs_of(scoring.with_piece_key(placed, number), Rows(piece.x))
            part = devices.to_local(part, target.mesh)
            part = Rows(part).cut(0, left).x if left < piece.size else part
            left -= piece.size
            # Waiting keeps the pieces that are still to come off the device.
            parts.append(jax.block_until_ready(part))
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: jnp.concatenate(a), *parts)

    target = Target.of(rows.arrays[0], params, mesh)
    with devices.use_mesh(target.mesh):
        return target.run(outputs_on)


def _refuse_hidden_activation(trace: ModelTrace) -> None:
    if hidden := final_activation.find_in_trace(trace):
        raise ValueError(
            f"logits=True cannot take the {hidden} off this model. Have it return logits, or "
            f"end a Sequential with Activation({hidden!r})."
        )
