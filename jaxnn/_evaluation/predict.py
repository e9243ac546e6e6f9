"""`predict`: a model's outputs for a data set of any size."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core import checks, padded
from jaxnn._core.arrays import is_traced
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import data_checks, endings, scoring, versions
from jaxnn._engine.model_traces import Trained, trace
from jaxnn._engine.plan import Job
from jaxnn._engine.route import Target
from jaxnn._evaluation.sending import on_mesh, pieces_for
from jaxnn._model.function import Model, as_layer
from jaxnn._model.structure import promises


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
    """`model.apply`, in tiles.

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
    layer, ending = as_layer(model), None
    if checks.flag("logits", logits):
        layer, ending = layer._split_ending()
    rows = as_rows(x, ragged=promises(layer).mixes_rows)
    batch_size = checks.optional_count("batch_size", batch_size)
    target = Target.of(rows.arrays[0], params, mesh)
    trained = versions.for_scoring(
        layer, None, Trained(params, state, checks.optional_key(key)), rows
    )
    traced = trace(layer, trained, rows)
    if logits and not ending and (hidden := endings.hidden_ending(traced)):
        raise ValueError(
            f"logits=True cannot take the {hidden} off this model. Have it return logits, or "
            f"end a Sequential with Activation({hidden!r})."
        )
    if not rows.size and not rows.is_ragged:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), padded.plain(traced.outputs))

    def outputs_on(target: Target) -> Inputs:
        epoch = None if is_traced(trained) else rows
        job = Job(layer, None, trained, rows, target, most_rows=batch_size, epoch=epoch)
        route = scoring.route_that_fits(job)
        data_checks.check_inputs(layer, trained, rows)
        parts, shared, left = [], on_mesh(trained, target), rows.size
        for number, piece in enumerate(pieces_for(route, rows)):
            part = scoring.outputs(layer, route)(scoring.for_piece(shared, number), Rows(piece.x))
            part = devices.to_local(part, target.mesh)
            part = Rows(part).cut(0, left).x if left < piece.size else part
            left -= piece.size
            # Waiting keeps the pieces that are still to come off the device.
            parts.append(jax.block_until_ready(part))
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: jnp.concatenate(a), *parts)

    with devices.using(target.mesh):
        return target.run(outputs_on)
