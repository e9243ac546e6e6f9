"""No result changes because two unrelated axes, such as batch and time, have the same size.

These tests cover what docs/numerics.md#batches promises about equal sizes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Dense, Flatten, GlobalPool, Padded, Sequential, Traits
from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from tests.support import KEY, MeanOverTime, close, random_params, sequences
from tests.user_layers import Formula, Gain, MyDense, MyRepeat, MyResidual, wired

SGD = optax.sgd(0.5)


def centred(x):
    return x - x.mean(axis=0, keepdims=True)


def gated(run, x):
    return x * jnp.tanh(run("gate", jnp.cos(run("pool", x))))[:, None]


def random_model(rng, width, classes, *, padded):
    """Returns a random stack of layers, and whether it has an output per time step."""
    layers = [
        Dense(width, width),
        MyDense(width, width),
        Gain(width),
        BatchNorm(width),
        jaxnn.GRU(width, width),
        jaxnn.Conv(width, width, (2,)),
        jaxnn.Attention(width, 1),
        wired(gated, gate=Dense(width, width), pool=MeanOverTime()),
        *([] if padded else [Formula(centred), Formula(centred, Traits(rowwise=False))]),
    ]
    wrappers = [
        lambda layer: layer,
        MyResidual,
        lambda layer: MyRepeat(layer, 2),
        lambda layer: jaxnn.Ensemble(layer, width),
    ]
    body = [wrappers[rng.integers(4)](layers[rng.integers(len(layers))]) for _ in range(2)]
    pool = [[], [GlobalPool("mean")], [MeanOverTime()]][rng.integers(3)]
    return Sequential([*body, *pool, Dense(width, classes)]), not pool


@pytest.mark.breadth
@pytest.mark.filterwarnings("ignore:the running statistics")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("sizes", [(4, 4, 4, 4), (7, 5, 3, 2)], ids=["equal", "different"])
@pytest.mark.slow
def test_every_entry_point_agrees_with_apply_and_the_loss(monkeypatch, seed, sizes):
    monkeypatch.setattr(cpu_rules, "inference_tile_size", lambda *_, **__: 2)
    monkeypatch.setattr(tuning, "training_tile_size", lambda rows, *_, **__: min(rows, 3))
    monkeypatch.setattr(tuning, "is_large_head", lambda _: True)
    rng, (rows, time, width, classes) = np.random.default_rng(seed), sizes
    model, per_step = random_model(rng, width, classes, padded=seed % 2 == 0)
    x = sequences(rng.integers(1, time + 1, size=rows), width, time, seed)
    x = x if seed % 2 == 0 else rng.normal(size=x.values.shape).astype("f4")
    y = rng.integers(classes, size=(rows, time) if per_step else rows)
    weights = rng.lognormal(size=y.shape)
    loss_weights = weights * x.real_steps if per_step and seed % 2 == 0 else weights
    params, state = random_params(model), model.init_state()

    def mean_loss(logits):
        return jnp.average(jaxnn.softmax_cross_entropy(logits, y), weights=loss_weights)

    def objective(params):
        logits, new_state = jaxnn.apply_training(model, params, x, state=state)
        return mean_loss(logits), new_state

    logits = model.apply(params, x, state=state)
    close(jaxnn.predict(model, params, x, state=state), logits, atol=2e-5)
    evaluated = jaxnn.evaluate(model, params, x, y, state=state, weights=weights)
    close(evaluated["loss"], mean_loss(logits), rtol=1e-4)
    (value, new_state), grads = jax.jit(jax.value_and_grad(objective, has_aux=True))(params)
    expected = jax.tree.map(lambda p, g: p - g / 2, params, grads), new_state, value
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    after, metrics = jaxnn.train_step(model, SGD, start, x, y, weights=weights)
    close((after.params, after.state, metrics["loss"]), expected, rtol=1e-3, atol=1e-4)
    options = {"key": KEY, "epochs": 1, "optimizer": SGD}
    for run in (
        jaxnn.fit(model, params, x, y, weights=weights, **options),
        jaxnn.fit_batches(model, params, [(x, y, weights)], **options),
    ):
        close((run.params, run.state, run.history["loss"][0]), expected, rtol=1e-3, atol=1e-4)
    if isinstance(x, Padded):
        longer = Padded(np.pad(x.values, [(0, 0), (0, 3), (0, 0)]), x.lengths)
        y_longer = model.apply(params, longer, state=state)
        close(y_longer[:, :time] if per_step else y_longer, logits, atol=2e-5)


def running_mean(model, x, y, **options):
    """Returns the running mean of the model's batch norm after one training step."""
    start = jaxnn.init_train_state(model, random_params(model), SGD, key=KEY)
    state = jaxnn.train_step(model, SGD, start, x, y, loss=jaxnn.squared_error, **options)[0].state
    return next(leaf for path, leaf in jax.tree.leaves_with_path(state) if path[-1].key == "mean")


@pytest.mark.parametrize("horizon", [5, 6])
def test_weights_of_a_forecast_do_not_mask_its_history(horizon):
    layers = [BatchNorm(1, momentum=0), Flatten(), Dense(6, horizon), jaxnn.Reshape((-1, 1))]
    x, weights = (
        np.tile(np.arange(6.0)[:, None], (4, 1, 1)),
        np.tile(np.arange(horizon) < 2, (4, 1)),
    )
    close(running_mean(Sequential(layers), x, np.zeros((4, horizon, 1)), weights=weights), 2.5)


def test_weights_per_time_step_mask_the_same_input_steps():
    model = Sequential([BatchNorm(1, momentum=0), jaxnn.GRU(1, 1)])
    x, weights = np.tile(np.arange(6.0)[:, None], (4, 1, 1)), np.tile(np.arange(6) < 2, (4, 1))
    close(running_mean(model, x, x, weights=weights), 0.5)


@pytest.mark.breadth
@pytest.mark.parametrize("mask_source", ["padded targets", "weights", "both padded"])
def test_a_caption_as_long_as_its_image_is_high_masks_no_pixels(rng, mask_source):
    def caption(run, x):
        return run("words", x["words"]) + run("norm", x["image"]).mean(axis=(1, 2))[:, None]

    model = wired(caption, norm=BatchNorm(3, momentum=0), words=Dense(3, 3))
    image, words = rng.normal(size=(2, 8, 2, 3)), sequences((3, 5), time=8)
    word_array = np.nan_to_num(words.values)
    x = {"image": image, "words": words if mask_source == "both padded" else word_array}
    y, weights = (
        (words, None) if mask_source == "padded targets" else (word_array, words.real_steps)
    )
    close(running_mean(model, x, y, weights=weights), image.mean(axis=(0, 1, 2)), atol=1e-6)


def test_a_class_axis_is_not_masked_like_a_time_axis_of_equal_size():
    model = wired(lambda run, x: {"steps": x, "tags": run("pool", x)}, pool=GlobalPool("first"))
    x = sequences((1, 2), time=3)
    metrics = jaxnn.evaluate(model, {"pool": {}}, x, loss=lambda outputs, _: outputs["tags"] ** 2)
    close(metrics["loss"], np.square(x.values[:, 0]).mean())


@pytest.mark.slow
def test_forecast_weights_ignore_the_lengths_of_an_equally_long_history():
    def trained(time):
        model = Sequential([GlobalPool("mean"), Dense(3, 4), jaxnn.Reshape((4, 1))])
        x = Padded(sequences((1, 4, 2, 1)).values[:, :time], np.array([1, 4, 2, 1]))
        options = {"key": KEY, "epochs": 1, "batch_size": 2, "optimizer": SGD}
        options |= {"weights": [1.0, 9.0, 2.0, 1.0], "loss": jaxnn.squared_error}
        return jaxnn.fit(model, random_params(model), x, np.ones((4, 4, 1)), **options).params

    close(trained(4), trained(5), atol=1e-6)
