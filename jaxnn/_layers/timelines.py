"""Tells which padded steps a plain array has, after a user's own code has made it."""

import itertools
from collections import Counter

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import padded, traces
from jaxnn._core.arrays import is_float, structs
from jaxnn._core.padded import Padded, UnknownSteps
from jaxnn._core.types import Array, Inputs

# Sizes that no feature axis is likely to share. Traced at these, an array shows if it has time.
_RARE_LENGTHS = (211, 307, 401, 503, 601)
_TIMELESS = "jaxnn_timeless"
Choice = tuple[int, ...]  # The timelines that an array has, by number. None of them: no time axis.
Choices = dict[tuple[str | None, int], Choice | None]  # By the part's name, and its call's number.


class Timelines:
    """The sets of steps in one call of a `Composite`: its input's, and those that parts gave.

    Args:
        earlier: What the same call chose at rare lengths. None: this is that call.
    """

    def __init__(self, earlier: Choices | None) -> None:
        self.seen: list[Padded] = []
        self.origins: dict[int, tuple[Array, Array | None]] = {}
        self.earlier, self.made, self.calls = earlier, Choices(), Counter[str | None]()
        self.doubted = dict[tuple[str | None, int], Array]()
        self.level: object = None

    def note(self, tree: Inputs, *, timeless: bool = False) -> Inputs:
        """Records where arrays came from, and returns them."""
        self.level = self.level or get_opaque_trace_state()
        if timeless and self.earlier is None:
            tree = jax.tree.map(_tagged, tree, is_leaf=padded.is_padded)
        for entry in padded.entries(tree):
            if padded.is_padded(entry):
                self.origins[id(entry.values)] = entry.values, entry.lengths
                self.seen.append(entry)
            elif timeless:
                self.origins[id(entry)] = entry, None
        return tree

    def attach_all(self, name: str | None, tree: Inputs) -> tuple[Inputs, frozenset[str]]:
        """`attach` for each plain array. Also gives the places of those that had steps."""
        places = set()

        def one(path: jax.tree_util.KeyPath, own: Inputs) -> Inputs:
            new = own if padded.is_padded(own) else self.attach(name, own, needed=True)
            places.update([] if new is own else [jax.tree_util.keystr(path)])
            return new

        return jax.tree.map_with_path(one, tree, is_leaf=padded.is_padded), frozenset(places)

    def attach(self, name: str | None, array: Array, *, needed: bool) -> Inputs:
        """`array` with its steps, if it has any. Unless they are `needed`, they may be unknown."""
        if id(array) in self.origins:
            lengths = self.origins[id(array)][1]
            return array if lengths is None else Padded(array, lengths)
        if not self.seen:
            return array
        site = name, self.calls[name]
        self.calls[name] += 1
        choice = self.made[site] = self._choose(array, (self.earlier or {}).get(site, "unknown"))
        if choice is None and self.earlier is None and self.level == get_opaque_trace_state():
            self.doubted[site] = array
        elif choice is None and needed:
            raise UnknownSteps(
                f"cannot tell which steps of an array of shape {array.shape} are padding: the "
                f"sequences so far have shapes {sorted({p.values.shape for p in self.seen})}. "
                "Pass it as Padded(values, lengths)."
            )
        if not choice:
            return array
        distinct = {id(self.seen[i].lengths): self.seen[i].lengths for i in choice}
        branches = [Padded(array, lengths) for lengths in distinct.values()]
        return padded.cleaned(padded.joined(lambda same: same[0], branches))

    def _choose(self, array: Array, earlier: Choice | str | None) -> Choice | None:
        fitting = tuple(i for i, p in enumerate(self.seen) if p.values.shape[:2] == array.shape[:2])
        if not isinstance(earlier, str) and set(earlier or ()) <= set(fitting):
            return earlier
        rank = min((max(p.values.ndim, 3) for p in self.seen), default=3)
        pooled = {a.ndim for a, lengths in self.origins.values() if lengths is None}
        if array.ndim >= rank and array.ndim not in pooled:
            return fitting or None
        # It may have as many features as there are steps, which only a rare length tells apart.
        return None if fitting and self.earlier is not None and is_float(array) else fitting

    def choices(self, program: traces.Program, x: Inputs) -> Choices:
        """What this call chose. `program` gives the doubted arrays, and `x` is its first input.

        A doubted array that comes from no sequence, such as an image, has no padded steps.
        """

        def rule(name: str, marks: list[traces.Mark], equation: traces.Equation) -> traces.Mark:
            pooled = name == "name" and equation.params["name"] == _TIMELESS
            return None if pooled else traces.first(marks)

        start: list[traces.Mark] = jax.tree.leaves(padded.map_padded(lambda _: ("steps", ""), x))
        start = [mark if isinstance(mark, str) and mark else None for mark in start]
        marks = traces.flow(program, start + [None] * (len(program.in_avals) - len(start)), rule)
        free = (site for site, mark in zip(self.doubted, marks, strict=True) if not mark)
        return self.made | dict.fromkeys(free, ())


def _tagged(own: Inputs) -> Inputs:
    return own if padded.is_padded(own) else checkpoint_name(own, _TIMELESS)


def at_rare_lengths(x: Inputs) -> Inputs:
    """The outline of `x`, with another length for each `Padded`."""
    lengths = itertools.cycle(_RARE_LENGTHS)

    def stretched(own: Padded) -> Padded:
        rows, _, *rest = own.values.shape
        return Padded(own.values.update(shape=(rows, next(lengths), *rest)), own.lengths)

    return padded.map_padded(stretched, structs(x))
