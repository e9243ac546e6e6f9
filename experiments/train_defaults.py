"""The defaults of `jaxnn train` against a standardized MLPClassifier, on the same splits.

python experiments/train_defaults.py [--splits N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from scipy import stats
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxnn


def ours(table: Path, seed: int) -> float:
    flags = ["--out", table.with_suffix(".safetensors"), "--force", "--json", "--seed", str(seed)]
    command = [sys.executable, "-m", "jaxnn", "train", table, *flags]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["accuracy"]


def theirs(x: np.ndarray, y: np.ndarray, seed: int) -> float:
    training, held_out = jaxnn.split(jax.random.key(seed), x, y)  # As the command splits.
    # The default of 200 epochs would stop it before it converges.
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(max_iter=1000, random_state=seed))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return pipeline.fit(*training).score(*held_out)


def report(name: str, pairs: np.ndarray) -> None:
    gaps = pairs[:, 0] - pairs[:, 1]
    margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
    means = " | ".join(f"{mean:.4f}" for mean in pairs.mean(axis=0))
    print(f"| {name} | {means} | {gaps.mean():+.4f} ± {margin:.4f} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--splits", type=int, default=20)
seeds = range(parser.parse_args().splits)
jax.config.update("jax_platforms", "cpu")  # An accelerator is left to the command.
print("| Data set | jaxnn | scikit-learn | Difference |\n|---|---|---|---|")
results = []
for name in ["iris", "wine", "breast_cancer", "digits"]:
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "data.csv")
        np.savetxt(table, np.column_stack([x, y]), "%.17g", ",")
        results.append(np.array([(ours(table, seed), theirs(x, y, seed)) for seed in seeds]))
    report(name.replace("_", " "), results[-1])
report("mean", np.mean(results, axis=0))
