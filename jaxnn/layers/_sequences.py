"""Helpers for layers that combine the time steps of a sequence, or the pixels of an image.

Such a layer accepts an array, or a `Padded`: sequences padded to one length, together with their
true lengths. The layer splits its input into an array and lengths, computes on the array, and
attaches the new lengths to the result. For a plain array the lengths are None throughout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded, value_checks, windows
from jaxnn._core.arrays import common_float_dtype, is_concrete
from jaxnn._core.containers import reject_tree
from jaxnn._core.errors import SequenceLengthError
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, ArrayLike, NumpyOrJaxArray
from jaxnn._core.windows import WindowAxis
from jaxnn._model.context import check_has_feature_axis
from jaxnn._model.layer import Layer

# Each sequence's length, of shape `(batch,)`. None means that there is no padding.
Lengths: TypeAlias = NumpyOrJaxArray | None

_AXIS_NAMES = {1: "time", 2: "height, width", 3: "depth, height, width", None: "..."}


class SequenceLayer(Layer):
    """Base class of the layers that combine the time steps or pixels of each example."""

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that rejects integer inputs too large for float32 to hold exactly."""
        return value_checks.feature_rule(x)

    def _preserves_length(self) -> bool:
        """Returns whether there is one output time step for each input time step."""
        # `output_steps` maps the mask of non-padding time steps from the inputs to the outputs. A
        # layer that keeps all lengths returns the very same mask object.
        mask: AnyArray = np.ones((1, 1), bool)
        return self.output_steps(mask) is mask


def split_lengths(
    x: ArrayLike | Padded, spatial_ndim: int | None, *, min_ndim: int = 3
) -> tuple[Array, Lengths]:
    """Splits inputs into a floating-point array, with zeros in any padding, and their lengths.

    Args:
        x: An array or a `Padded` of shape `(batch, ..., features)`.
        spatial_ndim: The required number of axes between the batch and the features: 1 for
            sequences, 2 for images and 3 for volumes. None allows any number.
        min_ndim: The minimum rank of `x`. A `Padded` always needs at least 3.
    """
    reject_tree("x", x)
    # A new `Padded` makes `as_inputs` accept mismatched rows, which become NaN below.
    converted = as_inputs("x", Padded(x.values, x.lengths) if isinstance(x, Padded) else x)
    array = value_checks.as_features(padded.strip_lengths(converted))
    _check_rank(array, spatial_ndim, max(min_ndim, 3) if isinstance(x, Padded) else min_ndim)
    array = value_checks.as_float(array, common_float_dtype(array))
    if not isinstance(x, Padded):
        return array, None
    array = padded.nan_if_mismatched(array, x)
    if not padded.is_zero_padded(x):
        array = padded.zero_padded_steps(array, converted.real_steps)
    # Return the original lengths object if it needed no conversion. Later layers can then tell by
    # identity that two sets of lengths are equal, without comparing their values.
    has_right_dtype = getattr(x.lengths, "dtype", None) == converted.lengths.dtype
    return array, x.lengths if has_right_dtype else converted.lengths


def with_lengths(y: Array, lengths: Lengths) -> Array | Padded:
    """Returns `y` as a `Padded` with zeros in its padding, or unchanged if `lengths` is None."""
    return y if lengths is None else padded.zero_padding(Padded(y, lengths))


def attach_window_lengths(
    y: Array, x: Array, input_lengths: Lengths, time: WindowAxis
) -> Array | Padded:
    """Attaches the output lengths to `y`, the result of a convolution or a pooling of `x`.

    `time` describes the sliding window along the time axis. A sequence that is too short for one
    window raises an error, or gives NaN if the lengths are traced.
    """
    if input_lengths is None or time.keeps_size:
        return with_lengths(y, input_lengths)
    if time.min_input_size > 1:  # Otherwise any non-empty sequence is long enough.
        too_short = windows.is_too_short(input_lengths, time)
        if is_concrete(too_short) and too_short.any():
            index = too_short.argmax()
            raise SequenceLengthError(
                f"sequence {index} has {input_lengths[index]} steps at this layer, but needs "
                f'{time.min_input_size} to give any output. Use padding="same", or a smaller '
                "kernel or window."
            )
        y = padded.nan_rows(y, too_short)
    lengths = windows.output_lengths(input_lengths, time)
    if not is_concrete(input_lengths):  # Concrete lengths were checked.
        # A stride could otherwise round an invalid length to a valid one.
        is_bad = padded.is_bad_length(input_lengths, x.shape[1])
        lengths = jnp.where(is_bad, padded.INVALID_LENGTH, lengths)
    return with_lengths(y, lengths)


def apply_per_time_step(function: Callable[[Array], Array], x: Padded) -> Padded:
    """Applies `function` to each time step's features. Raises if `x` has no feature axis."""
    check_has_feature_axis(x)
    return padded.map_values(function, x)


def real_steps_mask(x: Array, lengths: Lengths) -> Array | None:
    """Returns a `(batch, time)` mask that is False in the padding, or None if `lengths` is None."""
    return None if lengths is None else Padded(x, lengths).real_steps


def lengths_or_full(x: Array, lengths: Lengths) -> NumpyOrJaxArray:
    """Returns `lengths`, or the full length `x.shape[1]` for every sequence if it is None."""
    if lengths is not None:
        return lengths
    batch, time = x.shape[:2]
    if jax.export.is_symbolic_dim(batch):  # NumPy cannot make an array of symbolic size.
        return jnp.full(batch, time, np.int32)
    return np.full(batch, time, np.int32)


def prepend_history(
    x: Array, lengths: Lengths, history: Array | None, history_length: int
) -> tuple[Array, Array]:
    """Prepends earlier time steps to `x`, for a causal window that gets a sequence in segments.

    Args:
        x: The new time steps, of shape `(batch, time, ...)`.
        lengths: The number of new time steps in each sequence, or None if `x` has no padding.
        history: The time steps just before `x`, of shape `(batch, history_length, ...)`. None
            means that the sequences start here, and is treated as zeros.
        history_length: The number of earlier time steps that the window reads.

    Returns:
        `history` and `x` concatenated along time, and the history for the next call.
    """
    if history is None:
        history = jnp.zeros_like(x, shape=(x.shape[0], history_length, *x.shape[2:]))
    extended = jnp.concatenate([history.astype(x.dtype), x], axis=1)
    if lengths is None:
        return extended, extended[:, x.shape[1] :]
    # Each sequence's new history is its last `history_length` time steps before the padding.
    slice_history = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=history_length)
    return extended, jax.vmap(slice_history)(extended, jnp.asarray(lengths))


def check_max_length(
    y: Array, lengths: NumpyOrJaxArray | int, max_length: int, message: str
) -> Array:
    """Returns `y` after checking that no sequence is longer than `max_length`.

    If `lengths` is traced, the outputs of a sequence that is too long become NaN. Otherwise this
    raises, and `message` completes the sentence "a sequence of N steps ...".
    """
    if not is_concrete(lengths):
        too_long: AnyArray = lengths > max_length
        return padded.nan_rows(y, too_long)
    longest = np.asarray(lengths).max(initial=0)
    if longest > max_length:
        raise SequenceLengthError(f"a sequence of {longest} steps {message}")
    return y


def _check_rank(array: Array, spatial_ndim: int | None, min_ndim: int) -> None:
    """Raises unless `array` has `min_ndim` or more axes, and `spatial_ndim` spatial axes if set."""
    expected_ndim = spatial_ndim + 2 if spatial_ndim else array.ndim
    if array.ndim >= min_ndim and array.ndim == expected_ndim:
        return
    message = (
        f"expected inputs of shape (batch, {_AXIS_NAMES[spatial_ndim]}, features), but got shape "
        f"{array.shape}."
    )
    if array.ndim < max(min_ndim, expected_ndim):
        message += " For one feature, use x[..., None]. For a single row, use x[None]."
    raise ValueError(message)
