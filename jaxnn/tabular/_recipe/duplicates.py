"""Finds rows that are near duplicates of each other, such as repeated measurements of one subject.

Among independent rows, the sorted distances from a row to its nearest neighbors grow smoothly. If
the row has `j` near duplicates, the distances jump after neighbor `j`. This is tested on a random
sample of rows, the probes. The thresholds assume features between 0 and 1.
"""

import numpy as np

_NUM_PROBES = 300
_MAX_NEIGHBORS = 200
_LINKS_PER_ROW = 8  # To form groups, each row is linked to at most this many neighbors.
_TREE_DIMENSIONS = 10  # The number of principal components in which those neighbors are searched.
_JUMP_THRESHOLD = 9  # A jump counts if its probability among independent rows is below exp(-9).
_MIN_DUPLICATE_FRACTION = 0.05  # At least this fraction of the probes must have duplicates.


def group_near_duplicates(x: np.ndarray) -> np.ndarray | None:
    """Returns a group id per row, shared by near duplicates, or None if hardly any row has one."""
    rng = np.random.default_rng(0)
    probes = rng.permutation(len(x))[:_NUM_PROBES]
    x = x * _column_weights(x, probes)
    radii = _duplicate_radii(x, probes)
    if len(radii) < _MIN_DUPLICATE_FRACTION * len(probes):
        return None
    # Columns with few distinct values produce equal rows by chance. Shuffling each column
    # separately keeps those chance matches, but destroys real duplicates.
    if len(radii) < 2 * len(_duplicate_radii(rng.permuted(x, axis=0), probes)):
        return None
    return _connected_components(x, float(np.median(radii)))


def _nearest_neighbors(x: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Returns the indices of the rows nearest to each probe, unsorted, of shape `(probes, k)`."""
    k = min(_MAX_NEIGHBORS, len(x) // 4)
    squared_norms = np.square(x).sum(axis=1)
    neighbors = []
    for batch in np.array_split(probes, 1 + len(probes) * len(x) // 2**23):  # Bounds the memory.
        distances = squared_norms - 2 * x[batch] @ x.T  # Squared, up to a constant per probe.
        distances[np.arange(len(batch)), batch] = np.inf
        neighbors.append(np.argpartition(distances, k, axis=1)[:, :k].copy())
    return np.vstack(neighbors)


def _column_weights(x: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Returns a factor per column, which shrinks the columns in which nearest neighbors differ.

    For example, the dose may vary between the measurements of one subject.
    """
    squared_diffs = np.square(x[_nearest_neighbors(x, probes)] - x[probes, None])
    nearest = squared_diffs.sum(axis=2).argmin(axis=1)
    mean_squares = squared_diffs[np.arange(len(probes)), nearest].mean(axis=0) + 1e-4
    return np.sqrt(np.minimum(np.median(mean_squares) / mean_squares, 1))


def _duplicate_radii(x: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """Returns, for each probe that has duplicates, a radius that reaches only duplicates."""
    diffs = x[_nearest_neighbors(x, probes)] - x[probes, None]
    distances = np.sort(np.linalg.norm(diffs, axis=2)) + 1e-6
    log_ratios = np.diff(np.log(distances))
    # For independent rows, `scaled` is exponentially distributed with a mean of 1 / dimensions.
    scaled = log_ratios * np.arange(1, distances.shape[1])
    # Clipping keeps the jumps from inflating the mean. A jump must also exceed a ratio of exp(0.2).
    is_jump = (scaled > _JUMP_THRESHOLD * scaled.clip(max=3).mean()) & (log_ratios > 0.2)
    rows = np.flatnonzero(is_jump.any(axis=1))
    last_duplicate = np.where(is_jump, log_ratios, 0)[rows].argmax(axis=1)
    # Take a little more than the median duplicate's distance, or half of that of the first other
    # neighbor if that is larger.
    return np.maximum(
        1.2 * distances[rows, last_duplicate // 2], distances[rows, last_duplicate + 1] / 2
    )


def _connected_components(x: np.ndarray, radius: float) -> np.ndarray:
    """Returns each row's component in the graph that links rows at most `radius` apart."""
    from scipy import sparse, spatial  # Slow to import.

    x, inverse = np.unique(x, axis=0, return_inverse=True)
    # A k-d tree is fast only in a few dimensions, so search the leading principal components.
    # Projecting never increases a distance, so every true neighbor stays within the radius.
    covariance = np.atleast_2d(np.cov(x[:: 1 + len(x) // 5000].T))
    projected = x @ np.linalg.eigh(covariance)[1][:, -_TREE_DIMENSIONS:]
    tree = spatial.KDTree(projected)
    neighbors = tree.query(projected, _LINKS_PER_ROW, distance_upper_bound=radius)[1]
    rows = np.arange(len(x))
    for column in neighbors.T:  # Replace absent and distant neighbors by the row itself.
        is_near = np.linalg.norm(x[column.clip(max=len(x) - 1)] - x, axis=1) <= radius
        column[:] = np.where(is_near & (column < len(x)), column, rows)
    edges = rows.repeat(_LINKS_PER_ROW), neighbors.ravel()
    graph = sparse.coo_array((np.ones(neighbors.size), edges))
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    return np.asarray(components[inverse.ravel()])
