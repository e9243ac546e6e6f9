"""A pointer network (Vinyals et al., 2015) sorts 3 to 10 numbers, with a logit for each step."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

random, key = np.random.default_rng(0), jax.random.key(0)


class Pointer(jaxnn.Composite):
    """Output step `i` points at the input step that holds the `i`th smallest number."""

    def parts(self):
        block = [jaxnn.Residual(jaxnn.Attention(32, 4)), jaxnn.Residual(jaxnn.mlp([32, 64, 32]))]
        return {
            "encode": jaxnn.Sequential([jaxnn.mlp([1, 32, 32]), *block, *block]),
            "ask": jaxnn.PositionEmbedding(10, 32),
            "read": jaxnn.Attention(32, 4),
            "query": jaxnn.mlp([32, 64, 32]),
        }

    def call(self, run, x):
        keys = run("encode", x)
        ranks = run("ask", keys.map(jnp.zeros_like))
        # Each rank hears of all the others, which tells it how many there are.
        queries = run("query", ranks + run("read", ranks))
        logits = queries.map(lambda q: jnp.einsum("bqd,bkd->bqk", q, keys.filled(0)))
        return logits + jnp.where(keys.real_steps[:, None], 0, -jnp.inf)


numbers = [random.random((length, 1)) for length in random.integers(3, 11, 20_000)]
orders = [sequence[:, 0].argsort() for sequence in numbers]
train, (x, y) = jaxnn.split(key, jaxnn.pad(numbers), jaxnn.pad(orders), fraction=0.1)
rate = optax.warmup_cosine_decay_schedule(0, 0.005, 100, 180 * args.epochs)
model, adam = Pointer(), optax.adam(rate)
params = jaxnn.fit(
    model, model.init(key), *train, key=key, optimizer=adam, epochs=args.epochs, batch_size=100
).params
print(f"held-out steps that point correctly: {jaxnn.evaluate(model, params, x, y)['accuracy']:.3f}")
right = (jaxnn.predict(model, params, x).argmax(axis=-1) == y.values) | ~y.real_steps
print(f"sequences that are fully sorted: {right.all(axis=1).mean():.3f}")
