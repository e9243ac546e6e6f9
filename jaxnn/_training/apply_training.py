"""Runs a model in training mode, for users who write their own training loop."""

from __future__ import annotations

import jax

from jaxnn._core import checks
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model import extras
from jaxnn._model.apply import checked_inputs, jitted_forward
from jaxnn._model.boundary import api_boundary
from jaxnn._model.extras import Extras
from jaxnn._model.function import Model, as_layer


@api_boundary
def apply_training(
    model: Model, params: Params, x: Inputs, *, key: Array | None = None, state: State = None
) -> OutputsAndState:
    """Runs a model in training mode, and returns its outputs and its new state.

    Dropout is on, and batch norm uses the statistics of the batch. As with `jax.jit`, the model is
    traced once per input shape, so later changes to a global variable have no effect.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(batch, ...)`: an array, `Padded` sequences, or a pytree of them.
        key: The random key for dropout and other random layers. Use a new key for each step.
        state: The running statistics, if the model has any.

    Returns:
        The outputs, in the same form as those of `model.apply`, and the new running statistics.

    Raises:
        ValueError: If a layer adds an auxiliary loss. Use `apply_with_extras` for such a model.

    >>> from jaxnn import BatchNorm
    >>> norm = BatchNorm(1, momentum=0.5)
    >>> y, state = apply_training(norm, norm.init(None), [[0.0], [4.0]], state=norm.init_state())
    >>> y.round().tolist(), state["mean"].tolist()
    ([[-1.0], [1.0]], [1.0])
    """
    y, state, added = _apply_and_collect(model, params, x, key, state, training=True)
    # `_lost` names the losses and logs that were added inside the user's own `scan` or `vmap`.
    dropped = [*added.losses, *added._lost]
    if dropped:
        raise ValueError(
            f"a layer adds {dropped[0]!r}, which apply_training would drop. Use "
            "jaxnn.apply_with_extras, and add the mean of each of extras.losses to your objective."
        )
    return y, state


@api_boundary
def apply_with_extras(
    model: Model,
    params: Params,
    x: Inputs,
    *,
    key: Array | None = None,
    state: State = None,
    training: bool = True,
) -> tuple[Inputs, State, Extras]:
    """Runs a model, and also returns the auxiliary losses and logs that its layers add.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(batch, ...)`: an array, a `Padded`, or a pytree of them.
        key: The random key for dropout and other random layers. Use a new key for each step.
        state: The running statistics, if the model has any.
        training: True runs the model like `apply_training`, and False like `model.apply`.

    Returns:
        The outputs, the new state, and an object with the dicts `.losses` and `.logs`. Each loss
        keeps the shape with which it was added: `()` or `(batch,)`.

    >>> from jaxnn import Layer
    >>> class Small(Layer):
    ...     def forward(self, params, state, x, context):
    ...         context.add_loss("size", abs(x).sum(axis=1))
    ...         return x, state
    >>> apply_with_extras(Small(), {}, [[1.0, -2.0]])[2].losses["size"].tolist()
    [3.0]
    """
    y, new_state, added = _apply_and_collect(
        model, params, x, key, state, checks.flag("training", training)
    )
    extras.check(added, rows=len(jax.tree.leaves(y)[0]))  # Raises for lost or misshapen extras.
    return y, new_state if training else state, added


def _apply_and_collect(
    model: Model, params: Params, x: Inputs, key: Array | None, state: State, training: bool
) -> tuple[Inputs, State, Extras]:
    layer = as_layer(model)
    x = checked_inputs(layer, params, state, x)
    return jitted_forward(
        layer, params, state, x, checks.optional_key(key), training, collects=True
    )
