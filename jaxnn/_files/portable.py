"""Defines `portable`, which turns a trained model into a function that can be exported."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.inputs import as_inputs
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.param_checks import check_params_and_state


def portable(model: Layer, params: Params, *, state: State = None) -> Callable[[Inputs], Array]:
    """Returns `model.apply` as a function of `x` alone, for export to other runtimes.

    The function uses none of the optimizations that depend on the platform or the batch size. So
    `jax.export` accepts it with a symbolic batch size, and ONNX converters can read it.

    Args:
        model: The model.
        params: The model's parameters, which become constants of the function.
        state: The running statistics, if the model has any.

    Returns:
        A function from inputs of shape `(batch, ...)` to the model's outputs at inference: an
        array, or the pytree of arrays that the model returns.

    >>> from jaxnn import mlp
    >>> model = mlp([2, 8, 3])
    >>> function = jax.jit(portable(model, model.init(jax.random.key(0))))
    >>> x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), np.float32)
    >>> jax.export.export(function)(x).call(np.ones((5, 2), np.float32)).shape
    (5, 3)
    """
    require_layer("model", model)
    params, state = jax.tree.map(
        jnp.asarray, (params, check_params_and_state(model, params, state))
    )

    def function(x: Inputs) -> Array:
        x = jax.tree.map(jnp.asarray, as_inputs("x", x))
        with plain():  # Makes the layers use their reference formulas.
            # If the outputs are padded sequences, only their values are returned.
            return padded.strip_lengths(run_model(model, params, state, x, Context())[0])

    return function
