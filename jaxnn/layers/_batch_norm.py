"""Batch normalization, and its running statistics."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, masked_rows, padded
from jaxnn._core.arrays import accumulation_dtype, append_axes, as_array, common_float_dtype
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, Scalar, State
from jaxnn._model.call import mask_over_steps
from jaxnn._model.context import Context, require_features
from jaxnn._model.fields import set_fields
from jaxnn._model.traits import Traits
from jaxnn.layers._norms import Norm, as_floats, init_layer_norm, moments, normalize, vectors_in
from jaxnn.layers._sequences import pack

_HUGE = 1e18


def init_batch_norm(features: int) -> tuple[Params, State]:
    """Makes the parameters (`scale`, `bias`) and the state (`mean`, `var`) of `batch_norm`."""
    return init_layer_norm(features), {"mean": jnp.zeros(features), "var": jnp.ones(features)}


def batch_norm(
    params: Params,
    state: State,
    x: Inputs,
    *,
    training: bool,
    mask: ArrayLike | None = None,
    momentum: Scalar = 0.9,
    eps: Scalar = 1e-5,
) -> OutputsAndState:
    """Normalizes each feature over the batch (Ioffe and Szegedy, 2015).

    Args:
        params: `scale` and `bias`, each of shape `(features,)`.
        state: The running `mean` and (biased) `var`, each of shape `(features,)`.
        x: An array or a `Padded` of shape `(..., features)`. Only real steps count.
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
    if padded.is_padded(x):
        require_features(x)
        mask = mask_over_steps(None if mask is None else as_array("mask", mask), x.real_steps)
    values = padded.zero_padding(x).values if padded.is_padded(x) else x
    y, state = _batch_norm(
        params, state, values, training, mask, momentum, eps, reads_dead_rows=False
    )
    return pack(y, x.lengths if padded.is_padded(x) else None), state


def _batch_norm(
    params: Params,
    state: State,
    x: ArrayLike,
    training: bool,
    mask: ArrayLike | None,
    momentum: Scalar,
    eps: Scalar,
    *,
    reads_dead_rows: bool,
) -> tuple[Array, State]:
    x = as_floats(x)
    scale, bias = vectors_in("params", params, ["scale", "bias"], x)
    running = vectors_in("state", state, ["mean", "var"], x)
    momentum = checks.number("momentum", momentum, "from 0 to 1")
    live = None if mask is None else as_array("mask", mask).astype(bool)
    checks.leading_shape("mask", x.shape[:-1] if live is None else live.shape, x.shape[:-1])
    wide = x.astype(accumulation_dtype(x, *running))
    if checks.flag("training", training):
        if x.ndim < 2:
            raise ValueError(f"batch norm trains on a batch of rows, but got shape {x.shape}.")
        centered, mean, variance, count = _batch_moments(wide, live, reads_dead_rows)
        state = {
            name: _blend(old, new, momentum, count > 1)
            for name, old, new in zip(["mean", "var"], running, [mean, variance], strict=True)
        }
    else:
        mean, variance = (statistic.astype(wide.dtype) for statistic in running)
        centered = wide - jnp.broadcast_to(mean, x.shape)
    y = normalize(centered, variance, scale, bias, eps)
    return y.astype(common_float_dtype(x, scale, bias)), state


def _batch_moments(x: Array, live: Array | None, reads_dead_rows: bool) -> tuple[Array, ...]:
    """The centered entries, and the live ones' mean, variance and number. None: all are live."""
    is_read = None
    if live is not None:
        has_other_entries = reads_dead_rows or live.ndim > 1
        is_read = live = jnp.broadcast_to(append_axes(live, x.ndim - 1), x.shape[:-1])
        if has_other_entries:
            # An entry that counts for nothing may still be read by a later layer, as a prompt's
            # step or a graph's unlabelled node is. It is normalized too, unless it would overflow.
            in_read_row = reads_dead_rows | append_axes(masked_rows.any_time_step(live), x.ndim)
            is_read = in_read_row & (live[..., None] | (abs(x) < _HUGE))
    count = jnp.maximum(x[..., 0].size if live is None else live.sum(), 1).astype(x.dtype)

    def mean(array: Array) -> Array:
        return (
            padded.zero_padded_steps(array, live).sum(tuple(range(x.ndim - 1)), keepdims=True)
            / count
        )

    centered, center, variance = moments(padded.zero_padded_steps(x, is_read), mean)
    return padded.zero_padded_steps(centered, is_read), center.ravel(), variance.ravel(), count


def _blend(old: Array, new: Array, momentum: Scalar, update: Array) -> Array:
    kept, added = (jnp.asarray(share, new.dtype) for share in (momentum, 1 - momentum))
    return jnp.where(update, (kept * old.astype(new.dtype) + added * new).astype(old.dtype), old)


class BatchNorm(Norm, _built_in=True):
    """Normalizes each feature of `(batch, ..., features)` over the batch's live, real entries.

    Its params are `scale` and `bias`. Its state is the running `mean` and (biased) `var`, which
    training updates and inference uses.

    Args:
        features: The width of the inputs.
        momentum: The share of the running statistics that each step keeps. Early in a run, `fit`
            and `train_step` keep less, so that the statistics do not lean on their start: after
            `t` steps, at most `t / (t + 9)`. With 1 they never change.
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
        set_fields(self, momentum=checks.number("momentum", self.momentum, "from 0 to 1"))

    def init(self, key: Array) -> Params:
        return init_batch_norm(self.features)[0]

    def init_state(self) -> State:
        return init_batch_norm(self.features)[1]

    def traits(self) -> Traits:
        return Traits(rowwise=None, stepwise=True, float32=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_features(x, context)
        mask = context.mask if context.training else None
        if mask is not None and np.shape(mask)[:1] == x.shape[:1]:
            mask = masked_rows.row_mask_for(x[..., 0], as_array("mask", mask).astype(bool))
        momentum: Scalar = self.momentum
        if context._batch_norm_warmup is not None and self.momentum < 1:
            momentum = jnp.minimum(momentum, 1 - context._batch_norm_warmup)
        options = context.training, mask, momentum, self.eps
        return _batch_norm(params, state, x, *options, reads_dead_rows=mask is not None)
