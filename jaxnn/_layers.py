"""Layers as pure functions of their parameters."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnn import _checks
from jaxnn._arrays import as_array, common_float, pad_dims, poison, wide_float, widen
from jaxnn._initializers import INITIALIZERS
from jaxnn._rows import first_live
from jaxnn._types import Array, ArrayLike, Params, Scalar, State


def init_dense(
    key: Array,
    in_features: int,
    out_features: int,
    *,
    weight_init: str = "he_normal",
    use_bias: bool = True,
    dtype: DTypeLike | None = None,
) -> Params:
    """Makes the parameters of `dense`.

    Args:
        key: A random key.
        in_features: The width of the inputs.
        out_features: The width of the outputs.
        weight_init: `he_normal`, `he_uniform`, `glorot_normal`, `glorot_uniform`, `lecun_normal`,
            `small_uniform` (uniform on [0, 0.01)) or `small_normal` (0.01 times standard normal).
        use_bias: Whether to include a bias, which starts at zero.
        dtype: A float type. None is JAX's default.

    Returns:
        `weight` of shape `(in, out)` and, optionally, `bias` of shape `(out,)`.
    """
    shape = _checks.count("in_features", in_features), _checks.count("out_features", out_features)
    _checks.choice("weight_init", weight_init, INITIALIZERS)
    dtype = jnp.result_type(float) if dtype is None else dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, but got {dtype!r}.")
    params = {"weight": INITIALIZERS[weight_init](_checks.random_key(key), shape, dtype)}
    if _checks.flag("use_bias", use_bias):
        params["bias"] = jnp.zeros(shape[1], dtype)
    return params


def dense_operands(params: Params, x: Array) -> tuple[Array, Array, Array | None]:
    """The inputs, weight and bias in one float type."""
    arrays = {name: as_array(name, value) for name, value in params.items()}
    dtype = common_float(x, *arrays.values())
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    return x.astype(dtype), arrays["weight"], arrays.get("bias")


def dense(params: Params, x: ArrayLike) -> Array:
    """Applies `x @ weight + bias` along the last axis.

    Args:
        params: `weight` of shape `(in, out)` and, optionally, `bias` of shape `(out,)`.
        x: Inputs of shape `(..., in)`.

    Returns:
        Outputs of shape `(..., out)`.

    >>> dense({"weight": [[1.0], [2.0]], "bias": [0.5]}, [[3.0, 4.0]]).tolist()
    [[11.5]]
    """
    _checks.arrays_in("params", params, ["weight"], optional=["bias"])
    x, weight, bias = dense_operands(params, as_array("x", x))
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (in, out), but has shape {weight.shape}.")
    _checks.width(x.shape, weight.shape[0])
    y = x @ weight
    if bias is None:
        return y
    _checks.shape("bias", bias.shape, weight.shape[1:])
    return y + jnp.broadcast_to(bias, y.shape)


def dropout(key: Array, x: ArrayLike, rate: Scalar) -> Array:
    """Zeroes a share `rate` of the entries and scales up the rest (Srivastava et al., 2014).

    Args:
        key: A random key.
        x: Inputs of any shape.
        rate: The share dropped, at least 0 and below 1.
    """
    rate = _checks.number("rate", rate, "at least 0 and below 1")
    x = as_array("x", x)
    kept = jax.random.bernoulli(_checks.random_key(key), 1 - rate, x.shape)
    y = jnp.where(kept, widen(x), 0) / jnp.asarray(1 - rate, wide_float(x))
    return y.astype(common_float(x))


def init_layer_norm(features: int) -> Params:
    """Makes the parameters of `layer_norm`: a `scale` of ones and a `bias` of zeros."""
    features = _checks.count("features", features)
    return {"scale": jnp.ones(features), "bias": jnp.zeros(features)}


def layer_norm(params: Params, x: ArrayLike, *, eps: Scalar = 1e-5) -> Array:
    """Normalizes each row over its features (Ba et al., 2016).

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        x: Inputs of shape `(..., features)`.
        eps: Added to the (biased) variance.
    """
    x = as_array("x", x)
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
        mask: Which rows count in training, with a leading part of the shape `(...)`. A row that
            is false or 0 affects nothing, and its output is `bias`.
        momentum: The share of the running statistics that is kept.
        eps: Added to the variance.

    Returns:
        The outputs and the new state. With no live row the state is unchanged.
    """
    x = as_array("x", x)
    scale, bias = _vectors("params", params, ["scale", "bias"], x)
    running = _vectors("state", state, ["mean", "var"], x)
    momentum = _checks.number("momentum", momentum, "from 0 to 1")
    live = jnp.ones(x.shape[:-1], bool) if mask is None else as_array("mask", mask).astype(bool)
    _checks.prefix("mask", live.shape, x.shape[:-1])
    wide = x.astype(wide_float(x, *running))
    if _checks.flag("training", training):
        if x.ndim < 2:
            raise ValueError(f"batch norm trains on a batch of rows, but got shape {x.shape}.")
        centered, mean, variance = _batch_moments(wide, live)
        state = {
            name: _blend(old, new, momentum, live.any())
            for name, old, new in zip(["mean", "var"], running, [mean, variance], strict=True)
        }
    else:
        mean, variance = (statistic.astype(wide.dtype) for statistic in running)
        centered = wide - jnp.broadcast_to(mean, x.shape)
    y = _normalize(centered, variance, scale, bias, eps)
    return y.astype(common_float(x, scale, bias)), state


def _batch_moments(x: Array, live: Array) -> tuple[Array, Array, Array]:
    """The centered rows (0 where dead), and the mean and variance of the live ones."""
    live = jnp.broadcast_to(pad_dims(live, x.ndim - 1), x.shape[:-1])
    total = functools.partial(jnp.sum, axis=tuple(range(live.ndim)), keepdims=True)
    rows = jnp.maximum(live.sum(dtype=x.dtype), 1)
    offset = first_live(x, live)
    shifted = jnp.where(live[..., None], x - offset, 0)
    mean = total(shifted) / rows
    centered = jnp.where(live[..., None], shifted - mean, 0)
    return centered, (offset + mean).ravel(), (total(jnp.square(centered)) / rows).ravel()


def _blend(old: Array, new: Array, momentum: Scalar, update: Array) -> Array:
    kept, added = (jnp.asarray(share, new.dtype) for share in (momentum, 1 - momentum))
    return jnp.where(update, (kept * old.astype(new.dtype) + added * new).astype(old.dtype), old)


def _vectors(what: str, tree: Params, names: list[str], x: Array) -> list[Array]:
    _checks.arrays_in(what, tree, names)
    vectors = [as_array(name, tree[name]) for name in names]
    _checks.width(x.shape, vectors[0].size)
    for name, vector in zip(names, vectors, strict=True):
        _checks.shape(name, vector.shape, x.shape[-1:])
    return [vector.astype(common_float(vector)) for vector in vectors]


def _normalize(centered: Array, variance: Array, scale: Array, bias: Array, eps: Scalar) -> Array:
    eps = jnp.asarray(_checks.number("eps", eps, "finite and at least 0"), variance.dtype)
    # A variance that overflowed would otherwise give plausible zeros.
    inverse = poison(jax.lax.rsqrt(variance + eps), jnp.isinf(variance))
    dtype = wide_float(centered, scale, bias)
    inverse, scale, bias = (
        jnp.broadcast_to(array.astype(dtype), centered.shape) for array in (inverse, scale, bias)
    )
    return centered.astype(dtype) * inverse * scale + bias
