"""Layers that rescale feature vectors: by a constant, by learned factors, or to unit length.

`Traits(stepwise=True)` declares that a layer is independent across time steps. Saved model files
refer to each class by its registered name and its fields, so those must not change.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxnn._core.arrays import common_float_dtype, upcast
from jaxnn._core.types import Array, OutputsAndState, Params, State
from jaxnn._files import architecture
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


@architecture.register_built_in("hub.Times")
class Times(Layer):
    """A layer that multiplies its input by a constant.

    The input may have any shape, and the output has the same shape.

    Args:
        factor: The constant.

    >>> Times(2.0).apply({}, [[1.0, 3.0]]).tolist()
    [[2.0, 6.0]]
    """

    factor: float

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        return x * self.factor, state


@architecture.register_built_in("hub.Scale")
class Scale(Layer):
    """A layer that multiplies each feature by a learned factor, also known as LayerScale.

    The input and the output have shape `(..., width)`. The layer's param is `scale`, of shape
    `(width,)`, which starts as ones.

    Args:
        width: The number of features.

    >>> Scale(2).apply({"scale": np.array([2.0, 3.0])}, [[1.0, 1.0]]).tolist()
    [[2.0, 3.0]]
    """

    width: int

    def init(self, key: Array) -> Params:
        return {"scale": jnp.ones(self.width)}

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        # The gradient of a broadcast is a sum, which is inaccurate in 16 bits, so upcast first.
        y = upcast(x) * jnp.broadcast_to(upcast(params["scale"]), x.shape)
        return y.astype(common_float_dtype(x, params["scale"])), state


@architecture.register_built_in("hub.UnitLength")
class UnitLength(Layer):
    """A layer that computes `x / max(norm(x), 1e-12)`, with the L2 norm along the last axis."""

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)  # Stays in float32 inside `LowPrecision`.

    def forward(self, params: Params, state: State, x: Array, context: Context) -> OutputsAndState:
        squared_norm = jnp.square(upcast(x)).sum(axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(jnp.maximum(squared_norm, 1e-24))).astype(x.dtype), state
