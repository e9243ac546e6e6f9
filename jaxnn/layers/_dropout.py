"""Dropout, of single entries and of whole rows."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._core import checks, padded
from jaxnn._core.arrays import accumulation_dtype, append_axes, as_array, common_float_dtype, upcast
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, Scalar, State
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


def dropout(key: Array, x: Inputs, rate: Scalar) -> Inputs:
    """Zeroes a share `rate` of the entries and scales up the rest (Srivastava et al., 2014).

    Args:
        key: A random key.
        x: An array of any shape, or a `Padded`.
        rate: The share dropped, at least 0 and below 1.

    >>> sorted(set(dropout(jax.random.key(0), np.ones(50), 0.5).tolist()))
    [0.0, 2.0]
    """
    if padded.is_padded(x):
        return padded.map_values(lambda array: dropout(key, array, rate), x)
    rate = checks.number("rate", rate, "at least 0 and below 1")
    x = as_array("x", x)
    kept = tuning.prevent_fusion(jax.random.bernoulli(checks.random_key(key), 1 - rate, x.shape))
    y = jnp.where(kept, upcast(x), 0) / jnp.asarray(1 - rate, accumulation_dtype(x))
    return y.astype(common_float_dtype(x))


class Dropout(Layer, _built_in=True):
    """`dropout` in training, and nothing otherwise. `rate` is the share dropped.

    Raises:
        ValueError: `rate` is below 0, or is 1 or more.

    >>> Dropout(0.5).apply({}, [[1.0, 2.0]]).tolist()
    [[1.0, 2.0]]
    """

    rate: float

    def __post_init__(self) -> None:
        set_fields(self, rate=checks.number("rate", self.rate, "at least 0 and below 1"))

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not context.training or self.rate == 0:
            return x, state
        if context.key is None:
            raise ValueError(
                "dropout needs a key in training. Use Context(key=key, training=True)."
            )
        return dropout(context.key, x, self.rate), state


class DropPath(Layer, _built_in=True):
    """In training, zeroes a share `rate` of the rows and scales up the rest (Huang et al., 2016).

    Put it last in the layer of a `Residual`.

    Args:
        rate: At least 0 and below 1.
        grows_over: With `N`, block `i` of a `Repeat` has the rate `rate * i / (N - 1)`.

    >>> DropPath(0.5).apply({}, [[1.0, 2.0]]).tolist()
    [[1.0, 2.0]]
    """

    rate: float
    _: KW_ONLY
    grows_over: int | None = None

    def __post_init__(self) -> None:
        set_fields(self, rate=checks.number("rate", self.rate, "at least 0 and below 1"))
        set_fields(self, grows_over=checks.optional_count("grows_over", self.grows_over))

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not context.training or self.rate == 0:
            return x, state
        if context.key is None:
            raise ValueError("DropPath needs a key in training.")
        x = as_array("x", x)
        rate = jnp.asarray(self.rate, accumulation_dtype(x))
        if self.grows_over is not None:
            depth = jnp.minimum(context.index, self.grows_over - 1).astype(rate.dtype)
            rate *= depth / max(1, self.grows_over - 1)
        kept = append_axes(jax.random.bernoulli(context.key, 1 - rate, x.shape[:1]), x.ndim)
        return (jnp.where(kept, upcast(x), 0) / (1 - rate)).astype(common_float_dtype(x)), state


IDENTITY = Dropout(0.0)
