"""Tests sample weights in training (see docs/numerics.md#sample-weights)."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from scipy.special import softmax

import jaxnn
from jaxnn import Activation, BatchNorm, Context, Dense, Layer, LayerNorm, Residual, Sequential
from tests.support import KEY, close, numpy_logits, numpy_metrics, problem, random_params

SGD, NO_UPDATE = optax.sgd(0.1), optax.sgd(0.0)
# An optimizer that does not change the params, and sums the gradients in its state.
SUMMING = optax.chain(optax.trace(1.0), optax.scale(0.0))
fit = partial(jaxnn.fit, key=KEY)


@pytest.mark.parametrize("batch_size", [1, 8, 32])
@pytest.mark.slow
def test_balanced_weights_balance_at_every_batch_size(batch_size):
    model, x, y = Dense(1, 2), np.zeros((1000, 1)), np.arange(1000) < 20
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.002 * batch_size, 30_000 // batch_size))
    options = {"weights": jaxnn.balanced_weights(y, 2), "batch_size": batch_size}
    run = fit(model, random_params(model), x, y * 1, epochs=30, optimizer=optimizer, **options)
    close(softmax(np.asarray(run.params["bias"])), 0.5, atol=0.02)


@pytest.mark.parametrize("scale", [1e-50, 1e36, 1e300])
@pytest.mark.slow
def test_scaling_all_weights_changes_nothing(rng, scale):
    model, params, x, y = problem()
    w = rng.random(50)
    unscaled, scaled = (
        fit(
            model,
            params,
            x,
            y,
            epochs=2,
            weights=weights,
            validation=(x, y, weights),
            batch_size=16,
            optimizer=SGD,
        )
        for weights in (w, scale * w)
    )
    close((scaled.params, scaled.history), (unscaled.params, unscaled.history), atol=1e-6)
    expected = numpy_metrics(numpy_logits(params, x), y, w)
    stream = [(x[:20], y[:20], scale * w[:20]), (x[20:], y[20:], scale * w[20:])]
    close(jaxnn.evaluate_batches(model, params, stream), expected)
    close(jaxnn.evaluate(model, params, x, y, weights=scale * w), expected)
    close(jaxnn.accuracy(numpy_logits(params, x), y, weights=scale * w), expected["accuracy"])


class ReadsMask(Layer):
    """A layer that adds the sum over the unmasked time steps to every time step."""

    def forward(self, params, state, x, context):
        if context.mask is None or context.mask.ndim < 2:
            return x, state
        return x + jnp.where(context.mask[..., None], x, 0).sum(axis=1, keepdims=True), state


def random_problem(seed):
    rng = np.random.default_rng(seed)
    middle = [Activation("tanh"), LayerNorm(4), ReadsMask(), Residual(Dense(4, 4))]
    model = Sequential(
        [Dense(3, 4), *(middle[i] for i in rng.permutation(4)[: seed % 3 + 1]), Dense(4, 3)]
    )
    batch = int(rng.integers(2, 7))
    shape = (batch * int(rng.integers(2, 4)), *[3] * (seed % 2))
    x, y = rng.normal(size=(*shape, 3)).astype("f4"), rng.integers(3, size=shape)
    return rng, model, random_params(model, seed), x, y, batch


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_an_epochs_gradients_add_up_to_the_full_batch_gradient(seed):
    rng, model, params, x, y, batch = random_problem(seed)
    w = rng.lognormal(size=y.shape[: rng.integers(1, y.ndim + 1)])

    def full_batch_loss(params):
        logits = model.forward(params, model.init_state(), x, Context(mask=w > 0))[0]
        each = np.broadcast_to(w.reshape(w.shape + (1,) * (y.ndim - w.ndim)), y.shape)
        return jnp.average(optax.softmax_cross_entropy_with_integer_labels(logits, y), weights=each)

    scaled = w * 10.0 ** rng.integers(-40, 40)
    run = fit(model, params, x, y, epochs=1, batch_size=batch, weights=scaled, optimizer=SUMMING)
    total = jax.tree.map(lambda a: a * batch / len(x), run.train_state.opt_state[0].trace)
    close(total, jax.jit(jax.grad(full_batch_loss))(params), atol=1e-5)


@pytest.mark.parametrize("seed", range(4, 8))
@pytest.mark.slow
def test_training_and_evaluation_give_the_same_weighted_loss(seed):
    rng, model, params, x, y, batch = random_problem(seed)
    model, params = Sequential([ReadsMask(), model]), [{}, params]
    x, y, w = x[1:], y[1:], rng.random(y[1:].shape) * (rng.random(y[1:].shape) > 0.3)
    logits = jax.jit(model.forward)(params, model.init_state(), x, Context(mask=w > 0))[0]
    expected = numpy_metrics(np.float64(logits), y, w)["loss"]
    history = fit(
        model,
        params,
        x,
        y,
        epochs=1,
        batch_size=batch,
        weights=w,
        validation=(x, y, w),
        optimizer=NO_UPDATE,
    ).history
    tiled = jaxnn.evaluate(model, params, x, y, weights=w, batch_size=int(rng.integers(1, 5)))
    stream = jaxnn.evaluate_batches(model, params, [(x[:2], y[:2], w[:2]), (x[2:], y[2:], w[2:])])
    close(
        [history["loss"][0], history["val_loss"][0], tiled["loss"], stream["loss"]], [expected] * 4
    )


@pytest.mark.parametrize(("rows", "batch", "devices"), [(11, 4, 1), (10, 7, 4), (5, 9, 4)])
@pytest.mark.breadth
def test_a_custom_loss_sees_unpadded_batches(rows, batch, devices):
    def describe_batch(outputs, _):
        duplicates = (outputs[:, None] == outputs[None]).sum(axis=1) - 1
        return {"loss": 1.0 * duplicates, "size": jnp.full(len(outputs), 1.0 * len(outputs))}

    x, mesh = np.arange(1.0 * rows), Mesh(np.array(jax.devices("cpu")[:devices]), ("rows",))
    sizes = np.diff([*range(0, rows, batch), rows])
    expected, options = (
        {"loss": 0, "size": np.square(sizes).sum() / rows},
        {"loss": describe_batch, "mesh": mesh},
    )
    close(jaxnn.evaluate(Sequential([]), [], x, batch_size=batch, **options), expected)
    stream = [(x[i : i + batch], None) for i in range(0, rows, batch)]
    close(jaxnn.evaluate_batches(Sequential([]), [], stream, **options), expected)
    history = fit(
        Sequential([]), [], x, epochs=1, batch_size=batch, validation=(x, None), **options
    ).history
    close(history, expected | {f"val_{name}": value for name, value in expected.items()})


@pytest.mark.slow
def test_a_time_step_of_weight_0_still_feeds_later_steps_after_batch_norm(rng):
    x = rng.normal(size=(64, 4, 1)).astype("f4")
    y, w = (x[:, :2].sum(axis=1) > 0) * np.ones((1, 4), int), np.tile([0, 0, 0, 1], (64, 1))
    x[:, 2] = np.nan
    model = Sequential([BatchNorm(1), jaxnn.Conv(1, 2, (4,), padding="causal")])
    run = fit(model, model.init(KEY), x, y, epochs=200, weights=w, optimizer=optax.adam(0.1))
    assert run.history["loss"][-1] < 0.05


def test_a_batch_of_one_row_leaves_the_statistics_alone(rng):
    x, model = rng.normal(size=(65, 1)), BatchNorm(1)
    run = fit(model, model.init(KEY), x, x, epochs=40, batch_size=64, loss=jaxnn.squared_error)
    close(run.state["var"], x.var(), rtol=0.05)


def test_the_first_batch_replaces_the_statistics(rng):
    x, model = rng.normal(100, 1e-2, size=(50, 1)), BatchNorm(1)
    run = fit(model, model.init(KEY), x, x, loss=jaxnn.squared_error, epochs=3)
    close(run.state, {"mean": x.mean(axis=0), "var": x.var(axis=0)}, rtol=1e-3)
