"""Dropout of single elements (`Dropout`), and of entire examples in a batch (`DropPath`)."""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import overload

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._core import checks, padded
from jaxnn._core.arrays import accumulation_dtype, append_axes, as_array, common_float_dtype, upcast
from jaxnn._core.containers import reject_tree
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, Scalar, State
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


@overload
def dropout(key: Array, x: ArrayLike, rate: Scalar) -> Array: ...
@overload
def dropout(key: Array, x: Padded, rate: Scalar) -> Padded: ...
def dropout(key: Array, x: ArrayLike | Padded, rate: Scalar) -> Array | Padded:
    """Zeroes each element with probability `rate` (Srivastava et al., 2014).

    The other elements are divided by `1 - rate`, so that the expected value stays the same.

    Args:
        key: A random key.
        x: An array of any shape, or a `Padded` (a batch of padded sequences with their lengths).
        rate: The probability of dropping an element, at least 0 and below 1.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> sorted(set(dropout(jax.random.key(0), np.ones(50), 0.5).tolist()))
    [0.0, 2.0]
    """
    if isinstance(x, Padded):
        return padded.map_values(lambda values: dropout(key, values, rate), x)
    rate = checks.number("rate", rate, "at least 0 and below 1")
    reject_tree("x", x)
    x = as_array("x", x)

    keep = jax.random.bernoulli(checks.random_key(key), 1 - rate, x.shape)
    keep = tuning.prevent_fusion(keep)  # Otherwise each GPU kernel that reads it samples it again.
    y = jnp.where(keep, upcast(x), 0) / jnp.asarray(1 - rate, accumulation_dtype(x))
    return y.astype(common_float_dtype(x))


class Dropout(Layer):
    """A layer that applies `dropout` in training, and returns its inputs unchanged in inference.

    Args:
        rate: The probability of dropping an element.

    Raises:
        ValueError: `rate` is below 0, or is 1 or more.

    >>> Dropout(0.5).apply({}, [[1.0, 2.0]]).tolist()
    [[1.0, 2.0]]
    """

    rate: float

    def __post_init__(self) -> None:
        set_fields(self, rate=checks.number("rate", self.rate, "at least 0 and below 1"))

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # Examples and time steps are computed independently.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not context.training or self.rate == 0:
            return x, state
        if context.key is None:
            raise ValueError(
                "dropout needs a key in training. Pass key= to apply_training or to the Context."
            )
        return dropout(context.key, x, self.rate), state


class DropPath(Layer):
    """Stochastic depth: a layer that zeroes entire examples in training (Huang et al., 2016).

    The other examples are divided by `1 - rate`. Put this layer at the end of the branch inside a
    `Residual`, so that a dropped example skips that branch.

    Args:
        rate: The probability of dropping an example, at least 0 and below 1.
        grows_over: The number of blocks, `N`, over which the rate grows linearly from 0. Block `i`
            of the enclosing `Repeat` then uses `rate * i / (N - 1)`. None uses `rate` everywhere.

    >>> DropPath(0.5).apply({}, [[1.0, 2.0]]).tolist()
    [[1.0, 2.0]]
    """

    rate: float
    _: KW_ONLY
    grows_over: int | None = None

    def __post_init__(self) -> None:
        set_fields(self, rate=checks.number("rate", self.rate, "at least 0 and below 1"))
        set_fields(self, grows_over=checks.optional_integer("grows_over", self.grows_over))

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not context.training or self.rate == 0:
            return x, state
        if context.key is None:
            raise ValueError(
                "DropPath needs a key in training. Pass key= to apply_training or to the Context."
            )
        reject_tree("x", x)
        x = as_array("x", x)
        rate = jnp.asarray(self.rate, accumulation_dtype(x))
        if self.grows_over is not None:
            # `context.index` is the index of the current block in the enclosing `Repeat`.
            block_index = jnp.minimum(context.index, self.grows_over - 1).astype(rate.dtype)
            rate *= block_index / max(1, self.grows_over - 1)

        keep = append_axes(jax.random.bernoulli(context.key, 1 - rate, x.shape[:1]), x.ndim)
        y = jnp.where(keep, upcast(x), 0) / (1 - rate)
        return y.astype(common_float_dtype(x)), state


# A layer that returns its inputs unchanged.
IDENTITY = Dropout(0.0)
