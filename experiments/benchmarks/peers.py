"""Training with Adam as people write it by hand. Each returns its last epoch's mean loss."""

import copy
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.benchmarks.common import plain_loss

RATE = 1e-3
ADAM = optax.adam(RATE)


def _step(optimizer: Any, carry: Any, x: jax.Array, y: jax.Array) -> Any:
    params, opt_state = carry
    loss, grads = jax.value_and_grad(plain_loss)(params, x, y)
    updates, opt_state = optimizer.update(grads, opt_state)
    return (optax.apply_updates(params, updates), opt_state), loss


@jax.jit
def _indexed_step(carry: Any, x: jax.Array, y: jax.Array, index: Any) -> Any:
    return _step(ADAM, carry, *((x, y) if index is None else (x[index], y[index])))


def python_loop(params: Any, x: jax.Array, y: jax.Array, batch: int, epochs: int) -> float:
    """A jitted step in a Python loop. NumPy shuffles, and nothing waits for the device."""
    random, carry = np.random.default_rng(0), (params, ADAM.init(params))
    for _ in range(epochs):
        order = [None] if batch == len(x) else random.permutation(len(x)).reshape(-1, batch)
        losses = []
        for index in order:
            carry, loss = _indexed_step(carry, x, y, index)
            losses.append(loss)
    return float(np.mean(jax.device_get(losses)))


def _scan(optimizer: Any, params: Any, x: jax.Array, y: jax.Array, batch: int, epochs: int) -> Any:
    def epoch(carry: Any, key: jax.Array) -> Any:
        if batch == len(x):
            return _step(optimizer, carry, x, y)
        order = jax.random.permutation(key, len(x)).reshape(-1, batch)
        carry, losses = jax.lax.scan(lambda c, i: _step(optimizer, c, x[i], y[i]), carry, order)
        return carry, losses.mean()

    keys = jax.random.split(jax.random.key(0), epochs)
    return jax.lax.scan(epoch, (params, optimizer.init(params)), keys)[1][-1]


scan = jax.jit(functools.partial(_scan, ADAM), static_argnums=(3, 4))


@functools.partial(jax.jit, static_argnums=4)
def vmap_over_scan(stacked: Any, rates: jax.Array, x: jax.Array, y: jax.Array, epochs: int) -> Any:
    def run(params: Any, rate: jax.Array) -> jax.Array:
        return _scan(optax.adam(rate), params, x, y, len(x), epochs)

    return jax.vmap(run)(stacked, jnp.asarray(rates))


def pytorch(torch: Any, network: Any, x: Any, y: Any, batch: int, epochs: int) -> float:
    network = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), RATE, fused=True)
    for _ in range(epochs):
        full = batch == len(x)
        losses = []
        for index in (
            [slice(None)] if full else torch.randperm(len(x), device=x.device).split(batch)
        ):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(x[index]), y[index])
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def scikit_learn(sizes: list[int], x: Any, y: Any, batch: int, epochs: int) -> float:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier(
        sizes[1:-1], alpha=0, batch_size=batch, max_iter=epochs, n_iter_no_change=epochs
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return network.set_params(random_state=0).fit(np.asarray(x), np.asarray(y)).loss_
