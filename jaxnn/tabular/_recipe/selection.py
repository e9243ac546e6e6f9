"""Chooses the ensemble on out-of-fold predictions, and scores that choice on rows it never saw."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxnn._core.types import Json
from jaxnn.tabular._recipe import figures
from jaxnn.tabular._recipe.members import Candidate, Problem, fold_pieces

_PICKS = 12


def loss(fit: np.ndarray, problem: Problem, weights: np.ndarray) -> float:
    each = -np.log(np.maximum(fit, 1e-300)) if problem.classes else fit**2
    return float(np.average(each, weights=weights))


def shares(
    found: Sequence[Candidate], problem: Problem, weights: np.ndarray | None = None
) -> np.ndarray:
    """Adds, again and again, the candidate that helps most (Caruana et al., 2004)."""
    weights = problem.scored_weights if weights is None else weights
    counts, total = np.zeros(len(found)), np.zeros(len(problem.y))
    for picks in range(1, _PICKS + 1):
        best = int(
            np.argmin(
                [loss((total + candidate.fit) / picks, problem, weights) for candidate in found]
            )
        )
        counts[best] += 1
        total += found[best].fit
    return counts / _PICKS


def out_of_fold(found: Sequence[Candidate], problem: Problem, units: Json) -> figures.Scored:
    """Each fold is scored by networks that did not train on it, chosen on the other folds."""
    fold_of_row, scored = found[0].fold_of_row, figures.Scored(len(problem.y), problem.classes)
    chosen = {
        run: shares(found, problem, problem.weights * problem.folds.chooses_for(run, fold_of_row))
        for run in problem.folds.reported_runs
    }
    for fold, rows in fold_pieces(problem, fold_of_row):
        if fold not in chosen:
            continue
        members = np.flatnonzero(chosen[fold]).tolist()
        outputs = ((float(chosen[fold][i]), found[i].outputs(problem, rows, fold)) for i in members)
        if units is None:
            terms = (figures.logs(output) + math.log(share) for share, output in outputs)
            scored.add(rows, functools.reduce(np.logaddexp, terms), problem.y[rows])
        else:
            mean = sum(share * output for share, output in outputs)
            scored.add(rows, (mean - problem.y[rows]) * units["scale"], None)
    return scored
