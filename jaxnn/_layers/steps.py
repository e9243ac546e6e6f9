"""Tells which plain arrays in a layer's `forward` have the steps of a padded sequence.

The layer's input, and whatever its parts returned, are known by identity. For an array that the
layer's own code made, the layer is traced again at another length: the array has a sequence's
steps if its second axis follows that sequence.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax.extend.core import get_opaque_trace_state

from jaxnn._core import padded, resizing
from jaxnn._core.arrays import is_float
from jaxnn._core.errors import UnknownSteps
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Shape


class Site(NamedTuple):
    """Where an array was seen. It is the same place in every trace of a call."""

    what: tuple[object, ...]  # Such as ("into", "encoder").
    visit: int  # How often that had happened before.
    entry: int  # Which of the arrays, if they came in a dict.


class Retrace(NamedTuple):
    shapes: dict[Site, Shape]
    from_sequences: frozenset[Site]  # The arrays whose values come from a padded sequence.


# Traces the call for other inputs, with no steps at the given sites. None: it cannot take them.
Retracer = Callable[[Inputs, frozenset[Site]], Retrace | None]


class Lost(NamedTuple):
    """An array that grows with a sequence, but has its steps no longer on its second axis."""

    array: Array


class StepTracker:
    """The padded sequences in one call of `forward`.

    Args:
        x: The call's inputs, with a `Padded` for each array that has steps.
        retrace: None in a trace that only gathers shapes. It goes by sizes, which is harmless.
        timeless: The sites that are known to have no steps.
    """

    def __init__(
        self, x: Inputs, retrace: Retracer | None, timeless: frozenset[Site] = frozenset()
    ) -> None:
        self._x, self._retrace, self._timeless = x, retrace, timeless
        self._level = get_opaque_trace_state()
        self._known: dict[int, tuple[Array, Inputs]] = {}  # Holding an array keeps its id unique.
        self._sequences: dict[Site, tuple[Padded, object]] = {}
        self._visits = Counter[tuple[object, ...]]()
        # Each array, and whether it belongs to the call's own trace.
        self.seen: dict[Site, tuple[Array, bool]] = {}
        self.note(("input",), x)

    @property
    def ran_parts(self) -> bool:
        return any(what[0] == "into" for what in self._visits)

    @property
    def goes_by_sizes(self) -> bool:
        return self._retrace is None

    def _sites(self, what: tuple[object, ...], tree: Inputs) -> list[tuple[Site, Inputs]]:
        visit, level = self._visits[what], get_opaque_trace_state()
        self._visits[what] += 1
        sites = [(Site(what, visit, i), entry) for i, entry in enumerate(padded.entries(tree))]
        for site, entry in sites:
            if self._retrace is None:
                self.seen[site] = padded.plain(entry), level == self._level
            if padded.is_padded(entry):
                self._sequences[site] = entry, level
        return sites

    def note(self, what: tuple[object, ...], tree: Inputs, *, complete: bool = True) -> None:
        """Records the steps of these arrays. If `complete`, a plain one is known to have none."""
        for _, entry in self._sites(what, tree):
            if padded.is_padded(entry) or complete:
                self.remember(entry)

    def remember(self, entry: Inputs | Lost) -> None:
        array = entry.array if isinstance(entry, Lost) else padded.plain(entry)
        self._known[id(array)] = array, entry

    def recall(self, array: Array) -> Inputs | Lost | None:
        """`array` with its steps, if they are known."""
        return self._known[id(array)][1] if id(array) in self._known else None

    def attach(self, what: tuple[object, ...], tree: Inputs, *, find_lost: bool) -> list[Inputs]:
        """The entries of `tree`: a `Padded` if one has steps, and with `find_lost` maybe `Lost`."""
        return [self._attach(site, entry, find_lost) for site, entry in self._sites(what, tree)]

    def _attach(self, site: Site, array: Inputs, find_lost: bool) -> Inputs | Lost:
        if padded.is_padded(array) or not hasattr(array, "shape"):
            return array
        if (known := self.recall(array)) is not None:
            return known
        fitting = {
            place: sequence
            for place, (sequence, level) in self._sequences.items()
            if sequence.values.shape[:2] == array.shape[:2]
            and level in (self._level, get_opaque_trace_state())
        }
        if site in self._timeless or not (fitting or (find_lost and self._sequences)):
            return array
        if self._retrace is None:
            return _with_steps_of(array, [*fitting.values()][:1]) if array.ndim > 2 else array
        for shapes in self._shapes_at_other_lengths():
            shape = _shape_at(site, shapes)
            moved = {place: _shape_at(place, shapes) for place in fitting}
            if shape is None or any(not new or new[1] == array.shape[1] for new in moved.values()):
                continue  # This trace does not tell.
            if followed := [fitting[p] for p, new in moved.items() if new and new[:2] == shape[:2]]:
                return _with_steps_of(array, followed)
            return array if shape == array.shape else Lost(array)
        return self._attach_at_one_length(site, array, [*fitting.values()])

    def _shapes_at_other_lengths(self) -> Iterator[dict[Site, Shape]]:
        assert self._retrace is not None
        for x in resizing.variants(self._x):
            if retrace := self._retrace(x, frozenset()):
                yield retrace.shapes

    def _attach_at_one_length(self, site: Site, array: Array, fitting: list[Padded]) -> Inputs:
        """For code that takes a single length, such as code that adds a whole table of positions.

        There an array has steps if it is computed from a sequence, and has its batch and time.
        """
        assert self._retrace is not None
        retrace = self._retrace(self._x, self._timeless)
        if retrace and site in retrace.shapes and site not in retrace.from_sequences:
            self._timeless |= {site}
            return array
        if array.ndim < 3 and is_float(array):  # Its second axis may just as well be features.
            return Lost(array) if fitting else array
        return _with_steps_of(array, fitting) if fitting else Lost(array)

    def unknown_steps(self, lost: Lost) -> UnknownSteps:
        shapes = sorted({sequence.values.shape for sequence, _ in self._sequences.values()})
        return UnknownSteps(
            f"cannot tell which steps of an array of shape {lost.array.shape} are padding"
            + (f": the sequences so far have shapes {shapes}" if shapes else "")
            + ". Pass it as Padded(values, lengths), with the rows and steps on its first two axes."
        )


def _shape_at(site: Site, shapes: dict[Site, Shape]) -> Shape | None:
    """A loop over the steps makes fewer visits at a shorter length. Its last one then stands in."""
    visits = (site._replace(visit=visit) for visit in range(site.visit, -1, -1))
    return next((shapes[earlier] for earlier in visits if earlier in shapes), None)


def _with_steps_of(array: Array, sequences: list[Padded]) -> Inputs:
    """`array` as a `Padded`. A row is NaN if the sequences disagree about its length."""
    distinct = {id(sequence.lengths): sequence.lengths for sequence in sequences}
    branches = [Padded(array, lengths) for lengths in distinct.values()]
    return padded.joined(lambda same: same[0], branches) if branches else array
