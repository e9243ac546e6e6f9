"""Which labels, weights and probabilities are bad.

Each rule is written once, for NumPy and JAX alike. `refuse` applies it to values that can be read
and raises. Compiled code applies the same rule and gives NaN.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn import _checks
from jaxnn._arrays import as_data, is_float, is_readable, narrow
from jaxnn._types import ArrayLike, Data, Shape

# Wide enough for bfloat16 and for [0.33, 0.33, 0.33]; an empty or multi-hot row is far outside.
_SUM_TOLERANCE = 0.02
_ELEMENTS_AT_ONCE = 2**20


class Rule(NamedTuple):
    is_bad: Callable[[Any], Any]
    reason: str


PROBABILITY = Rule(
    lambda v: (v < 0) | (v > 1),
    "but probabilities lie in [0, 1]. If these are logits, apply softmax or sigmoid first, "
    "or use the loss that takes logits.",
)
TARGET = Rule(
    lambda v: ~((v >= 0) & (v <= 1)),
    "but it must lie in [0, 1]. If your targets are -1 and 1, use (targets + 1) / 2.",
)
ZERO_OR_ONE = Rule(lambda v: (v != 0) & (v != 1), "but it must be 0 or 1.")
WEIGHT = Rule(lambda v: ~((v >= 0) & (v < np.inf)), "but weights must be finite and at least 0.")
FINITE = Rule(
    lambda v: ~np.isfinite(narrow(v)),
    "but training needs numbers that are finite in its float type. Mend the row, give it "
    "weight 0, or fill missing values with standardize.",
)
TOTAL = Rule(
    lambda total: ~(abs(total - 1) <= _SUM_TOLERANCE),
    "but labels of the outputs' shape are distributions, which sum to 1. For several labels "
    "in one row, use sigmoid_cross_entropy. To leave a row out, give it weight 0.",
)


def class_rule(classes: int) -> Rule:
    def is_bad(labels: Any) -> Any:
        outside = ~((labels >= 0) & (labels < classes))
        return outside | (labels != labels.round()) if is_float(labels) else outside

    return Rule(
        is_bad,
        f"but the outputs have {classes} classes (0 to {classes - 1}). If your labels start at 1, "
        "subtract 1. To leave a row out, give it weight 0.",
    )


def refuse(
    name: str, values: Data, rule: Rule, weights: Data | None = None, *, summed: bool = False
) -> None:
    """Raises at the first live entry that breaks `rule`, looking at a bounded piece at a time."""
    if not (is_readable(values) and is_readable(weights)):
        return
    row_ndim = values.ndim - summed
    data = np.asarray(values) if row_ndim else np.asarray(values)[None]
    host_weights = None if weights is None else np.atleast_1d(np.asarray(weights))
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(data.shape[1:])))
    for start in range(0, len(data), step):
        piece = data[start : start + step]
        with np.errstate(invalid="ignore"):
            if summed:
                piece = piece.sum(-1, dtype=np.float64)
            elif piece.dtype.itemsize < 4 and is_float(piece):
                piece = piece.astype(np.float32)
            bad = rule.is_bad(piece)
        if host_weights is not None:
            live = host_weights[start : start + step] != 0
            if live.shape != bad.shape[: live.ndim]:
                live = live.reshape(len(live), -1).any(axis=1)
            bad &= live.reshape(live.shape + (1,) * (bad.ndim - live.ndim))
        if bad.any():
            first, *rest = np.unravel_index(bad.argmax(), bad.shape)
            place = f"[{', '.join(map(str, [start + first, *rest]))}]" if row_ndim else ""
            verb = "sums to" if summed else "is"
            raise ValueError(f"{name}{place} {verb} {piece[first, *rest]!s}, {rule.reason}")


class Kind(NamedTuple):
    """What a loss or a metric takes."""

    outputs: Literal["logits", "probabilities", "values"]
    targets: Literal["classes", "binary", "values"]

    def rows(self, outputs: Shape, targets: Shape) -> Shape:
        check = _checks.class_labels if self.targets == "classes" else _checks.elementwise_targets
        return check(outputs, targets)

    def refuse_targets(self, outputs: Shape, targets: Data, weights: Data | None) -> None:
        if self.targets == "binary":
            refuse("targets", targets, TARGET, weights)
        elif self.targets == "classes" and targets.ndim < len(outputs):
            refuse("labels", targets, class_rule(outputs[-1]), weights)
        elif self.targets == "classes":
            refuse("labels", targets, TARGET, weights)
            refuse("labels", targets, TOTAL, weights, summed=True)

    def accept(
        self, outputs: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> tuple[Any, Any, Any]:
        """Checks all that can be checked, and returns the arguments ready for `jit`."""
        outputs, targets = as_data("outputs", outputs), as_data("targets", targets)
        checked = accept_weights(weights, self.rows(outputs.shape, targets.shape))
        self.refuse_targets(outputs.shape, targets, checked)
        if self.outputs == "probabilities":
            refuse("probs", outputs, PROBABILITY, checked)
        return narrow(outputs), narrow(targets), checked


CLASS_LOGITS = Kind("logits", "classes")
CLASS_PROBABILITIES = Kind("probabilities", "classes")
BINARY_LOGITS = Kind("logits", "binary")
BINARY_PROBABILITIES = Kind("probabilities", "binary")
REGRESSION = Kind("values", "values")


def accept_weights(weights: ArrayLike | None, rows: Shape) -> Data | None:
    if weights is None:
        return None
    data = as_data("weights", weights)
    _checks.prefix("weights", data.shape, rows)
    refuse("weights", data, WEIGHT)
    return narrow(data)


def class_indices(labels: Any, classes: int) -> tuple[Any, Any]:
    """Returns int32 labels, and which of them are bad."""
    if labels.dtype.itemsize < 4:  # The number of classes may not fit the labels' own type.
        labels = labels.astype(jnp.float32 if is_float(labels) else jnp.int32)
    return labels.astype(jnp.int32), class_rule(classes).is_bad(labels)


def bad_distributions(labels: Any) -> Any:
    return TARGET.is_bad(labels).any(axis=-1) | TOTAL.is_bad(labels.sum(axis=-1))
