"""A variational autoencoder on Fashion-MNIST, which reports both terms of its loss."""

import argparse

import fashion
import jax
import jax.numpy as jnp

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()


class VAE(jaxnn.Composite):
    latent: int

    def parts(self):
        return {
            "encode": jaxnn.mlp([784, 256, 2 * self.latent], weight_init="lecun_normal"),
            "decode": jaxnn.mlp([self.latent, 256, 784]),
        }

    def call(self, run, x):
        mean, log_variance = jnp.split(run("encode", x), 2, axis=-1)
        z = mean + jnp.exp(log_variance / 2) * jax.random.normal(run.key(), mean.shape)
        kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=-1) / 2
        return {"logits": run("decode", z), "kl": kl}


def elbo(outputs, pixels):
    reconstruction = 784 * jaxnn.sigmoid_cross_entropy(outputs["logits"], pixels)
    kl = outputs["kl"]
    return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}


(x, _), (test, _) = fashion.load_flat()
model, (init_key, key) = VAE(16), jax.random.split(jax.random.key(0))
options = {"epochs": args.epochs, "batch_size": 100, "loss": elbo}
run = jaxnn.fit(model, model.init(init_key), x, x, key=key, **options)
for name, nats in jaxnn.evaluate(model, run.params, test, test, loss=elbo, key=key).items():
    print(f"{name}: {run.history[name][-1]:.1f} in training, {nats:.1f} on the test set")
