"""The checks of `check_layer` that verify the `Traits` (properties) that a layer declares.

Each check yields a message for every violation that it finds. A row is one example of the batch,
and a part is a named sublayer. `harness.run(x, mask)` applies the layer with a mask of the rows
that count, and returns its outputs first. `harness.infer(x)` returns the outputs at inference.
"""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import padded
from jaxnn._core.arrays import append_axes, has_same_leaves
from jaxnn._core.containers import is_tree
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs
from jaxnn._model.context import Context
from jaxnn._model.structure import (
    abstract_params,
    all_layers,
    frozen_leaves,
    inherited_traits,
    model_traits,
    parts_of,
)
from jaxnn.testing._harness import LayerHarness, index_tree


def check_traits(harness: LayerHarness) -> Iterator[str]:
    """Runs the check for each trait that the layer declares."""
    traits = model_traits(harness.layer)
    yield from _check_stacked(harness)
    yield from _check_frozen(harness)
    if traits.rowwise:
        yield from _check_rowwise(harness)
    if traits.stepwise:
        yield from _check_stepwise(harness)


def _check_stacked(harness: LayerHarness) -> Iterator[str]:
    """Checks that each layer adds `Traits.stacked` leading axes to the params of its parts."""
    for layer in (node.layer for node in all_layers(harness.layer)):
        num_axes = inherited_traits(layer).stacked
        for name, part in parts_of(layer).items():  # A wrapper's only part has the name None.
            in_layer = abstract_params(layer) if name is None else abstract_params(layer)[name]
            standalone = abstract_params(part)
            if jax.tree.flatten(in_layer)[1:] != jax.tree.flatten(standalone)[1:]:
                continue  # The layer has added its own arrays, so the leaves cannot be paired up.
            leaf_pairs = zip(jax.tree.leaves(in_layer), jax.tree.leaves(standalone), strict=True)
            for stacked, single in leaf_pairs:
                if stacked.ndim != single.ndim + num_axes:
                    yield (
                        f"stacked={num_axes}, but a sublayer's array of shape {single.shape} has "
                        f"shape {stacked.shape} in this layer's params."
                    )


def _check_frozen(harness: LayerHarness) -> Iterator[str]:
    """Checks that a frozen layer does not update its running statistics in training.

    Training discards such updates, so the layer must not normalize by the batch's statistics.
    """
    layer = harness.layer
    if frozen_leaves(layer, harness.params) and inherited_traits(layer).frozen:
        context, x = Context(key=harness.key, training=True), padded.strip_lengths(harness.x)
        state = layer.forward(harness.params, harness.state, x, context)[1]
        if not has_same_leaves(state, harness.state) and harness.differ(state, harness.state):
            yield "frozen=True, but its statistics change. Run its parts with training=False."


def _check_rowwise(harness: LayerHarness) -> Iterator[str]:
    """Checks that in training a row's outputs depend on neither other rows nor its position."""
    x, all_rows = harness.x, np.ones(harness.num_rows, bool)
    all_but_last = np.arange(harness.num_rows) < harness.num_rows - 1
    y = harness.run(x, all_rows, training=True)[0]
    y_perturbed = harness.run(harness.perturb_rows(~all_but_last), all_rows, training=True)[0]
    if harness.differ(index_tree(y_perturbed, all_but_last), index_tree(y, all_but_last)):
        yield "rowwise=True, but in training a row's outputs depend on the other rows."
    if not harness.is_random_in_training:
        last_row = slice(-1, None)
        y_single = harness.run(index_tree(x, last_row), all_rows[:1], training=True)[0]
        if harness.differ(y_single, index_tree(y, last_row)):
            yield "rowwise=True, but in training a row's outputs depend on its place in the batch."


def _check_stepwise(harness: LayerHarness) -> Iterator[str]:
    """Checks that each time step's outputs depend on neither other steps nor its position."""
    x = harness.x
    if is_tree(x) or (not padded.is_padded(x) and x.ndim < 3):
        return  # There is no single time axis.
    values, expected = padded.strip_lengths(x), padded.strip_lengths(harness.infer(x))
    if any(y.shape[:2] != values.shape[:2] for y in jax.tree.leaves(expected)):
        yield "stepwise=True, but its outputs do not have the time steps of its inputs."
        return

    def infer(new_values: np.ndarray, steps_dropped: int = 0) -> Inputs:
        new_x: Inputs = new_values
        if padded.is_padded(x):
            new_x = Padded(new_values, (x.lengths - steps_dropped).clip(0))
        return padded.strip_lengths(harness.infer(new_x))

    # Keep the even time steps and perturb the odd ones, and then the reverse.
    for parity in (0, 1):
        kept = np.arange(values.shape[1]) % 2 == parity
        perturbed = padded.strip_lengths(harness.perturb(x))
        y = infer(np.where(append_axes(kept[None], values.ndim), values, perturbed))
        if harness.differ(index_tree(y, np.s_[:, kept]), index_tree(expected, np.s_[:, kept])):
            yield "stepwise=True, but a time step's outputs depend on other steps."
    if values.shape[1] > 1 and not harness.is_random_at_inference:
        y_shifted = infer(values[:, 1:], steps_dropped=1)
        if harness.differ(y_shifted, index_tree(expected, np.s_[:, 1:])):
            yield "stepwise=True, but a time step's outputs depend on its position."
