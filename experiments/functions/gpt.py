"""Trains a small GPT with rotary positions to predict the next byte, with functions only.

    python experiments/functions/gpt.py [FILE]

Without a file, the text is the source of Python's argparse module.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxnn

WIDTH, HEADS, DEPTH, CONTEXT = 64, 4, 2, 64


def init(key: jax.Array) -> dict[str, Any]:
    keys = iter(jax.random.split(key, 1 + 4 * DEPTH))
    sizes = {"qkv": (1, 3), "output": (1, 1), "up": (1, 4), "down": (4, 1)}  # In units of WIDTH.

    def init_block() -> dict[str, Any]:
        norms = {name: jaxnn.init_rms_norm(WIDTH) for name in ("norm1", "norm2")}
        return norms | {
            name: jaxnn.init_dense(next(keys), m * WIDTH, n * WIDTH, weight_init="lecun_normal")
            for name, (m, n) in sizes.items()
        }

    return {
        "embedding": jaxnn.init_embedding(next(keys), 256, WIDTH),
        "blocks": [init_block() for _ in range(DEPTH)],
        "norm": jaxnn.init_rms_norm(WIDTH),
    }


def forward(params: Any, ids: jax.Array) -> jax.Array:
    x = jaxnn.embedding(params["embedding"], ids)
    for block in params["blocks"]:
        qkv = jaxnn.dense(block["qkv"], jaxnn.rms_norm(block["norm1"], x))
        q, k, v = jax.numpy.split(qkv.reshape(*ids.shape, 3 * HEADS, -1), 3, axis=2)
        heads = jaxnn.dot_product_attention(jaxnn.rotary(q), jaxnn.rotary(k), v, causal=True)
        x += jaxnn.dense(block["output"], heads.reshape(x.shape))
        hidden = jaxnn.gelu(jaxnn.dense(block["up"], jaxnn.rms_norm(block["norm2"], x)))
        x += jaxnn.dense(block["down"], hidden)
    return jaxnn.rms_norm(params["norm"], x) @ params["embedding"]["weight"].T


def loss(params: Any, ids: jax.Array) -> jax.Array:
    return jaxnn.softmax_cross_entropy(forward(params, ids[:, :-1]), ids[:, 1:]).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path(argparse.__file__))
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()
    text = np.frombuffer(options.file.read_bytes(), np.uint8)
    train, test = (
        np.lib.stride_tricks.sliding_window_view(part, CONTEXT + 1)
        for part in np.split(text, [len(text) * 9 // 10])
    )
    optimizer, params = optax.adam(3e-3), init(jax.random.key(0))
    state, random = optimizer.init(params), np.random.default_rng(0)

    @jax.jit
    def step(params: Any, state: Any, ids: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, ids), state)
        return optax.apply_updates(params, updates), state

    print(f"held-out loss at the start: {jax.jit(loss)(params, test[::CONTEXT]):.3f}")
    for _ in range(options.steps):
        params, state = step(params, state, train[random.integers(len(train), size=32)])
    print(f"held-out loss at the end: {jax.jit(loss)(params, test[::CONTEXT]):.3f}")
