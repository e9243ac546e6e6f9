"""ALiBi (Press et al., 2022) and rotary positions, trained on 32 bytes and scored on 128."""

import argparse
import pathlib
import pydoc_data.topics

import jax
import numpy as np
import optax

import jaxnn
from jaxnn import parts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=pathlib.Path, default=pydoc_data.topics.__file__)
args = parser.parse_args()

key = jax.random.key(0)
text = np.frombuffer(args.file.read_bytes(), np.uint8)
train, test = np.split(text, [len(text) * 9 // 10])


class Alibi(jaxnn.Attention):
    def adjust_scores(self, params, scores, queries, keys):
        slopes = 2.0 ** (-8 * np.arange(1, self.heads + 1) / self.heads)
        distance = queries[:, None, :, None] - keys[:, None, None, :]
        return scores - slopes[None, :, None, None] * distance


def windows(text, length):
    rows = text[: len(text) // (length + 1) * (length + 1)].reshape(-1, length + 1)
    return rows[:, :-1], rows[:, 1:]


rotary = jaxnn.transformer(256, 48, 2, 4)
start = rotary.init(key)
alibi, _, _ = parts.replace(
    rotary, start, jaxnn.Attention, lambda _: Alibi(48, 4, causal=True, use_bias=False)
)
for name, model in {"rotary": rotary, "ALiBi": alibi}.items():
    options = {"key": key, "optimizer": optax.adam(0.005), "epochs": 1, "batch_size": 32}
    params = jaxnn.fit(model, start, *windows(train, 32), **options).params
    short, long = (jaxnn.evaluate(model, params, *windows(test, n))["loss"] for n in (32, 128))
    print(f"{name}: held-out loss {short:.3f} at 32 steps, and {long:.3f} at 128")
