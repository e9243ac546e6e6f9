"""Trains the reference 2-4-4-3 network on a CSV file, with functions only.

    python experiments/functions/reference.py [FILE]

The label is the file's last column. Without a file, the data is a spiral.
"""

import argparse
import itertools
from typing import Any

import jax
import optax

import jaxnn


def init(key: jax.Array, sizes: list[int]) -> list[dict[str, jax.Array]]:
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        jaxnn.init_dense(key, *pair, weight_init="small_uniform")
        for key, pair in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def forward(params: Any, x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jaxnn.relu(jaxnn.dense(layer, x))
    return jaxnn.dense(params[-1], x)


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jaxnn.softmax_cross_entropy(forward(params, x), y).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    key = jax.random.key(0)
    if options.file:
        table = jaxnn.read_table(options.file)
        x, y = table.x, table.y
    else:
        x, y = jaxnn.datasets.spiral(key)

    # Adam's steps do not shrink with the gradient, so it gets away from these tiny weights.
    optimizer = optax.adam(0.003)
    params = init(key, [x.shape[1], 4, 4, int(y.max()) + 1])
    state = optimizer.init(params)

    @jax.jit
    def step(params: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state)
        return optax.apply_updates(params, updates), state

    print(f"loss at the start: {loss(params, x, y):.4f}")
    for _ in range(options.steps):
        params, state = step(params, state)
    print(f"loss at the end: {loss(params, x, y):.4f}")
    print(f"accuracy: {jaxnn.accuracy(forward(params, x), y):.4f}")
