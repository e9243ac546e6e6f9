"""Finds rows that are near copies of each other, as several rows of one subject are.

Among independent rows, the distances to the nearest neighbors grow evenly. A row with `j` copies
has a gap after its `j`th neighbor. The sizes here are for features that lie between 0 and 1.
"""

import numpy as np

_PROBES, _NEIGHBORS, _LINKS, _TREE_AXES = 300, 200, 8, 10
_SURPRISE = 9  # A gap counts if its chance is below e to the minus this.
_FEWEST = 0.05  # The share of rows that must have copies.


def groups_of_copies(x: np.ndarray) -> np.ndarray | None:
    """A number for each row, which its copies share. None: there are hardly any."""
    random = np.random.default_rng(0)
    probes = random.permutation(len(x))[:_PROBES]
    x = x * _weights(x, probes)
    radii = _radii(x, probes)
    if len(radii) < _FEWEST * len(probes):
        return None
    # Columns of few values make equal rows by chance, and as many once they are shuffled.
    if len(radii) < 2 * len(_radii(random.permuted(x, axis=0), probes)):
        return None
    return _linked(x, float(np.median(radii)))


def _nearest(x: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """For each probe, the numbers of the nearest other rows, in no order."""
    count, squares, found = min(_NEIGHBORS, len(x) // 4), np.square(x).sum(axis=1), []
    for some in np.array_split(probes, 1 + len(probes) * len(x) // 2**23):
        distances = squares - 2 * x[some] @ x.T
        distances[np.arange(len(some)), some] = np.inf
        found.append(np.argpartition(distances, count, axis=1)[:, :count].copy())
    return np.vstack(found)


def _weights(x: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Copies may differ freely in a few columns, such as a dose. Those then count less."""
    squares = np.square(x[_nearest(x, probes)] - x[probes, None])
    gaps = squares[np.arange(len(probes)), squares.sum(axis=2).argmin(axis=1)].mean(axis=0) + 1e-4
    return np.sqrt(np.minimum(np.median(gaps) / gaps, 1))


def _radii(x: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """For each probe that has copies, a distance which reaches some of them and no other row."""
    distances = np.sort(np.linalg.norm(x[_nearest(x, probes)] - x[probes, None], axis=2)) + 1e-6
    steps = np.diff(np.log(distances))
    # For independent rows, these follow an exponential law whose mean is 1 over the dimension.
    scaled = steps * np.arange(1, distances.shape[1])
    is_gap = (scaled > _SURPRISE * scaled.clip(max=3).mean()) & (steps > 0.2)
    rows = np.flatnonzero(is_gap.any(axis=1))
    last = np.where(is_gap, steps, 0)[rows].argmax(axis=1)
    return np.maximum(1.2 * distances[rows, last // 2], distances[rows, last + 1] / 2)


def _linked(x: np.ndarray, radius: float) -> np.ndarray:
    """The sets of rows that steps of at most `radius` connect."""
    from scipy import sparse, spatial  # Slow to import.

    x, of_row = np.unique(x, axis=0, return_inverse=True)
    # A tree is quick in a few dimensions. No distance grows in them, so no link is out of reach.
    few = x @ np.linalg.eigh(np.atleast_2d(np.cov(x[:: 1 + len(x) // 5000].T)))[1][:, -_TREE_AXES:]
    others = spatial.KDTree(few).query(few, _LINKS, distance_upper_bound=radius)[1]
    own = np.arange(len(x))
    for column in others.T:
        is_near = np.linalg.norm(x[column.clip(max=len(x) - 1)] - x, axis=1) <= radius
        column[:] = np.where(is_near & (column < len(x)), column, own)
    links = sparse.coo_array((np.ones(others.size), (own.repeat(_LINKS), others.ravel())))
    return np.asarray(sparse.csgraph.connected_components(links, directed=False)[1][of_row.ravel()])
