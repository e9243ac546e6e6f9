"""A language model with experts, trained with the balance loss and without."""

import argparse
import pathlib
import pydoc_data.topics

import jax
import numpy as np
import optax

import jaxnn
from jaxnn import Residual, Sequential

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

text = np.frombuffer(pathlib.Path(pydoc_data.topics.__file__).read_bytes(), np.uint8)
windows, key = text[: len(text) // 33 * 33].reshape(-1, 33), jax.random.key(0)

for balance in (0.02, 0.0):
    norm, attention = jaxnn.RMSNorm(48), jaxnn.Attention(48, 4, causal=True, rotary=10_000)
    experts = jaxnn.Experts(jaxnn.mlp([48, 64, 48], activation="gelu"), 48, 16, balance=balance)
    block = Sequential([Residual(Sequential([norm, part])) for part in (attention, experts)])
    model = Sequential(
        [jaxnn.Embedding(256, 48), jaxnn.Repeat(block, 2), norm, jaxnn.Dense(48, 256)]
    )
    options = {"optimizer": optax.adam(1e-2), "steps": args.steps, "batch_size": 32}
    run = jaxnn.fit(model, model.init(key), windows[:, :-1], windows[:, 1:], key=key, **options)
    loads = run.history["expert_share"][-1]
    sample = jaxnn.generate(model, run.params, [list(b"The ")], steps=28, key=key, top_k=3)
    print(
        f"balance {balance}: loss {run.history['loss'][-1]:.3f}, smallest load {loads.min():.4f}, "
        f"{(loads < 0.1 / 16).sum()} of {loads.size} experts under a tenth of an even load, "
        f"{bytes(sample.values[0].tolist())!r}"
    )
