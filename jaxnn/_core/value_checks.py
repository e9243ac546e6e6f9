"""Detects invalid values in data, such as a label that is out of range or a negative weight.

Each `ValueRule` is written once, and works on both NumPy and JAX arrays. `check_values` applies a
rule to concrete values and raises. Compiled code cannot raise, so it applies the same rule and
makes the result NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.arrays import (
    as_numpy_or_jax,
    common_float_dtype,
    is_concrete,
    is_float,
    nan_where,
    to_jax_dtype,
)
from jaxnn._core.containers import reject_tree
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, ArrayLike, HasShapeAndDtype, Inputs, NumpyOrJaxArray

# How far the sum of a distribution may be from 1. This allows for bfloat16 and for
# [0.33, 0.33, 0.33], while a row of zeros or a multi-hot row is far outside.
_SUM_TOLERANCE = 0.02
_MAX_ELEMENTS_PER_SLICE = 2**20  # Bounds the memory that checking a large data set takes.
# Between two runs of XLA, a NumPy reduction takes a sixth of a tiny model's training step. Python
# checks up to this many labels sooner.
_MAX_ELEMENTS_FOR_PYTHON = 512
FLOAT32_INTEGER_LIMIT = 2**24  # Above this value, float32 cannot represent every integer.


class ValueRule(NamedTuple):
    """A condition on the elements of an array, with the error message for a violation.

    Attributes:
        is_bad: Maps an array to booleans that are true for the invalid elements.
        reason: The end of an error message that starts like "labels[17] is 3, ".
        special_reasons: Pairs of a value and the reason to give for it. They are for values that
            have a meaning in other libraries, such as the label -100 in PyTorch.
        valid_integers: The integers from 0 up to this one, exclusive, are known to be valid.
    """

    is_bad: Callable[[AnyArray], AnyArray]
    reason: str
    special_reasons: tuple[tuple[float, str], ...] = ()
    valid_integers: int = 0


# A model's predicted probability. Unlike `TARGET_RULE`, this rule lets NaN pass.
PROBABILITY_RULE = ValueRule(
    lambda v: (v < 0) | (v > 1),
    "but probabilities lie in [0, 1]. If these are logits, apply softmax or sigmoid first, "
    "or use the loss that takes logits.",
)
_ORDER_HINT = "The model's outputs are the first argument, and the true values the second."
# A binary target.
TARGET_RULE = ValueRule(
    lambda v: ~((v >= 0) & (v <= 1)),
    "but it must lie in [0, 1]. If your targets are -1 and 1, use (targets + 1) / 2. "
    + _ORDER_HINT,
)
# One element of a target distribution.
DISTRIBUTION_RULE = ValueRule(
    TARGET_RULE.is_bad,
    "but it must lie in [0, 1], since labels of the outputs' shape are distributions. With class "
    f"indices as labels, pass scores of shape (..., classes), not predicted classes. {_ORDER_HINT}",
)
ZERO_OR_ONE_RULE = ValueRule(lambda v: (v != 0) & (v != 1), f"but it must be 0 or 1. {_ORDER_HINT}")
WEIGHT_RULE = ValueRule(
    lambda v: ~((v >= 0) & (v < np.inf)), "but weights must be finite and at least 0."
)
# Training data, after the cast to JAX's dtype, in which a large float64 may overflow.
FINITE_RULE = ValueRule(
    lambda v: ~np.isfinite(to_jax_dtype(v)),
    "but training needs numbers that are finite in its float dtype. Fix the row, give it "
    "weight 0, or fill missing values with jaxnn.standardize.",
)
ATTENTION_BIAS_RULE = ValueRule(
    lambda v: ~(v < np.inf), "but attention's bias must be finite or -inf."
)
# The sum of a target distribution over the classes.
SUMS_TO_ONE = ValueRule(
    lambda total: ~(abs(total - 1) <= _SUM_TOLERANCE),
    "but labels of the outputs' shape are distributions, which sum to 1. For several labels "
    "in one row, use sigmoid_cross_entropy. To leave a row out, give it weight 0.",
)
# The sum of a model's probabilities over the classes. Unlike `SUMS_TO_ONE`, this lets NaN pass.
PROBABILITIES_SUM_TO_ONE = ValueRule(
    lambda total: abs(total - 1) > _SUM_TOLERANCE,
    "but the probabilities of the classes sum to 1. Apply softmax over the last axis. For sigmoid "
    "outputs, use binary_cross_entropy and binary_accuracy.",
)
# An integer feature, which a layer will convert to float32.
EXACT_IN_FLOAT32 = ValueRule(
    lambda v: v.astype(np.float32).astype(v.dtype) != v,
    "which float32 would merge with neighbouring integers. Use jaxnn.standardize first, or convert "
    "the features to floats yourself.",
)
# `to_jax_dtype` casts an array to float32 if it has an integer that does not fit int32. This rule
# rejects such an integer if the cast would round it.
FITS_32_BITS = ValueRule(
    lambda v: (v.astype(np.int32) != v) & EXACT_IN_FLOAT32.is_bad(v), EXACT_IN_FLOAT32.reason
)


def length_rule(time: int) -> ValueRule:
    """Makes the rule for the lengths of sequences that are padded to `time` steps."""
    return ValueRule(
        lambda v: (v < 0) | (v > time), f"but a length must be from 0 to the padded length, {time}."
    )


@functools.lru_cache(maxsize=256)
def class_rule(classes: int) -> ValueRule:
    """Makes the rule for class labels, which are whole numbers from 0 to `classes - 1`."""

    def is_bad(labels: AnyArray) -> AnyArray:
        outside = ~((labels >= 0) & (labels < classes))
        return outside | (labels != labels.round()) if is_float(labels) else outside

    return ValueRule(
        is_bad,
        f"but the outputs have {classes} classes (0 to {classes - 1}). If your labels start at 1, "
        "subtract 1. To leave a row out, give it weight 0.",
        ((-100, "which jaxnn does not skip. To leave such labels out, pass weights=y != -100."),),
        valid_integers=classes,
    )


def id_rule(ids: HasShapeAndDtype, count: int) -> ValueRule:
    """Makes the rule for ids into an embedding table of `count` rows. Raises for a bad dtype."""
    if ids.dtype == bool or (is_float(ids) and ids.dtype.itemsize < 4):
        raise TypeError(f"ids must be integers, but their dtype is {ids.dtype}.")
    return ValueRule(
        class_rule(min(count, FLOAT32_INTEGER_LIMIT) if is_float(ids) else count).is_bad,
        f"but ids are integers from 0 to {count - 1}. To mark padding, use jaxnn.pad.",
        valid_integers=count,
    )


def check_values(
    name: str,
    values: Inputs,
    rule: ValueRule,
    weights: NumpyOrJaxArray | None = None,
    *,
    sum_last_axis: bool = False,
) -> None:
    """Raises a `ValueError` for the first element that breaks `rule`. Traced values are skipped.

    Args:
        name: The name of `values` in the error message.
        values: An array, or a `Padded` batch of sequences, whose padding is not checked.
        rule: The condition to check.
        weights: Sample weights for the leading axes of `values`. Weight 0 skips the check.
        sum_last_axis: Whether to check the sums over the last axis, instead of the elements.
    """
    values, lengths = (values.values, values.lengths) if type(values) is Padded else (values, None)
    if not is_concrete(values):
        return
    data = np.asarray(values) if isinstance(values, jax.Array) else values
    if rule.valid_integers and _are_integers_below(data, rule.valid_integers):
        return
    if not (is_concrete(weights) and is_concrete(lengths)):
        return
    checked_ndim = values.ndim - 1 if sum_last_axis else values.ndim
    data = data if checked_ndim else data[None]  # A single value becomes one row.
    host_weights = None if weights is None else np.atleast_1d(np.asarray(weights))
    rows_per_slice = max(1, _MAX_ELEMENTS_PER_SLICE // max(1, math.prod(data.shape[1:])))
    for start in range(0, len(data), rows_per_slice):
        rows = slice(start, start + rows_per_slice)
        block = data[rows]
        with np.errstate(invalid="ignore"):
            if sum_last_axis:
                block = block.sum(-1, dtype=np.float64)
            elif block.dtype.itemsize < 4 and is_float(block):
                block = block.astype(np.float32)
            elif block.dtype.itemsize < 4 and block.dtype.kind in "iu":
                block = block.astype(np.int32)  # NumPy 2.0 can crash comparing 8 bits with 256.
            bad = rule.is_bad(block)
        if host_weights is not None:
            bad &= _align_mask(host_weights[rows] != 0, bad)
        if lengths is not None:
            bad &= _align_mask(np.arange(data.shape[1]) < np.asarray(lengths)[rows, None], bad)
        if bad.any():
            row, *rest = np.unravel_index(bad.argmax(), bad.shape)
            index = f"[{', '.join(map(str, [start + row, *rest]))}]" if checked_ndim else ""
            verb = "sums to" if sum_last_axis else "is"
            value = block[row, *rest]
            reason = dict(rule.special_reasons).get(float(value), rule.reason)
            raise ValueError(f"{name}{index} {verb} {value!s}, {reason}")


def _are_integers_below(data: AnyArray, limit: int) -> bool:
    """Returns whether `data` is an integer array from 0 to `limit - 1`."""
    if type(data) is not np.ndarray or data.dtype.kind != "i" or not data.size:
        return False
    if data.size > _MAX_ELEMENTS_FOR_PYTHON:
        return bool(data.min() >= 0 and int(data.max()) < limit)
    distinct = set(data.ravel().tolist())
    return min(distinct) >= 0 and max(distinct) < limit


def _align_mask(mask: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Makes `mask` broadcast against `array`, reducing it to one value per row if necessary."""
    if mask.shape != array.shape[: mask.ndim]:
        mask = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
    return mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def may_round_in_float32(x: HasShapeAndDtype) -> bool:
    """Returns whether `x` holds integers of 32 bits or more while JAX's float64 is disabled."""
    has_large_integers = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4
    return has_large_integers and jnp.result_type(float).itemsize < 8


def may_overflow_int32(x: HasShapeAndDtype) -> bool:
    """Returns whether `x` holds 64-bit integers while JAX's 64-bit dtypes are disabled."""
    return may_round_in_float32(x) and x.dtype.itemsize > 4


def feature_rule(x: HasShapeAndDtype) -> ValueRule | None:
    """Returns the rule for inputs that a layer converts to floats, or None if `x` needs none."""
    return EXACT_IN_FLOAT32 if may_round_in_float32(x) else None


def as_features(x: ArrayLike) -> Array:
    """Converts a layer's inputs to JAX. Raises for concrete integers that float32 would round."""
    reject_tree("x", x)
    data = as_numpy_or_jax("x", x)
    if may_round_in_float32(data):
        check_values("x", data, EXACT_IN_FLOAT32)
    return jnp.asarray(to_jax_dtype(data))


def as_float(x: Array, dtype: np.dtype) -> Array:
    """Casts a layer's inputs to the float `dtype`. Integers that float32 would round become NaN."""
    may_round = not is_float(x) and x.dtype.itemsize >= 4 and dtype.itemsize <= 4
    return nan_where(x.astype(dtype), EXACT_IN_FLOAT32.is_bad(x)) if may_round else x.astype(dtype)


def as_floats(x: ArrayLike) -> Array:
    """Converts a layer's inputs to a floating-point JAX array. Floats keep their precision."""
    x = as_features(x)
    return as_float(x, common_float_dtype(x))


def class_indices(labels: Array, classes: int) -> tuple[Array, Array]:
    """Returns the labels as int32, and booleans that are true for the invalid labels."""
    if labels.dtype.itemsize < 4:  # The number of classes may not fit the labels' own dtype.
        labels = labels.astype(jnp.float32 if is_float(labels) else jnp.int32)
    return labels.astype(jnp.int32), class_rule(classes).is_bad(labels)


def bad_distributions(labels: NumpyOrJaxArray) -> AnyArray:
    """Returns booleans that are true where the last axis is not a probability distribution."""
    return TARGET_RULE.is_bad(labels).any(axis=-1) | SUMS_TO_ONE.is_bad(labels.sum(axis=-1))
