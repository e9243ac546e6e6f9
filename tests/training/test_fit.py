"""Tests the basic behavior of `fit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import tuning
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    numpy_logits,
    numpy_metrics,
    problem,
    record_chunks,
)

ADAM, NO_UPDATE = optax.adam(0.05), optax.sgd(0.0)
fit = partial(jaxnn.fit, key=KEY, optimizer=ADAM)


@pytest.mark.slow
def test_full_batch_training_equals_a_loop_written_by_hand():
    model, params, x, y = problem()
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.05, 10))
    run, state, losses = fit(model, params, x, y, epochs=10, optimizer=optimizer), None, []
    state = optimizer.init(params)
    for _ in range(10):
        loss, grads = jax.value_and_grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(model.apply(p, x), y).mean()
        )(params)
        updates, state = optimizer.update(grads, state, params)
        params, losses = optax.apply_updates(params, updates), [*losses, loss]
    close((run.params, run.history), (params, {"loss": np.array(losses)}), atol=1e-5)
    assert (run.epochs_run, run.best_epoch, run.train_state.step) == (10, 9, 10)


class Recorder(jaxnn.Layer):
    """A layer whose state records when it last saw each row, and how often."""

    def init_state(self):
        return {"steps": jnp.zeros(()), "when": jnp.zeros(50), "count": jnp.zeros(50)}

    def forward(self, params, state, x, context):
        is_real = 1.0 if context.mask is None else context.mask.astype(float)
        seen = jnp.zeros(50).at[x[:, 0].astype(int)].add(is_real)
        when = jnp.where(seen > 0, state["steps"] % 4, state["when"])
        return x, {"steps": state["steps"] + 1, "when": when, "count": state["count"] + seen}


@pytest.mark.slow
def test_each_epoch_reshuffles_and_sees_each_row_once():
    x = np.arange(50.0)[:, None]
    options = {"batch_size": 16, "loss": jaxnn.squared_error}
    one, two = (fit(Recorder(), {}, x, x, epochs=epochs, **options).state for epochs in (1, 2))
    assert (two["count"] == 2).all()
    assert np.bincount(one["when"].astype(int)).tolist() == [16, 16, 16, 2]
    assert (one["when"] != two["when"]).mean() > 0.4


@pytest.mark.slow
def test_the_epoch_loss_is_the_weighted_mean_over_rows_with_nonzero_weight(rng):
    model, params, x, y = problem()
    w = rng.random(50) * (np.arange(50) < 6)
    expected = numpy_metrics(numpy_logits(params, x), y, w)
    x[6:], y[6:] = np.nan, -1
    options = {"weights": w, "validation": (x, y, w), "batch_size": 4, "optimizer": NO_UPDATE}
    history = fit(model, params, x, y, epochs=2, **options).history
    close(history, {"loss": expected["loss"]} | {f"val_{k}": v for k, v in expected.items()})


@pytest.mark.slow
def test_early_stopping_keeps_the_best_epoch():
    model, params, x, y = problem(model=dropout_batch_norm_model())
    validation, reports = (x[25:], np.r_[y[25:40], y[:10]]), []
    options = {"validation": validation, "patience": 5, "on_report": lambda *a: reports.append(a)}
    run = fit(model, params, x[:25], y[:25], epochs=500, **options)
    losses = run.history["val_loss"]
    assert run.best_epoch == losses.argmin() > 0
    assert run.epochs_run == len(losses) == run.train_state.step == run.best_epoch + 6
    close(jaxnn.evaluate(model, run.params, *validation, state=run.state)["loss"], losses.min())
    assert [(epoch, metrics["val_loss"]) for epoch, metrics in reports] == list(enumerate(losses))


def test_an_equal_loss_is_no_improvement():
    model, params, x, y = problem()
    run = fit(model, params, x, y, epochs=9, optimizer=NO_UPDATE, validation=(x, y), patience=2)
    assert (run.best_epoch, run.epochs_run) == (0, 3)


@pytest.mark.slow
def test_a_second_fit_compiles_nothing_and_leaves_its_arguments(compiles):
    model, params, x, y = problem()
    arguments = jax.device_put((params, x, y))
    fit(model, *arguments, epochs=2, batch_size=16, validation=arguments[1:])
    compiles.clear()
    run = fit(
        jaxnn.mlp([3, 8, 4]), *arguments, epochs=1500, batch_size=16, validation=arguments[1:]
    )
    assert not compiles
    assert run.history["val_accuracy"].shape == (1500,) and run.history["val_accuracy"][-1] == 1
    assert_identical(arguments[:2], (params, x))


@pytest.mark.slow
def test_data_on_the_host_trains_like_data_on_the_device(monkeypatch):
    model, params, x, y = problem(model=dropout_batch_norm_model())
    train = partial(fit, model, params, x, y, epochs=3, batch_size=8, validation=(x, y))
    resident = train()
    monkeypatch.setattr(tuning, "MAX_DATASET_BYTES_ON_DEVICE", 100)
    monkeypatch.setattr(tuning, "PIECE_ELEMENTS", 100)
    calls = record_chunks(monkeypatch)
    streamed = train()
    sent = [chunk.data.rows.x.size for _, chunk in calls if chunk.data]
    assert len(sent) >= 3 * 3 and max(sent) <= 100
    close((streamed.params, streamed.history), (resident.params, resident.history), atol=1e-5)


@pytest.mark.filterwarnings("ignore:the params are .*float16")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
@pytest.mark.slow
def test_other_float_types_train_and_keep_their_type(dtype):
    model, params, x, y = problem(model=dropout_batch_norm_model())
    params, x = jax.tree.map(lambda a: a.astype(dtype), (params, x))
    with jax.enable_x64(dtype is jnp.float64):
        run = fit(model, params, x, y, epochs=40, batch_size=16, validation=(x, y))
    assert {leaf.dtype for leaf in jax.tree.leaves(run.params)} == {np.dtype(dtype)}
    assert run.history["loss"].dtype.itemsize >= 4 and run.history["val_accuracy"][-1] > 0.85


def test_regression_on_a_plain_function():
    x = np.linspace(-1, 1, 20)
    run = fit(
        lambda p, x: p["slope"] * x, {"slope": 0.0}, x, 3 * x, epochs=300, loss=jaxnn.huber_loss
    )
    close(run.params["slope"], 3, rtol=1e-3)


@pytest.mark.parametrize(("index", "value"), [(0, np.nan), (0, np.inf), (0, 1e300), (1, 4)])
def test_invalid_data_raises_and_names_the_row(index, value):
    model, params, x, y = problem()
    bad = [np.float64(x), y.copy()]
    bad[index][17] = value
    with pytest.raises(ValueError, match=r"training data, \w+\[17"):
        fit(model, params, *bad, epochs=1)
    with pytest.raises(ValueError, match=r"validation, \w+\[17"):
        fit(model, params, x, y, epochs=1, validation=bad)


@pytest.mark.parametrize(
    "options", [{"patience": 3}, {"min_delta": 0.1}, {"checkpoint_every": 1}, {"epochs": 0}]
)
def test_options_that_cannot_take_effect_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit(*problem(), **{"epochs": 1} | options)


@pytest.mark.parametrize("epochs", [3, 9])
def test_divergence_raises_and_names_the_epoch(epochs):
    optimizer = optax.sgd(lambda step: jnp.where(step == 2, jnp.nan, 0.1))
    with pytest.raises(FloatingPointError, match="epoch 2 "):
        fit(*problem(), epochs=epochs, optimizer=optimizer)


def test_the_progress_bar_shows_only_when_asked_or_on_a_terminal(capsys):
    fit(*problem(), epochs=3)
    assert capsys.readouterr() == ("", "")
    fit(*problem(), epochs=3, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_a_function_among_the_params_is_named_in_the_error():
    params = {"weight": np.ones((1, 1)), "activation": jax.nn.relu}
    with pytest.raises(TypeError, match=r"only arrays.*eqx\.partition"):
        jaxnn.fit(lambda _, x: x, params, [[1.0]], [[1.0]], key=KEY, epochs=1)
