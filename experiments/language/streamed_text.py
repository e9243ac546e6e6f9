"""A language model streamed from a text file, with gradient norms and a sample after each epoch.

python experiments/language/streamed_text.py [FILE] [--steps N]
"""

import argparse
import pydoc_data.topics

import jax
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", default=pydoc_data.topics.__file__)
parser.add_argument("--steps", type=int, default=200, help="in each of four epochs")
args = parser.parse_args()

model, key = jaxnn.transformer(256, 64, 2, 4), jax.random.key(0)


def batches(epoch):
    """Windows of 65 bytes from random places, so that the file is never held whole."""
    random = np.random.default_rng(epoch)
    with open(args.file, "rb") as file:
        size = file.seek(0, 2)
        while True:
            windows = []
            for start in random.integers(size - 65, size=32):
                file.seek(start)
                windows.append(np.frombuffer(file.read(65), np.uint8))
            yield np.array(windows)[:, :-1], np.array(windows)[:, 1:]


def track(train_state, grads, updates):
    return {"gradient_norm": optax.tree.norm(grads)}


def on_epoch(result):
    text = jaxnn.generate(model, result.params, [list(b"The ")], steps=50, key=key, top_k=5)
    loss, norm = (result.history[name][-1] for name in ("loss", "gradient_norm"))
    print(f"loss {loss:.2f}, gradient norm {norm:.2f}: {bytes(text.values[0].tolist())!r}")


options = {"optimizer": optax.adamw(3e-3), "track": track, "on_epoch": on_epoch}
jaxnn.fit_batches(
    model, model.init(key), batches, key=key, epochs=4, steps_per_epoch=args.steps, **options
)
