"""784-256-128-100-10 on Fashion-MNIST.

    python experiments/images/fashion_mnist.py [FOLDER]

FOLDER holds the data set's four IDX files. The default is where Debian's package
dataset-fashion-mnist puts them.
"""

import argparse
import math
from pathlib import Path

import fashion
import jax
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=fashion.FOLDER)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

(x, y), (x_test, y_test) = fashion.load_flat(options.folder)
x, test = 2 * x - 1, (2 * x_test - 1, y_test)
model, batch = jaxnn.mlp([784, 256, 128, 100, 10]), 128
rate = optax.cosine_decay_schedule(1e-3, options.epochs * math.ceil(len(x) / batch))
init_key, fit_key = jax.random.split(jax.random.key(options.seed))
run = jaxnn.fit(
    model,
    model.init(init_key),
    x,
    y,
    key=fit_key,
    optimizer=optax.adamw(rate, weight_decay=0.05),
    epochs=options.epochs,
    batch_size=batch,
)
print(f"test accuracy: {jaxnn.evaluate(model, run.params, *test)['accuracy']:.4f}")
