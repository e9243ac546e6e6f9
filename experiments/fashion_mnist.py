"""784-256-128-100-10 on Fashion-MNIST.

    python experiments/fashion_mnist.py [FOLDER]

FOLDER holds the data set's four gzipped IDX files. The default is where Debian's package
dataset-fashion-mnist puts them.
"""

import argparse
import gzip
import math
from pathlib import Path

import jax
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()


def read(name: str, header_bytes: int) -> np.ndarray:
    path = options.folder / f"{name}-ubyte.gz"
    if not path.is_file():
        parser.error(f"{path} is missing. Install dataset-fashion-mnist, or name a folder.")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def part(prefix: str) -> tuple[np.ndarray, np.ndarray]:
    pixels = read(f"{prefix}-images-idx3", 16).reshape(-1, 784)
    return pixels / np.float32(127.5) - 1, read(f"{prefix}-labels-idx1", 8)


(x, y), test = part("train"), part("t10k")
model, batch = jaxnn.mlp([784, 256, 128, 100, 10]), 128
rate = optax.cosine_decay_schedule(1e-3, options.epochs * math.ceil(len(x) / batch))
init_key, fit_key = jax.random.split(jax.random.key(options.seed))
run = jaxnn.fit(
    model,
    model.init(init_key),
    x,
    y,
    key=fit_key,
    optimizer=optax.adamw(rate, weight_decay=0.05),
    epochs=options.epochs,
    batch_size=batch,
)
print(f"test accuracy: {jaxnn.evaluate(model, run.params, *test)['accuracy']:.4f}")
