"""Batch normalization and its running statistics.

Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.
A row is one example of a batch. Padding and masked rows (those with sample weight 0, or false in
`mask`) are left out of the batch's statistics.
"""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import overload

import jax.numpy as jnp
import numpy as np

from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import checks, masked_rows, padded
from jaxnn._core.arrays import accumulation_dtype, append_axes, as_array, common_float_dtype
from jaxnn._core.padded import Padded
from jaxnn._core.types import (
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    ParamDict,
    Params,
    Scalar,
    State,
)
from jaxnn._core.value_checks import as_floats
from jaxnn._model.boundary import api_boundary
from jaxnn._model.context import Context, check_has_feature_axis, mask_over_steps
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._norm_helpers import Norm, compute_moments, get_feature_vectors, normalize
from jaxnn.layers._norms import init_layer_norm
from jaxnn.layers._sequences import with_lengths

# Masked elements still get outputs, unless they are so large that float32 could overflow.
_MAX_MASKED_MAGNITUDE = 1e18


@api_boundary
def init_batch_norm(features: int | np.integer) -> tuple[dict[str, Array], dict[str, Array]]:
    """Creates the params and the state of `batch_norm`.

    Args:
        features: The size of the last axis of the inputs.

    Returns:
        The params (a `scale` of ones and a `bias` of zeros) and the state (a `mean` of zeros and a
        `var` of ones). Each array has shape `(features,)`.

    >>> params, state = init_batch_norm(2)
    >>> list(params), list(state)
    (['scale', 'bias'], ['mean', 'var'])
    """
    return init_layer_norm(features), {"mean": jnp.zeros(features), "var": jnp.ones(features)}


@overload
def batch_norm(
    params: ParamDict,
    state: ParamDict,
    x: ArrayLike,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    momentum: Scalar = 0.9,
    eps: Scalar = 1e-5,
) -> tuple[Array, dict[str, Array]]: ...
@overload
def batch_norm(
    params: ParamDict,
    state: ParamDict,
    x: Padded,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    momentum: Scalar = 0.9,
    eps: Scalar = 1e-5,
) -> tuple[Padded, dict[str, Array]]: ...
@jit_eager_calls(3, unless="momentum")
def batch_norm(
    params: ParamDict,
    state: ParamDict,
    x: ArrayLike | Padded,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    momentum: Scalar = 0.9,
    eps: Scalar = 1e-5,
) -> tuple[Array | Padded, dict[str, Array]]:
    """Normalizes each feature over the batch (Ioffe and Szegedy, 2015).

    The formula is `(x - mean) / sqrt(variance + eps) * scale + bias`. The mean and the biased
    variance are taken over every axis but the last.

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        state: The running `mean` and `var`, each of shape `(features,)`.
        x: An array or a `Padded` of shape `(batch, ..., features)`. Padding is left out of the
            statistics.
        training: If True, uses the batch's statistics and updates the state. If False, uses the
            running statistics in the state.
        mask: Which positions to include in the statistics, with shape `(batch,)`, `(batch, time)`
            or any other prefix of `x.shape[:-1]`. A fully masked example outputs `bias`. In a
            partly masked example, the masked positions are normalized like the others.
        momentum: The weight of the old statistics in the update, which is
            `momentum * old + (1 - momentum) * new`.
        eps: Added to the variance.

    Returns:
        The outputs, with the shape of `x`, and the new state. The state is unchanged if fewer than
        two positions are unmasked.

    >>> params, state = init_batch_norm(1)
    >>> y, state = batch_norm(params, state, [[0.0], [4.0]], training=True, momentum=0.5)
    >>> np.asarray(y).round(3).tolist()
    [[-1.0], [1.0]]
    >>> state["mean"].tolist()  # Halfway from 0 to the batch's mean, 2.
    [1.0]
    """
    if isinstance(x, Padded):
        check_has_feature_axis(x)
        # `real_steps` has shape `(batch, time)`, and is false in the padding.
        mask = mask_over_steps(None if mask is None else as_array("mask", mask), x.real_steps)
        values, lengths = padded.zero_padding(x).values, x.lengths
    else:
        values, lengths = x, None
    y, new_state = _batch_norm(
        params, state, values, training, mask, momentum, eps, normalize_masked_rows=False
    )
    return with_lengths(y, lengths), new_state


def _batch_norm(
    params: ParamDict,
    state: State,
    x: ArrayLike,
    training: bool,
    mask: ArrayLike | None,
    momentum: Scalar,
    eps: Scalar,
    *,
    normalize_masked_rows: bool,
) -> tuple[Array, State]:
    """Computes `batch_norm` of a plain array.

    With `normalize_masked_rows`, a fully masked row is normalized instead of set to `bias`.
    """
    x = as_floats(x)
    scale, bias = get_feature_vectors("params", params, ["scale", "bias"], x)
    running_mean, running_var = get_feature_vectors("state", state, ["mean", "var"], x)
    momentum = checks.number("momentum", momentum, "from 0 to 1")
    mask = _check_mask(mask, x)
    output_dtype = common_float_dtype(x, scale, bias)
    x = x.astype(accumulation_dtype(x, running_mean, running_var))

    if checks.flag("training", training):
        centered, mean, variance, count = _compute_batch_moments(x, mask, normalize_masked_rows)
        state = {
            "mean": _update_moving_average(running_mean, mean, momentum, only_if=count > 1),
            "var": _update_moving_average(running_var, variance, momentum, only_if=count > 1),
        }
    else:
        mean, variance = running_mean.astype(x.dtype), running_var.astype(x.dtype)
        centered = x - jnp.broadcast_to(mean, x.shape)
    return normalize(centered, variance, scale, bias, eps).astype(output_dtype), state


class BatchNorm(Norm):
    """Batch normalization, from `(batch, ..., features)` to the same shape.

    In training, each feature is normalized with the mean and variance of the batch, leaving out
    padding and examples of weight 0. The params are `scale` and `bias`. The state is the running
    `mean` and (biased) `var`, which training updates and inference uses. Each of the four arrays
    has shape `(features,)`, and `batch_norm` gives the formula.

    Args:
        features: The number of input features.
        momentum: The weight of the old running statistics in each update. With 1 they never
            change. Otherwise `fit` and `train_step` cap the momentum at `t / (t + 9)` after `t`
            training steps, so that the statistics soon forget their initial values.
        eps: Added to the variance.

    Raises:
        ValueError: The layer is run for inference without `state=`.

    >>> layer = BatchNorm(1)
    >>> params = layer.init(jax.random.key(0))
    >>> state = {"mean": np.array([3.0]), "var": np.array([4.0])}  # As if training had found them.
    >>> y = layer.apply(params, [[1.0], [7.0]], state=state)
    >>> np.asarray(y).round(3).tolist()
    [[-1.0], [2.0]]
    """

    features: int
    _: KW_ONLY
    momentum: float = 0.9
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, momentum=checks.number("momentum", self.momentum, "from 0 to 1"))

    def init(self, key: Array) -> Params:
        return init_batch_norm(self.features)[0]

    def init_state(self) -> State:
        return init_batch_norm(self.features)[1]

    def traits(self) -> Traits:
        # `rowwise=None` declares that rows interact, but only those selected by `context.mask`.
        # `stepwise` adds that nothing else links time steps. `float32` opts out of mixed precision.
        return Traits(rowwise=None, stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # Raises for padded sequences of shape `(batch, time)`, whose last axis is not features.
        check_has_feature_axis(x, context)
        mask = context.mask if context.training else None
        if mask is not None and np.shape(mask)[:1] == x.shape[:1]:
            # If an earlier layer removed the time axis, reduce the mask to one value per row.
            mask = masked_rows.reduce_mask_to_match(x[..., 0], as_array("mask", mask).astype(bool))
        momentum: Scalar = self.momentum
        min_batch_weight = context._batch_norm_warmup  # `9 / (t + 9)` at training step `t`.
        if min_batch_weight is not None and self.momentum < 1:
            momentum = jnp.minimum(momentum, 1 - min_batch_weight)
        return _batch_norm(
            params, state, x, context.training, mask, momentum, self.eps, normalize_masked_rows=True
        )


def _check_mask(mask: ArrayLike | None, x: Array) -> Array | None:
    """Returns the mask as booleans. Raises unless its shape is a prefix of `x.shape[:-1]`."""
    if mask is None:
        return None
    mask = as_array("mask", mask).astype(bool)
    checks.leading_shape("mask", mask.shape, x.shape[:-1])
    return mask


def _compute_batch_moments(
    x: Array, mask: Array | None, normalize_masked_rows: bool
) -> tuple[Array, Array, Array, Array]:
    """Returns `x - mean`, and the mean, variance and number of the unmasked positions."""
    if x.ndim < 2:
        raise ValueError(
            f"in training, batch norm needs inputs of shape (batch, ..., features), but got shape "
            f"{x.shape}."
        )
    is_normalized = None  # Which elements are normalized, or None for all. The rest give `bias`.
    if mask is not None:
        masks_time_steps = mask.ndim > 1
        mask = jnp.broadcast_to(append_axes(mask, x.ndim - 1), x.shape[:-1])
        is_normalized = mask
        if normalize_masked_rows or masks_time_steps:
            # A later layer may still read a masked position, such as a token of a prompt or an
            # unlabelled node of a graph. So it is normalized too, unless it could overflow.
            row_has_unmasked = append_axes(masked_rows.any_time_step(mask), x.ndim)
            keeps_row = normalize_masked_rows | row_has_unmasked
            is_normalized = keeps_row & (mask[..., None] | (abs(x) < _MAX_MASKED_MAGNITUDE))
    count = jnp.maximum(x[..., 0].size if mask is None else mask.sum(), 1).astype(x.dtype)

    def masked_mean(array: Array) -> Array:
        array = padded.zero_padded_steps(array, mask)  # 0 wherever the mask is false.
        return array.sum(tuple(range(x.ndim - 1)), keepdims=True) / count

    x = padded.zero_padded_steps(x, is_normalized)
    centered, mean, variance = compute_moments(x, masked_mean)
    return padded.zero_padded_steps(centered, is_normalized), mean.ravel(), variance.ravel(), count


def _update_moving_average(old: Array, new: Array, momentum: Scalar, *, only_if: Array) -> Array:
    """Returns `momentum * old + (1 - momentum) * new`, or `old` if `only_if` is False."""
    old_weight, new_weight = (jnp.asarray(w, new.dtype) for w in (momentum, 1 - momentum))
    updated = old_weight * old.astype(new.dtype) + new_weight * new
    return jnp.where(only_if, updated.astype(old.dtype), old)
