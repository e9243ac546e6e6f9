"""Small models and data for testing `jaxnn.parts`, which nest built-in and custom layers."""

import numpy as np

import jaxnn


class Block(jaxnn.Composite):
    """A transformer block, written as a custom layer."""

    width: int

    def parts(self):
        return {
            "norm": jaxnn.RMSNorm(self.width),
            "attention": jaxnn.Attention(self.width, 2, causal=True, rotary=50),
            "up": jaxnn.Dense(self.width, 6),
            "down": jaxnn.Dense(6, self.width),
        }

    def call(self, run, x):
        x = x + run("attention", run("norm", x))
        return x + run("down", jaxnn.tanh(run("up", x)))


LANGUAGE_MODEL = jaxnn.Sequential(
    {
        "embed": jaxnn.Embedding(7, 4),
        "blocks": jaxnn.Repeat(jaxnn.Remat(Block(4)), 2),
        "head": jaxnn.Dense(4, 7),
    }
)
IDS = np.random.default_rng(0).integers(7, size=(8, 5))
CLASSIFIER = jaxnn.Sequential(
    {
        "body": jaxnn.Sequential([jaxnn.Dense(3, 4), jaxnn.BatchNorm(4), jaxnn.Dropout(0.5)]),
        "head": jaxnn.Sequential([jaxnn.BatchNorm(4), jaxnn.Dense(4, 2)]),
    }
)
X = np.random.default_rng(0).normal(2, 1, (8, 3)).astype("f4")
Y = np.arange(8) % 2
