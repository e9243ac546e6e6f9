"""Weight initializers, given by name or as a function.

A name can be saved, and makes equal layers share compiled code. Two identical initializer functions
are not equal: `he_normal() != he_normal()`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from jax.typing import DTypeLike

from jaxnn._backend.cpu import fast_init
from jaxnn._core import checks
from jaxnn._core.types import Array, Shape

InitializerName: TypeAlias = Literal[
    "he_normal",
    "he_uniform",
    "glorot_normal",
    "glorot_uniform",
    "lecun_normal",
    "small_uniform",
    "small_normal",
    "zeros",
    "orthogonal",
]
DistributionName: TypeAlias = Literal["normal", "truncated_normal", "uniform"]
# A name, a pair `(name, scale)` in which the scale multiplies the weights, or a function
# `(key, shape, dtype) -> weights`.
WeightInit: TypeAlias = (
    InitializerName | tuple[InitializerName | DistributionName, float] | Callable[..., Array]
)

INITIALIZERS: dict[str, initializers.Initializer] = {
    "he_normal": initializers.he_normal(),
    "he_uniform": initializers.he_uniform(),
    "glorot_normal": initializers.glorot_normal(),
    "glorot_uniform": initializers.glorot_uniform(),
    "lecun_normal": initializers.lecun_normal(),
    "small_uniform": initializers.uniform(0.01),
    "small_normal": initializers.normal(0.01),
    "zeros": initializers.zeros,
    "orthogonal": initializers.orthogonal(),
}
# These have a scale of 1, which is too large for weights, so the user must give a scale.
_DISTRIBUTIONS: dict[str, initializers.Initializer] = {
    "normal": initializers.normal(1.0),
    "truncated_normal": initializers.truncated_normal(1.0),
    "uniform": functools.partial(jax.random.uniform, minval=-1.0, maxval=1.0),
}
# The variance of each initializer that samples from a truncated normal.
_TRUNCATED_NORMAL_VARIANCES = {
    "he_normal": lambda fan_in, fan_out: 2 / fan_in,
    "lecun_normal": lambda fan_in, fan_out: 1 / fan_in,
    "glorot_normal": lambda fan_in, fan_out: 2 / (fan_in + fan_out),
}


def init_weight(weight_init: WeightInit, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    """Samples initial weights of shape `(*kernel, in, out)`. A dense layer has no kernel axes."""
    if callable(weight_init):
        return _call_initializer(weight_init, key, shape, jnp.result_type(dtype))
    if not isinstance(weight_init, str):
        name, scale = weight_init
        initializer = (_DISTRIBUTIONS | INITIALIZERS)[name]
        return scale * initializer(key, shape, dtype)
    if weight_init in _TRUNCATED_NORMAL_VARIANCES:
        kernel_size = math.prod(shape[:-2])
        fan_in, fan_out = kernel_size * shape[-2], kernel_size * shape[-1]
        variance = _TRUNCATED_NORMAL_VARIANCES[weight_init](fan_in, fan_out)
        # This gives the same numbers as JAX's initializer without compiling for each new shape.
        # It returns None in the cases that it does not cover.
        weights = fast_init.scaled_normal(key, shape, dtype, variance)
        if weights is not None:
            return weights
    return INITIALIZERS[weight_init](key, shape, dtype)


def _call_initializer(
    function: Callable[..., Array], key: Array, shape: Shape, dtype: np.dtype
) -> Array:
    weights = function(key, shape, dtype)
    if callable(weights):
        raise TypeError(
            "weight_init returned a function instead of weights. Call it to make the initializer, "
            "as in weight_init=jax.nn.initializers.he_normal()."
        )
    checks.shape("the result of weight_init", np.shape(weights), shape)
    return jnp.asarray(weights, dtype)


def check_weight_init(weight_init: object) -> WeightInit:
    """Checks a `weight_init` argument, and returns a name, a `(name, float)` or a function."""
    if callable(weight_init):
        return "zeros" if weight_init is initializers.zeros else weight_init
    if isinstance(weight_init, tuple | list) and len(weight_init) == 2:
        name, scale = weight_init
        checks.choice("the name in weight_init", name, [*_DISTRIBUTIONS, *INITIALIZERS])
        scale = checks.number("the scale in weight_init", scale, "finite and at least 0")
        return name, float(scale)
    if isinstance(weight_init, str) and weight_init in _DISTRIBUTIONS:
        raise ValueError(
            f"weight_init={weight_init!r} needs a scale. Pass a pair, such as "
            f"({weight_init!r}, 0.02)."
        )
    checks.choice("weight_init", weight_init, INITIALIZERS)
    return cast(InitializerName, str(weight_init))


def check_optional_weight_init(weight_init: object) -> WeightInit | None:
    return None if weight_init is None else check_weight_init(weight_init)
