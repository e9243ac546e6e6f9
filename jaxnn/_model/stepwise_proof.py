"""Proves that a layer's own code, apart from its parts, may take a sequence piece by piece.

The parts carry for themselves, so the proof looks only at the code around them. What goes into a
part counts as a result of that code, and zeros stand in for what comes out.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxnn._core import padded, proof
from jaxnn._core.arrays import abstract_like
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, PyTree, Unchecked
from jaxnn._model.call import LayerCall, Proceed, forward
from jaxnn._model.carries import PositionCounter


@dataclasses.dataclass(frozen=True)
class WholeInputHook:
    """A hook that only marks a call of `run.once`, whose inputs are no piece of anything."""

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        return proceed(call)


def is_proven_stepwise(call: LayerCall) -> bool:
    return any(_is_proven(call, pieces) for pieces in _possible_pieces(padded.leaves(call.x)))


def _possible_pieces(entries: list[Inputs]) -> Iterator[list[int]]:
    """In a dict, some entries are pieces, and the others whole. The outputs follow the pieces."""
    times = {i: entry.shape[1] for i, entry in enumerate(entries) if jnp.ndim(entry) > 1}
    yield from ([i] for i in times)
    for time in set(times.values()):
        if len(together := [i for i in times if times[i] == time]) > 1:
            yield together


def _is_proven(call: LayerCall, pieces: list[int]) -> bool:
    entries, structure = jax.tree.flatten(call.x, is_leaf=padded.is_padded)
    steps, rows = proof.symbolic_length(call.x), entries[pieces[0]].shape[0]

    def own_code(values: list[Array], lengths: Array, start: Array) -> PyTree:
        given = list(entries)
        for i, array in zip(pieces, values, strict=True):
            given[i] = Padded(array, lengths) if padded.is_padded(entries[i]) else array
        x, parts = jax.tree.unflatten(structure, given), _StandIns(steps, lengths)
        context = dataclasses.replace(
            call.context, _hooks=(parts,), _position=PositionCounter(start, x)
        )
        y, _ = forward(call._replace(x=x, context=context))
        return _values_with_steps(y, lengths), parts.inputs

    values = [padded.abstract_with_length(padded.strip_lengths(entries[i]), steps) for i in pieces]
    counts = jax.ShapeDtypeStruct((rows,), jnp.int32)
    known = [proof.APART] * len(values), proof.LENGTH, proof.START
    proven = proof.prove_stepwise(own_code, (values, counts, counts), known=known)
    if proven is None:
        return False
    follows_the_pieces = any(map(proof.time_axes, jax.tree.leaves(proven.results[0])))
    axes = map(proof.time_axes, jax.tree.leaves(proven.results))
    return follows_the_pieces and all(each in ([], [1]) for each in axes)


def _values_with_steps(tree: Inputs, lengths: Array) -> Inputs:
    """Lengths that are only passed on need no proof."""
    return padded.map_padded(lambda s: s.values if s.lengths is lengths else s, tree)


class _StandIns:
    """A hook that keeps what each part gets, and gives zeros in the place of its outputs."""

    def __init__(self, steps: Unchecked, lengths: Array) -> None:
        self.steps, self.lengths, self.inputs = steps, lengths, list[Inputs]()

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        self.inputs.append(_values_with_steps(call.x, self.lengths))
        gets_a_piece = any(map(proof.time_axes, jax.tree.leaves(call.x)))
        if gets_a_piece and call.context._find_hook(WholeInputHook):
            raise ValueError("run.once got a piece.")

        def stand_in(short: Inputs, long: Inputs) -> Inputs:
            shape = [
                a if a == b else self.steps for a, b in zip(short.shape, long.shape, strict=True)
            ]
            zeros = jnp.zeros(shape, short.dtype)
            if not padded.is_padded(short):
                return zeros
            is_piece = proof.time_axes(zeros)
            return Padded(zeros, self.lengths if is_piece else jnp.zeros(shape[:1], jnp.int32))

        outlines = (self._outputs_like(call, time) for time in (2, 3))
        return jax.tree.map(stand_in, *outlines, is_leaf=padded.is_padded), call.state

    def _outputs_like(self, call: LayerCall, time: int) -> Inputs:
        """A part need not take a symbolic size. Two small ones show which axes are its steps."""

        def at_time(array: AnyArray) -> AnyArray:
            axes = proof.time_axes(array)
            return array.update(shape=[time if i in axes else n for i, n in enumerate(array.shape)])

        context = dataclasses.replace(call.context, _hooks=(), _position=None)
        return jax.eval_shape(
            lambda x: forward(call._replace(x=x, context=context))[0],
            jax.tree.map(at_time, abstract_like(call.x)),
        )
