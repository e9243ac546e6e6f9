"""Layer norm, RMS norm and group norm, which normalize each example independently of the batch.

All three compute in float32 or wider, and then round to the dtype of their inputs and params.
Inputs are arrays, or a `Padded`: sequences padded to one length, together with their true lengths.

In the classes, `traits` declares properties that the library may rely on. `stepwise` means that
time steps are independent, and `float32` that the layer stays in float32 under mixed precision.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import tuning
from jaxnn._backend.eager import jit_eager_calls
from jaxnn._core import checks, padded
from jaxnn._core.arrays import append_axes, common_float_dtype, upcast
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
from jaxnn._model.context import Context, check_has_feature_axis
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._norm_helpers import Norm, compute_moments, get_feature_vectors, normalize
from jaxnn.layers._sequences import (
    apply_per_time_step,
    real_steps_mask,
    split_lengths,
    with_lengths,
)


@api_boundary
def init_layer_norm(
    features: int | np.integer, *, use_bias: bool = True, use_scale: bool = True
) -> dict[str, Array]:
    """Creates the params of `layer_norm`.

    Args:
        features: The size of the last axis of the inputs.
        use_bias: Whether to include a bias.
        use_scale: Whether to include a scale.

    Returns:
        A dict with a `scale` of ones, if `use_scale`, and a `bias` of zeros, if `use_bias`. Each
        has shape `(features,)`.

    >>> init_layer_norm(2)["scale"].tolist()
    [1.0, 1.0]
    """
    features = checks.integer("features", features)
    scale = {"scale": jnp.ones(features)} if checks.flag("use_scale", use_scale) else {}
    bias = {"bias": jnp.zeros(features)} if checks.flag("use_bias", use_bias) else {}
    return scale | bias


@overload
def layer_norm(params: ParamDict, x: ArrayLike, *, eps: Scalar = 1e-5) -> Array: ...
@overload
def layer_norm(params: ParamDict, x: Padded, *, eps: Scalar = 1e-5) -> Padded: ...
@jit_eager_calls(2)
def layer_norm(params: ParamDict, x: ArrayLike | Padded, *, eps: Scalar = 1e-5) -> Array | Padded:
    """Computes `(x - mean) / sqrt(variance + eps) * scale + bias` (Ba et al., 2016).

    The mean and the biased variance are taken over the last axis.

    Args:
        params: `scale` and `bias`, each of shape `(features,)`. Either may be left out.
        x: An array or a `Padded` of shape `(..., features)`.
        eps: Added to the variance.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> layer_norm(init_layer_norm(2), [[0.0, 4.0]]).round().tolist()
    [[-1.0, 1.0]]
    """
    if isinstance(x, Padded):
        return apply_per_time_step(functools.partial(layer_norm, params, eps=eps), x)
    x = as_floats(x)
    scale, bias = _get_optional_vectors(params, ["scale", "bias"], x)

    centered, _, variance = compute_moments(upcast(x), _mean_over_features)
    y = normalize(centered, variance, scale, bias, eps)
    return y.astype(common_float_dtype(*jax.tree.leaves((x, scale, bias))))


class LayerNorm(Norm):
    """Layer normalization over the last axis, from `(..., features)` to the same shape.

    Each feature vector is normalized to mean 0 and variance 1, multiplied by the param `scale`, and
    shifted by the param `bias`.

    Args:
        features: The number of input features, and the size of both params.
        eps: Added to the variance.
        use_bias: Whether to add a bias.
        use_scale: Whether to multiply by a scale.

    Raises:
        ValueError: The last axis of the inputs does not have size `features`.

    >>> layer = LayerNorm(2)
    >>> y = layer.apply(layer.init(jax.random.key(0)), [[1.0, 5.0]])
    >>> np.asarray(y).round(3).tolist()
    [[-1.0, 1.0]]
    """

    features: int
    _: KW_ONLY
    eps: float = 1e-5
    use_bias: bool = True
    use_scale: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, use_bias=checks.flag("use_bias", self.use_bias))
        set_fields(self, use_scale=checks.flag("use_scale", self.use_scale))

    def init(self, key: Array) -> Params:
        return init_layer_norm(self.features, use_bias=self.use_bias, use_scale=self.use_scale)

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        check_has_feature_axis(x, context)  # Raises if the last axis is a padded time axis.
        x = as_floats(x)
        checks.feature_count(x.shape, self.features)  # There may be no params to check it.
        return layer_norm(params, x, eps=self.eps), state


@api_boundary
def init_rms_norm(
    features: int | np.integer, *, adds_one: bool = False, use_scale: bool = True
) -> dict[str, Array]:
    """Creates the params of `rms_norm`.

    Args:
        features: The size of the last axis of the inputs.
        adds_one: Whether `rms_norm` will multiply by `1 + scale`. Pass the same value to it.
        use_scale: Whether to include a scale.

    Returns:
        A dict with a `scale` of shape `(features,)`: ones, or zeros if `adds_one`. Without
        `use_scale`, the dict is empty.

    >>> init_rms_norm(2)["scale"].tolist()
    [1.0, 1.0]
    """
    params = init_layer_norm(features, use_bias=False, use_scale=use_scale)
    return jax.tree.map(jnp.zeros_like, params) if checks.flag("adds_one", adds_one) else params


@overload
def rms_norm(
    params: ParamDict, x: ArrayLike, *, eps: Scalar = 1e-6, adds_one: bool = False
) -> Array: ...
@overload
def rms_norm(
    params: ParamDict, x: Padded, *, eps: Scalar = 1e-6, adds_one: bool = False
) -> Padded: ...
@jit_eager_calls(2)
def rms_norm(
    params: ParamDict, x: ArrayLike | Padded, *, eps: Scalar = 1e-6, adds_one: bool = False
) -> Array | Padded:
    """Computes `x / sqrt(mean(x**2) + eps) * scale` (Zhang and Sennrich, 2019).

    The mean is taken over the last axis.

    Args:
        params: `scale`, of shape `(features,)`. It may be left out.
        x: An array or a `Padded` of shape `(..., features)`.
        eps: Added to the mean square.
        adds_one: Whether to multiply by `1 + scale` instead.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> y = rms_norm(init_rms_norm(2), [[1.0, 7.0]])
    >>> print(np.asarray(y).round(2))  # The root mean square is 5.
    [[0.2 1.4]]
    """
    if isinstance(x, Padded):
        return apply_per_time_step(
            functools.partial(rms_norm, params, eps=eps, adds_one=adds_one), x
        )
    x = as_floats(x)
    (scale,) = _get_optional_vectors(params, ["scale"], x)
    dtype = common_float_dtype(*jax.tree.leaves((x, scale)))
    if checks.flag("adds_one", adds_one) and scale is not None:
        scale = 1 + upcast(scale)

    mean_square = jnp.square(upcast(x)).mean(axis=-1, keepdims=True)
    return normalize(upcast(x), mean_square, scale, bias=None, eps=eps).astype(dtype)


class RMSNorm(Norm):
    """RMS normalization over the last axis, from `(..., features)` to the same shape.

    Each feature vector is divided by its root mean square and multiplied by the param `scale`.

    Args:
        features: The number of input features, and the size of `scale`.
        eps: Added to the mean square, which is computed in float32 or wider.
        adds_one: Whether to multiply by `1 + scale` instead. `scale` then starts at zero.
        use_scale: Whether to multiply by a scale. Without one, the layer has no params.

    Raises:
        ValueError: The last axis of the inputs does not have size `features`.

    >>> layer = RMSNorm(2)
    >>> y = layer.apply(layer.init(jax.random.key(0)), [[1.0, 7.0]])
    >>> print(np.asarray(y).round(2))
    [[0.2 1.4]]
    """

    features: int
    _: KW_ONLY
    eps: float = 1e-6
    adds_one: bool = False
    use_scale: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, adds_one=checks.flag("adds_one", self.adds_one))
        set_fields(self, use_scale=checks.flag("use_scale", self.use_scale))

    def init(self, key: Array) -> Params:
        return init_rms_norm(self.features, adds_one=self.adds_one, use_scale=self.use_scale)

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        check_has_feature_axis(x, context)
        x = as_floats(x)
        checks.feature_count(x.shape, self.features)  # There may be no params to check it.
        return rms_norm(params, x, eps=self.eps, adds_one=self.adds_one), state


@api_boundary
def init_group_norm(features: int | np.integer) -> dict[str, Array]:
    """Creates the params of `group_norm`.

    Args:
        features: The size of the last axis of the inputs.

    Returns:
        A dict with a `scale` of ones and a `bias` of zeros, each of shape `(features,)`.

    >>> init_group_norm(2)["bias"].tolist()
    [0.0, 0.0]
    """
    return init_layer_norm(features)


@overload
def group_norm(params: ParamDict, x: ArrayLike, groups: int, *, eps: Scalar = 1e-5) -> Array: ...
@overload
def group_norm(params: ParamDict, x: Padded, groups: int, *, eps: Scalar = 1e-5) -> Padded: ...
@jit_eager_calls(2)
def group_norm(
    params: ParamDict, x: ArrayLike | Padded, groups: int, *, eps: Scalar = 1e-5
) -> Array | Padded:
    """Normalizes each group of adjacent channels within each example (Wu and He, 2018).

    The formula is `(x - mean) / sqrt(variance + eps) * scale + bias`. The mean and the biased
    variance are taken over a group's channels and over all time steps or pixels of the example.

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        x: An array or a `Padded` of shape `(batch, ..., features)`. Padding is left out of the
            mean and the variance.
        groups: The number of groups, which must divide `features`.
        eps: Added to the variance.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> x = [[1.0, 5.0, 30.0, 10.0]]  # One example with two groups of two channels.
    >>> y = group_norm(init_group_norm(4), x, groups=2)
    >>> np.asarray(y).round(3).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    x, lengths = split_lengths(x, spatial_ndim=None, min_ndim=2)
    scale, bias = get_feature_vectors("params", params, ["scale", "bias"], x)
    checks.divides("groups", checks.integer("groups", groups), "features", len(scale))
    real_steps = real_steps_mask(x, lengths)  # False in the padding. None if there is no padding.
    grouped = _split_into_groups(upcast(x), groups)
    group_mean = _make_group_mean(grouped, real_steps)

    # Subtracting each group's first element keeps a large common offset from costing precision.
    shifted = grouped - jax.lax.stop_gradient(grouped[:, :1, :1, :, :1])
    centered = padded.zero_padded_steps(shifted - group_mean(shifted), real_steps)
    scale, bias = scale.reshape(groups, -1), bias.reshape(groups, -1)
    variance = group_mean(jnp.square(centered))
    y = normalize(centered, variance, scale, bias, eps)
    return with_lengths(y.reshape(x.shape).astype(common_float_dtype(x, scale, bias)), lengths)


class GroupNorm(Norm):
    """Group normalization, from `(batch, ..., features)` to the same shape.

    Each group of channels is normalized over all time steps or pixels of one example, so the layer
    is not causal. It keeps no running statistics, so it suits small batches.

    Args:
        features: The number of input channels, and the size of the params `scale` and `bias`.
        groups: The number of groups of adjacent channels, which must divide `features`.
        eps: Added to the variance.

    Raises:
        ValueError: `groups` does not divide `features`, or the last axis of the inputs does not
            have size `features`.

    >>> layer = GroupNorm(8, 2)
    >>> layer.apply(layer.init(jax.random.key(0)), np.ones((5, 7, 7, 8))).shape
    (5, 7, 7, 8)
    """

    features: int
    groups: int
    _: KW_ONLY
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer_fields(self, "groups")
        checks.divides("groups", self.groups, "features", self.features)

    def init(self, key: Array) -> Params:
        return init_group_norm(self.features)

    def traits(self) -> Traits:
        return Traits(float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # `x` is a bare array. If it holds padded sequences, `context.padded` adds their lengths.
        y = group_norm(params, context.padded(x), self.groups, eps=self.eps)
        return context.unpadded(y), state

    def _preserves_length(self) -> bool:
        """Returns True, since there is one output time step for each input time step."""
        return True


def _get_optional_vectors(params: ParamDict, keys: list[str], x: Array) -> list[Array | None]:
    """Like `get_feature_vectors`, but gives None for each of `keys` that `params` lacks."""
    checks.dict_keys("params", params, [], optional=keys)
    given = [key for key in keys if key in params]
    vectors = dict(zip(given, get_feature_vectors("params", params, given, x), strict=True))
    return [vectors.get(key) for key in keys]


def _mean_over_features(x: Array) -> Array:
    # If this mean is fused with the operations around it, a GPU takes minutes to compile BERT.
    return tuning.prevent_fusion(x.mean(axis=-1, keepdims=True))


def _split_into_groups(x: Array, groups: int) -> Array:
    """Reshapes `(batch, ..., features)` to `(batch, time, positions, groups, channels per group)`.

    `time` is axis 1, which may be padded, and `positions` merges any further spatial axes. Each
    has size 1 if `x` has no such axis.
    """
    time = x.shape[1] if x.ndim > 2 else 1
    positions = math.prod(x.shape[2:-1])
    return x.reshape(x.shape[0], time, positions, groups, x.shape[-1] // groups)


def _make_group_mean(grouped: Array, real_steps: Array | None) -> Callable[[Array], Array]:
    """Returns a function that averages each group of an array like `grouped`, skipping padding.

    Args:
        grouped: The result of `_split_into_groups`.
        real_steps: A `(batch, time)` mask that is False in the padding, or None if there is none.
    """
    _, time, positions, _, channels = grouped.shape
    if real_steps is None:
        num_steps = time
    else:
        num_steps = append_axes(jnp.maximum(real_steps.sum(axis=1), 1), grouped.ndim)
    count = jnp.asarray(num_steps, grouped.dtype) * (positions * channels)

    def group_mean(array: Array) -> Array:
        array = padded.zero_padded_steps(array, real_steps)
        return array.sum(axis=(1, 2, 4), keepdims=True) / count

    return group_mean
