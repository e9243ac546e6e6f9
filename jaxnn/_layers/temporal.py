"""What the layers that mix the steps of a sequence share."""

import jax.numpy as jnp

from jaxnn._core import padded, values
from jaxnn._core.arrays import cast_floats, common_float
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Leaf, Params, State
from jaxnn._layers.base import Layer, Outputs, title
from jaxnn._layers.cache import Cache, Uncached
from jaxnn._layers.context import Context


def unpack(x: Inputs, axes: int | None, *, least: int = 3) -> tuple[Array, Leaf]:
    """Floats with zeros in any padding, and their lengths or None.

    Args:
        x: An array or a `Padded`.
        axes: How many it must have between the batch and the features. None is any number.
        least: The lowest rank, if `axes` is None.
    """
    if isinstance(x, dict):
        raise TypeError(f"expected an array or a Padded, but got a dict with keys {list(x)}.")
    x = as_inputs("x", x)
    array = values.features(padded.plain(x))
    least = max(least, 3) if padded.is_padded(x) else least
    if array.ndim < least or (axes and array.ndim != axes + 2):
        names = {1: "time", 2: "height, width", 3: "depth, height, width", None: "..."}[axes]
        mend = " For one feature, use x[..., None]. For a single row, use x[None]."
        raise ValueError(
            f"expected inputs of shape (batch, {names}, features), but got shape {array.shape}."
            + (mend if array.ndim < max(least, (axes or 0) + 2) else "")
        )
    array = values.as_float(array, common_float(array))
    if not padded.is_padded(x):
        return array, None
    return padded.only_real(array, x.real_steps), x.lengths


def pack(y: Array, lengths: Leaf) -> Inputs:
    return y if lengths is None else padded.cleaned(Padded(y, lengths))


def steps_of(x: Array, lengths: Leaf) -> Array | None:
    return None if lengths is None else Padded(x, lengths).real_steps


def lengths_of(x: Inputs) -> Array:
    if padded.is_padded(x):
        return jnp.asarray(x.lengths, jnp.int32)
    return jnp.full(len(x), x.shape[1], jnp.int32)


class Temporal(Layer):
    """A layer whose function takes a `Padded` whole, and keeps its padding out."""

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        if context.real_steps is None:
            return self._choose(params, x, context), state
        y = self._choose(params, padded.with_steps(x, context.real_steps), context)
        return padded.plain(y), state

    def _run(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        if context._low and self._takes_low_precision():
            params, x = cast_floats((params, x), context._low)
        return self._choose(params, x, context), state

    def _choose(self, params: Params, x: Inputs, context: Context) -> Inputs:
        if context._cache is None:
            return self._compute(params, x, context)
        return self._step(params, x, context._cache)

    def _compute(self, params: Params, x: Inputs, context: Context) -> Inputs:
        raise NotImplementedError

    def _step(self, params: Params, x: Inputs, cache: Cache) -> Inputs:
        """`_compute` for the steps after those in the cache: the prompts, and then one by one."""
        raise Uncached(f"{title(self)} is not causal")

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        return values.feature_rule(x)
