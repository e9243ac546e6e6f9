"""Splits a data set at random: in two, or into folds."""

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import refuse_masked
from jaxnn._core.inputs import as_inputs, named
from jaxnn._core.padded import plain
from jaxnn._core.types import Array, Inputs, Leaf, Unchecked
from jaxnn._data.sliced import as_source, subset

# Whole numbers with more distinct values than this may be amounts, rather than classes.
_SURELY_CLASSES = 20


def split(
    key: Array, x: Inputs, y: Inputs, *, fraction: float = 0.2, stratify: bool = True
) -> tuple[tuple[Inputs, Inputs], tuple[Inputs, Inputs]]:
    """Splits the rows at random into `(x, y), (x_held_out, y_held_out)`, each shuffled.

    Args:
        key: A random key.
        x: An array, a `Padded` or a dict of them. An h5py or zarr array is not read: its parts
            are views, which `fit` and the others read in pieces, and `np.asarray` reads whole.
        y: Labels or targets, of the same kinds, or None.
        fraction: The share to hold out, rounded to whole rows.
        stratify: Whether each class keeps its share, and at least one row for training. It
            applies to one-hot rows, and to one column of text or whole numbers, unless those have
            many values, of which some are rare.

    >>> (_, kept), (_, held_out) = split(jax.random.key(0), range(10), [0] * 5 + [1] * 5)
    >>> sorted(held_out.tolist())
    [0, 1]
    """
    fraction = float(checks.number("fraction", fraction, "above 0 and below 1"))
    x, y = as_inputs("x", x, as_source), None if y is None else as_inputs("y", y, _as_targets)
    shapes = {name: a.shape for name, a in [*named("x", plain(x)), *named("y", plain(y))]}
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        raise ValueError(f"x and y need the same rows, but have shapes {shapes}.")
    count = len(jax.tree.leaves(x)[0])
    if count < 2:
        raise ValueError(f"a split needs at least 2 rows, but got {count}.")
    order = _permutation(key, count)
    wanted = min(max(round(fraction * count), 1), count - 1)
    classes = _classes(y) if checks.flag("stratify", stratify) else None
    rank = np.arange(count) if classes is None else _stratified_rank(classes[order], fraction)

    def part(rows: np.ndarray) -> tuple[Inputs, Inputs]:
        return jax.tree.map(lambda array: subset(array, rows), (x, y))

    return part(order[rank >= wanted]), part(order[rank < wanted])


def fold_of_row(key: Array, y: Inputs, live: np.ndarray, folds: int) -> np.ndarray:
    """Deals the rows out to folds, so that each gets its share of each class and of live rows."""
    order, classes = _permutation(key, len(live)), _classes(y, live)
    strata = [~live[order]] if classes is None else [classes[order], ~live[order]]
    fold = np.empty(len(live), np.int32)
    fold[order[np.lexsort(strata)]] = np.arange(len(live)) % folds
    return fold


def _as_targets(name: str, y: Unchecked) -> Leaf:
    """Labels may be text here."""
    refuse_masked(name, y)
    is_numeric = getattr(getattr(y, "dtype", None), "kind", "O") in "fiubV"
    return as_source(name, y) if is_numeric else np.asarray(y)


def _permutation(key: Array, count: int) -> np.ndarray:
    seed = np.asarray(jax.random.key_data(checks.random_key(key)))
    return np.random.default_rng(seed).permutation(count)


def _classes(y: Inputs, live: np.ndarray | slice = slice(None)) -> np.ndarray | None:
    """Each row's class, if the live rows of `y` hold classes."""
    if getattr(y, "ndim", 0) not in (1, 2):
        return None
    first = 0 if isinstance(live, slice) else live.argmax()
    if y.shape[1:] > (1,) and not np.isin(y[first : first + 1], (0, 1)).all():
        return None  # Wide targets may be too large to read.
    y = np.asarray(y)
    if y.shape[1:] > (1,):
        one_hot = np.isin(y[live], (0, 1)).all() and (y[live].sum(axis=1) == 1).all()
        return y.argmax(axis=1) if one_hot else None
    y = y.ravel()
    if y.dtype.kind not in "fiuV":
        return y
    kinds, counts = np.unique(y[live], return_counts=True)
    if (kinds != kinds.round()).any():
        return None
    many = len(kinds) > min(_SURELY_CLASSES, max(10, counts.sum() / 2))
    gaps = many and float(kinds[-1]) - float(kinds[0]) >= len(kinds)
    return None if many and ((counts == 1).mean() > 0.1 or (gaps and counts.min() < 5)) else y


def _stratified_rank(classes: np.ndarray, fraction: float) -> np.ndarray:
    """Ranks the rows by how far each is owed to the held-out part, so that shares round fairly."""
    _, index, counts = np.unique(classes, return_inverse=True, return_counts=True)
    within = np.empty(len(index), int)
    within[index.argsort(kind="stable")] = np.arange(len(index))
    within -= (counts.cumsum() - counts)[index]
    owed = np.where(within == counts[index] - 1, -np.inf, fraction * counts[index] - within)
    return (-owed).argsort(kind="stable").argsort()
