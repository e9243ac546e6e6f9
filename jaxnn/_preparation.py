"""Splits and standardizes a data set. Host data stays on the host, in float64."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _checks
from jaxnn._arrays import as_data, is_traced, widen
from jaxnn._types import Array, ArrayLike, Data

Scaler = dict[str, np.ndarray]


def split(
    key: Array, x: ArrayLike, y: ArrayLike, *, fraction: float = 0.2, stratify: bool = True
) -> tuple[tuple[Data, Data], tuple[Data, Data]]:
    """Splits the rows at random into `(x, y), (x_held_out, y_held_out)`, each shuffled.

    Args:
        key: A random key.
        x: Inputs, with the rows on the first axis.
        y: Labels or targets.
        fraction: The share to hold out, rounded to whole rows.
        stratify: Whether each class keeps its share, and at least one row for training. It
            applies to whole-number labels of shape `(rows,)` and to one-hot rows.

    >>> (_, kept), (_, held_out) = split(jax.random.key(0), range(10), [0] * 5 + [1] * 5)
    >>> sorted(held_out.tolist())
    [0, 1]
    """
    fraction = float(_checks.number("fraction", fraction, "above 0 and below 1"))
    x, y = as_data("x", x), y if isinstance(y, jax.Array) else np.asarray(y)
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        raise ValueError(f"x and y need the same rows, but have shapes {x.shape} and {y.shape}.")
    if len(x) < 2:
        raise ValueError(f"a split needs at least 2 rows, but got {len(x)}.")
    seed = np.asarray(jax.random.key_data(_checks.random_key(key)))
    order = np.random.default_rng(seed).permutation(len(x))
    wanted = min(max(round(fraction * len(x)), 1), len(x) - 1)
    classes = _classes(np.asarray(y)) if _checks.flag("stratify", stratify) else None
    rank = np.arange(len(x)) if classes is None else _stratified_rank(classes[order], fraction)
    kept, held_out = order[rank >= wanted], order[rank < wanted]
    return (x[kept], y[kept]), (x[held_out], y[held_out])


def _classes(y: np.ndarray) -> np.ndarray | None:
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        return y.argmax(axis=1)
    return y if y.ndim == 1 and (y.dtype.kind != "f" or (y == y.round()).all()) else None


def _stratified_rank(classes: np.ndarray, fraction: float) -> np.ndarray:
    """Ranks the rows by how far each is owed to the held-out part, so that shares round fairly."""
    _, index, counts = np.unique(classes, return_inverse=True, return_counts=True)
    within = np.empty(len(index), int)
    within[index.argsort(kind="stable")] = np.arange(len(index))
    within -= (counts.cumsum() - counts)[index]
    owed = np.where(within == counts[index] - 1, -np.inf, fraction * counts[index] - within)
    return (-owed).argsort(kind="stable").argsort()


def fit_scaler(x: ArrayLike) -> Scaler:
    """Each feature's `mean` and `scale` (standard deviation) in the training rows, skipping NaN.

    A constant feature gets scale 1, and one with no values also mean 0.
    """
    if is_traced(x):
        raise TypeError(
            "fit_scaler works on the host. Call it outside jit, and standardize inside."
        )
    values = np.asarray(as_data("x", x), np.float64)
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
    return {"mean": offset + mean * unit, "scale": np.where(spread > 0, spread * unit, 1.0)}


def standardize(scaler: Scaler, x: ArrayLike) -> Any:
    """`(x - mean) / scale` along the last axis. A missing value becomes the mean, and so 0.

    >>> standardize(fit_scaler([[1.0], [3.0]]), [[5.0], [float("nan")]]).tolist()
    [[3.0], [0.0]]
    """
    _checks.arrays_in("scaler", scaler, ["mean", "scale"])
    x = as_data("x", x)
    _checks.width(x.shape, len(scaler["mean"]))
    if not is_traced((x, scaler)):
        values = np.asarray(x, np.float64)
        mean, scale = np.asarray(scaler["mean"]), np.asarray(scaler["scale"])
        result = np.where(np.isnan(values), 0, (values - mean) / scale)
        return result if isinstance(x, np.ndarray) else jnp.asarray(result, widen(x[:0]).dtype)
    x = widen(x)
    center, unit = (
        jnp.broadcast_to(jnp.asarray(scaler[k], x.dtype), x.shape) for k in ("mean", "scale")
    )
    return (jnp.where(jnp.isnan(x), center, x) - center) / unit
