"""JAX's own activations, and their names for `Activation` and `mlp`."""

from collections.abc import Callable

from jax.nn import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus, tanh

from jaxnn._types import Array

ELEMENTWISE: dict[str, Callable[..., Array]] = {
    "relu": relu,
    "leaky_relu": leaky_relu,
    "elu": elu,
    "gelu": gelu,
    "silu": silu,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
}
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    **ELEMENTWISE,
    "softmax": softmax,
    "log_softmax": log_softmax,
}
