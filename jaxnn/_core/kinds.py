"""What each loss and metric takes. Every label is checked here."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, dead_rows, sums, values
from jaxnn._core.arrays import is_readable, narrow, pad_dims
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded, cleaned, is_padded, plain
from jaxnn._core.types import Array, Inputs, Leaf, Shape, Unchecked
from jaxnn._core.weights import accept_weights


class Kind(NamedTuple):
    outputs: Literal["logits", "probabilities", "values"]
    targets: Literal["classes", "binary", "values"]

    def rows(self, outputs: Shape, targets: Shape) -> Shape:
        check = checks.class_labels if self.targets == "classes" else checks.elementwise_targets
        return check(outputs, targets)

    def check(self, outputs: Inputs, targets: Inputs, weights: Leaf) -> None:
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
            checks.prefix("weights", weights.shape, rows)
        refuse_labels_past_the_end(outputs, targets, weights)
        if is_padded(outputs) and not is_padded(targets):
            targets = Padded(targets, outputs.lengths)
        if self.targets == "binary":
            values.refuse("targets", targets, values.TARGET, weights)
        elif self.targets == "classes" and len(shapes[1]) < len(shapes[0]):
            values.refuse("labels", targets, values.class_rule(shapes[0][-1]), weights)
        elif self.targets == "classes":
            values.refuse("labels", targets, values.TARGET, weights)
            values.refuse("labels", targets, values.TOTAL, weights, summed=True)

    def accept(
        self, outputs: Unchecked, targets: Unchecked, weights: Unchecked = None
    ) -> tuple[Leaf, Leaf, Leaf]:
        """Checks all that can be checked, and returns the arguments ready for `jit`."""
        outputs, targets = as_inputs("outputs", outputs), as_inputs("targets", targets)
        weights = accept_weights(weights)[0]
        self.check(outputs, targets, weights)
        outputs, targets, weights = by_step(outputs, targets, weights)
        if self.outputs == "probabilities":
            values.refuse("probs", outputs, values.PROBABILITY, weights)
        return narrow(outputs), narrow(targets), narrow(weights)

    def each_row(
        self, formula: Callable[[Leaf, Leaf], Array], outputs: Unchecked, targets: Unchecked
    ) -> Inputs:
        """A loss's checked `formula`. If either argument is a `Padded`, so is the result."""
        arrays = self.accept(outputs, targets)
        if not (is_padded(outputs) or is_padded(targets)):
            return formula(*arrays[:2])
        *pair, real = map(jnp.asarray, arrays)
        losses = formula(*dead_rows.gradient_only_if(real, pair))
        return cleaned(Padded(losses, (targets if is_padded(targets) else outputs).lengths))


CLASS_LOGITS = Kind("logits", "classes")
CLASS_PROBABILITIES = Kind("probabilities", "classes")
BINARY_LOGITS = Kind("logits", "binary")
BINARY_PROBABILITIES = Kind("probabilities", "binary")
REGRESSION = Kind("values", "values")


def _has_no_features(outputs: Inputs, targets: Inputs) -> bool:
    """Whether the last axis, which a loss would reduce, is the time of padded sequences."""
    return (is_padded(outputs) or is_padded(targets)) and plain(outputs).ndim == 2


def refuse_labels_past_the_end(outputs: Inputs, targets: Inputs, weights: Leaf) -> None:
    """Labels may end before their sequence does, but not after it."""
    if not (is_padded(outputs) and is_padded(targets)):
        return
    if not all(map(is_readable, (outputs.lengths, targets.lengths, weights))):
        return
    missing = np.asarray(targets.real_steps) & ~np.asarray(outputs.real_steps)
    counted = sums.only(missing, None if weights is None else np.asarray(weights) != 0)
    if counted.any():
        row = np.argwhere(counted)[0, 0]
        raise ValueError(
            f"row {row} has labels for {targets.lengths[row]} steps, but outputs for only "
            f"{outputs.lengths[row]}. Give y the lengths of the outputs."
        )


def by_step(outputs: Inputs, targets: Inputs, weights: Leaf) -> tuple[Leaf, Leaf, Leaf]:
    """Plain outputs and targets, with weights that are 0 in the padding of either."""
    if is_padded(targets):
        weights = sums.only(targets.real_steps, weights)
        if is_padded(outputs):  # A label for a step that the outputs lack is a bad label.
            missing = pad_dims(targets.real_steps & ~outputs.real_steps, outputs.values.ndim)
            outputs = Padded(jnp.where(missing, jnp.nan, outputs.values), targets.lengths)
    elif is_padded(outputs):
        weights = sums.only(outputs.real_steps, weights)
    if _has_no_features(outputs, targets):
        return plain(outputs)[..., None], plain(targets)[..., None], weights
    return plain(outputs), plain(targets), weights
