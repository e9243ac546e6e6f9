"""Trains a recurrent agent by policy gradients, with `lstm_cell` inside a scan of one's own.

    python experiments/functions/agent.py

The agent sees a cue, left or right, at the first time step only. It then walks along a line, and is
rewarded at the end for how far it got towards the cue's side. So it must remember the cue.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxnn

FEATURES, STEPS, EPISODES = 32, 20, 128


def init(key: jax.Array) -> dict[str, Any]:
    keys = jax.random.split(key)
    head = jaxnn.init_dense(keys[1], FEATURES, 2, weight_init="small_normal")
    return {"memory": jaxnn.init_lstm(keys[0], 2, FEATURES), "head": head}


def policy(params: Any, carry: Any, observations: jax.Array) -> tuple[Any, jax.Array]:
    """Returns the next carry, and the log-probabilities of a step to the left and to the right."""
    carry, hidden = jaxnn.lstm_cell(params["memory"], carry, observations)
    return carry, jaxnn.log_softmax(jaxnn.dense(params["head"], hidden))


def play(
    params: Any, key: jax.Array, policy: Callable[..., Any] = policy
) -> tuple[jax.Array, jax.Array]:
    """Returns each episode's reward, from -1 to 1, and the log-probability of its actions."""
    keys = jax.random.split(key, STEPS + 1)
    cues = jax.random.rademacher(keys[0], (EPISODES,), float)

    def act(state: Any, inputs: Any) -> tuple[Any, jax.Array]:
        (carry, positions), (time, key) = state, inputs
        observations = jnp.stack([cues * (time == 0), jnp.full(EPISODES, time / STEPS)], axis=1)
        carry, log_probs = policy(params, carry, observations)
        actions = jax.random.categorical(key, log_probs)
        return (carry, positions + 2 * actions - 1), log_probs[jnp.arange(EPISODES), actions]

    zeros = jnp.zeros((EPISODES, FEATURES))
    start = {"hidden": zeros, "cell": zeros}, jnp.zeros(EPISODES, int)
    (_, positions), log_probs = jax.lax.scan(act, start, (jnp.arange(STEPS), keys[1:]))
    return cues * positions / STEPS, log_probs.sum(axis=0)


def loss(params: Any, key: jax.Array, policy: Callable[..., Any] = policy) -> jax.Array:
    rewards, log_probs = play(params, key, policy)
    return -((rewards - rewards.mean()) * log_probs).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    init_key, test_key, *keys = jax.random.split(jax.random.key(0), parser.parse_args().steps + 2)
    optimizer, params = optax.adam(0.01), init(init_key)
    state = optimizer.init(params)

    @jax.jit
    def step(params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, key), state)
        return optax.apply_updates(params, updates), state

    print(f"mean reward at the start: {jax.jit(play)(params, test_key)[0].mean():.3f}")
    for key in keys:
        params, state = step(params, state, key)
    print(f"mean reward at the end: {jax.jit(play)(params, test_key)[0].mean():.3f}")
