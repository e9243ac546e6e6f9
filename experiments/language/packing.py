"""Documents packed into rows with a mask give the loss of the same documents in a row each."""

import argparse

import jax
import numpy as np

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

random, key, ROW = np.random.default_rng(0), jax.random.key(0), 48


class Model(jaxnn.Composite):
    def parts(self):
        return {
            "embed": jaxnn.Embedding(20, 32),
            # Rotary attention sees only distances, so a document may begin anywhere in its row.
            "mix": jaxnn.Attention(32, 4, causal=True, rotary=1000),
            "head": jaxnn.mlp([32, 64, 20]),
        }

    def call(self, run, x):
        h, document = run("embed", x["ids"]), x["document"]
        mask = document[:, :, None] == document[:, None, :]
        return run("head", h + run("mix", {"query": h, "mask": mask}))


def batch(rows):
    """Each row is a list of documents."""
    ids = jaxnn.pad([np.concatenate([text[:-1] for text in row]) for row in rows])
    labels = jaxnn.pad([np.concatenate([text[1:] for text in row]) for row in rows])
    numbers = [np.repeat(range(len(row)), [len(text) - 1 for text in row]) for row in rows]
    return {"ids": ids, "document": jaxnn.pad(numbers).values}, labels


# Each document counts upward by a step of its own.
starts, steps, lengths = (random.integers(*span, 2000) for span in [(0, 20), (1, 5), (3, 25)])
documents = [(a + b * np.arange(n)) % 20 for a, b, n in zip(starts, steps, lengths, strict=True)]
rows = [[]]
for document in documents:
    if sum(len(text) - 1 for text in [*rows[-1], document]) > ROW:
        rows.append([])
    rows[-1].append(document)

packed, apart = batch(rows), batch([[document] for document in documents])
options = {"key": key, "epochs": args.epochs, "batch_size": 32}
params = jaxnn.fit(Model(), Model().init(key), *packed, **options).params
for name, (x, y) in {"packed": packed, "apart": apart}.items():
    print(f"{name}, in {len(y)} rows: loss {jaxnn.evaluate(Model(), params, x, y)['loss']:.6f}")
