"""What the layers that mix the steps of a sequence share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded, value_checks, windows
from jaxnn._core.arrays import common_float_dtype, is_concrete
from jaxnn._core.errors import SequenceLengthError
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, Inputs
from jaxnn._core.windows import WindowAxis
from jaxnn._model.context import require_features
from jaxnn._model.layer import Layer


def unpack(x: Inputs, axes: int | None, *, least: int = 3) -> tuple[Array, AnyArray]:
    """Floats with zeros in any padding, and their lengths or None.

    Args:
        x: An array or a `Padded`.
        axes: How many it must have between the batch and the features. None is any number.
        least: The lowest rank, if `axes` is None.
    """
    if isinstance(x, dict):
        raise TypeError(f"expected an array or a Padded, but got a dict with keys {list(x)}.")
    lengths = x.lengths if padded.is_padded(x) else None
    is_clean = padded.is_zero_padded(x)
    x = as_inputs("x", x)
    array = value_checks.as_features(padded.strip_lengths(x))
    least = max(least, 3) if padded.is_padded(x) else least
    if array.ndim < least or (axes and array.ndim != axes + 2):
        names = {1: "time", 2: "height, width", 3: "depth, height, width", None: "..."}[axes]
        mend = " For one feature, use x[..., None]. For a single row, use x[None]."
        raise ValueError(
            f"expected inputs of shape (batch, {names}, features), but got shape {array.shape}."
            + (mend if array.ndim < max(least, (axes or 0) + 2) else "")
        )
    array = value_checks.as_float(array, common_float_dtype(array))
    if not padded.is_padded(x):
        return array, None
    # The very same lengths spare every later layer a comparison.
    lengths = lengths if getattr(lengths, "dtype", None) == x.lengths.dtype else x.lengths
    return array if is_clean else padded.zero_padded_steps(array, x.real_steps), lengths


def pack(y: Array, lengths: AnyArray) -> Inputs:
    return y if lengths is None else padded.zero_padding(Padded(y, lengths))


def over_features(function: Callable[[Array], Array], x: Padded) -> Padded:
    """For a function that mixes the entries of the last axis."""
    require_features(x)
    return padded.map_values(function, x)


def steps_of(x: Array, lengths: AnyArray) -> Array | None:
    return None if lengths is None else Padded(x, lengths).real_steps


def lengths_or_all(x: Array, lengths: AnyArray) -> AnyArray:
    if lengths is not None:
        return lengths
    return (jnp if jax.export.is_symbolic_dim(x.shape[0]) else np).full(
        x.shape[0], x.shape[1], np.int32
    )


def pack_windows(y: Array, lengths: AnyArray, time: WindowAxis) -> Inputs:
    """`pack` for the outputs of a convolution or a pool, from the lengths of its inputs."""
    if lengths is None or time.keeps_size:
        return pack(y, lengths)
    if time.shortest > 1:
        too_short = windows.is_too_short(lengths, time)
        if is_concrete(too_short) and too_short.any():
            raise SequenceLengthError(
                f"sequence {too_short.argmax()} has {lengths[too_short.argmax()]} steps here, but "
                f'a window spans {time.span}. Use padding="same", or a smaller kernel or window.'
            )
        y = padded.nan_rows(y, too_short)
    return pack(y, windows.output_lengths(lengths, time))


def after_earlier_steps(
    x: Array, lengths: AnyArray, earlier: Array | None, count: int
) -> tuple[Array, Array]:
    """`x` after the `count` steps before it, and the last `count` for the next call."""
    if earlier is None:
        earlier = jnp.zeros_like(x, shape=(x.shape[0], count, *x.shape[2:]))
    both = jnp.concatenate([earlier.astype(x.dtype), x], axis=1)
    if lengths is None:
        return both, both[:, x.shape[1] :]
    latest = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=count)
    return both, jax.vmap(latest)(both, jnp.asarray(lengths))


def check_max_length(y: Array, ends: AnyArray, limit: int, message: str) -> Array:
    """Raises if a sequence ends past `limit`. Where that is traced, its row is NaN."""
    if not is_concrete(ends):
        return padded.nan_rows(y, ends > limit)
    if (longest := np.asarray(ends).max(initial=0)) > limit:
        raise SequenceLengthError(f"a sequence of {longest} steps {message}")
    return y


class SequenceLayer(Layer, _built_in=True):
    """What the layers that mix a row's steps share: inputs that are numbers."""

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return value_checks.feature_rule(x)

    def _preserves_length(self) -> bool:
        steps: AnyArray = np.ones((1, 1), bool)
        return self.output_steps(steps) is steps
