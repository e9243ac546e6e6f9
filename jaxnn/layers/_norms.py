"""Normalizations within a row. They compute in float32 at least."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp

from jaxnn._backend import tuning
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import (
    accumulation_dtype,
    append_axes,
    as_array,
    common_float_dtype,
    nan_where,
    upcast,
)
from jaxnn._core.types import (
    AnyArray,
    Array,
    ArrayLike,
    Inputs,
    OutputsAndState,
    Params,
    Scalar,
    State,
    Unchecked,
)
from jaxnn._model.context import Context, require_features
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._sequences import over_features, pack, steps_of, unpack


def init_layer_norm(features: int) -> Params:
    """Makes the parameters of `layer_norm`: a `scale` of ones and a `bias` of zeros."""
    features = checks.count("features", features)
    return {"scale": jnp.ones(features), "bias": jnp.zeros(features)}


def layer_norm(params: Params, x: Inputs, *, eps: Scalar = 1e-5) -> Inputs:
    """Normalizes each row over its features (Ba et al., 2016).

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        x: An array or a `Padded` of shape `(..., features)`.
        eps: Added to the (biased) variance.

    >>> layer_norm(init_layer_norm(2), [[0.0, 4.0]]).round().tolist()
    [[-1.0, 1.0]]
    """
    if padded.is_padded(x):
        return over_features(functools.partial(layer_norm, params, eps=eps), x)
    x = as_floats(x)
    scale, bias = vectors_in("params", params, ["scale", "bias"], x)
    centered, _, variance = moments(
        upcast(x), lambda a: tuning.prevent_fusion(a.mean(axis=-1, keepdims=True))
    )
    return normalize(centered, variance, scale, bias, eps).astype(
        common_float_dtype(x, scale, bias)
    )


def rms_norm(params: Params, x: Inputs, *, eps: Scalar = 1e-6) -> Inputs:
    """Divides each row by the root mean square of its features (Zhang and Sennrich, 2019).

    Args:
        params: `scale`, of shape `(features,)`.
        x: An array or a `Padded` of shape `(..., features)`.
        eps: Added to the mean square.

    >>> rms_norm({"scale": np.ones(2)}, [[3.0, -3.0]], eps=0).round(3).tolist()
    [[1.0, -1.0]]
    """
    if padded.is_padded(x):
        return over_features(functools.partial(rms_norm, params, eps=eps), x)
    x = as_floats(x)
    (scale,) = vectors_in("params", params, ["scale"], x)
    square = jnp.square(upcast(x)).mean(axis=-1, keepdims=True)
    return normalize(upcast(x), square, scale, None, eps).astype(common_float_dtype(x, scale))


def group_norm(params: Params, x: Inputs, groups: int, *, eps: Scalar = 1e-5) -> Inputs:
    """Normalizes each group of adjacent channels over a row's positions (Wu and He, 2018).

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        x: An array or a `Padded` of shape `(batch, ..., features)`. Only real steps count.
        groups: How many groups there are.
        eps: Added to the (biased) variance.

    >>> group_norm(init_layer_norm(1), [[[1.0], [5.0]]], 1, eps=0).tolist()
    [[[-1.0], [1.0]]]
    """
    x, lengths = unpack(x, None, least=2)
    scale, bias = vectors_in("params", params, ["scale", "bias"], x)
    checks.divides("groups", checks.count("groups", groups), "features", len(scale))
    time, each, real = math.prod(x.shape[1:-1][:1]), math.prod(x.shape[2:-1]), steps_of(x, lengths)
    wide = upcast(x).reshape(x.shape[0], time, each, groups, len(scale) // groups)
    steps = time if real is None else append_axes(jnp.maximum(real.sum(axis=1), 1), 5)
    count = jnp.asarray(steps, wide.dtype) * (each * wide.shape[-1])

    def mean(array: Array) -> Array:
        return padded.zero_padded_steps(array, real).sum(axis=(1, 2, 4), keepdims=True) / count

    shifted = wide - jax.lax.stop_gradient(wide[:, :1, :1, :, :1])
    centered = padded.zero_padded_steps(shifted - mean(shifted), real)
    gain, shift = scale.reshape(groups, -1), bias.reshape(groups, -1)
    y = normalize(centered, mean(jnp.square(centered)), gain, shift, eps)
    return pack(y.reshape(x.shape).astype(common_float_dtype(x, scale, bias)), lengths)


def as_floats(x: ArrayLike) -> Array:
    x = value_checks.as_features(x)
    return value_checks.as_float(x, common_float_dtype(x))


def vectors_in(what: str, tree: Params, names: list[str], x: Array) -> list[Array]:
    checks.dict_keys(what, tree, names)
    vectors = [as_array(name, tree[name]) for name in names]
    checks.feature_count(x.shape, vectors[0].size)
    for name, vector in zip(names, vectors, strict=True):
        checks.shape(name, vector.shape, x.shape[-1:])
    return [vector.astype(common_float_dtype(vector)) for vector in vectors]


def moments(x: Array, mean: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """`x` less its mean, that mean, and the variance, by corrected two-pass sums (Chan et al.).

    A large common offset costs no precision. The sums hold for any rough mean, so that needs no
    derivative, which spares the gradient a pass.
    """
    rough = jax.lax.stop_gradient(mean(x))
    rest = mean(x - rough)
    variance = mean(jnp.square(x - rough)) - jnp.square(rest)
    return x - rough - rest, rough + rest, jnp.where(variance < 0, 0, variance)


def normalize(
    centered: Array, variance: Array, scale: Array, bias: Array | None, eps: Scalar
) -> Array:
    eps = jnp.asarray(checks.number("eps", eps, "finite and at least 0"), variance.dtype)
    # A variance that overflowed would otherwise give plausible zeros.
    inverse = nan_where(jax.lax.rsqrt(variance + eps), jnp.isinf(variance))
    dtype = accumulation_dtype(centered, *jax.tree.leaves((scale, bias)))

    def spread(array: Array) -> Array:
        return jnp.broadcast_to(array.astype(dtype), centered.shape)

    y = centered.astype(dtype) * spread(inverse) * spread(scale)
    return y if bias is None else y + spread(bias)


class Norm(Layer, _built_in=True):
    """What the normalizations share: the fields `features` and `eps`, and numeric inputs."""

    def __post_init__(self: Unchecked) -> None:
        check_count_fields(self, "features")
        set_fields(self, eps=checks.number("eps", self.eps, "finite and at least 0"))

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return value_checks.feature_rule(x)


class LayerNorm(Norm, _built_in=True):
    """Gives each step of `(..., features)` mean 0 and variance 1, then a `scale` and a `bias`.

    Args:
        features: The width of the inputs, and of both params.
        eps: Added to the variance.
        use_bias: Whether it has the `bias`.

    Raises:
        ValueError: The inputs have another width.

    >>> LayerNorm(2, eps=0).apply(init_layer_norm(2), [[1.0, 5.0]]).tolist()
    [[-1.0, 1.0]]
    """

    features: int
    _: KW_ONLY
    eps: float = 1e-5
    use_bias: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, use_bias=checks.flag("use_bias", self.use_bias))

    def init(self, key: Array) -> Params:
        return (
            init_layer_norm(self.features) if self.use_bias else {"scale": jnp.ones(self.features)}
        )

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_features(x, context)
        if not self.use_bias:
            params = params | {"bias": jnp.zeros_like(params["scale"])}
        return layer_norm(params, x, eps=self.eps), state


class RMSNorm(Norm, _built_in=True):
    """Divides each step of `(..., features)` by its root mean square, and multiplies by `scale`.

    Args:
        features: The width of the inputs, and of the param `scale`.
        eps: Added to the mean square, which is computed in float32 at least.
        adds_one: Whether the factor is `1 + scale`, with a `scale` that starts at zero.

    Raises:
        ValueError: The inputs have another width.

    >>> RMSNorm(2, eps=0).apply({"scale": np.ones(2)}, [[4.0, -4.0]]).tolist()
    [[1.0, -1.0]]
    """

    features: int
    _: KW_ONLY
    eps: float = 1e-6
    adds_one: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, adds_one=checks.flag("adds_one", self.adds_one))

    def init(self, key: Array) -> Params:
        return {"scale": jnp.zeros(self.features) if self.adds_one else jnp.ones(self.features)}

    def traits(self) -> Traits:
        return Traits(stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_features(x, context)
        if not self.adds_one:
            return rms_norm(params, x, eps=self.eps), state
        y = rms_norm({"scale": 1 + upcast(params["scale"])}, x, eps=self.eps)
        return y.astype(common_float_dtype(x, params["scale"])), state


class GroupNorm(Norm, _built_in=True):
    """Normalizes groups of channels of `(batch, ..., features)`, each over all of a row's steps.

    It keeps no statistics, so it suits small batches. It is not causal.

    Args:
        features: The channels of the inputs, and the width of the params `scale` and `bias`.
        groups: How many groups of adjacent channels there are. It must divide `features`.
        eps: Added to the variance.

    Raises:
        ValueError: `groups` does not divide `features`, or the inputs have another width.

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
        check_count_fields(self, "groups")
        checks.divides("groups", self.groups, "features", self.features)

    def init(self, key: Array) -> Params:
        return init_layer_norm(self.features)

    def traits(self) -> Traits:
        return Traits(float32=True)

    def _preserves_length(self) -> bool:
        return True

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y = group_norm(params, context.padded(x), self.groups, eps=self.eps)
        return context.unpadded(y), state
