"""A transformer, an LSTM of equal size and a 3-gram model predict the next byte of a text.

    python experiments/language/characters.py [FILE] [--steps N]

The default text is the top-level sources of Python's standard library. Its last tenth is held out.
"""

import argparse
import sysconfig
from pathlib import Path

import jax
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path)
parser.add_argument("--steps", type=int, default=2000)
options, time, batch, key = parser.parse_args(), 64, 16, jax.random.key(0)
files = [options.file] if options.file else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
alphabet, ids = np.unique(list(b"".join(map(Path.read_bytes, files))), return_inverse=True)
rows = ids[: len(ids) - len(ids) % (time + 1)].reshape(-1, time + 1)
size, (train, test) = len(alphabet), np.split(rows, [len(rows) * 9 // 10])
epochs = -(-options.steps * batch // len(train))
train = np.random.default_rng(0).permutation(train)[: options.steps * batch // epochs]
test = test[:: max(1, len(test) // 1000)]


def three_gram():
    """Witten-Bell interpolation, on the same rows."""

    def grams(rows, order):
        started = np.pad(rows, [(0, 0), (1, 0)], constant_values=size)
        return tuple(started[:, 2 - back : time + 2 - back] for back in reversed(range(order)))

    probs = 1 / size
    for order in (1, 2, 3):
        counts = np.zeros((size + 1,) * order)
        np.add.at(counts, grams(train, order), 1)
        seen = grams(test, order)
        total, kinds = (own.sum(axis=-1)[seen[:-1]] for own in (counts, counts > 0))
        probs = (counts[seen] + np.maximum(kinds, 1) * probs) / (total + np.maximum(kinds, 1))
    return np.exp(-np.log(probs).mean())


print(f"3-gram: perplexity {three_gram():.3f}")
recurrent = [jaxnn.Embedding(size, 32), jaxnn.LSTM(32, 130), jaxnn.Dense(130, size)]
models = {"transformer": jaxnn.transformer(size, 64, 2, 4), "LSTM": jaxnn.Sequential(recurrent)}
rate = optax.cosine_onecycle_schedule(options.steps, 1e-2, pct_start=0.1)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.05))
for name, model in models.items():
    settings = {"key": key, "optimizer": optimizer, "epochs": epochs, "batch_size": batch}
    params = jaxnn.fit(model, model.init(key), train[:, :-1], train[:, 1:], **settings).params
    metrics = jaxnn.evaluate(model, params, test[:, :-1], test[:, 1:], metrics=["perplexity"])
    count = sum(leaf.size for leaf in jax.tree.leaves(params))
    print(f"{name} of {count:,} params: perplexity {metrics['perplexity']:.3f}")
    text = jaxnn.generate(model, params, test[:1, :16], steps=48, key=key, top_p=0.8)
    print("   ", bytes(alphabet[text.values[0]].tolist()))
