"""A set network with attention pooling finds the range of a set of 2 to 20 numbers."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

random, key = np.random.default_rng(0), jax.random.key(0)


class SetNetwork(jaxnn.Composite):
    """Two learned queries read the encoded members (Lee et al., 2019)."""

    def parts(self):
        return {
            "each": jaxnn.mlp([1, 32, 32]),
            "pool": jaxnn.Attention(32, 4),
            "head": jaxnn.Sequential([jaxnn.Flatten(), jaxnn.mlp([64, 32, 1])]),
        }

    def init(self, key):
        return super().init(key) | {"queries": jax.random.normal(key, (2, 32))}

    def call(self, run, x):
        queries = jnp.broadcast_to(run.params["queries"], (len(x), 2, 32))
        return run("head", run("pool", {"query": queries, "memory": run("each", x)}))


sets = [random.normal(size=(size, 1)) for size in random.integers(2, 21, 5000)]
ranges = np.array([np.ptp(members, axis=0) for members in sets])
train, (x, y) = jaxnn.split(key, jaxnn.pad(sets), ranges)
model, adam = SetNetwork(), optax.adam(optax.cosine_decay_schedule(0.01, 80 * args.epochs))
options = {"loss": jaxnn.squared_error, "optimizer": adam, "epochs": args.epochs, "batch_size": 50}
params = jaxnn.fit(model, model.init(key), *train, key=key, **options).params
error = jaxnn.evaluate(model, params, x, y, loss=jaxnn.squared_error, metrics="rmse")["rmse"]
print(f"held-out error {error:.3f}, against {y.std():.3f} for a constant guess")
gap = model.apply(params, x)[0] - model.apply(params, x.values[:1, : x.lengths[0]])[0]
print(f"a set gives {abs(gap).max():.1e} more or less with padding than alone")
