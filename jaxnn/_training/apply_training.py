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

    Call it in the loss function of your own training loop. Unlike in `model.apply`, dropout is on,
    and batch norm uses the statistics of the batch. As with `jax.jit`, the model is traced once per
    input shape, so later changes to a global variable have no effect.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(batch, ...)`: an array, `Padded` sequences, or a pytree of them.
        key: The random key for dropout and other random layers. Use a new key for each step.
        state: The model's state, such as batch norm's running statistics. Leave it out if the model
            has none.

    Returns:
        A pair of the outputs, of shape `(batch, ...)`, and the state to pass to the next call.

    Raises:
        ValueError: If a layer adds an auxiliary loss. Use `apply_with_extras` for such a model.

    >>> import jaxnn
    >>> norm = jaxnn.BatchNorm(1, momentum=0.5)
    >>> params, state = norm.init(jax.random.key(0)), norm.init_state()
    >>> y, state = jaxnn.apply_training(norm, params, np.array([[0.0], [4.0]]), state=state)
    >>> print(y[:, 0].round(2))  # Normalized by the batch's mean, which is 2.
    [-1.  1.]
    >>> print(state["mean"])  # The running mean has moved halfway from 0 to 2.
    [1.]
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
    """Runs a model, and also returns what its layers pass to `Context.add_loss` and `Context.log`.

    Use it in place of `apply_training` if a layer, such as `Experts`, adds an auxiliary loss. Add
    the mean of each of those losses to the objective of your training loop.

    Args:
        model: A `Layer`, or a pure function `(params, x) -> outputs`.
        params: The model's parameters.
        x: Inputs of shape `(batch, ...)`: an array, a `Padded`, or a pytree of them.
        key: The random key for dropout and other random layers. Use a new key for each step.
        state: The model's state, such as batch norm's running statistics. Leave it out if the model
            has none.
        training: True runs the model like `apply_training`, and False like `model.apply`.

    Returns:
        The outputs, the new state, and an object with the dicts `.losses` and `.logs`. Each loss
        keeps the shape with which it was added: `()` or `(batch,)`.

    >>> import jaxnn
    >>> class Sparse(jaxnn.Layer):
    ...     def forward(self, params, state, x, context):
    ...         context.add_loss("l1", abs(x).sum(axis=1))
    ...         return x, state
    >>> y, state, extras = jaxnn.apply_with_extras(Sparse(), {}, np.array([[1.0, -3.0]]))
    >>> print(extras.losses["l1"])
    [4.]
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
