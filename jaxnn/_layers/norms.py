"""Normalizations. They compute in float32 at least."""

import functools
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, dead_rows, values
from jaxnn._core.arrays import as_array, common_float, pad_dims, poison, wide_float, widen
from jaxnn._core.types import Array, ArrayLike, Inputs, Params, Scalar, State
from jaxnn._layers.base import Outputs
from jaxnn._layers.context import Context, require_features
from jaxnn._layers.fields import store
from jaxnn._layers.stepwise import Stepwise


def init_layer_norm(features: int) -> Params:
    """Makes the parameters of `layer_norm`: a `scale` of ones and a `bias` of zeros."""
    features = checks.count("features", features)
    return {"scale": jnp.ones(features), "bias": jnp.zeros(features)}


def layer_norm(params: Params, x: ArrayLike, *, eps: Scalar = 1e-5) -> Array:
    """Normalizes each row over its features (Ba et al., 2016).

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        x: Inputs of shape `(..., features)`.
        eps: Added to the (biased) variance.
    """
    x = _floats(x)
    scale, bias = _vectors("params", params, ["scale", "bias"], x)
    # Work from a member of the row: a large common offset then costs no precision.
    shifted = widen(x) - jax.lax.stop_gradient(widen(x[..., :1]))
    centered = shifted - shifted.mean(axis=-1, keepdims=True)
    variance = jnp.square(centered).mean(axis=-1, keepdims=True)
    return _normalize(centered, variance, scale, bias, eps).astype(common_float(x, scale, bias))


def init_batch_norm(features: int) -> tuple[Params, State]:
    """Makes the parameters (`scale`, `bias`) and the state (`mean`, `var`) of `batch_norm`."""
    return init_layer_norm(features), {"mean": jnp.zeros(features), "var": jnp.ones(features)}


def batch_norm(
    params: Params,
    state: State,
    x: ArrayLike,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    momentum: Scalar = 0.9,
    eps: Scalar = 1e-5,
) -> tuple[Array, State]:
    """Normalizes each feature over the batch (Ioffe and Szegedy, 2015).

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        state: The running `mean` and (biased) `var`, each of shape `(features,)`.
        x: Inputs of shape `(..., features)`.
        training: True uses the batch's statistics and updates the state. False uses the state.
        mask: What counts in the statistics, with a leading part of the shape `(...)`. A row with
            nothing that counts gives `bias`. The other steps of a row are normalized too.
        momentum: The share of the running statistics that is kept.
        eps: Added to the variance.

    Returns:
        The outputs and the new state. With under two live entries the state is unchanged.
    """
    x = _floats(x)
    scale, bias = _vectors("params", params, ["scale", "bias"], x)
    running = _vectors("state", state, ["mean", "var"], x)
    momentum = checks.number("momentum", momentum, "from 0 to 1")
    live = jnp.ones(x.shape[:-1], bool) if mask is None else as_array("mask", mask).astype(bool)
    checks.prefix("mask", live.shape, x.shape[:-1])
    wide = x.astype(wide_float(x, *running))
    if checks.flag("training", training):
        if x.ndim < 2:
            raise ValueError(f"batch norm trains on a batch of rows, but got shape {x.shape}.")
        centered, mean, variance, count = _batch_moments(wide, live)
        state = {
            name: _blend(old, new, momentum, count > 1)
            for name, old, new in zip(["mean", "var"], running, [mean, variance], strict=True)
        }
    else:
        mean, variance = (statistic.astype(wide.dtype) for statistic in running)
        centered = wide - jnp.broadcast_to(mean, x.shape)
    y = _normalize(centered, variance, scale, bias, eps)
    return y.astype(common_float(x, scale, bias)), state


def _batch_moments(x: Array, live: Array) -> tuple[Array, ...]:
    """The centered entries (0 in a dead row), and the live ones' mean, variance and number."""
    has_steps = live.ndim > 1
    live = jnp.broadcast_to(pad_dims(live, x.ndim - 1), x.shape[:-1])
    total = functools.partial(jnp.sum, axis=tuple(range(live.ndim)), keepdims=True)
    rows = jnp.maximum(live.sum(dtype=x.dtype), 1)
    offset = dead_rows.first_live(x, live)
    shifted = jnp.where(live[..., None], x - offset, 0)
    mean = total(shifted) / rows
    centered = jnp.where(live[..., None], shifted - mean, 0)
    variance = total(jnp.square(centered)) / rows
    if has_steps:  # One that counts for nothing may still be read by a later layer.
        exists = pad_dims(dead_rows.any_step(live), x.ndim) & (live[..., None] | jnp.isfinite(x))
        centered = jnp.where(exists, (x - offset) - mean, 0)
    return centered, (offset + mean).ravel(), variance.ravel(), rows


def _blend(old: Array, new: Array, momentum: Scalar, update: Array) -> Array:
    kept, added = (jnp.asarray(share, new.dtype) for share in (momentum, 1 - momentum))
    return jnp.where(update, (kept * old.astype(new.dtype) + added * new).astype(old.dtype), old)


def _floats(x: ArrayLike) -> Array:
    x = values.features(x)
    return values.as_float(x, common_float(x))


def _vectors(what: str, tree: Params, names: list[str], x: Array) -> list[Array]:
    checks.arrays_in(what, tree, names)
    vectors = [as_array(name, tree[name]) for name in names]
    checks.width(x.shape, vectors[0].size)
    for name, vector in zip(names, vectors, strict=True):
        checks.shape(name, vector.shape, x.shape[-1:])
    return [vector.astype(common_float(vector)) for vector in vectors]


def _normalize(centered: Array, variance: Array, scale: Array, bias: Array, eps: Scalar) -> Array:
    eps = jnp.asarray(checks.number("eps", eps, "finite and at least 0"), variance.dtype)
    # A variance that overflowed would otherwise give plausible zeros.
    inverse = poison(jax.lax.rsqrt(variance + eps), jnp.isinf(variance))
    dtype = wide_float(centered, scale, bias)
    inverse, scale, bias = (
        jnp.broadcast_to(array.astype(dtype), centered.shape) for array in (inverse, scale, bias)
    )
    return centered.astype(dtype) * inverse * scale + bias


class _Norm(Stepwise):
    def _takes_low_precision(self) -> bool:
        return False


class LayerNorm(_Norm):
    """`layer_norm` as a layer."""

    features: int
    _: KW_ONLY
    eps: float = 1e-5

    def __post_init__(self) -> None:
        eps = checks.number("eps", self.eps, "finite and at least 0")
        store(self, features=checks.count("features", self.features), eps=eps)

    def init(self, key: Array) -> Params:
        return init_layer_norm(self.features)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        require_features(x, context)
        return layer_norm(params, x, eps=self.eps), state


class BatchNorm(_Norm):
    """`batch_norm` as a layer. Its running statistics are the model's state."""

    features: int
    _: KW_ONLY
    momentum: float = 0.9
    eps: float = 1e-5

    def __post_init__(self) -> None:
        store(
            self,
            features=checks.count("features", self.features),
            momentum=checks.number("momentum", self.momentum, "from 0 to 1"),
            eps=checks.number("eps", self.eps, "finite and at least 0"),
        )

    def init(self, key: Array) -> Params:
        return init_batch_norm(self.features)[0]

    def init_state(self) -> State:
        return init_batch_norm(self.features)[1]

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        require_features(x, context)
        mask = context.mask if context.training else None
        if mask is not None and np.shape(mask)[:1] == x.shape[:1]:
            mask = dead_rows.live_rows(x[..., 0], as_array("mask", mask).astype(bool))
        return batch_norm(
            params,
            state,
            x,
            training=context.training,
            mask=mask,
            momentum=self.momentum,
            eps=self.eps,
        )

    def _doubt_statistics(self, old: State, new: State, steps: np.ndarray) -> str | None:
        start, found = (np.array([own["mean"], own["var"]], np.float64) for own in (old, new))
        left = pad_dims(np.asarray(self.momentum**steps), start.ndim - 1)
        with np.errstate(all="ignore"):
            mean, variance = (found - left * start) / (1 - left)  # What the batches alone say.
            ratio = (found[1] + self.eps) / (variance + self.eps)
            off = np.square(found[0] - mean) > 4 * (variance + self.eps)
            off |= (ratio > 100) | (ratio < 1 / 4)
        if not (
            off & (left < 1) & (variance > 1e-6 * found[1])
        ).any():  # A constant feature is no sign.
            return None
        return (
            f"the running statistics of {self!r} still lean on their start after {steps.max()} "
            "steps, so inference differs from training. Train for more steps, lower its momentum, "
            "or standardize the features."
        )
