"""An encoder-decoder turns written dates into ISO dates."""

import argparse
import datetime

import jax
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

random, key = np.random.default_rng(0), jax.random.key(0)
FORMS = ["%B %d, %Y", "%d %b %Y", "%A, %d %B %Y", "%d.%m.%Y", "%m/%d/%Y"]
START = 0


class Translator(jaxnn.Composite):
    def parts(self):
        both_ways = jaxnn.Parallel([jaxnn.GRU(16, 24), jaxnn.GRU(16, 24, reverse=True)])
        return {
            "encode": jaxnn.Sequential([jaxnn.Embedding(128, 16), both_ways]),
            "decode": jaxnn.Sequential([jaxnn.Embedding(128, 16), jaxnn.GRU(16, 48)]),
            "cross": jaxnn.Attention(48, 2),
            "head": jaxnn.mlp([48, 64, 128]),
        }

    def call(self, run, x):
        memory, h = run.once("encode", x["source"]), run("decode", x["ids"])
        return run("head", h + run("cross", {"query": h, "memory": memory}))


days = random.choice(40_000, 9000, replace=False)
dates = [datetime.date(1930, 1, 1) + datetime.timedelta(int(day)) for day in days]
written = jaxnn.pad([list(date.strftime(random.choice(FORMS)).encode()) for date in dates])
iso = np.array([[START, *date.isoformat().encode()] for date in dates])
(source, target), (new_source, new_target) = jaxnn.split(key, written, iso, fraction=1 / 9)

model, adam = Translator(), optax.adam(optax.cosine_decay_schedule(0.01, 125 * args.epochs))
inputs = {"source": source, "ids": target[:, :-1]}
options = {"epochs": args.epochs, "batch_size": 64}
run = jaxnn.fit(model, model.init(key), inputs, target[:, 1:], key=key, optimizer=adam, **options)
text = jaxnn.generate(model, run.params, new_target[:, :1], steps=10, given={"source": new_source})
print(f"unseen dates that are fully correct: {(text.values == new_target).all(axis=1).mean():.3f}")
