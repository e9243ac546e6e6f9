"""A bidirectional GRU tells whether the first 1 comes before the first 2, in 2 to 40 symbols."""

import argparse

import jax
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

random, key = np.random.default_rng(0), jax.random.key(0)
symbols = (random.integers(1, 9, length) for length in random.integers(0, 39, 5000))
sequences = [random.permutation([1, 2, *own]) for own in symbols]
labels = np.array([(own == 1).argmax() < (own == 2).argmax() for own in sequences], int)
train, (x, y) = jaxnn.split(key, jaxnn.pad(sequences), labels)

forward = jaxnn.Sequential([jaxnn.GRU(8, 16), jaxnn.GlobalPool("last")])
backward = jaxnn.Sequential([jaxnn.GRU(8, 16, reverse=True), jaxnn.GlobalPool("first")])
both = jaxnn.Parallel([forward, backward])
model = jaxnn.Sequential([jaxnn.Embedding(9, 8), both, jaxnn.Dense(32, 2)])
options = {"optimizer": optax.adam(1e-2), "epochs": args.epochs, "batch_size": 50}
params = jaxnn.fit(model, model.init(key), *train, key=key, **options).params
print(f"held-out accuracy: {jaxnn.evaluate(model, params, x, y)['accuracy']:.4f}")

logits = np.array([jaxnn.predict(model, params, x, batch_size=size) for size in (1, 7, 1000)])
same = (logits.argmax(axis=-1) == logits[0].argmax(axis=-1)).all()
print(f"batches of 1, 7 and 1,000 give the same classes: {same}")
print(f"their logits differ by at most {np.ptp(logits, axis=0).max():.1e}")
