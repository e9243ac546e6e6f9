"""Weight initializers by name. Models store the name, because equal initializers differ by `==`."""

import math

from jax.nn import initializers
from jax.typing import DTypeLike

from jaxnn._backend.cpu import draws
from jaxnn._core.types import Array, Shape

INITIALIZERS: dict[str, initializers.Initializer] = {
    "he_normal": initializers.he_normal(),
    "he_uniform": initializers.he_uniform(),
    "glorot_normal": initializers.glorot_normal(),
    "glorot_uniform": initializers.glorot_uniform(),
    "lecun_normal": initializers.lecun_normal(),
    "small_uniform": initializers.uniform(0.01),
    "small_normal": initializers.normal(0.01),
    "zeros": initializers.zeros,
}
# The variances of the truncated normals among them, from the inputs and outputs of a unit.
_VARIANCES = {
    "he_normal": lambda inputs, outputs: 2 / inputs,
    "lecun_normal": lambda inputs, outputs: 1 / inputs,
    "glorot_normal": lambda inputs, outputs: 2 / (inputs + outputs),
}


def draw(name: str, key: Array, shape: Shape, dtype: DTypeLike) -> Array:
    if name in _VARIANCES:
        variance = _VARIANCES[name](*(math.prod(shape[:-2]) * size for size in shape[-2:]))
        if (drawn := draws.scaled_normal(key, shape, dtype, variance)) is not None:
            return drawn
    return INITIALIZERS[name](key, shape, dtype)
