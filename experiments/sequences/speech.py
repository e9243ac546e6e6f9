"""A recognizer reads symbols from noisy frames, trained by CTC (Graves et al., 2006).

Each symbol lasts 4 to 8 frames, and nothing tells the model where one begins.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

SYMBOLS, FEATURES = 6, 8  # Class 0 is the blank.


class Recognizer(jaxnn.Composite):
    def parts(self):
        return {
            "halve": jaxnn.Conv(FEATURES, 32, (3,), stride=2, padding=1),
            "forwards": jaxnn.LSTM(32, 32),
            "backwards": jaxnn.LSTM(32, 32, reverse=True),
            "head": jaxnn.Dense(64, 1 + SYMBOLS),
        }

    def call(self, run, x):
        h = jaxnn.relu(run("halve", x))
        both = run("forwards", h), run("backwards", h)
        return run("head", jaxnn.each_step(lambda *hs: jnp.concatenate(hs, -1), *both))


def ctc(logits, labels):
    return optax.ctc_loss(
        logits.filled(0), ~logits.real_steps, labels.filled(0), ~labels.real_steps
    )


def utterances(count, random):
    """Frames and labels, as lists. A silent frame or two follows each symbol."""
    sounds = np.vstack([np.zeros(FEATURES), random.normal(size=(SYMBOLS, FEATURES))])
    labels = [random.integers(1, 1 + SYMBOLS, size) for size in random.integers(1, 7, count)]
    frames = []
    for symbols in labels:
        heard = [[s] * random.integers(4, 9) + [0] * random.integers(1, 3) for s in symbols]
        clean = sounds[np.concatenate(heard)]
        frames.append(clean + 0.5 * random.normal(size=clean.shape))
    return frames, labels


def read(logits):
    """The likeliest class of each step, without repeats and blanks."""
    return [symbol for symbol, _ in itertools.groupby(logits.argmax(axis=-1).tolist()) if symbol]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()

    key, model = jax.random.key(0), Recognizer()
    frames, labels = utterances(3000, np.random.default_rng(0))
    train, (x, y) = jaxnn.split(key, jaxnn.pad(frames), jaxnn.pad(labels))
    options = {"loss": ctc, "optimizer": optax.adam(0.005), "epochs": args.epochs, "batch_size": 50}
    params = jaxnn.fit(model, model.init(key), *train, key=key, **options).params

    print(f"held-out loss {jaxnn.evaluate(model, params, x, y, loss=ctc)['loss']:.4f}")
    longer = jaxnn.Padded(np.pad(x.values, [(0, 0), (0, 41), (0, 0)]), x.lengths)
    print(f"with more padding {jaxnn.evaluate(model, params, longer, y, loss=ctc)['loss']:.4f}")
    # Padded steps hold zeros, whose argmax is the blank.
    texts = map(read, np.asarray(jaxnn.predict(model, params, x)))
    right = [text == y.values[i, : y.lengths[i]].tolist() for i, text in enumerate(texts)]
    print(f"held-out utterances that are read correctly: {np.mean(right):.3f}")
