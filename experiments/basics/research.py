"""A custom layer and loss, per-example gradients, a Hessian-vector product and input saliency.

python experiments/basics/research.py
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxnn


class Gated(jaxnn.Layer):
    """A gated linear unit: one dense layer's output scales another's."""

    in_features: int
    out_features: int

    def init(self, key: Array) -> Any:
        return jaxnn.init_dense(key, self.in_features, 2 * self.out_features)

    def forward(self, params: Any, state: Any, x: Array, context: jaxnn.Context) -> Any:
        value, gate = jnp.split(jaxnn.dense(params, x), 2, axis=-1)
        return value * jaxnn.sigmoid(gate), state


def focal_loss(logits: Array, labels: Array) -> Array:
    """Cross-entropy times (1 - p)², which turns down the rows that are already right."""
    entropy = jaxnn.softmax_cross_entropy(logits, labels)
    return jnp.expm1(-entropy) ** 2 * entropy


# The spiral's two features, and a third that is only noise.
data_key, noise_key, init_key, fit_key, probe_key = jax.random.split(jax.random.key(0), 5)
x, y = jaxnn.datasets.spiral(data_key, samples=1000)
x = jnp.column_stack([x, 0.4 * jax.random.normal(noise_key, (len(x),))])
(x, y), held_out = jaxnn.split(data_key, x, y)

model = jaxnn.Sequential([Gated(3, 32), Gated(32, 32), jaxnn.Dense(32, 3)])
options = {"optimizer": optax.adam(0.01), "epochs": 100, "batch_size": 100, "loss": focal_loss}
params = jaxnn.fit(model, model.init(init_key), x, y, key=fit_key, **options).params
print(f"held-out accuracy: {jaxnn.evaluate(model, params, *held_out)['accuracy']:.3f}")


def loss(params: Any, x: Array, y: Array) -> Array:
    return focal_loss(model.apply(params, x), y).mean()


@jax.jit
def gradient_norms(params: Any) -> Array:
    """Per-example gradients are vmap of grad."""
    gradients = jax.vmap(jax.grad(loss), in_axes=(None, 0, 0))(params, x, y)
    return jax.vmap(optax.tree.norm)(gradients)


wrong, norms = model.apply(params, x).argmax(axis=1) != y, gradient_norms(params)
print(
    f"mean gradient norm: {norms[wrong].mean():.2f} if wrong, {norms[~wrong].mean():.2f} if right"
)


@jax.jit
def power_step(direction: Any) -> tuple[Any, Array]:
    """A Hessian-vector product is jvp of grad. Repeating it finds the sharpest direction."""
    _, product = jax.jvp(lambda p: jax.grad(loss)(p, x, y), (params,), (direction,))
    unit = optax.tree.scale(1 / optax.tree.norm(product), product)
    return unit, optax.tree.vdot(direction, product)


direction = optax.tree.random_like(probe_key, params)
for _ in range(50):
    direction, eigenvalue = power_step(direction)
print(f"largest Hessian eigenvalue: {eigenvalue:.1f}")

# Saliency is the gradient with respect to the inputs.
saliency = jax.grad(lambda x: jaxnn.softmax_cross_entropy(model.apply(params, x), y).sum())(x)
print("mean saliency of x1, x2 and the noise:", *(f"{v:.2f}" for v in abs(saliency).mean(axis=0)))
