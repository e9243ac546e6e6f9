"""Validates and converts the outputs, targets and weights of the built-in losses and metrics.

Each loss or metric has an `InputSpec` that says what it takes, such as logits and class labels.
The outputs or the targets may be a `Padded`, which is a batch of sequences with their lengths. The
padding is then turned into sample weights of 0, so that the formulas only handle arrays. A
`Padded`'s `real_steps` is its `(batch, time)` mask, which is False in the padding.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, masked_rows, sums, value_checks
from jaxnn._core.arrays import append_axes, is_concrete, is_float, to_jax_dtype
from jaxnn._core.containers import is_tree
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded, is_padded, spoil_bad_rows, strip_lengths, zero_padding
from jaxnn._core.sample_weights import check_and_rescale
from jaxnn._core.types import AnyArray, Array, Inputs, NumpyOrJaxArray, Shape


class InputSpec(NamedTuple):
    """The kinds of outputs and targets that a loss or a metric takes.

    Targets of the kind "classes" are class indices, or distributions over the classes. "binary"
    targets lie in [0, 1]. "values" are any real numbers.
    """

    outputs: Literal["logits", "probabilities", "values"]
    targets: Literal["classes", "binary", "values"]

    def rows(self, outputs: Shape, targets: Shape) -> Shape:
        """Checks that the two shapes match, and returns the shape of the unreduced losses."""
        if self.targets == "classes":
            return _check_class_shapes(outputs, targets)
        return _check_elementwise_shapes(outputs, targets)

    def check(self, outputs: Inputs, targets: Inputs, weights: NumpyOrJaxArray | None) -> None:
        """Raises if the shapes do not match, or if a concrete (not traced) label is invalid."""
        if targets is None or is_tree(outputs) or is_tree(targets):
            raise TypeError(
                "a built-in loss or metric takes one array of outputs, with labels in y. For "
                "dicts, tuples or y=None, pass a loss of your own."
            )
        output_shape, target_shape = outputs.shape, targets.shape
        if _lacks_feature_axis(outputs, targets):
            output_shape, target_shape = (*output_shape, 1), (*target_shape, 1)
        loss_shape = self.rows(output_shape, target_shape)
        if weights is not None:
            checks.leading_shape("weights", weights.shape, loss_shape)
        check_label_lengths(outputs, targets, weights)
        if is_padded(outputs) and not is_padded(targets):
            targets = Padded(targets, outputs.lengths)
        for check in self.label_checks(output_shape, target_shape):
            check(targets, weights=weights)

    def label_checks(self, outputs: Shape, targets: Shape) -> list[Callable[..., None]]:
        """Returns functions `check(targets, weights=)` that raise for an invalid concrete label."""
        if self.targets == "values":
            return []
        name = "targets" if self.targets == "binary" else "labels"
        check = functools.partial(value_checks.check_values, name)
        if self.targets == "binary":
            return [functools.partial(check, rule=value_checks.TARGET_RULE)]
        if len(targets) < len(outputs):  # Class indices.
            return [functools.partial(check, rule=value_checks.class_rule(outputs[-1]))]
        return [
            functools.partial(check, rule=value_checks.DISTRIBUTION_RULE),
            functools.partial(check, rule=value_checks.SUMS_TO_ONE, sum_last_axis=True),
        ]

    def check_and_convert(
        self, outputs: object, targets: object, weights: object = None
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Validates the user's arguments, and returns them as arrays that `jit` can take.

        The returned weights are 0 in any padding. They are None if there are neither weights nor
        padding.
        """
        outputs, targets, weights = self.check_and_unpad(outputs, targets, weights)
        return to_jax_dtype(outputs), to_jax_dtype(targets), to_jax_dtype(weights)

    def check_and_unpad(
        self, outputs: object, targets: object, weights: object = None
    ) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Like `check_and_convert`, but a NumPy array keeps its dtype, even if that has 64 bits."""
        outputs, targets = as_inputs("outputs", outputs), as_inputs("targets", targets)
        rescaled, _ = check_and_rescale(weights)
        self.check(outputs, targets, rescaled)
        outputs, targets = spoil_bad_rows(outputs), spoil_bad_rows(targets)
        output_array, target_array, weight_array = padding_to_weights(outputs, targets, rescaled)
        if self.outputs == "probabilities":
            value_checks.check_values(
                "probs", output_array, value_checks.PROBABILITY_RULE, weight_array
            )
        if self == CLASS_PROBABILITIES:
            rule = value_checks.PROBABILITIES_SUM_TO_ONE
            value_checks.check_values("probs", output_array, rule, weight_array, sum_last_axis=True)
        return output_array, target_array, weight_array

    def apply_loss(
        self, formula: Callable[[AnyArray, AnyArray], Array], outputs: Inputs, targets: Inputs
    ) -> Inputs:
        """Validates the arguments, and returns the unreduced losses `formula(outputs, targets)`.

        If either argument is a `Padded`, the result is a `Padded` with zeros in its padding.
        """
        arrays = self.check_and_convert(outputs, targets)
        if not (is_padded(outputs) or is_padded(targets)):
            return formula(*arrays[:2])
        # With no sample weights, the weights are just the mask. Padding must get no gradient.
        output_array, target_array, real_steps = map(jnp.asarray, arrays)
        losses = formula(*masked_rows.mask_gradient(real_steps, [output_array, target_array]))
        lengths = targets.lengths if is_padded(targets) else outputs.lengths
        return zero_padding(Padded(losses, lengths))


CLASS_LOGITS = InputSpec("logits", "classes")
CLASS_PROBABILITIES = InputSpec("probabilities", "classes")
BINARY_LOGITS = InputSpec("logits", "binary")
BINARY_PROBABILITIES = InputSpec("probabilities", "binary")
REGRESSION = InputSpec("values", "values")


def require_scores(outputs: Inputs, labels: Inputs) -> None:
    """Raises if a batch of outputs has one value per label, rather than one per class.

    Labels of the outputs' shape count as distributions. So without this check, the predicted
    classes `[0, 0, 0]` and the labels `[0, 0, 1]` would pass as one example with three classes.
    """
    if labels is None or is_tree(outputs) or is_tree(labels) or outputs.shape != labels.shape:
        return
    if len(outputs.shape) == 1 or not (is_float(outputs) or is_float(labels)):
        raise ValueError(
            f"the outputs and the labels both have shape {outputs.shape}, so the outputs look like "
            "predicted classes. Pass scores: logits or probabilities, as floats of shape "
            "(batch, ..., classes), with no argmax. For one score per example, use "
            "sigmoid_cross_entropy and binary_accuracy, or a regression loss."
        )


def _check_class_shapes(outputs: Shape, labels: Shape) -> Shape:
    """Checks the shapes of class scores and labels. Returns the shape without the class axis."""
    if not outputs or outputs[-1] < 2:
        raise ValueError(
            f"the outputs need at least 2 classes on the last axis, but have shape {outputs}. "
            "For one output, use sigmoid_cross_entropy and binary_accuracy, or a regression loss."
        )
    if labels not in (outputs[:-1], outputs):
        hint = ""
        if labels == (*outputs[:-1], 1):
            hint = " Drop their last axis: labels[..., 0]."
        elif labels == (*outputs, 1):
            hint = " If the outputs are predicted classes, pass scores, with no argmax."
        elif labels[:-1] == outputs:
            hint = " Pass the model's scores first, with no argmax, and the labels second."
        elif labels == (outputs[0], *outputs[2:]):
            hint = " If the classes are on axis 1, use jnp.moveaxis(outputs, 1, -1)."
        raise ValueError(
            f"outputs of shape {outputs} need labels of shape {outputs[:-1]} (classes) or "
            f"{outputs} (distributions), but the labels have shape {labels}.{hint}"
        )
    return outputs[:-1]


def _check_elementwise_shapes(outputs: Shape, targets: Shape) -> Shape:
    """Checks that the shapes are equal. Returns the shape without the feature axis, if any."""
    if outputs != targets:
        hint = "reshape one of them."
        if outputs == (*targets, 1):
            hint = f"add an axis, with targets[{':' if len(targets) == 1 else '...'}, None]."
        elif targets == (*outputs, 1):
            hint = "drop their last axis, with targets[..., 0]."
        elif targets == outputs[:-1]:
            hint = (
                f"give the model one output rather than {outputs[-1]}. If the targets are class "
                "indices, use softmax_cross_entropy and accuracy."
            )
        raise ValueError(
            f"the targets must have the outputs' shape {outputs}, but have shape {targets}. "
            f"They are never broadcast: {hint}"
        )
    if len(outputs) > 1 and outputs[-1] == 0:
        raise ValueError(f"the outputs have shape {outputs}, whose last axis is empty.")
    return outputs[:-1] if len(outputs) > 1 else outputs


def _lacks_feature_axis(outputs: Inputs, targets: Inputs) -> bool:
    """Returns whether these are sequences of shape `(batch, time)`.

    A loss reduces the last axis. Such sequences need an extra axis, or the loss would reduce time.
    """
    return (is_padded(outputs) or is_padded(targets)) and strip_lengths(outputs).ndim == 2


def check_label_lengths(outputs: Inputs, targets: Inputs, weights: NumpyOrJaxArray | None) -> None:
    """Raises if a sequence has a label with nonzero weight beyond the end of its outputs."""
    if not (is_padded(outputs) and is_padded(targets)):
        return
    if not all(map(is_concrete, (outputs.lengths, targets.lengths, weights))):
        return
    lacks_output = np.asarray(targets.real_steps) & ~np.asarray(outputs.real_steps)
    has_weight = None if weights is None else np.asarray(weights) != 0
    is_invalid = sums.apply_mask(lacks_output, has_weight)
    if is_invalid.any():
        row = np.argwhere(is_invalid)[0, 0]
        raise ValueError(
            f"row {row} has labels for {targets.lengths[row]} steps, but outputs for only "
            f"{outputs.lengths[row]}. Give y the lengths of the outputs."
        )


def padding_to_weights(
    outputs: Inputs, targets: Inputs, weights: NumpyOrJaxArray | None
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Returns the outputs and targets as arrays, with weights that are 0 in the padding.

    If both are a `Padded`, the lengths of the targets decide what is padding.
    """
    if is_padded(targets):
        weights = sums.apply_mask(targets.real_steps, weights)
        if is_padded(outputs):
            # Traced code cannot raise for a label beyond the end of the outputs, so it gives NaN.
            missing = append_axes(targets.real_steps & ~outputs.real_steps, outputs.values.ndim)
            outputs = Padded(jnp.where(missing, jnp.nan, outputs.values), targets.lengths)
    elif is_padded(outputs):
        weights = sums.apply_mask(outputs.real_steps, weights)
    if _lacks_feature_axis(outputs, targets):
        return strip_lengths(outputs)[..., None], strip_lengths(targets)[..., None], weights
    return strip_lengths(outputs), strip_lengths(targets), weights
