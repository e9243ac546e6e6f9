"""Which labels, weights and probabilities are bad.

Each rule is written once, for NumPy and JAX alike. `refuse` applies it to values that can be read
and raises. Compiled code applies the same rule and gives NaN.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.arrays import as_numpy_or_jax, is_concrete, is_float, nan_where, to_jax_dtype
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, ArrayLike, Inputs

# Wide enough for bfloat16 and for [0.33, 0.33, 0.33]; an empty or multi-hot row is far outside.
_SUM_TOLERANCE = 0.02
_ELEMENTS_AT_ONCE = 2**20
FLOAT32_INTEGER_LIMIT = 2**24  # From here on, float32 merges neighbouring integers.


class ValueRule(NamedTuple):
    is_bad: Callable[[AnyArray], AnyArray]
    reason: str
    special_reasons: tuple[tuple[float, str], ...] = ()  # For values with a meaning elsewhere.


PROBABILITY = ValueRule(
    lambda v: (v < 0) | (v > 1),
    "but probabilities lie in [0, 1]. If these are logits, apply softmax or sigmoid first, "
    "or use the loss that takes logits.",
)
TARGET = ValueRule(
    lambda v: ~((v >= 0) & (v <= 1)),
    "but it must lie in [0, 1]. If your targets are -1 and 1, use (targets + 1) / 2.",
)
ZERO_OR_ONE = ValueRule(lambda v: (v != 0) & (v != 1), "but it must be 0 or 1.")
WEIGHT = ValueRule(
    lambda v: ~((v >= 0) & (v < np.inf)), "but weights must be finite and at least 0."
)
FINITE = ValueRule(
    lambda v: ~np.isfinite(to_jax_dtype(v)),
    "but training needs numbers that are finite in its float type. Mend the row, give it "
    "weight 0, or fill missing values with standardize.",
)
ATTENTION_BIAS = ValueRule(lambda v: ~(v < np.inf), "but attention's bias must be finite or -inf.")
SUMS_TO_ONE = ValueRule(
    lambda total: ~(abs(total - 1) <= _SUM_TOLERANCE),
    "but labels of the outputs' shape are distributions, which sum to 1. For several labels "
    "in one row, use sigmoid_cross_entropy. To leave a row out, give it weight 0.",
)


EXACT_IN_FLOAT32 = ValueRule(
    lambda v: v.astype(np.float32).astype(v.dtype) != v,
    "which float32 would merge with the integers beside it. Use standardize first, or convert the "
    "features to floats yourself.",
)
# An integer beyond 32 bits turns its whole array into floats on the way to the device.
FITS_32_BITS = ValueRule(
    lambda v: (v.astype(np.int32) != v) & EXACT_IN_FLOAT32.is_bad(v), EXACT_IN_FLOAT32.reason
)


def length_rule(time: int) -> ValueRule:
    return ValueRule(
        lambda v: (v < 0) | (v > time), f"but the values have room for 0 to {time} steps."
    )


def class_rule(classes: int) -> ValueRule:
    def is_bad(labels: AnyArray) -> AnyArray:
        outside = ~((labels >= 0) & (labels < classes))
        return outside | (labels != labels.round()) if is_float(labels) else outside

    return ValueRule(
        is_bad,
        f"but the outputs have {classes} classes (0 to {classes - 1}). If your labels start at 1, "
        "subtract 1. To leave a row out, give it weight 0.",
        ((-100, "which jaxnn does not skip. To leave such labels out, pass weights=y != -100."),),
    )


def id_rule(ids: AnyArray, count: int) -> ValueRule:
    if ids.dtype == bool or (is_float(ids) and ids.dtype.itemsize < 4):
        raise TypeError(f"ids must be integers, but their dtype is {ids.dtype}.")
    return ValueRule(
        class_rule(min(count, FLOAT32_INTEGER_LIMIT) if is_float(ids) else count).is_bad,
        f"but ids are integers from 0 to {count - 1}. To mark padding, use pad.",
    )


def check_values(
    name: str, values: Inputs, rule: ValueRule, weights: AnyArray = None, *, summed: bool = False
) -> None:
    """Raises at the first live entry that breaks `rule`, looking at a bounded piece at a time."""
    values, lengths = (values.values, values.lengths) if type(values) is Padded else (values, None)
    if not all(map(is_concrete, (values, weights, lengths))):
        return
    row_ndim = values.ndim - summed
    data = np.asarray(values) if isinstance(values, jax.Array) else values
    data = data if row_ndim else data[None]
    host_weights = None if weights is None else np.atleast_1d(np.asarray(weights))
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(data.shape[1:])))
    for start in range(0, len(data), step):
        rows = slice(start, start + step)
        piece = data[rows]
        with np.errstate(invalid="ignore"):
            if summed:
                piece = piece.sum(-1, dtype=np.float64)
            elif piece.dtype.itemsize < 4 and is_float(piece):
                piece = piece.astype(np.float32)
            elif piece.dtype.itemsize < 4 and piece.dtype.kind in "iu":
                piece = piece.astype(np.int32)  # NumPy 2.0 can crash on a byte compared with 256.
            bad = rule.is_bad(piece)
        if host_weights is not None:
            bad &= _aligned(host_weights[rows] != 0, bad)
        if lengths is not None:
            bad &= _aligned(np.arange(data.shape[1]) < np.asarray(lengths)[rows, None], bad)
        if bad.any():
            first, *rest = np.unravel_index(bad.argmax(), bad.shape)
            place = f"[{', '.join(map(str, [start + first, *rest]))}]" if row_ndim else ""
            verb = "sums to" if summed else "is"
            value = piece[first, *rest]
            reason = dict(rule.special_reasons).get(float(value), rule.reason)
            raise ValueError(f"{name}{place} {verb} {value!s}, {reason}")


def _aligned(live: np.ndarray, bad: np.ndarray) -> np.ndarray:
    if live.shape != bad.shape[: live.ndim]:
        live = np.asarray(live.reshape(len(live), -1).any(axis=1))
    return live.reshape(live.shape + (1,) * (bad.ndim - live.ndim))


def may_round_in_float32(x: AnyArray) -> bool:
    """Whether `x` has a type of integer that the widest float at hand cannot hold."""
    wide = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4
    return wide and jnp.result_type(float).itemsize < 8


def may_overflow_int32(x: AnyArray) -> bool:
    return may_round_in_float32(x) and x.dtype.itemsize > 4


def feature_rule(x: AnyArray) -> ValueRule | None:
    return EXACT_IN_FLOAT32 if may_round_in_float32(x) else None


def as_features(x: ArrayLike) -> Array:
    """A layer's inputs. Integers that float32 would merge raise, if they can be seen."""
    data = as_numpy_or_jax("x", x)
    if may_round_in_float32(data):
        check_values("x", data, EXACT_IN_FLOAT32)
    return jnp.asarray(to_jax_dtype(data))


def as_float(x: Array, dtype: np.dtype) -> Array:
    """Converts `features`. Integers that float32 would merge become NaN."""
    merges = not is_float(x) and x.dtype.itemsize >= 4 >= dtype.itemsize
    return nan_where(x.astype(dtype), EXACT_IN_FLOAT32.is_bad(x)) if merges else x.astype(dtype)


def class_indices(labels: Array, classes: int) -> tuple[Array, Array]:
    """Returns int32 labels, and which of them are bad."""
    if labels.dtype.itemsize < 4:  # The number of classes may not fit the labels' own type.
        labels = labels.astype(jnp.float32 if is_float(labels) else jnp.int32)
    return labels.astype(jnp.int32), class_rule(classes).is_bad(labels)


def bad_distributions(labels: AnyArray) -> AnyArray:
    return TARGET.is_bad(labels).any(axis=-1) | SUMS_TO_ONE.is_bad(labels.sum(axis=-1))
