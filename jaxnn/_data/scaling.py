"""Standardizes features. Host data stays on the host, in float64."""

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, sums
from jaxnn._core.arrays import append_axes, as_numpy_or_jax, is_float, is_traced, nan_where, upcast
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded, is_padded
from jaxnn._core.types import AnyArray, Inputs

Scaler = dict[str, np.ndarray]
# The share of a feature's scale that rounding may take under `jit`.
_MOST_ROUNDING = 0.02


def fit_scaler(x: Inputs) -> Scaler:
    """Each feature's `mean` and `scale` (standard deviation) in the training rows, skipping NaN.

    A feature that is constant but for rounding gets scale 1, and one with no values also mean 0.
    Of a `Padded`, only the real steps count.

    >>> fit_scaler([[1.0], [5.0]])
    {'mean': array([3.]), 'scale': array([2.])}
    """
    if is_traced(x):
        raise TypeError(
            "fit_scaler works on the host. Call it outside jit, and standardize inside."
        )
    data = as_numpy_or_jax("x", x) if not is_padded(x) else _real_steps_or_nan(as_inputs("x", x))
    values = np.asarray(data, np.float64)
    if values.ndim < 2 or not len(values):
        raise ValueError(f"x must have shape (rows, ..., features), but has shape {values.shape}.")
    if np.isinf(values).any():
        place = np.argwhere(np.isinf(values))[0].tolist()
        raise ValueError(f"x{place} is infinite. Mend it, or make it NaN to count as missing.")
    values = values.reshape(-1, values.shape[-1])
    present = ~np.isnan(values)
    count = np.maximum(present.sum(axis=0), 1)
    # From a member of the column, so that a constant one has a spread of exactly 0.
    offset = np.nan_to_num(values[present.argmax(axis=0), np.arange(values.shape[1])])
    shifted = np.where(present, values - offset, 0)
    unit = abs(shifted).max(axis=0)
    unit[unit == 0] = 1
    shifted /= unit  # Squares neither overflow nor vanish.
    mean = shifted.sum(axis=0) / count
    spread = np.sqrt(np.square(shifted - mean).sum(axis=0, where=present) / count)
    mean, spread = offset + mean * unit, spread * unit
    single = is_float(data) and data.dtype.itemsize == 4
    rounding = np.finfo(np.float32).eps if single else 8 * np.finfo(np.float64).eps
    return {"mean": mean, "scale": np.where(spread > rounding * abs(mean), spread, 1.0)}


def _real_steps_or_nan(x: Padded) -> np.ndarray:
    _require_features(x)
    values = np.asarray(x.values)
    return np.where(append_axes(np.asarray(x.real_steps), values.ndim), values, np.nan)


def _require_features(x: Padded) -> None:
    if x.values.ndim < 3:
        raise ValueError(
            f"a Padded needs a feature axis here, but its values have shape {x.values.shape}. "
            "Use values[..., None]."
        )


def standardize(scaler: Scaler, x: Inputs) -> AnyArray:
    """`(x - mean) / scale` along the last axis. A missing value becomes the mean, and so 0.

    A `Padded` gives a `Padded`. The scaler of `tabular.train` also has a `limit` to clip to, and
    the value for `missing` ones.

    >>> standardize(fit_scaler([[1.0], [3.0]]), [[5.0], [float("nan")]]).tolist()
    [[3.0], [0.0]]
    """
    if is_padded(x):
        _require_features(x := as_inputs("x", x))
        values = standardize(scaler, x.values)
        return Padded(sums.mask_weights(x.real_steps, values), x.lengths)
    checks.dict_keys("scaler", scaler, ["mean", "scale"], optional=["limit", "missing"])
    limit, missing = scaler.get("limit", np.inf), scaler.get("missing", 0)
    x = as_numpy_or_jax("x", x)
    checks.feature_count(x.shape, len(scaler["mean"]))
    if not is_traced((x, scaler)):
        values = np.asarray(x, np.float64)
        mean, scale = np.asarray(scaler["mean"]), np.asarray(scaler["scale"])
        result = np.clip((values - mean) / scale, -np.asarray(limit), np.asarray(limit))
        result = np.where(np.isnan(values), np.asarray(missing), result)
        return result if isinstance(x, np.ndarray) else jnp.asarray(result, upcast(x[:0]).dtype)
    x = upcast(x)
    blurred = jnp.finfo(x.dtype).eps * abs(scaler["mean"]) > _MOST_ROUNDING * scaler["scale"]
    if not is_traced(blurred) and blurred.any():
        raise ValueError(
            f"under jit the features are {x.dtype}, in which rounding hides the spread of feature "
            f"{blurred.argmax()} about its large mean. Call standardize outside jit, on NumPy data."
        )
    center, unit, most, filler = (
        jnp.broadcast_to(jnp.asarray(value, x.dtype), x.shape)
        for value in (scaler["mean"], scaler["scale"], limit, missing)
    )
    result = ((jnp.where(jnp.isnan(x), center, x) - center) / unit).clip(-most, most)
    return nan_where(jnp.where(jnp.isnan(x), filler, result), jnp.broadcast_to(blurred, x.shape))
