"""JAX's own activations, for arrays and for a `Padded`."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.arrays import append_axes
from jaxnn._core.types import Inputs, Unchecked


def _for_padded_too(name: str) -> Callable[..., Inputs]:
    """The function of that name in `jax.nn`. On a `Padded`, only the real steps take part."""
    function = getattr(jax.nn, name)

    def activation(x: Inputs, *arguments: Unchecked, **options: Unchecked) -> Inputs:
        if not padded.is_padded(x):
            return function(x, *arguments, **options)
        if name.endswith("softmax"):  # It may be taken over the steps.
            given = inspect.signature(function).bind(x, *arguments, **options).arguments
            real, where = (
                append_axes(x.real_steps, x.ndim),
                padded.strip_lengths(given.get("where")),
            )
            where = jnp.broadcast_to(real if where is None else real & where, x.shape)
            arguments, options = (), {"axis": given.get("axis", -1), "where": where}
        return padded.map_values(lambda array: function(array, *arguments, **options), x)

    activation.__name__ = activation.__qualname__ = name
    activation.__doc__ = f"`jax.nn.{name}`, for an array or a `Padded`."
    vars(activation)["__signature__"] = inspect.signature(function)
    return activation


relu, leaky_relu, elu, gelu = map(_for_padded_too, ["relu", "leaky_relu", "elu", "gelu"])
silu, tanh, sigmoid, softplus = map(_for_padded_too, ["silu", "tanh", "sigmoid", "softplus"])
softmax, log_softmax = map(_for_padded_too, ["softmax", "log_softmax"])
