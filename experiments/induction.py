"""Finds the induction head (Olsson et al., 2022) of a two-block transformer, and patches it out."""

import jax
import numpy as np
import optax

import jaxnn
from jaxnn import parts

random, key, LENGTH = np.random.default_rng(0), jax.random.key(0), 32


def repeated(rows):
    """Distinct random tokens that repeat with a random period, so position alone is no guide."""
    periods = random.integers(3, 21, (rows, 1))
    tokens = random.permuted(np.tile(np.arange(32), (rows, 1)), axis=1)
    text = np.take_along_axis(tokens, np.arange(LENGTH + 1) % periods, axis=1)
    return text[:, :-1], text[:, 1:], periods


model, (x, y, periods) = jaxnn.transformer(32, 48, 2, 2, tie_embeddings=False), repeated(80_000)
options = {"key": key, "optimizer": optax.adam(0.002), "epochs": 1, "batch_size": 32}
params = jaxnn.fit(
    model, model.init(key), x, y, weights=np.arange(LENGTH) >= periods, **options
).params

x, y, periods = repeated(500)
steps, is_repeat = np.arange(LENGTH), np.arange(LENGTH) >= periods
# An induction head looks at the tokens that followed the earlier copies of the current one.
follows_copy = (np.roll(x, 1, axis=1)[:, None] == x[:, :, None]) & (steps > 0)
(weights,) = parts.capture(model, params, x, "weights")[1].values()
scores = np.einsum("lbhqk,bqk,bq->lh", weights, follows_copy, is_repeat) / is_repeat.sum()


def loss(patch):
    logits, _ = parts.capture(model, params, x, [], patch=patch)
    return jaxnn.softmax_cross_entropy(logits, y)[is_repeat].mean()


print(f"loss on repeats: {loss({}):.3f}")
for (block, head), score in np.ndenumerate(scores):

    def silence(weights, index, block=block, head=head):
        return weights.at[:, head].set(0) if index == block else weights

    without = loss({"weights": silence})
    print(f"block {block}, head {head}: induction score {score:.2f}, loss without it {without:.3f}")
