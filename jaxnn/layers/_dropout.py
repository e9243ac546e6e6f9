"""Dropout of single elements (`Dropout`), and of entire examples in a batch (`DropPath`)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxnn._backend import tuning
from jaxnn._core import checks, padded
from jaxnn._core.arrays import accumulation_dtype, append_axes, as_array, common_float_dtype, upcast
from jaxnn._core.containers import reject_tree
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    Params,
    Scalar,
    Shape,
    State,
)
from jaxnn._model.context import Context
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits


@overload
def dropout(
    key: Array, x: ArrayLike, rate: Scalar, *, shared_axes: Sequence[int] = ()
) -> Array: ...
@overload
def dropout(key: Array, x: Padded, rate: Scalar, *, shared_axes: Sequence[int] = ()) -> Padded: ...
def dropout(
    key: Array, x: ArrayLike | Padded, rate: Scalar, *, shared_axes: Sequence[int] = ()
) -> Array | Padded:
    """Zeroes each element with probability `rate` (Srivastava et al., 2014).

    The other elements are divided by `1 - rate`, so that the expected value stays the same.

    Args:
        key: A random key.
        x: An array of any shape, or a `Padded` (a batch of padded sequences with their lengths).
        rate: The probability of dropping an element, at least 0 and below 1.
        shared_axes: Axes along which all elements are dropped or kept together. For images of shape
            `(batch, height, width, channels)`, `(1, 2)` drops whole channels.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> y = dropout(jax.random.key(0), np.ones(50), 0.5)
    >>> np.unique(y).tolist()  # Each 1 has become 0 or 1 / 0.5.
    [0.0, 2.0]
    """
    key = checks.random_key(key)
    if isinstance(x, Padded):
        return padded.map_values(lambda v: dropout(key, v, rate, shared_axes=shared_axes), x)
    rate = checks.number("rate", rate, "at least 0 and below 1")
    reject_tree("x", x)
    x = as_array("x", x)
    shared = normalize_axis_tuple(shared_axes, x.ndim, "shared_axes")
    mask_shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
    return _keep_randomly(key, x, 1 - rate, mask_shape)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _keep_randomly(key: Array, x: Array, probability: Scalar, mask_shape: Shape) -> Array:
    keep = jax.random.bernoulli(key, probability, mask_shape)
    keep = tuning.prevent_fusion(keep)  # Otherwise each GPU kernel that reads it samples it again.
    y = jnp.where(keep, upcast(x), 0) / jnp.asarray(probability, accumulation_dtype(x))
    return y.astype(common_float_dtype(x))


class Dropout(Layer):
    """A layer that applies `dropout` in training, and returns its inputs unchanged in inference.

    It has no params. The inputs may have any shape, which the outputs keep.

    Args:
        rate: The probability of dropping an element, at least 0 and below 1.
        shared_axes: Axes along which all elements are dropped or kept together. `(1, 2)` drops
            whole channels of an image, and `(1,)` the same features at every time step.

    Raises:
        ValueError: `rate` is below 0, or is 1 or more.

    >>> from jaxnn import apply_training
    >>> layer, x = Dropout(0.5), np.ones((1, 50))
    >>> y, _ = apply_training(layer, {}, x, key=jax.random.key(0))
    >>> np.unique(y).tolist()
    [0.0, 2.0]
    >>> np.unique(layer.apply({}, x)).tolist()  # Inference drops nothing.
    [1.0]
    """

    rate: float
    _: KW_ONLY
    shared_axes: Sequence[int] = ()

    def __post_init__(self) -> None:
        set_fields(self, rate=checks.number("rate", self.rate, "at least 0 and below 1"))
        axes = np.ravel(self.shared_axes).tolist()
        axes = [checks.integer("an axis in shared_axes", axis, minimum=-32) for axis in axes]
        set_fields(self, shared_axes=tuple(axes))

    def traits(self) -> Traits:
        # Rows that share a mask must stay in one batch. Axis -2 is the batch axis of a matrix.
        may_share_rows = any(axis < 1 and axis != -1 for axis in self.shared_axes)
        return Traits(rowwise=None if may_share_rows else True, stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        if not context.training or self.rate == 0:
            return x, state
        if context.key is None:
            raise ValueError(
                "dropout needs a key in training. Pass key= to apply_training or to the Context."
            )
        return dropout(context.key, x, self.rate, shared_axes=self.shared_axes), state


class DropPath(Layer):
    """Stochastic depth: a layer that zeroes entire examples in training (Huang et al., 2016).

    The other examples are divided by `1 - rate`. Put this layer at the end of the branch inside a
    `Residual`, so that a dropped example skips that branch. The layer has no params, maps
    `(batch, ...)` to the same shape, and returns its inputs unchanged in inference.

    Args:
        rate: The probability of dropping an example, at least 0 and below 1.
        grows_over: The number of blocks, `N`, over which the rate grows linearly from 0. Block `i`
            of the enclosing `Repeat` then uses `rate * i / (N - 1)`. None uses `rate` everywhere.

    >>> from jaxnn import apply_training
    >>> y, _ = apply_training(DropPath(0.5), {}, np.ones((50, 3)), key=jax.random.key(0))
    >>> np.unique(y, axis=0).tolist()  # Each row is dropped or kept as a whole.
    [[0.0, 0.0, 0.0], [2.0, 2.0, 2.0]]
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
