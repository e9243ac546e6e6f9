"""Batch normalization, and its running statistics."""

import functools
from dataclasses import KW_ONLY

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, dead_rows
from jaxnn._core.arrays import as_array, common_float, pad_dims, wide_float
from jaxnn._core.types import Array, ArrayLike, Inputs, Params, Scalar, State
from jaxnn._layers.base import Outputs
from jaxnn._layers.context import Context, require_features
from jaxnn._layers.fields import store
from jaxnn._layers.norms import Norm, as_floats, init_layer_norm, normalize, vectors_in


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

    >>> y, state = batch_norm(*init_batch_norm(1), [[0.0], [4.0]], training=True, momentum=0.5)
    >>> y.round().tolist(), state["mean"].tolist()
    ([[-1.0], [1.0]], [1.0])
    """
    x = as_floats(x)
    scale, bias = vectors_in("params", params, ["scale", "bias"], x)
    running = vectors_in("state", state, ["mean", "var"], x)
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
    y = normalize(centered, variance, scale, bias, eps)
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


class BatchNorm(Norm):
    """Normalizes each feature of `(batch, ..., features)` over the batch's live, real entries.

    Its params are `scale` and `bias`. Its state is the running `mean` and (biased) `var`, which
    training updates and inference uses.

    Args:
        features: The width of the inputs.
        momentum: The share of the running statistics that each step keeps.
        eps: Added to the variance.

    Raises:
        ValueError: Inference was given no `state=`.

    >>> layer = BatchNorm(2, eps=0)
    >>> layer.apply(layer.init(None), [[1.0, 5.0]], state=layer.init_state()).tolist()
    [[1.0, 5.0]]
    """

    features: int
    _: KW_ONLY
    momentum: float = 0.9
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        store(self, momentum=checks.number("momentum", self.momentum, "from 0 to 1"))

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
        varies = variance > 1e-6 * found[1]  # A constant feature is no sign.
        if not (off & (left < 1) & varies).any():
            return None
        return (
            f"the running statistics of {self!r} still lean on their start after {steps.max()} "
            "steps, so inference differs from training. Train for more steps, lower its momentum, "
            "or standardize the features."
        )
