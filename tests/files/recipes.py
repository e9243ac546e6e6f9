"""The models, data and training calls that produced the files in tests/fixtures.

Each uses only the features of the release that wrote its fixture. The class and field names here
are stored in those files, so they must not change.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

KEY = jax.random.key(0)
X, Y = (np.arange(40) * 7 % 11 / 4 - 1).reshape(20, 2), np.arange(20) % 3
WEIGHTS = 4.0 * (np.arange(20) % 5 > 0)
ADAM = optax.adam(0.01)
MODEL = jaxnn.Sequential(
    [
        jaxnn.Flatten(),
        jaxnn.Dense(2, 4, use_bias=False, weight_init="glorot_uniform"),
        jaxnn.BatchNorm(4),
        jaxnn.Residual(jaxnn.Activation("leaky_relu", options={"negative_slope": 0.2})),
        jaxnn.LayerNorm(4),
        jaxnn.Dropout(0.25),
        jaxnn.Dense(4, 3),
    ]
)


class Parallel(jaxnn.Layer):
    """A custom layer that has the same name as a built-in layer of a later release."""

    layers: tuple[jaxnn.Layer, ...]
    gain: float = 2.0

    def init(self, key):
        return [layer.init(jax.random.fold_in(key, i)) for i, layer in enumerate(self.layers)]

    def forward(self, params, state, x, context):
        pairs = zip(self.layers, params, strict=True)
        return self.gain * sum(layer.forward(p, {}, x, context)[0] for layer, p in pairs), state


CUSTOM_MODEL = jaxnn.Sequential(
    [Parallel((jaxnn.Dense(2, 3),) * 2, 0.5), jaxnn.Dropout(0.25), jaxnn.Activation("softmax")]
)


def fixed_params(model):
    """Returns deterministic params that do not depend on any initializer."""
    return jax.tree.map(
        lambda a: np.float32(np.arange(a.size) % 5 / 4 - 0.375).reshape(a.shape),
        jax.eval_shape(model.init, KEY),
    )


def custom_loss(probs, labels):
    return -jnp.log(jnp.take_along_axis(probs, labels[:, None], axis=1)[:, 0])


def train(kind, epochs, **options):
    """Trains `MODEL` with `jaxnn.fit` or `jaxnn.sweep`, whichever `kind` names."""
    options |= {"batch_size": 8, "validation": (X, Y), "patience": 9, "params": fixed_params(MODEL)}
    options |= {"optimizer": ADAM} if kind == "fit" else {"repeats": 2}
    return getattr(jaxnn, kind)(MODEL, x=X, y=Y, key=KEY, epochs=epochs, **options)


def train_custom(kind, epochs, **options):
    """Runs `fit` or `sweep` with a custom layer, a custom loss, weights and a penalty."""
    options |= {"batch_size": 8, "weights": WEIGHTS, "loss": custom_loss}
    options |= {"penalty": jaxnn.l2_penalty(0.01), "validation": (X, Y), "metrics": ["macro_f1"]}
    if kind == "fit":
        options |= {"optimizer": ADAM, "params": fixed_params(CUSTOM_MODEL)}
    else:
        options |= {"repeats": 2, "grid": {"learning_rate": [0.01, 0.1]}}
    return getattr(jaxnn, kind)(CUSTOM_MODEL, x=X, y=Y, key=KEY, epochs=epochs, **options)


def table():
    """Returns the CSV text of a made-up table with a text column and missing cells."""
    rows = (f"{i % 3 + i / 100 if i % 7 else ''},{'ab'[i % 2]},{'xyz'[i % 3]}" for i in range(60))
    return "\n".join(["size,kind,label", *rows, ""])


# For the fixtures of format 2 and later.


def format_2_layers_model():
    """Returns a model with every layer that format 2 added, except the layers for tables."""
    mix = jaxnn.Attention(4, 2, kv_heads=1, causal=True, window=2, rotary=100)
    layers = [
        jaxnn.transformer(4, 4, 1, 2),
        jaxnn.PositionEmbedding(8, 4),
        jaxnn.Parallel([jaxnn.LSTM(4, 2), jaxnn.GRU(4, 2, reverse=True)]),
        jaxnn.Remat(mix),
        jaxnn.Frozen(jaxnn.Conv(4, 4, (2,), padding="causal", groups=2)),
        jaxnn.ConvTranspose(4, 4, (2,), stride=2),
        jaxnn.GroupNorm(4, 2),
        jaxnn.MaxPool((2,)),
        jaxnn.AvgPool((2,), stride=1),
        jaxnn.LowPrecision(jaxnn.GlobalPool("last")),
        jaxnn.Ensemble(jaxnn.Dense(4, 4), 2),
        jaxnn.Reshape((2, 2)),
    ]
    return jaxnn.Sequential(layers)


def train_with_ema(kind, epochs, **options):
    """Runs a sweep with folds, or `fit_batches` with weights. Both average the params."""
    model = jaxnn.mlp([2, 4, 3], dropout=0.25)
    options |= {"key": KEY, "epochs": epochs, "ema": 0.9, "params": fixed_params(model)}
    if kind == "folds":
        return jaxnn.sweep(model, X, Y, folds=2, batch_size=8, **options)
    batches = [(X[i::2], Y[i::2], WEIGHTS[i::2]) for i in range(2)]
    return jaxnn.fit_batches(model, batches=batches, optimizer=ADAM, **options)


# For the fixtures of the last release before `Traits` existed.

IMAGES = np.float32(np.arange(20 * 16) * 5 % 13 / 6 - 1).reshape(20, 4, 4, 1)
IDS = jaxnn.pad([(np.arange(2 + i % 4) * 3 + i) % 5 for i in range(20)])
CNN = jaxnn.Sequential(
    [
        jaxnn.Conv(1, 4, (3, 3)),
        jaxnn.BatchNorm(4),
        jaxnn.Activation("relu"),
        jaxnn.MaxPool((2, 2)),
        jaxnn.Flatten(),
        jaxnn.Dense(16, 3),
    ]
)


class Reader(jaxnn.Composite):
    """A custom `Composite` that has a param besides those of its sublayers."""

    width: int

    def parts(self):
        return {
            "embed": jaxnn.Embedding(5, self.width),
            "mix": jaxnn.Attention(self.width, 2),
            "drop": jaxnn.Dropout(0.25),
            "pool": jaxnn.GlobalPool("mean"),
            "head": jaxnn.Dense(self.width, 3),
        }

    def init(self, key):
        return super().init(key) | {"gain": jnp.full((), 0.5)}

    def call(self, run, x):
        h = run("embed", x)
        h = h + run.params["gain"] * run("drop", run("mix", h))
        return run("head", run("pool", jaxnn.tanh(h)))


_LANGUAGE = jaxnn.transformer(5, 4, 2, 2, dropout=0.25)
_DECODER = jaxnn.ConvTranspose(1, 2, (2, 2), stride=2)
_LARGER = IMAGES.repeat(2, 1).repeat(2, 2).repeat(2, 3)
LAYER_RUNS = {
    "transformer": (_LANGUAGE, IDS, (IDS.values + 1) % 5, {}),
    "low_precision": (jaxnn.LowPrecision(_LANGUAGE), IDS, (IDS.values + 1) % 5, {}),
    "conv_transpose": (_DECODER, IMAGES, _LARGER, {"loss": jaxnn.squared_error}),
    "ema": (CNN, IMAGES, Y, {"ema": 0.9}),
    "composite": (Reader(4), IDS, Y, {}),
}
SGD = optax.sgd(0.05, momentum=0.5)


def train_layers(kind, epochs, **options):
    model, x, y, extra_options = LAYER_RUNS[kind]
    options |= extra_options | {"key": KEY, "epochs": epochs, "batch_size": 8, "optimizer": SGD}
    return jaxnn.fit(model, model.init(KEY), x, y, **options)


# For the fixtures of the last release that chose its plans by running the user's code on samples.
def lora_model():
    """Returns a language model with LoRA, and params whose LoRA updates are not zero."""
    base = jaxnn.transformer(5, 4, 2, 2)
    model, _ = jaxnn.parts.add_lora(base, base.init(KEY), ["query", "value"], key=KEY, rank=2)
    return model, fixed_params(model)


def train_with_hooks(epochs, **options):
    """Runs `fit_batches` on padded batches, with the hooks `track` and `after_step`."""
    layers = [jaxnn.Embedding(5, 4), jaxnn.GRU(4, 4), jaxnn.GlobalPool("last"), jaxnn.Dense(4, 3)]
    model = jaxnn.Sequential(layers)
    batches = [(IDS[i::4], Y[i::4], WEIGHTS[i::4] + i) for i in range(4)]
    options |= {
        "track": lambda now, grads, updates: {"gradient_norm": optax.tree.norm(grads)},
        "after_step": lambda params, step: jax.tree.map(lambda a: a.clip(-0.4, 0.4), params),
        "steps_per_epoch": 3,
        "validation": (IDS, Y),
        "ema": 0.5,
    }
    params = fixed_params(model)
    return jaxnn.fit_batches(
        model, params, batches, key=KEY, epochs=epochs, optimizer=SGD, **options
    )


def prices():
    """Returns the CSV text of a made-up table whose label is an amount."""
    rows = (f"{i % 17},{'abc'[i % 3]},{i % 17 * 1.5 + i % 3 + i * 7 % 5 / 4}" for i in range(120))
    return "\n".join(["size,kind,price", *rows]) + "\n"


# For the fixtures of the last release that wrote format 2.


def strided_model():
    """Returns a model with layer options whose defaults were later corrected."""
    layers = [
        jaxnn.Conv(1, 4, (4, 4), stride=4),
        jaxnn.Resize(2 / 3),
        jaxnn.Reshape((4, 4)),
        jaxnn.Experts(jaxnn.Dense(4, 4), 4, 3, top_k=1),
    ]
    return jaxnn.Sequential(layers)


STRIDED_INPUTS = np.float32(np.arange(2 * 144) * 5 % 13 / 6 - 1).reshape(2, 12, 12, 1)


def train_by_steps(steps, **options):
    """Runs `fit` for `steps` training steps, three per epoch, validating every second report."""
    options |= {"batch_size": 8, "validation": (X, Y), "patience": 9, "ema": 0.5}
    options |= {"report_every": 2, "validate_every": 4, "optimizer": ADAM}
    return jaxnn.fit(
        MODEL, options.pop("start", fixed_params(MODEL)), X, Y, key=KEY, steps=steps, **options
    )


class StatefulLoader:
    """A loader of four weighted batches that differ on each pass. It can save its position."""

    def __init__(self):
        self.epoch, self.batch, self.num_yielded = 0, 0, 0

    def __iter__(self):
        while self.batch < 4:
            rows = np.roll(np.arange(20), 3 * self.epoch)[self.batch :: 4]
            self.batch, self.num_yielded = self.batch + 1, self.num_yielded + 1
            yield X[rows], Y[rows], 1e30 * (1 + WEIGHTS[rows])
        self.epoch, self.batch = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "batch": self.batch}

    def load_state_dict(self, state):
        self.epoch, self.batch = state["epoch"], state["batch"]


def train_on_loader(loader, steps, start=None, **options):
    options |= {"key": KEY, "optimizer": ADAM, "steps": steps, "report_every": 2}
    return jaxnn.fit_batches(MODEL, start or fixed_params(MODEL), loader, **options)


def sweep_models(epochs, **options):
    """Sweeps two models, two learning rates and two folds, with the rbg keys that TPUs use."""
    models = jaxnn.ModelGrid(
        lambda width: jaxnn.mlp([2, width, 3], dropout=0.25), {"width": [2, 4]}
    )
    options |= {"grid": {"learning_rate": [0.01, 0.1]}, "folds": 2, "batch_size": 4, "patience": 9}
    return jaxnn.sweep(models, X, Y, key=jax.random.key(0, impl="rbg"), epochs=epochs, **options)
