"""Finds which of a model's arrays have the steps that `weights` of shape `(batch, time)` weigh.

The weights belong to the outputs. A forecast's horizon may equal its history's length, and an
image's height its caption's, so sizes prove nothing. The model is traced again with shorter inputs,
and an axis counts only if it follows the outputs'.
"""

import contextlib
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import padded, resizing
from jaxnn._core.arrays import is_float
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs, Shape
from jaxnn._layers.calls import Call, run_model
from jaxnn._layers.context import Context
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer, Outputs
from jaxnn._layers.structure import Path, promises
from jaxnn._scoring.model_traces import Trained


class WeightedSteps(NamedTuple):
    rank: int  # How many of the weights' leading axes are axes of the inputs too.
    inputs: frozenset[int] = frozenset()  # The entries of x that have them.
    masked_by_row: frozenset[tuple[Path, Layer]] = frozenset()  # Layers whose inputs only seem to.


class _Shapes(NamedTuple):
    outputs: list[Shape]
    layer_inputs: dict[tuple[Path, Layer], list[Shape]]


def weighted_steps(model: Layer, trained: Trained, x: Inputs, shape: Shape) -> WeightedSteps:
    said, arrays = promises(model), jax.tree.leaves(padded.plain(x))
    if said.stepwise:
        return WeightedSteps(len(shape), frozenset(range(len(arrays))))
    nothing_to_mend = not any(is_float(a) and a.shape[:2] == shape[:2] for a in arrays)
    if said.rowwise and nothing_to_mend:  # And no layer takes statistics.
        return WeightedSteps(1)
    return _traced((model, shape), trained, x)


@by_outline
def _traced(options: tuple[Layer, Shape], trained: Trained, x: Inputs) -> WeightedSteps:
    model, shape = options
    real, result = _shapes(model, trained, x), WeightedSteps(1)
    for axis in range(1, len(shape)):
        weighed = shape[: axis + 1]
        if not (followed := _followed(model, trained, x, real, weighed)):
            break
        inputs, other, size = followed
        by_chance = {
            place
            for place, shapes in real.layer_inputs.items()
            if any(one[: axis + 1] == weighed for one in shapes)
            and not any(one[axis:][:1] == (size,) for one in other.layer_inputs[place])
        }
        inputs = inputs if axis == 1 else inputs & result.inputs
        result = WeightedSteps(axis + 1, inputs, result.masked_by_row | by_chance)
    return result


def _followed(
    model: Layer, trained: Trained, x: Inputs, real: _Shapes, weighed: Shape
) -> tuple[frozenset[int], _Shapes, int] | None:
    """The inputs that the outputs follow along the last axis of `weighed`, with that trace."""
    axis = len(weighed) - 1
    entries, structure = jax.tree.flatten(x, is_leaf=padded.is_padded)
    sizes = {i: a.shape[axis] for i, a in enumerate(padded.plain(entries)) if a.ndim > axis}
    for subset in resizing.subsets(sizes):
        for lengths in zip(*(resizing.other_lengths(sizes[i]) for i in subset), strict=False):
            changed = list(entries)
            for i, length in zip(subset, lengths, strict=True):
                changed[i] = resizing.with_length(entries[i], length, axis)
            with contextlib.suppress(Exception):
                other = _shapes(model, trained, jax.tree.unflatten(structure, changed))
                for before, after in zip(real.outputs, other.outputs, strict=True):
                    if before[: axis + 1] == weighed and after[axis] != before[axis]:
                        return frozenset(subset), other, after[axis]
                break  # These inputs can change, and the outputs do not follow.
    return None


def _shapes(model: Layer, trained: Trained, x: Inputs) -> _Shapes:
    layer_inputs = defaultdict(list)

    def record(call: Call) -> Outputs:
        if not isinstance(call.x, dict):
            layer_inputs[call.context._path, call.layer].append(
                np.shape(jax.tree.leaves(call.x)[0])
            )
        return call.run()

    def outputs(trained: Trained, x: Inputs) -> Inputs:
        state = checked_state(model, trained.params, trained.state)
        context = Context(key=trained.key, _intercept=record)
        return padded.plain(run_model(model, trained.params, state, x, context)[0])

    like = jax.eval_shape(outputs, trained, x)
    return _Shapes([array.shape for array in jax.tree.leaves(like)], layer_inputs)
