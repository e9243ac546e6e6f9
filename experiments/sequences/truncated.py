"""An LSTM trained on one long text in pieces of 8 bytes, with its carry and restarted without."""

import argparse
import functools
import pathlib
import pydoc_data.topics

import jax
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=pathlib.Path, default=pydoc_data.topics.__file__)
args = parser.parse_args()

text = np.frombuffer(args.file.read_bytes(), np.uint8)
text = text[: len(text) // 64 * 64].reshape(64, -1)  # 64 readers, each at its own place.
train, test = np.split(text, [text.shape[1] * 9 // 10], axis=1)
model = jaxnn.Sequential([jaxnn.Embedding(256, 32), jaxnn.LSTM(32, 128), jaxnn.Dense(128, 256)])
optimizer = optax.adam(0.005)


def pieces(text):
    return (text[:, start : start + 9] for start in range(0, text.shape[1] - 9, 8))


@jax.jit
def loss_and_carry(params, carry, piece):
    logits, carry = jaxnn.advance(model, params, piece[:, :-1], carry)
    return jaxnn.softmax_cross_entropy(logits, piece[:, 1:]).mean(), carry


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(params, opt_state, carry, piece):
    grads, carry = jax.grad(loss_and_carry, has_aux=True)(params, carry, piece)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, carry


for carries in (True, False):
    params = model.init(jax.random.key(0))
    opt_state, carry, losses = optimizer.init(params), None, []
    for piece in [*pieces(train)] * 2:
        params, opt_state, carry = step(params, opt_state, carry if carries else None, piece)
    for piece in pieces(test):
        loss, carry = loss_and_carry(params, carry if carries else None, piece)
        losses.append(loss)
    print(f"{'carried' if carries else 'restarted'}: held-out loss {np.mean(losses):.3f}")
