"""What each loss and metric takes. Every label is checked here."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, sums, values
from jaxnn._core.arrays import is_readable, narrow, pad_dims
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded, is_padded, plain
from jaxnn._core.types import Inputs, Leaf, Shape, Unchecked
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
        shapes = [(a.values if is_padded(a) else a).shape for a in (outputs, targets)]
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

    def accept_pair(self, outputs: Unchecked, targets: Unchecked) -> tuple[Leaf, Leaf]:
        """`accept` for a function without weights, which could not leave padding out."""
        if is_padded(outputs) or is_padded(targets):
            raise TypeError("this takes plain arrays. Use mean_loss, which leaves out the padding.")
        return self.accept(outputs, targets)[:2]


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
            f"{outputs.lengths[row]}. Give y the lengths of the outputs, or pass its .values."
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
