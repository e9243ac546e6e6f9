"""The training recipe for tables: an ensemble of small networks, selected by cross-validation.

`training.py` is the entry point, and runs these stages:

1. `rows.py` checks the data, and `sentinels.py` rejects placeholders such as -999. `dependence.py`
   looks for groups of related rows, or for drift over time.
2. `folds.py` splits the rows into five folds, and `encoding.py` scales the features.
3. `families.py` chooses the architectures, and `candidates.py` trains them on every fold.
4. `selection.py` picks the ensemble by its out-of-fold predictions.
5. `metrics.py`, `intervals.py` and `ranges.py` compute the metadata that is saved with the model.

Messages say "the option NAME", which the command line prints as --NAME.
"""
