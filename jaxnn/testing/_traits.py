"""Whether a layer is what its traits say."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxnn._core import padded
from jaxnn._core.arrays import append_axes, has_same_leaves
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs
from jaxnn._model.context import Context
from jaxnn._model.structure import (
    abstract_params,
    all_layers,
    frozen_leaves,
    model_traits,
    parts_of,
    settings_of,
)
from jaxnn.testing._subject import Subject, take


def claims_hold(subject: Subject) -> Iterator[str]:
    said = model_traits(subject.layer)
    yield from _stacked_axes_are_there(subject)
    yield from _frozen_parts_stay(subject)
    if said.rowwise:
        yield from _rows_are_alone(subject)
    if said.stepwise:
        yield from _steps_are_alone(subject)


def _stacked_axes_are_there(subject: Subject) -> Iterator[str]:
    for layer in (place.layer for place in all_layers(subject.layer)):
        axes = settings_of(layer).stacked
        for name, part in parts_of(layer).items():
            outer = abstract_params(layer) if name is None else abstract_params(layer)[name]
            inner = abstract_params(part)
            if jax.tree.flatten(outer)[1:] != jax.tree.flatten(inner)[1:]:
                continue  # It has put arrays of its own beside the part's.
            for array, single in zip(*map(jax.tree.leaves, (outer, inner)), strict=True):
                if array.ndim != single.ndim + axes:
                    yield (
                        f"stacked={axes}, but its part's array of shape {single.shape} has shape "
                        f"{array.shape} in it."
                    )


def _frozen_parts_stay(subject: Subject) -> Iterator[str]:
    """Training keeps a frozen part's statistics, so it must not normalize by the batch's."""
    layer = subject.layer
    if frozen_leaves(layer, subject.params) and settings_of(layer).frozen:
        context = Context(key=subject.key, training=True)
        state = layer.forward(
            subject.params, subject.state, padded.strip_lengths(subject.x), context
        )[1]
        if not has_same_leaves(state, subject.state) and subject.differ(state, subject.state):
            yield "frozen=True, but its statistics change. Run its parts with training=False."


def _rows_are_alone(subject: Subject) -> Iterator[str]:
    """Unlike law 13, with every row in the mask."""
    x, everyone = subject.x, np.ones(subject.size, bool)
    but_last = np.arange(subject.size) < subject.size - 1
    y = subject.measure(x, everyone, training=True)[0]
    changed = subject.measure(subject.with_other_rows(~but_last), everyone, training=True)[0]
    if subject.differ(take(changed, but_last), take(y, but_last)):
        yield "rowwise=True, but in training a row's outputs depend on the other rows."
    if not subject.drops:
        alone = subject.measure(take(x, slice(-1, None)), everyone[:1], training=True)[0]
        if subject.differ(alone, take(y, slice(-1, None))):
            yield "rowwise=True, but in training a row's outputs depend on its place in the batch."


def _steps_are_alone(subject: Subject) -> Iterator[str]:
    x = subject.x
    if isinstance(x, dict) or (not padded.is_padded(x) and x.ndim < 3):
        return  # It has no steps.
    array, expected = padded.strip_lengths(x), padded.strip_lengths(subject.infer(x))
    if any(y.shape[:2] != array.shape[:2] for y in jax.tree.leaves(expected)):
        yield "stepwise=True, but its outputs do not have the steps of its inputs."
        return

    def like_x(values: Inputs, start: int = 0) -> Inputs:
        return Padded(values, (x.lengths - start).clip(0)) if padded.is_padded(x) else values

    for kept in (np.arange(array.shape[1]) % 2 == parity for parity in (0, 1)):
        other = padded.strip_lengths(subject.other(x))
        y = subject.infer(like_x(np.where(append_axes(kept[None], array.ndim), array, other)))
        if subject.differ(
            *(take(a, (slice(None), kept)) for a in (padded.strip_lengths(y), expected))
        ):
            yield "stepwise=True, but a step's outputs depend on other steps."
    if array.shape[1] > 1 and not subject.samples:
        later = padded.strip_lengths(subject.infer(like_x(array[:, 1:], start=1)))
        if subject.differ(later, take(expected, (slice(None), slice(1, None)))):
            yield "stepwise=True, but a step's outputs depend on its position."
