"""Finds the induction head (Olsson et al., 2022) of a two-block transformer, and patches it out."""

import argparse

import jax
import numpy as np
import optax

import jaxnn
from jaxnn import parts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()

random, key = np.random.default_rng(0), jax.random.key(0)


def repeated(rows):
    """12 random tokens, and then four runs of 4 that repeat them from random places."""
    tokens = random.permuted(np.tile(np.arange(24), (rows, 1)), axis=1)[:, :12]
    places = (random.integers(9, size=(rows, 4, 1)) + np.arange(4)).reshape(rows, 16)
    text = np.hstack([tokens, np.take_along_axis(tokens, places, axis=1)])
    return text[:, :-1], text[:, 1:]


steps = np.arange(27)
is_repeat = (steps >= 12) & (steps % 4 < 3)  # Where the next token follows from the text so far.
model, (x, y) = jaxnn.transformer(24, 48, 2, 2, tie_embeddings=False), repeated(32 * args.steps)
options = {"key": key, "optimizer": optax.adam(0.003), "epochs": 1, "batch_size": 32}
weights = np.broadcast_to(is_repeat, y.shape)
params = jaxnn.fit(model, model.init(key), x, y, weights=weights, **options).params

x, y = repeated(500)
(weights,) = parts.capture(model, params, x, "weights")[1].values()


def score(offset):
    """Each head's weight on the steps that come `offset` after a copy of the current token."""
    follows_copy = np.roll(x, offset, axis=1)[:, None] == x[:, :, None]
    return np.einsum("lbhqk,bqk->lhbq", weights, follows_copy)[..., is_repeat].mean(axis=(2, 3))


# The textbook head looks 1 step after the copy. If the first block brings the tokens that it needs
# to a later step, it can look there just as well.
scores = np.array([score(offset) for offset in range(1, 7)])


def loss(patch):
    logits, _ = parts.capture(model, params, x, [], patch=patch)
    return jaxnn.softmax_cross_entropy(logits, y)[:, is_repeat].mean()


def without(chosen):
    """A patch that silences the heads that are true in an array of shape (blocks, heads)."""
    return {"weights": lambda weights, index: weights * ~chosen[index][None, :, None, None]}


found = scores.max(axis=0) > 0.5
for block, head in np.ndindex(found.shape):
    own = scores[:, block, head]
    print(f"block {block}, head {head}: score {own.max():.2f} at offset {own.argmax() + 1}")
print(f"loss on repeats {loss({}):.3f}, and {loss(without(found)):.3f} without the induction heads")
