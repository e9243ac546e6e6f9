"""`layer_outputs`: runs a `Sequential` and returns the activations after each of its layers."""

from __future__ import annotations

import jax

from jaxnn._core import checks, padded
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._model.apply import checked_inputs
from jaxnn._model.call import run_part
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import parts_of
from jaxnn.layers._containers import Sequential


def layer_outputs(
    model: Layer, params: Params, x: Inputs, *, state: State = None, key: Array | None = None
) -> list[Inputs]:
    """Returns the outputs of each layer of a `Sequential`, in inference mode.

    Args:
        model: A `Sequential`. Any other model counts as a single layer.
        params: The model's params.
        x: The inputs: an array, a `Padded` batch of sequences, or a pytree of them.
        state: The running statistics, if the model has any.
        key: A random key, for layers that sample at inference.

    Returns:
        A list with the outputs of each layer. The last entry is the model's outputs. To look inside
        nested layers, use `parts.capture`.

    >>> from jaxnn import mlp
    >>> model = mlp([2, 8, 3])
    >>> [y.shape for y in layer_outputs(model, model.init(jax.random.key(0)), np.ones((5, 2)))]
    [(5, 8), (5, 8), (5, 3)]
    """
    require_layer("model", model)
    # A subclass with its own `forward` may do more than run the layers in order.
    if not isinstance(model, Sequential) or type(model).forward is not Sequential.forward:
        return [model.apply(params, x, state=state, key=key)]
    x = checked_inputs(model, params, state, x)
    return _run_layers(model, params, state, x, checks.optional_key(key))


@jax.jit
def _run_layers(
    model: Sequential, params: Params, state: State, x: Inputs, key: Array | None
) -> list[Inputs]:
    """Mirrors `Sequential.forward`, including each layer's random key, but keeps every output."""
    state = check_params_and_state(model, params, state)
    model._require_entries(params, state)  # Raises unless there is one entry per layer.
    outputs = []
    for i, (name, layer) in enumerate(parts_of(model).items()):
        x, _ = run_part(name, layer, params[name], state[name], x, Context(key=key).child(i))
        outputs.append(padded.strip_lengths(x))  # A `Padded` becomes a plain array.
    return outputs
