"""Trains a convolutional network on Fashion-MNIST, with functions only.

    python experiments/functions/cnn.py [FOLDER]

FOLDER holds the data set's four IDX files. The default is where Debian's package
dataset-fashion-mnist puts them.
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax

import jaxnn


def init(key: jax.Array) -> dict[str, Any]:
    keys = jax.random.split(key, 4)
    return {
        "convs": [
            jaxnn.init_conv(keys[0], 1, 16, (3, 3)),
            jaxnn.init_conv(keys[1], 16, 32, (3, 3)),
        ],
        "hidden": jaxnn.init_dense(keys[2], 7 * 7 * 32, 128),
        "head": jaxnn.init_dense(keys[3], 128, 10),
    }


def forward(params: Any, x: jax.Array) -> jax.Array:
    for layer in params["convs"]:
        x = jaxnn.max_pool(jaxnn.relu(jaxnn.conv(layer, x)), 2)
    x = jaxnn.relu(jaxnn.dense(params["hidden"], x.reshape(len(x), -1)))
    return jaxnn.dense(params["head"], x)


def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jaxnn.softmax_cross_entropy(forward(params, x), y).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    (x, y), (x_test, y_test) = jaxnn.datasets.mnist(options.folder)
    init_key, *epoch_keys = jax.random.split(jax.random.key(0), options.epochs + 1)
    optimizer, params = optax.adam(1e-3), init(init_key)
    state = optimizer.init(params)

    @jax.jit
    def step(params: Any, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state)
        return optax.apply_updates(params, updates), state

    for epoch, key in enumerate(epoch_keys, start=1):
        for batch in jaxnn.batches(x, y, batch_size=128, key=key, drop_last=True):
            params, state = step(params, state, *batch)
        test_batches = jaxnn.batches(x_test, y_test, batch_size=500)
        logits = np.concatenate([jax.jit(forward)(params, images) for images, _ in test_batches])
        print(f"epoch {epoch}, test accuracy: {jaxnn.accuracy(logits, y_test):.4f}")
