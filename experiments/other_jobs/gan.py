"""A GAN (Goodfellow et al., 2014) on a ring of eight Gaussians, in a loop with two optimizers."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=8000)
args = parser.parse_args()

angles = np.arange(8) * np.pi / 4
CENTRES, SPREAD = 2 * np.column_stack([np.cos(angles), np.sin(angles)]), 0.1
hidden = [jaxnn.Dense(8, 64), jaxnn.BatchNorm(64), jaxnn.Activation("relu")]
generator = jaxnn.Sequential([*hidden, jaxnn.mlp([64, 64, 2])])
critic = jaxnn.mlp([2, 64, 64, 1], activation="leaky_relu")
optimizers = {"generator": optax.adam(1e-3, b1=0.5), "critic": optax.adam(2e-3, b1=0.5)}


def cross_entropy(logits, target):
    return jaxnn.sigmoid_cross_entropy(logits, jnp.full_like(logits, target)).mean()


def descend(name, objective, params, opt_states):
    grads, aux = jax.grad(objective, has_aux=True)(params[name])
    updates, opt_state = optimizers[name].update(grads, opt_states[name])
    moved = optax.apply_updates(params[name], updates)
    return params | {name: moved}, opt_states | {name: opt_state}, aux


@jax.jit
def step(params, opt_states, state, key, blur):
    noise_key, centre_key, spread_key, blur_key = jax.random.split(key, 4)
    noise = jax.random.normal(noise_key, (256, 8))
    real = jax.random.choice(centre_key, CENTRES, (256,))
    real += SPREAD * jax.random.normal(spread_key, real.shape)
    # Noise on both sides, which fades, keeps the generator from settling on a few centres.
    jitter = blur * jax.random.normal(blur_key, real.shape)
    real += jitter

    def generator_loss(weights):
        fake, new_state = jaxnn.apply_training(generator, weights, noise, state=state)
        fake += jitter
        return cross_entropy(critic.apply(params["critic"], fake), 1), (fake, new_state)

    def critic_loss(weights):
        on_real, on_fake = critic.apply(weights, real), critic.apply(weights, fake)
        return cross_entropy(on_real, 1) + cross_entropy(on_fake, 0), None

    params, opt_states, (fake, state) = descend("generator", generator_loss, params, opt_states)
    params, opt_states, _ = descend("critic", critic_loss, params, opt_states)
    return params, opt_states, state


keys = jax.random.split(jax.random.key(0), 4)
params = {"generator": generator.init(keys[0]), "critic": critic.init(keys[1])}
opt_states = {name: optimizers[name].init(params[name]) for name in params}
state = generator.init_state()
blurs = np.linspace(1, -0.3, args.steps)
for key, blur in zip(jax.random.split(keys[2], args.steps), blurs, strict=True):
    params, opt_states, state = step(params, opt_states, state, key, max(blur, 0.0))

samples = generator.apply(params["generator"], jax.random.normal(keys[3], (8000, 8)), state=state)
distances = np.linalg.norm(np.asarray(samples)[:, None] - CENTRES, axis=-1)
counts = (distances < 3 * SPREAD).sum(axis=0)
print(f"{counts.sum() / 8000:.1%} of the samples lie within three deviations of a centre")
print(f"the eight centres have {counts.min()} to {counts.max()} of 8,000")
