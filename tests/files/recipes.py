"""The programs that wrote the files in tests/fixtures. They use only what their release had."""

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
    """A user's layer, whose name a later release gave to one of its own."""

    layers: tuple[jaxnn.Layer, ...]
    gain: float = 2.0

    def init(self, key):
        return [layer.init(jax.random.fold_in(key, i)) for i, layer in enumerate(self.layers)]

    def forward(self, params, state, x, context):
        pairs = zip(self.layers, params, strict=True)
        return self.gain * sum(layer.forward(p, {}, x, context)[0] for layer, p in pairs), state


OWN = jaxnn.Sequential(
    [Parallel((jaxnn.Dense(2, 3),) * 2, 0.5), jaxnn.Dropout(0.25), jaxnn.Activation("softmax")]
)


def fixed_params(model):
    return jax.tree.map(
        lambda a: np.float32(np.arange(a.size) % 5 / 4 - 0.375).reshape(a.shape),
        jax.eval_shape(model.init, KEY),
    )


def own_loss(probs, labels):
    return -jnp.log(jnp.take_along_axis(probs, labels[:, None], axis=1)[:, 0])


def train(kind, epochs, **options):
    options |= {"batch_size": 8, "validation": (X, Y), "patience": 9, "params": fixed_params(MODEL)}
    options |= {"optimizer": ADAM} if kind == "fit" else {"repeats": 2}
    return getattr(jaxnn, kind)(MODEL, x=X, y=Y, key=KEY, epochs=epochs, **options)


def train_own(kind, epochs, **options):
    """With a layer and a loss of the user's, weights and a penalty."""
    options |= {"batch_size": 8, "weights": WEIGHTS, "loss": own_loss}
    options |= {"penalty": jaxnn.l2_penalty(0.01), "validation": (X, Y), "metrics": ["macro_f1"]}
    if kind == "fit":
        options |= {"optimizer": ADAM, "params": fixed_params(OWN)}
    else:
        options |= {"repeats": 2, "grid": {"learning_rate": [0.01, 0.1]}}
    return getattr(jaxnn, kind)(OWN, x=X, y=Y, key=KEY, epochs=epochs, **options)


def table():
    """A made-up table with a text column and missing cells."""
    rows = (f"{i % 3 + i / 100 if i % 7 else ''},{'ab'[i % 2]},{'xyz'[i % 3]}" for i in range(60))
    return "\n".join(["size,kind,label", *rows, ""])


# From format 2 on.


def wide_model():
    """Every layer that format 2 added, but those of tables."""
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


def train_more(kind, epochs, **options):
    """A sweep with folds, or a weighted stream. Both keep an average."""
    model = jaxnn.mlp([2, 4, 3], dropout=0.25)
    options |= {"key": KEY, "epochs": epochs, "ema": 0.9, "params": fixed_params(model)}
    if kind == "folds":
        return jaxnn.sweep(model, X, Y, folds=2, batch_size=8, **options)
    batches = [(X[i::2], Y[i::2], WEIGHTS[i::2]) for i in range(2)]
    return jaxnn.fit_batches(model, batches=batches, optimizer=ADAM, **options)


# Written by the last release that had private hooks in place of traits.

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
    """A user's composite, with an array of its own."""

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
    model, x, y, more = LAYER_RUNS[kind]
    options |= more | {"key": KEY, "epochs": epochs, "batch_size": 8, "optimizer": SGD}
    return jaxnn.fit(model, model.init(KEY), x, y, **options)


# Written by the last release that tried samples of the user's code.
def adapted():
    """A language model with LoRA, whose updates are not zero."""
    base = jaxnn.transformer(5, 4, 2, 2)
    model, _ = jaxnn.parts.add_lora(base, base.init(KEY), ["query", "value"], key=KEY, rank=2)
    return model, fixed_params(model)


def train_with_hooks(epochs, **options):
    """An endless stream of padded batches, with both hooks that run on the device."""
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
    """A made-up table whose label is an amount."""
    rows = (f"{i % 17},{'abc'[i % 3]},{i % 17 * 1.5 + i % 3 + i * 7 % 5 / 4}" for i in range(120))
    return "\n".join(["size,kind,price", *rows]) + "\n"


# Written by the last release of format 2.


def strided_model():
    """Layers with options whose defaults were later corrected."""
    layers = [
        jaxnn.Conv(1, 4, (4, 4), stride=4),
        jaxnn.Resize(2 / 3),
        jaxnn.Reshape((4, 4)),
        jaxnn.Experts(jaxnn.Dense(4, 4), 4, 3, top_k=1),
    ]
    return jaxnn.Sequential(layers)


TILES = np.float32(np.arange(2 * 144) * 5 % 13 / 6 - 1).reshape(2, 12, 12, 1)


def train_by_steps(steps, **options):
    """Three steps make an epoch. Every second report is validated."""
    options |= {"batch_size": 8, "validation": (X, Y), "patience": 9, "ema": 0.5}
    options |= {"report_every": 2, "validate_every": 4, "optimizer": ADAM}
    return jaxnn.fit(
        MODEL, options.pop("start", fixed_params(MODEL)), X, Y, key=KEY, steps=steps, **options
    )


class StatefulLoader:
    """Four weighted batches, in another order on each pass. It can store its position."""

    def __init__(self):
        self.epoch, self.batch, self.drawn = 0, 0, 0

    def __iter__(self):
        while self.batch < 4:
            rows = np.roll(np.arange(20), 3 * self.epoch)[self.batch :: 4]
            self.batch, self.drawn = self.batch + 1, self.drawn + 1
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
    """Two models, two rates and two folds, with keys of the kind that TPUs use."""
    models = jaxnn.ModelGrid(
        lambda width: jaxnn.mlp([2, width, 3], dropout=0.25), {"width": [2, 4]}
    )
    options |= {"grid": {"learning_rate": [0.01, 0.1]}, "folds": 2, "batch_size": 4, "patience": 9}
    return jaxnn.sweep(models, X, Y, key=jax.random.key(0, impl="rbg"), epochs=epochs, **options)
