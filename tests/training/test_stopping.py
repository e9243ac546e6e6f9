"""Tests early stopping, interrupts and divergence, and continuing a run afterwards."""

import dataclasses
import os
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    problem,
    random_params,
)

MODEL, PARAMS, X, Y = problem(model=dropout_batch_norm_model())
ADAM = optax.adam(0.05)
fit = partial(jaxnn.fit, MODEL, x=X, y=Y, key=KEY, optimizer=ADAM, batch_size=16, validation=(X, Y))


def result_fields(run):
    return run.params, run.state, run.history, run.train_state, run.best_epoch, run.epochs_run


def raise_at_epoch(error, at):
    def on_report(epoch, _):
        if epoch == at:
            raise error

    return on_report


@pytest.mark.slow
def test_stop_training_gives_the_run_up_to_that_epoch():
    stopped = fit(PARAMS, epochs=1000, on_report=raise_at_epoch(jaxnn.StopTraining, 20))
    assert_identical(result_fields(stopped), result_fields(fit(PARAMS, epochs=21)))


@pytest.mark.slow
def test_an_interrupt_keeps_the_run_and_writes_it(tmp_path):
    path, epochs = tmp_path / "run", []
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(PARAMS, epochs=1000, checkpoint=path, on_report=raise_at_epoch(KeyboardInterrupt, 20))
    assert_identical(result_fields(caught.value.result), result_fields(fit(PARAMS, epochs=21)))
    resumed = fit(PARAMS, epochs=23, checkpoint=path, on_report=lambda e, _: epochs.append(e))
    assert epochs == [21, 22] and os.listdir(tmp_path) == ["run"]
    assert_identical(result_fields(resumed), result_fields(fit(PARAMS, epochs=23)))


# Gives NaN once its step counter reaches 0, so a test starts the counter below 0.
DIVERGING = optax.chain(
    optax.scale_by_schedule(lambda step: jnp.where(step < 0, 1.0, jnp.nan)), ADAM
)


@pytest.mark.parametrize("is_large", [False, True])
# NaN in an epoch's last update does not show in that epoch's loss.
@pytest.mark.parametrize("step", [0, 41, 43, 44])
@pytest.mark.slow
def test_a_divergence_keeps_the_last_finite_step(monkeypatch, step, is_large):
    monkeypatch.setattr("jaxnn._backend.tuning.IN_PLACE_BYTES", 0 if is_large else 2**26)
    start = jaxnn.init_train_state(MODEL, PARAMS, DIVERGING, key=KEY)
    counter = start.opt_state[0]._replace(count=jnp.int32(-step))
    start = dataclasses.replace(start, opt_state=(counter, start.opt_state[1]))
    with pytest.raises(FloatingPointError) as caught:
        fit(start, epochs=100, optimizer=DIVERGING, validation=None)
    result = caught.value.result
    assert result.epochs_run == len(result.history["loss"]) == step // 4
    assert result.train_state.step == step
    if step:
        expected = fit(
            jaxnn.init_train_state(MODEL, PARAMS, ADAM, key=KEY), steps=step, validation=None
        ).train_state
        train_state = result.train_state
        close(
            (train_state.params, train_state.state, train_state.opt_state[1]),
            (expected.params, expected.state, expected.opt_state),
            atol=1e-5,
        )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((result.params, result.history)))


@pytest.mark.slow
def test_continuing_from_a_train_state_matches_an_uninterrupted_run():
    second = fit(fit(PARAMS, epochs=2).train_state, epochs=3)
    assert_identical(second.train_state, fit(PARAMS, epochs=5).train_state)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        fit(second.train_state, epochs=1, optimizer=optax.sgd(0.1))


@pytest.mark.parametrize(("monitor", "sign"), [("val_accuracy", -1), ("loss", 1)])
@pytest.mark.slow
def test_monitor_and_min_delta_decide_the_best_epoch(monitor, sign):
    run = fit(PARAMS, epochs=99, monitor=monitor, min_delta=0.05, patience=4)
    best, values = 0, sign * run.history[monitor]
    for epoch, value in enumerate(values):
        best = epoch if value < values[best] - 0.05 else best
    assert 0 < best == run.best_epoch == run.epochs_run - 5
    close(
        jaxnn.evaluate(MODEL, run.params, X, Y, state=run.state)["loss"],
        run.history["val_loss"][best],
    )


COUNT = jaxnn.Metric("count", lambda outputs, y, w: w.sum(), lambda total: total)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "accuracy"}, "one of 'loss', 'val_loss', 'val_accuracy'"),
        ({"monitor": "val_class_f1", "metrics": ["class_f1"]}, "one number"),
        ({"monitor": "val_count", "metrics": [COUNT]}, "higher_is_better"),
        ({"ema": 1.0}, "ema must be"),
        ({"drop_last": True, "batch_size": 51}, "no batch"),
        ({"augment": lambda key, x, y: x}, "must return"),
        ({"augment": lambda key, x, y: (x[1:], y[1:])}, "after augment"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(PARAMS, epochs=1, **options)


def test_augment_gets_a_new_key_each_step_and_may_reshape():
    def augment(key, x, y):
        return x[:, :1], jax.random.normal(key, (len(x), 1))

    model = Dense(1, 1)
    options = {"augment": augment, "loss": jaxnn.squared_error, "optimizer": optax.sgd(0.0)}
    run = jaxnn.fit(model, random_params(model), X, key=KEY, epochs=3, **options)
    assert len(set(run.history["loss"])) == 3
