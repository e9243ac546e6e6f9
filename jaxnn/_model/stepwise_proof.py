"""Proves that a container layer's own code treats time steps independently ("stepwise").

Decoding needs this to feed a sequence in segments of a few time steps. Sublayers ("parts") remember
earlier segments themselves, so only the code around them is checked. That code is traced with a
symbolic sequence length, with each part replaced by a stub that returns zeros. The parts' inputs
count as outputs of the traced code. `_core/proof.py` then checks that the jaxpr never mixes
positions along the time axis.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxnn._core import padded, proof
from jaxnn._core.arrays import abstract_like
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, OutputsAndState, PyTree
from jaxnn._model.call import LayerCall, Proceed, forward
from jaxnn._model.carries import PositionCounter
from jaxnn._model.collector import MarkerHook


@dataclasses.dataclass(frozen=True)
class WholeInputHook(MarkerHook):
    """Marks a part that its container calls with `run.once`, on an entire sequence at once."""


def is_proven_stepwise(call: LayerCall) -> bool:
    """Whether the layer's own code provably treats the time steps of its input independently."""
    candidates = _segmented_input_choices(padded.leaves(call.x))
    return any(_is_proven(call, segmented) for segmented in candidates)


def _segmented_input_choices(inputs: list[Inputs]) -> Iterator[list[int]]:
    """Yields each choice of inputs, by index, that may be the ones that arrive in segments.

    In a dict of inputs, some arrive segment by segment, such as a decoder's ids, and others arrive
    complete, such as its encoder's outputs. Nothing says which, so each input with a time axis is
    tried alone, and then each group of inputs with equal lengths.
    """
    lengths = {i: array.shape[1] for i, array in enumerate(inputs) if jnp.ndim(array) > 1}
    yield from ([i] for i in lengths)
    for length in set(lengths.values()):
        if len(group := [i for i in lengths if lengths[i] == length]) > 1:
            yield group


def _is_proven(call: LayerCall, segmented: list[int]) -> bool:
    """Tries the proof, assuming that the inputs at the indices `segmented` arrive in segments."""
    inputs, structure = jax.tree.flatten(call.x, is_leaf=padded.is_padded)
    rows, actual_length = inputs[segmented[0]].shape[:2]
    per_row = jax.ShapeDtypeStruct((rows,), jnp.int32)
    key, stub_is_segment = abstract_like(call.context.key), list[bool]()

    def own_code(lengths: Array, start: Array, values: list[Array], key: Array | None) -> PyTree:
        traced = list(inputs)
        for i, array in zip(segmented, values, strict=True):
            traced[i] = Padded(array, lengths) if padded.is_padded(inputs[i]) else array
        x = jax.tree.unflatten(structure, traced)
        stubs = _StubParts(values[0].shape[1], lengths, stub_is_segment)
        position = PositionCounter(start, x)
        context = dataclasses.replace(call.context, key=key, _hooks=(stubs,), _position=position)
        y, _ = forward(call._replace(x=x, context=context))
        return _drop_unchanged_lengths(y, lengths), stubs.inputs

    def arguments(length: Any) -> tuple[PyTree, ...]:
        arrays = (padded.strip_lengths(inputs[i]) for i in segmented)
        return per_row, per_row, [padded.abstract_with_length(a, length) for a in arrays], key

    # The first two arguments are each row's length in this segment, and its earlier time steps.
    known = proof.LENGTH, proof.START, proof.input_statuses(segmented, key)
    proven = proof.prove_stepwise(own_code, arguments(proof.symbolic_length(call.x)), known=known)
    if proven is None or not proof.takes_same_branches(proven, own_code, arguments(actual_length)):
        return False
    outputs_have_time_axis = any(map(proof.time_axes, jax.tree.leaves(proven.results[0])))
    all_time_axes = map(proof.time_axes, jax.tree.leaves(proven.results))
    return outputs_have_time_axis and all(axes in ([], [1]) for axes in all_time_axes)


def _drop_unchanged_lengths(tree: Inputs, lengths: Array) -> Inputs:
    """Replaces each `Padded` that has the input's own `lengths` by its array of values."""
    return padded.map_padded(lambda x: x.values if x.lengths is lengths else x, tree)


class _StubParts:
    """A hook that records the inputs of each part, and returns zeros instead of running it.

    Args:
        length: The size of the time axis.
        lengths: Each row's length in this segment.
        is_segment: For each `Padded` that a stub returns, whether it follows the input's time axis.
            A trace with a symbolic length fills this list, and a later trace reads it.
    """

    def __init__(self, length: Any, lengths: Array, is_segment: list[bool]) -> None:
        self.length, self.lengths, self.is_segment = length, lengths, is_segment
        self.recorded = iter(list(is_segment))
        self.inputs: list[Inputs] = []

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        self.inputs.append(_drop_unchanged_lengths(call.x, self.lengths))
        gets_a_segment = any(map(proof.time_axes, jax.tree.leaves(call.x)))
        if gets_a_segment and call.context._find_hook(WholeInputHook) is not None:
            raise ValueError("run.once got a segment of a sequence, but needs the entire sequence.")

        def zeros_for(short: Inputs, long: Inputs) -> Inputs:
            sizes = zip(short.shape, long.shape, strict=True)
            shape = [a if a == b else self.length for a, b in sizes]
            zeros = jnp.zeros(shape, short.dtype)
            if not padded.is_padded(short):
                return zeros
            is_segment = next(self.recorded, bool(proof.time_axes(zeros)))
            self.is_segment.append(is_segment)
            return Padded(zeros, self.lengths if is_segment else jnp.zeros(shape[:1], jnp.int32))

        # A part may not accept a symbolic length. Its outputs for two small lengths show which of
        # their axes follow the length.
        outputs = (_abstract_outputs(call, length) for length in (2, 3))
        return jax.tree.map(zeros_for, *outputs, is_leaf=padded.is_padded), call.state


def _abstract_outputs(call: LayerCall, length: int) -> Inputs:
    """Returns the shapes and dtypes of a part's outputs, with `length` for the symbolic length."""

    def with_length(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        axes = proof.time_axes(array)
        return array.update(shape=[length if i in axes else n for i, n in enumerate(array.shape)])

    context = dataclasses.replace(call.context, _hooks=(), _position=None)
    return jax.eval_shape(
        lambda x: forward(call._replace(x=x, context=context))[0],
        jax.tree.map(with_length, abstract_like(call.x)),
    )
