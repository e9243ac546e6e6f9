"""The activation functions of `jax.nn`, extended to lists, 16 bits and padded sequences.

For float32 and float64, each function returns exactly what its namesake in `jax.nn` returns. 16-bit
inputs are computed in float32 and rounded once, and integers become floats. Each function also
accepts a `Padded`, which holds sequences padded to one length together with their true lengths.
The result is then a `Padded` with the same lengths and with zeros in its padding.
"""

from jaxnn.activations._functions import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)

__all__ = [
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
