"""Outlines of the same inputs at other lengths.

Two axes may have one size by chance. So an axis counts as time only if it follows when the code is
traced again with sequences of another length.
"""

import itertools
from collections.abc import Collection, Iterator

import jax

from jaxnn._core import padded
from jaxnn._core.arrays import structs
from jaxnn._core.padded import Padded
from jaxnn._core.types import Inputs, PyTree

_MOST_SUBSETS = 8


def other_lengths(length: int) -> list[int]:
    """Lengths to try. Shorter ones come first, since every table of positions allows them."""
    candidates = dict.fromkeys([length // 2, length - 1, 2 * length, length + 2])
    # A length of 1 would broadcast against anything, so it is the last resort.
    return [n for n in candidates if n > 1 and n != length] + ([1] if length == 2 else [])


def with_length(entry: Inputs, length: int, axis: int = 1) -> Inputs:
    """The outline of an array or a `Padded`, with another size along `axis`."""
    if padded.is_padded(entry):
        return Padded(with_length(entry.values, length, axis), structs(entry.lengths))
    outline = structs(entry)
    return outline.update(shape=(*outline.shape[:axis], length, *outline.shape[axis + 1 :]))


def subsets(items: Collection[int]) -> Iterator[tuple[int, ...]]:
    """A few of the smallest subsets that are not empty, and then the whole."""
    proper = (subset for n in range(1, len(items)) for subset in itertools.combinations(items, n))
    yield from itertools.islice(proper, _MOST_SUBSETS)
    if items:
        yield tuple(items)


def variants(tree: PyTree) -> Iterator[PyTree]:
    """Outlines of `tree` in which every `Padded` has another length. The caller tries them in turn.

    The code may need two sequences to be equally long, or a plain array to have an entry for each
    step. So the first variant changes as little as it can, and the later ones more.
    """
    entries, structure = jax.tree.flatten(structs(tree), is_leaf=padded.is_padded)
    sequences = {i: e.values.shape[1] for i, e in enumerate(entries) if padded.is_padded(e)}
    per_step = [
        i
        for i, entry in enumerate(entries)
        if i not in sequences and entry.ndim > 1 and entry.shape[1] in sequences.values()
    ]

    def variant(lengths: dict[int, int]) -> PyTree:
        return jax.tree.unflatten(
            structure,
            [
                with_length(entry, lengths[i]) if i in lengths else entry
                for i, entry in enumerate(entries)
            ],
        )

    times = sorted(set(sequences.values()))
    for lengths in itertools.zip_longest(*map(other_lengths, times), fillvalue=2):
        new_time = dict(zip(times, lengths, strict=True))
        together = {i: new_time[time] for i, time in sequences.items()}
        if len(set(together.values())) < len(together):
            yield variant(_all_different(together, sequences))
        yield variant(together)
        for subset in subsets(per_step):
            yield variant(together | {i: new_time[entries[i].shape[1]] for i in subset})
        if per_step:  # Such as scores for each pair of steps.
            yield jax.tree.unflatten(
                structure,
                [
                    with_length(e, together[i]) if i in together else _every_axis(e, new_time)
                    for i, e in enumerate(entries)
                ],
            )
        if len(entries) > 1:
            yield jax.tree.unflatten(
                structure,
                [
                    Padded(_every_axis(e.values, new_time), e.lengths)
                    if i in together
                    else _every_axis(e, new_time)
                    for i, e in enumerate(entries)
                ],
            )


def _all_different(lengths: dict[int, int], old: dict[int, int]) -> dict[int, int]:
    result: dict[int, int] = {}
    for i, length in lengths.items():
        result[i] = next(
            n for n in itertools.count(length) if n != old[i] and n not in result.values()
        )
    return result


def _every_axis(outline: jax.ShapeDtypeStruct, new_time: dict[int, int]) -> jax.ShapeDtypeStruct:
    sizes = (new_time.get(size, size) for size in outline.shape[1:])
    return outline.update(shape=(*outline.shape[:1], *sizes))
