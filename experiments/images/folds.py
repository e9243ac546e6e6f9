"""Five folds over width and learning rate on 5,000 Fashion-MNIST rows, and their ensemble."""

import argparse

import fashion
import jax
import numpy as np

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

(x, y), test = fashion.load_flat()
models = jaxnn.ModelGrid(
    lambda width: jaxnn.mlp([784, width, 10], output="softmax"), {"width": [32, 128]}
)
options = {"grid": {"learning_rate": [1e-3, 3e-3]}, "batch_size": 100, "patience": 3}
key = jax.random.key(0)
runs = jaxnn.sweep(models, x[:5000], y[:5000], key=key, epochs=args.epochs, folds=5, **options)
runs.summary()
members = map(runs.run, range(len(runs.failed)))
mean = np.mean([jaxnn.evaluate(model, run.params, *test)["accuracy"] for model, run in members])
model, params, state = runs.ensemble()
print(f"mean test accuracy of the members: {mean:.4f}")
print(f"of the ensemble: {jaxnn.evaluate(model, params, *test, state=state)['accuracy']:.4f}")
