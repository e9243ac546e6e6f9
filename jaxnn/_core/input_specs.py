"""What each loss and metric takes. Every label is checked here."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, masked_rows, sums, value_checks
from jaxnn._core.arrays import append_axes, is_concrete, to_jax_dtype
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded, is_padded, strip_lengths, zero_padding
from jaxnn._core.sample_weights import check_and_rescale
from jaxnn._core.types import AnyArray, Array, Inputs, Shape, Unchecked


class InputSpec(NamedTuple):
    outputs: Literal["logits", "probabilities", "values"]
    targets: Literal["classes", "binary", "values"]

    def rows(self, outputs: Shape, targets: Shape) -> Shape:
        check = checks.class_labels if self.targets == "classes" else checks.elementwise_targets
        return check(outputs, targets)

    def check(self, outputs: Inputs, targets: Inputs, weights: AnyArray) -> None:
        """Raises for shapes that do not fit, and for the first bad label that can be read."""
        if targets is None or isinstance(outputs, dict) or isinstance(targets, dict):
            raise TypeError(
                "a built-in loss or metric takes one array of outputs, with labels in y. For "
                "dicts or y=None, pass a loss of your own."
            )
        shapes = [outputs.shape, targets.shape]
        if _has_no_features(outputs, targets):
            shapes = [(*shape, 1) for shape in shapes]
        rows = self.rows(*shapes)
        if weights is not None:
            checks.leading_shape("weights", weights.shape, rows)
        check_label_lengths(outputs, targets, weights)
        if is_padded(outputs) and not is_padded(targets):
            targets = Padded(targets, outputs.lengths)
        if self.targets == "binary":
            value_checks.check_values("targets", targets, value_checks.TARGET, weights)
        elif self.targets == "classes" and len(shapes[1]) < len(shapes[0]):
            value_checks.check_values(
                "labels", targets, value_checks.class_rule(shapes[0][-1]), weights
            )
        elif self.targets == "classes":
            value_checks.check_values("labels", targets, value_checks.TARGET, weights)
            value_checks.check_values(
                "labels", targets, value_checks.SUMS_TO_ONE, weights, summed=True
            )

    def accept(
        self, outputs: Unchecked, targets: Unchecked, weights: Unchecked = None
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Checks all that can be checked, and returns the arguments ready for `jit`."""
        outputs, targets = as_inputs("outputs", outputs), as_inputs("targets", targets)
        weights = check_and_rescale(weights)[0]
        self.check(outputs, targets, weights)
        outputs, targets, weights = padding_to_weights(outputs, targets, weights)
        if self.outputs == "probabilities":
            value_checks.check_values("probs", outputs, value_checks.PROBABILITY, weights)
        return to_jax_dtype(outputs), to_jax_dtype(targets), to_jax_dtype(weights)

    def each_row(
        self, formula: Callable[[AnyArray, AnyArray], Array], outputs: Unchecked, targets: Unchecked
    ) -> Inputs:
        """A loss's checked `formula`. If either argument is a `Padded`, so is the result."""
        arrays = self.accept(outputs, targets)
        if not (is_padded(outputs) or is_padded(targets)):
            return formula(*arrays[:2])
        *pair, real = map(jnp.asarray, arrays)
        losses = formula(*masked_rows.mask_gradient(real, pair))
        return zero_padding(Padded(losses, (targets if is_padded(targets) else outputs).lengths))


CLASS_LOGITS = InputSpec("logits", "classes")
CLASS_PROBABILITIES = InputSpec("probabilities", "classes")
BINARY_LOGITS = InputSpec("logits", "binary")
BINARY_PROBABILITIES = InputSpec("probabilities", "binary")
REGRESSION = InputSpec("values", "values")


def _has_no_features(outputs: Inputs, targets: Inputs) -> bool:
    """Whether the last axis, which a loss would reduce, is the time of padded sequences."""
    return (is_padded(outputs) or is_padded(targets)) and strip_lengths(outputs).ndim == 2


def check_label_lengths(outputs: Inputs, targets: Inputs, weights: AnyArray) -> None:
    """Labels may end before their sequence does, but not after it."""
    if not (is_padded(outputs) and is_padded(targets)):
        return
    if not all(map(is_concrete, (outputs.lengths, targets.lengths, weights))):
        return
    missing = np.asarray(targets.real_steps) & ~np.asarray(outputs.real_steps)
    counted = sums.mask_weights(missing, None if weights is None else np.asarray(weights) != 0)
    if counted.any():
        row = np.argwhere(counted)[0, 0]
        raise ValueError(
            f"row {row} has labels for {targets.lengths[row]} steps, but outputs for only "
            f"{outputs.lengths[row]}. Give y the lengths of the outputs."
        )


def padding_to_weights(
    outputs: Inputs, targets: Inputs, weights: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Plain outputs and targets, with weights that are 0 in the padding of either."""
    if is_padded(targets):
        weights = sums.mask_weights(targets.real_steps, weights)
        if is_padded(outputs):  # A label for a step that the outputs lack is a bad label.
            missing = append_axes(targets.real_steps & ~outputs.real_steps, outputs.values.ndim)
            outputs = Padded(jnp.where(missing, jnp.nan, outputs.values), targets.lengths)
    elif is_padded(outputs):
        weights = sums.mask_weights(outputs.real_steps, weights)
    if _has_no_features(outputs, targets):
        return strip_lengths(outputs)[..., None], strip_lengths(targets)[..., None], weights
    return strip_lengths(outputs), strip_lengths(targets), weights
