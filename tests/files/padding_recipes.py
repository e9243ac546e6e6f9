"""The code that wrote the `*padding*_v2` fixtures, under the last release with format 2.

That release put half of the padding of "same" in front, whatever the stride.
"""

import jax
import numpy as np
import optax

import jaxnn

KEY = jax.random.key(0)
IMAGES = np.float32(np.arange(8 * 56) * 5 % 13 / 6 - 1).reshape(8, 8, 7, 1)


class Doubled(jaxnn.Conv):
    """A user's subclass of a built-in layer."""

    def forward(self, params, state, x, context):
        return 2 * super().forward(params, state, x, context)[0], state


class Holder(jaxnn.Composite):
    """A user's container, whose layer is a field and so is stored in the file."""

    layer: jaxnn.Layer

    def parts(self):
        return {"inner": self.layer}

    def call(self, run, x):
        return run("inner", x)


class Stem(jaxnn.Composite):
    """A user's container that builds its layer in code, which the file does not hold."""

    def parts(self):
        return {"patches": jaxnn.Conv(1, 1, (4, 4), stride=4)}

    def call(self, run, x):
        return run("patches", x)


def flattened(layers):
    """Returns a model that applies each layer to the same inputs, and joins the outputs."""
    return jaxnn.Parallel([jaxnn.Sequential([layer, jaxnn.Flatten()]) for layer in layers])


UNCHANGED = [
    jaxnn.Conv(1, 1, (3, 4), stride=2),
    jaxnn.Conv(1, 1, (4, 3), stride=(4, 1), padding="causal"),
    jaxnn.ConvTranspose(1, 1, (2, 3), stride=2),
    jaxnn.MaxPool(2, padding="same"),
]
CHANGED = [
    jaxnn.Conv(1, 1, (4, 3), stride=(4, 1)),
    jaxnn.Conv(1, 1, (2, 2), stride=3, dilation=2),
    jaxnn.Conv(1, 1, (3, 3), stride=3, padding="causal"),
    jaxnn.ConvTranspose(1, 1, (4, 5), stride=(4, 2)),
    jaxnn.ConvTranspose(1, 1, (3, 1), stride=(4, 2)),
    jaxnn.AvgPool((3, 2), padding="same"),
    jaxnn.MaxPool(3, stride=(3, 1), padding="same"),
    jaxnn.Frozen(Holder(jaxnn.WeightNorm(jaxnn.Conv(1, 1, (3, 3), stride=3)))),
    Doubled(1, 1, (3, 3), stride=3),
]
ANY_RANK = [
    jaxnn.MaxPool(4, padding="same"),
    jaxnn.AvgPool(3, padding="causal"),
]
# By the fixture's name, a model and its inputs. Each file's metadata holds the outputs.
MODELS = {
    "padding": (flattened(CHANGED), [IMAGES[:1]]),
    "padding_any_rank": (flattened(ANY_RANK), [IMAGES[:1], IMAGES[:1, :, 0]]),
    "padding_unchanged": (flattened(UNCHANGED), [IMAGES[:1]]),
    "padding_in_parts": (Stem(), [IMAGES[:1]]),
}


def classifier(conv_padding="same", pool_padding="same"):
    pool = jaxnn.AvgPool(3, padding=pool_padding)
    conv = Doubled(1, 2, (3, 3), stride=3, padding=conv_padding)
    return jaxnn.Sequential([conv, pool, jaxnn.Flatten()])


def train(model, epochs, **options):
    """`padding_run_v2` is `classifier()` after 2 epochs, and `padding_end_v2` after 4."""
    options |= {"key": KEY, "epochs": epochs, "batch_size": 4, "optimizer": optax.sgd(0.5)}
    return jaxnn.fit(model, model.init(KEY), IMAGES, np.arange(8) % 2, **options)
