"""Splits a data set at random: in two, or into folds."""

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import reject_masked_array
from jaxnn._core.inputs import as_inputs, named_arrays
from jaxnn._core.padded import is_padded, strip_lengths
from jaxnn._core.types import AnyArray, Array, Inputs, Unchecked
from jaxnn._data.lazy_arrays import as_source, subset

# Whole numbers with more distinct values than this may be amounts, rather than classes.
_SURELY_CLASSES = 20


def split(
    key: Array,
    x: Inputs,
    y: Inputs,
    *,
    fraction: float = 0.2,
    stratify: bool = True,
    groups: Unchecked = None,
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
        groups: A value for each row, such as its patient. No group is then on both sides, and
            the share and the classes' shares are as near as whole groups allow.

    >>> (_, kept), (_, held_out) = split(jax.random.key(0), range(10), [0] * 5 + [1] * 5)
    >>> sorted(held_out.tolist())
    [0, 1]
    """
    fraction = float(checks.number("fraction", fraction, "above 0 and below 1"))
    x, y = as_inputs("x", x, as_source), None if y is None else as_inputs("y", y, _as_targets)
    shapes = {
        name: a.shape
        for name, a in [*named_arrays("x", strip_lengths(x)), *named_arrays("y", strip_lengths(y))]
    }
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        raise ValueError(f"x and y need the same rows, but have shapes {shapes}.")
    count = len(jax.tree.leaves(x)[0])
    if count < 2:
        raise ValueError(f"a split needs at least 2 rows, but got {count}.")
    order = permutation(key, count)
    wanted = min(max(round(fraction * count), 1), count - 1)
    classes = _classes(y) if checks.flag("stratify", stratify) else None
    if groups is not None:
        is_held_out = _held_out_groups(
            group_numbers(groups, count)[order], order, classes, fraction
        )
        rank = np.where(is_held_out, 0, count)
    else:
        rank = np.arange(count) if classes is None else _stratified_rank(classes[order], fraction)

    def part(rows: np.ndarray) -> tuple[Inputs, Inputs]:
        return jax.tree.map(lambda array: subset(array, rows), (x, y))

    return part(order[rank >= wanted]), part(order[rank < wanted])


def fold_of_row(key: Array, y: Inputs, live: np.ndarray, folds: int) -> np.ndarray:
    """Deals the rows out to folds, so that each gets its share of each class and of live rows."""
    order, classes = permutation(key, len(live)), _classes(y, live)
    strata = [~live[order]] if classes is None else [classes[order], ~live[order]]
    fold = np.empty(len(live), np.int32)
    fold[order[np.lexsort(strata)]] = np.arange(len(live)) % folds
    return fold


def group_numbers(groups: Unchecked, rows: int, name: str = "groups") -> np.ndarray:
    """A number from 0 for each distinct value."""
    values = np.asarray(groups)
    if values.shape != (rows,):
        raise ValueError(
            f"{name} needs one value for each of the {rows} rows, but has shape {values.shape}."
        )
    is_missing = [value is None or value != value for value in values.tolist()]
    if any(is_missing):
        raise ValueError(f"{name}[{is_missing.index(True)}] is missing, but every row needs one.")
    sortable = values.astype(str) if values.dtype == object else values
    return np.unique(sortable, return_inverse=True)[1]


def fold_of_group(
    key: Array, y: Inputs, live: np.ndarray, folds: int, groups: np.ndarray
) -> np.ndarray:
    """`fold_of_row`, with all the rows of a group in one fold."""
    if (count := len(np.unique(groups[live]))) < folds:
        raise ValueError(f"{folds} folds need as many groups, but there are {count}.")
    order = permutation(key, groups.max() + 1)
    return _deal(groups, order, _classes(y, live), live, np.full(folds, 1 / folds))


def _held_out_groups(
    groups: np.ndarray, order: np.ndarray, classes: np.ndarray | None, fraction: float
) -> np.ndarray:
    """For rows that were shuffled by `order`."""
    if groups.max() < 1:
        raise ValueError("a split by groups needs at least 2 groups, but all rows have the same.")
    random_order = np.argsort(order[order <= groups.max()])
    classes = None if classes is None else classes[order]
    live, shares = np.ones(len(groups), bool), np.array([1 - fraction, fraction])
    return _deal(groups, random_order, classes, live, shares) == 1


def _deal(
    groups: np.ndarray,
    order: np.ndarray,
    classes: np.ndarray | None,
    live: np.ndarray,
    shares: np.ndarray,
) -> np.ndarray:
    """Each row's part. Each group in turn goes to the part that most lacks rows of its classes."""
    labels = (
        np.zeros(len(groups), int)
        if classes is None
        else np.unique(classes, return_inverse=True)[1]
    )
    pairs, counts = np.unique(np.column_stack([groups, labels])[live], axis=0, return_counts=True)
    starts = np.searchsorted(pairs[:, 0], np.arange(groups.max() + 2))
    sizes = np.bincount(groups[live], minlength=groups.max() + 1)
    totals = np.maximum(np.bincount(labels[live], minlength=labels.max() + 1), 1)
    held, part_of = np.zeros((len(shares), len(totals))), np.zeros(len(sizes), np.int32)
    # Groups that are large beside a part go first, while there is room. The others stay in random
    # order, so that no part gets only the small ones.
    is_large = sizes[order] > shares.min() * sizes.sum() / 4
    order = order[np.argsort(-sizes[order] * is_large, kind="stable")]
    left = np.count_nonzero(sizes)
    for group in order[sizes[order] > 0]:
        its = slice(starts[group], starts[group + 1])
        its_classes, its_counts = pairs[its, 1], counts[its]
        fullness = (
            (held[:, its_classes] + its_counts / 2) / totals[its_classes] @ its_counts / shares
        )
        is_empty = ~held.any(axis=1)
        if is_empty.sum() >= left:  # No part may end up with nothing.
            fullness[~is_empty] = np.inf
        part_of[group] = part = np.lexsort([held.sum(axis=1) / shares, fullness.round(9)])[0]
        held[part, its_classes] += its_counts
        left -= 1
    return part_of[groups]


def _as_targets(name: str, y: Unchecked) -> AnyArray:
    """Labels may be text here."""
    reject_masked_array(name, y)
    is_numeric = getattr(getattr(y, "dtype", None), "kind", "O") in "fiubV"
    return as_source(name, y) if is_numeric else np.asarray(y)


def permutation(key: Array, count: int) -> np.ndarray:
    seed = np.asarray(jax.random.key_data(checks.random_key(key)))
    return np.random.default_rng(seed).permutation(count)


def _classes(y: Inputs, live: np.ndarray | slice = slice(None)) -> np.ndarray | None:
    """Each row's class, if the live rows of `y` hold classes."""
    if is_padded(y) or getattr(y, "ndim", 0) not in (1, 2):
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
