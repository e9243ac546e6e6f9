"""Splits a data set at random, into a training and a held-out set or into cross-validation folds.

A row is one example. A stratified split gives each subset the same proportions of the classes. A
split by groups keeps related rows, such as those of one patient, in the same subset.
"""

from __future__ import annotations

from typing import Any, TypeVar, overload

import jax
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import reject_masked_array
from jaxnn._core.inputs import as_inputs, named_arrays
from jaxnn._core.padded import Padded, is_padded, strip_lengths
from jaxnn._core.types import AnyArray, Array, DataLike, Inputs
from jaxnn._data.lazy_arrays import as_array_or_lazy, take_rows
from jaxnn._model.boundary import api_boundary

# For these types, the subsets have the input's type. Other types, such as lists, become arrays.
X = TypeVar("X", bound=Array | np.ndarray | Padded)
Y = TypeVar("Y", bound=Array | np.ndarray | Padded | None)

# Integer targets with more distinct values than this may be regression targets, not classes.
_MAX_OBVIOUS_CLASSES = 20


@overload
def split(
    key: Array,
    x: X,
    y: Y,
    *,
    fraction: float | np.floating = 0.2,
    stratify: bool = True,
    groups: DataLike | None = None,
) -> tuple[tuple[X, Y], tuple[X, Y]]: ...
@overload
def split(
    key: Array,
    x: Inputs,
    y: Inputs,
    *,
    fraction: float | np.floating = 0.2,
    stratify: bool = True,
    groups: DataLike | None = None,
) -> tuple[tuple[Inputs, Inputs], tuple[Inputs, Inputs]]: ...
@api_boundary
def split(
    key: Array,
    x: Inputs,
    y: Inputs,
    *,
    fraction: float | np.floating = 0.2,
    stratify: bool = True,
    groups: DataLike | None = None,
) -> tuple[tuple[Inputs, Inputs], tuple[Inputs, Inputs]]:
    """Splits a data set at random into a training set and a held-out set.

    Args:
        key: A random key.
        x: The inputs, of shape `(rows, ...)`: an array, a `Padded` batch of sequences, or a pytree
            of them. An h5py or zarr array is not loaded. Its two subsets are lazy views, which
            `fit`, `evaluate` and `predict` read a slice at a time, and `np.asarray` reads in full.
            It may also be a list or a pandas column of texts, whose subsets are lists.
        y: The labels or targets, of shape `(rows, ...)` and in the same forms as `x`, or None.
        fraction: The fraction of the rows to hold out. It is rounded to a whole number of rows.
        stratify: Whether to hold out the same fraction of each class, and keep at least one row of
            each class for training. It applies if `y` is one-hot, or is one column of strings or
            whole numbers. Numbers with many distinct values, of which some are rare, are treated
            as regression targets and are not stratified.
        groups: One value per row, such as a patient id. All rows of a group then go to the same
            set, and `fraction` and `stratify` are met as closely as the groups allow.

    Returns:
        `(x_train, y_train), (x_held_out, y_held_out)`. The rows of each set are shuffled.

    >>> import jaxnn
    >>> x, y = np.zeros((10, 2)), np.array([0] * 5 + [1] * 5)
    >>> (x_train, y_train), (x_test, y_test) = jaxnn.split(jax.random.key(0), x, y, fraction=0.2)
    >>> x_train.shape, x_test.shape
    ((8, 2), (2, 2))
    >>> print(np.bincount(y_train), np.bincount(y_test))  # The classes stay balanced.
    [4 4] [1 1]
    """
    key = checks.random_key(key)
    fraction = float(checks.number("fraction", fraction, "above 0 and below 1"))
    inputs = as_inputs("x", x, _as_texts_or_numbers)
    targets = None if y is None else as_inputs("y", y, _as_targets)
    count = _count_rows(inputs, targets)
    order = permutation(key, count)
    num_held_out = min(max(round(fraction * count), 1), count - 1)
    classes = _infer_classes(targets) if checks.flag("stratify", stratify) else None
    # `is_held_out` refers to the rows in their shuffled order.
    if groups is not None:
        shuffled_groups = group_numbers(groups, count)[order]
        is_held_out = _hold_out_groups(shuffled_groups, order, classes, fraction)
    elif classes is not None:
        is_held_out = _stratified_rank(classes[order], fraction) < num_held_out
    else:
        is_held_out = np.arange(count) < num_held_out

    def take(rows: np.ndarray) -> tuple[Inputs, Inputs]:
        x, y = jax.tree.map(lambda array: take_rows(array, rows), (inputs, targets))
        return jax.tree.map(lambda a: a.tolist() if a.dtype == object else a, x), y

    return take(order[~is_held_out]), take(order[is_held_out])


def _as_texts_or_numbers(name: str, x: Any) -> AnyArray:
    """Converts inputs to an array. Texts stay Python strings, since NumPy would pad them all."""
    is_column = isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 1
    may_be_text = is_column and getattr(getattr(x, "dtype", None), "kind", "O") in "OUT"
    if may_be_text and any(isinstance(item, str) for item in x):
        return x if isinstance(x, np.ndarray) else np.asarray(x, object)
    return as_array_or_lazy(name, x)


def _as_targets(name: str, y: Any) -> AnyArray:
    """Converts targets to an array. Unlike elsewhere in jaxnn, the labels may be strings."""
    reject_masked_array(name, y)
    kind = getattr(getattr(y, "dtype", None), "kind", "O")
    is_numeric = kind in "fiubV"  # "V" is the kind of bfloat16.
    return as_array_or_lazy(name, y) if is_numeric else np.asarray(y)


def _count_rows(x: Inputs, y: Inputs) -> int:
    """Returns the number of rows. Raises if it differs between the arrays, or is below 2."""
    arrays = [*named_arrays("x", strip_lengths(x)), *named_arrays("y", strip_lengths(y))]
    shapes = {name: array.shape for name, array in arrays}
    if len({shape[:1] for shape in shapes.values()}) > 1 or not all(shapes.values()):
        raise ValueError(f"x and y need the same number of rows, but have shapes {shapes}.")
    count = len(jax.tree.leaves(x)[0])
    if count < 2:
        raise ValueError(f"a split needs at least 2 rows, but got {count}.")
    return count


def permutation(key: Array, count: int) -> np.ndarray:
    """Returns a random permutation of `range(count)`, made by NumPy with a JAX key as the seed."""
    seed = np.asarray(jax.random.key_data(checks.random_key(key)))
    return np.random.default_rng(seed).permutation(count)


def assign_rows_to_folds(key: Array, y: Inputs, has_weight: np.ndarray, folds: int) -> np.ndarray:
    """Returns a random fold number, from 0 to `folds - 1`, for each row.

    The folds are stratified by class, and by `has_weight`, which is false for rows of weight 0.
    """
    order, classes = permutation(key, len(has_weight)), _infer_classes(y, has_weight)
    strata = [~has_weight[order]] if classes is None else [classes[order], ~has_weight[order]]
    fold = np.empty(len(has_weight), np.int32)
    # Sort the shuffled rows by stratum, and deal them to the folds in turn.
    fold[order[np.lexsort(strata)]] = np.arange(len(has_weight)) % folds
    return fold


def assign_groups_to_folds(
    key: Array, y: Inputs, has_weight: np.ndarray, folds: int, groups: np.ndarray
) -> np.ndarray:
    """Like `assign_rows_to_folds`, but keeps all the rows of a group in one fold."""
    count = len(np.unique(groups[has_weight]))
    if count < folds:
        raise ValueError(f"{folds} folds need as many groups, but there are {count}.")
    order = permutation(key, groups.max() + 1)
    classes = _infer_classes(y, has_weight)
    return _assign_groups(groups, order, classes, has_weight, np.full(folds, 1 / folds))


def group_numbers(groups: object, rows: int) -> np.ndarray:
    """Validates one group label per row, and numbers the distinct labels from 0."""
    values = np.asarray(groups)
    if values.shape != (rows,):
        raise ValueError(
            f"groups needs one value for each of the {rows} rows, but has shape {values.shape}."
        )
    is_missing = [value is None or value != value for value in values.tolist()]  # None or NaN.
    if any(is_missing):
        raise ValueError(f"groups[{is_missing.index(True)}] is missing. Every row needs a group.")
    sortable = values.astype(str) if values.dtype == object else values
    return np.unique(sortable, return_inverse=True)[1]


def _hold_out_groups(
    groups: np.ndarray, order: np.ndarray, classes: np.ndarray | None, fraction: float
) -> np.ndarray:
    """Returns, for each shuffled row, whether its group is held out.

    `groups` has already been shuffled by the permutation `order`, and `classes` has not.
    """
    if groups.max() < 1:
        raise ValueError("a split by groups needs at least 2 groups, but all rows are in one.")
    group_order = np.argsort(order[order <= groups.max()])  # A random permutation of the groups.
    classes = None if classes is None else classes[order]
    has_weight, fractions = np.ones(len(groups), bool), np.array([1 - fraction, fraction])
    return _assign_groups(groups, group_order, classes, has_weight, fractions) == 1


def _assign_groups(
    groups: np.ndarray,
    order: np.ndarray,
    classes: np.ndarray | None,
    has_weight: np.ndarray,
    fractions: np.ndarray,
) -> np.ndarray:
    """Assigns the groups to folds greedily, and returns the fold number of each row.

    Each group in turn goes to the fold that is furthest below its target for that group's classes.

    Args:
        groups: The group number of each row.
        order: A random permutation of the group numbers.
        classes: The class of each row, or None to balance only the sizes of the folds.
        has_weight: Whether each row counts. Rows of weight 0 do not.
        fractions: The target fraction of the rows for each fold.
    """
    if classes is None:
        labels = np.zeros(len(groups), int)
    else:
        labels = np.unique(classes, return_inverse=True)[1]
    # The distinct (group, class) pairs, sorted by group, and the number of rows of each pair.
    pairs, pair_counts = np.unique(
        np.column_stack([groups, labels])[has_weight], axis=0, return_counts=True
    )
    # Group `g` owns `pairs[first_pair[g] : first_pair[g + 1]]`.
    first_pair = np.searchsorted(pairs[:, 0], np.arange(groups.max() + 2))
    group_sizes = np.bincount(groups[has_weight], minlength=groups.max() + 1)
    class_sizes = np.maximum(np.bincount(labels[has_weight], minlength=labels.max() + 1), 1)
    assigned = np.zeros((len(fractions), len(class_sizes)))  # The rows so far, by fold and class.
    fold_by_group = np.zeros(len(group_sizes), np.int32)
    # Groups that are large compared with a fold go first, while there is still room. The others
    # stay in random order, so that no fold gets only the small groups.
    is_large = group_sizes[order] > fractions.min() * group_sizes.sum() / 4
    order = order[np.argsort(np.where(is_large, -group_sizes[order], 0), kind="stable")]
    groups_left = np.count_nonzero(group_sizes)
    for group in order[group_sizes[order] > 0]:
        own_pairs = slice(first_pair[group], first_pair[group + 1])
        own_classes, own_counts = pairs[own_pairs, 1], pair_counts[own_pairs]
        # The fraction of each class that each fold would hold with half of this group added.
        class_fractions = (assigned[:, own_classes] + own_counts / 2) / class_sizes[own_classes]
        fullness = class_fractions @ own_counts / fractions
        is_empty = ~assigned.any(axis=1)
        if is_empty.sum() >= groups_left:  # No fold may end up empty.
            fullness[~is_empty] = np.inf
        # Take the least full fold. In a tie, take the smallest fold relative to its target.
        fold = np.lexsort([assigned.sum(axis=1) / fractions, fullness.round(9)])[0]
        fold_by_group[group] = fold
        assigned[fold, own_classes] += own_counts
        groups_left -= 1
    return fold_by_group[groups]


def _infer_classes(y: Inputs, has_weight: np.ndarray | slice = slice(None)) -> np.ndarray | None:
    """Returns the class of each row, or None if `y` does not look like class labels.

    Only the rows that `has_weight` selects are used to decide whether `y` holds classes.
    """
    if is_padded(y) or getattr(y, "ndim", 0) not in (1, 2):
        return None
    has_several_columns = y.shape[1:] > (1,)
    first = 0 if isinstance(has_weight, slice) else has_weight.argmax()
    # Test one row first, since targets with many columns may be too large to read from their file.
    if has_several_columns and not np.isin(y[first : first + 1], (0, 1)).all():
        return None
    y = np.asarray(y)
    if has_several_columns:
        is_one_hot = np.isin(y[has_weight], (0, 1)).all() and (y[has_weight].sum(axis=1) == 1).all()
        return y.argmax(axis=1) if is_one_hot else None
    y = y.ravel()
    if y.dtype.kind not in "fiuV":  # Strings and booleans are always classes.
        return y
    return y if _are_class_numbers(y[has_weight]) else None


def _are_class_numbers(numbers: np.ndarray) -> bool:
    """Returns whether numeric targets look like classes, rather than quantities such as prices."""
    values, counts = np.unique(numbers, return_counts=True)
    if (values != values.round()).any():
        return False
    # Up to 10 distinct values are always classes, and up to 20 are if each occurs twice on average.
    if len(values) <= min(_MAX_OBVIOUS_CLASSES, max(10, counts.sum() / 2)):
        return True
    many_occur_once = (counts == 1).mean() > 0.1
    has_gaps = float(values[-1]) - float(values[0]) >= len(values)  # Not consecutive integers.
    return not (many_occur_once or (has_gaps and counts.min() < 5))


def _stratified_rank(classes: np.ndarray, fraction: float) -> np.ndarray:
    """Ranks the rows so that holding out the lowest ranks takes about `fraction` of each class."""
    _, labels, counts = np.unique(classes, return_inverse=True, return_counts=True)
    # Number the rows of each class from 0.
    index_in_class = np.empty(len(labels), int)
    index_in_class[labels.argsort(kind="stable")] = np.arange(len(labels))
    index_in_class -= (counts.cumsum() - counts)[labels]
    # A row's priority is how many more rows its class should hold out, once the earlier rows of
    # the class are held out. The last row of each class comes last, so that it stays for training.
    is_last = index_in_class == counts[labels] - 1
    priority = np.where(is_last, -np.inf, fraction * counts[labels] - index_in_class)
    return (-priority).argsort(kind="stable").argsort()
