"""Weight initializers by name. Models store the name, because equal initializers differ by `==`."""

import functools
import math

import jax
from jax.nn import initializers
from jax.typing import DTypeLike

from jaxnn._backend.cpu import fast_init
from jaxnn._core import checks
from jaxnn._core.types import Array, Shape, Unchecked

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
# These have no size of their own, so they need a scale.
_UNSCALED: dict[str, initializers.Initializer] = {
    "normal": initializers.normal(1.0),
    "truncated_normal": initializers.truncated_normal(1.0),
    "uniform": functools.partial(jax.random.uniform, minval=-1.0, maxval=1.0),
}
WeightInit = str | tuple[str, float]
# The variances of the truncated normals among them, from the inputs and outputs of a unit.
_VARIANCES = {
    "he_normal": lambda inputs, outputs: 2 / inputs,
    "lecun_normal": lambda inputs, outputs: 1 / inputs,
    "glorot_normal": lambda inputs, outputs: 2 / (inputs + outputs),
}


def checked(weight_init: Unchecked) -> WeightInit:
    """The option as a layer stores it."""
    if isinstance(weight_init, tuple | list) and len(weight_init) == 2:
        checks.choice("the name in weight_init", weight_init[0], [*_UNSCALED, *INITIALIZERS])
        scale = checks.number("the scale in weight_init", weight_init[1], "finite and at least 0")
        return weight_init[0], float(scale)
    if isinstance(weight_init, str) and weight_init in _UNSCALED:
        raise ValueError(f"weight_init={weight_init!r} needs a scale: ({weight_init!r}, 0.02).")
    checks.choice("weight_init", weight_init, INITIALIZERS)
    return str(weight_init)


def optional(weight_init: Unchecked) -> WeightInit | None:
    return None if weight_init is None else checked(weight_init)


def draw(name: WeightInit, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    if not isinstance(name, str):
        return name[1] * (_UNSCALED | INITIALIZERS)[name[0]](key, shape, dtype)
    if name in _VARIANCES:
        variance = _VARIANCES[name](*(math.prod(shape[:-2]) * size for size in shape[-2:]))
        if (drawn := fast_init.scaled_normal(key, shape, dtype, variance)) is not None:
            return drawn
    return INITIALIZERS[name](key, shape, dtype)
