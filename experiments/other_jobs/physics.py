"""Solves u'' = f on [-1, 1], with u = 0 at both ends, from the equation alone."""

import argparse

import jax
import jax.numpy as jnp
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=2000)
args = parser.parse_args()


class Solution(jaxnn.Composite):
    def parts(self):
        return {"net": jaxnn.mlp([1, 32, 32, 1], activation="tanh", weight_init="glorot_normal")}

    def call(self, run, x):
        def u(point):
            return (1 - point**2) * run("net", point[None])[0]

        return {"u": jax.vmap(u)(x), "u''": jax.vmap(jax.grad(jax.grad(u)))(x)}


def residual(outputs, f):
    return jaxnn.squared_error(outputs["u''"], f)


x, fine = jnp.linspace(-1, 1, 128), jnp.linspace(-1, 1, 1001)
f, exact = -((2 * jnp.pi) ** 2) * jnp.sin(2 * jnp.pi * x), jnp.sin(2 * jnp.pi * fine)
model, key = Solution(), jax.random.key(0)
params = model.init(key)
for name, optimizer in {"Adam": optax.adam(3e-3), "L-BFGS": optax.lbfgs(memory_size=50)}.items():
    options = {"key": key, "epochs": args.epochs, "loss": residual, "optimizer": optimizer}
    params = jaxnn.fit(model, params, x, f, **options).params
    error = jnp.linalg.norm(model.apply(params, fine)["u"] - exact) / jnp.linalg.norm(exact)
    print(f"after {name}: relative error {error:.1e}")
