"""2-64-3 on a spiral of 300 points, scored on fresh points, as a mean over seeds.

python experiments/basics/spiral.py
"""

import argparse

import jax
import numpy as np
import optax
from scipy import stats

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--epochs", type=int, default=10_000)
options = parser.parse_args()

model, adam = jaxnn.mlp([2, 64, 3]), optax.adam(0.05)
accuracies = []
for seed in range(options.seeds):
    # Each seed draws its own data too, so the interval covers the luck of the data.
    data_key, test_key, init_key, fit_key = jax.random.split(jax.random.key(seed), 4)
    x, y = jaxnn.datasets.spiral(data_key)
    params = model.init(init_key)
    run = jaxnn.fit(model, params, x, y, key=fit_key, optimizer=adam, epochs=options.epochs)
    held_out = jaxnn.datasets.spiral(test_key, samples=1000)
    accuracies.append(float(jaxnn.evaluate(model, run.params, *held_out)["accuracy"]))

margin = stats.t.ppf(0.975, len(accuracies) - 1) * stats.sem(accuracies)
print(f"held-out accuracy over {options.seeds} seeds: {np.mean(accuracies):.3f} ± {margin:.3f}")
