"""A selective state-space layer (Gu and Dao, 2023) with its own `advance`, on uneven sequences.

The task is to give, at each step, the latest symbol that was not a blank.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()


class Selective(jaxnn.Layer):
    features: int
    size: int  # Of the state that each feature has.

    def init(self, key):
        outputs = self.features + 2 * self.size
        select = jaxnn.init_dense(key, self.features, outputs, weight_init="lecun_normal")
        return {"select": select, "log_rates": jnp.log(jnp.linspace(0.1, 2, self.size))}

    def traits(self):
        return jaxnn.Traits()

    def forward(self, params, state, x, context):
        return self.advance(params, state, None, x, context)[0], state

    def advance(self, params, state, carry, x, context):
        chosen = jaxnn.dense(params["select"], x)
        step, write, read = jnp.split(chosen, [self.features, self.features + self.size], axis=-1)
        step = jax.nn.softplus(step)
        if context.real_steps is not None:  # A step of size 0 leaves the state as it is.
            step = jnp.where(context.real_steps[..., None], step, 0)
        kept = jnp.exp(-step[..., None] * jnp.exp(params["log_rates"]))
        added = (step * x)[..., None] * write[:, :, None]

        def one_step(hidden, inputs):
            hidden = inputs[0] * hidden + inputs[1]
            return hidden, hidden

        start = jnp.zeros_like(added[:, 0]) if carry is None else carry
        last, hidden = jax.lax.scan(one_step, start, (kept.swapaxes(0, 1), added.swapaxes(0, 1)))
        return jnp.einsum("tbfn,btn->btf", hidden, read), last


def examples(count, seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(3, 41, count)
    symbols = [random.integers(1, 8, size) * (random.random(size) < 0.2) for size in sizes]
    latest = [s[np.maximum.accumulate(np.arange(len(s)) * (s > 0))] for s in symbols]
    return jaxnn.pad(symbols, length=40), jaxnn.pad(latest, length=40)


layer, key = Selective(16, 4), jax.random.key(0)
jaxnn.testing.check_layer(layer, jaxnn.pad([np.ones((n, 16)) for n in (5, 2, 3)]), causal=True)
model = jaxnn.Sequential([jaxnn.Embedding(8, 16), layer, jaxnn.RMSNorm(16), jaxnn.Dense(16, 8)])
options = {"optimizer": optax.adam(1e-2), "steps": args.steps, "batch_size": 32}
run = jaxnn.fit(model, model.init(key), *examples(2000, 0), key=key, **options)
x, y = examples(500, 1)
print(f"held-out accuracy: {jaxnn.evaluate(model, run.params, x, y)['accuracy']:.4f}")

pieces, carry = [], None
for start in range(0, 40, 8):
    piece = jaxnn.Padded(x.values[:, start : start + 8], (x.lengths - start).clip(0, 8))
    outputs, carry = jaxnn.advance(model, run.params, piece, carry)
    pieces.append(outputs)
gap = abs(np.concatenate(pieces, axis=1) - model.apply(run.params, x)).max()
print(f"five pieces differ from the whole by {gap:.1e}")
