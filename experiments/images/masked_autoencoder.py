"""A masked autoencoder (He et al., 2022) on Fashion-MNIST, judged by a linear probe."""

import argparse

import fashion
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from jaxnn import Dense, LayerNorm, Residual, Sequential

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2500)
args = parser.parse_args()

WIDTH, DEPTH, PATCHES, SEEN = 64, 3, 16, 6
INIT = {"weight_init": ("truncated_normal", 0.02)}


def blocks(depth, drop_path):
    think = [Dense(WIDTH, 128, **INIT), jaxnn.Activation("gelu"), Dense(128, WIDTH, **INIT)]
    drop = jaxnn.DropPath(drop_path, grows_over=depth)
    halves = [jaxnn.Attention(WIDTH, 4, **INIT)], think
    block = Sequential([Residual(Sequential([LayerNorm(WIDTH), *half, drop])) for half in halves])
    return jaxnn.Repeat(block, depth)


class MaskedAutoencoder(jaxnn.Composite):
    def parts(self):
        positions = jaxnn.PositionEmbedding(PATCHES, WIDTH, weight_init=("normal", 0.5))
        return {
            "embed": Sequential([Dense(49, WIDTH, weight_init="glorot_uniform"), positions]),
            "encoder": blocks(DEPTH, 0.1),
            "decoder": Sequential([positions, blocks(1, 0), LayerNorm(WIDTH), Dense(WIDTH, 49)]),
        }

    def call(self, run, x):
        rows = jnp.arange(len(x))[:, None]
        seen = jax.random.uniform(run.key(), x.shape[:2]).argsort(axis=1)[:, :SEEN]
        code = run("encoder", run("embed", x)[rows, seen])
        pixels = run("decoder", jnp.zeros((*x.shape[:2], WIDTH)).at[rows, seen].set(code))
        return {"pixels": pixels, "hidden": jnp.ones(x.shape[:2]).at[rows, seen].set(0)}


def hidden_error(outputs, patches):
    errors = jaxnn.squared_error(outputs["pixels"], patches)
    return (errors * outputs["hidden"]).sum(axis=1) / (PATCHES - SEEN)


def as_patches(images):
    return images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, PATCHES, 49)


def probe(params):
    """The test accuracy of a linear layer on the encoder's mean outputs."""
    layers = {name: model.parts()[name] for name in ("embed", "encoder")}
    encoder = Sequential(layers | {"pool": jaxnn.GlobalPool("mean")})
    own = {name: params[name] for name in layers} | {"pool": {}}
    features = [jaxnn.predict(encoder, own, patches) for patches in (x[:10_000], test)]
    scaler, head = jaxnn.fit_scaler(features[0]), Dense(WIDTH, 10)
    train, held_out = (jaxnn.standardize(scaler, each) for each in features)
    options = {"key": key, "epochs": 500, "optimizer": optax.adam(0.03)}
    run = jaxnn.fit(head, head.init(key), train, y[:10_000], **options)
    return jaxnn.evaluate(head, run.params, held_out, test_y)["accuracy"]


(x, y), (test, test_y) = ((as_patches(a), b) for a, b in fashion.load_flat())
model, key = MaskedAutoencoder(), jax.random.key(0)
params = model.init(key)

# Each block learns at 0.9 of the rate of the one after it.
rates = 0.9 ** np.arange(DEPTH, 0, -1)
scales = jax.tree.map(lambda _: 1.0, params)
scales["encoder"] = jax.tree.map(
    lambda a: rates.reshape(-1, *[1] * (a.ndim - 1)), params["encoder"]
)
optimizer = optax.chain(
    optax.adamw(optax.warmup_cosine_decay_schedule(0, 4e-3, args.steps // 25, args.steps)),
    optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, scales, updates)),
)
options = {"optimizer": optimizer, "loss": hidden_error, "steps": args.steps, "batch_size": 64}
run = jaxnn.fit(model, params, x, x, key=key, **options)
print(f"error on hidden patches: {run.history['loss'][-1]:.4f}")
print(f"linear probe: {probe(run.params):.4f}, and on a random encoder {probe(params):.4f}")
