"""Tests training with `steps=`: the history, agreement with `epochs=`, and resuming."""

import dataclasses
import gc
import os
import signal

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import fit, fit_batches
from tests.support import KEY, assert_identical, close, dropout_batch_norm_model, problem

MODEL, PARAMS, X, Y = problem(model=dropout_batch_norm_model())
ADAM = optax.adam(0.02)
COMMON = {"key": KEY, "optimizer": ADAM}
ARRAYS = COMMON | {"batch_size": 12, "validation": (X[:9], Y[:9])}  # 5 steps an epoch.


def trained_arrays(run):
    return run.train_state.params, run.train_state.state, run.train_state.opt_state


def batches(epoch):
    for rows in np.random.default_rng(epoch).permutation(48).reshape(4, 12):
        yield X[rows], Y[rows]


class StatefulLoader:
    """A loader that can save its position, counts its batches, and reshuffles in each pass."""

    def __init__(self, fails_at=None):
        self.epoch, self.step, self.batches_read, self.fails_at = 0, 0, 0, fails_at

    def __iter__(self):
        epoch_batches = list(batches(self.epoch))
        while self.step < 4:
            if self.batches_read == self.fails_at:
                raise OSError("the disk is gone")
            self.step, self.batches_read = self.step + 1, self.batches_read + 1
            yield epoch_batches[self.step - 1]
        self.epoch, self.step = self.epoch + 1, 0

    def state_dict(self):
        return {"at": (self.epoch, np.int64(self.step)), 0: b"\xff"}

    def load_state_dict(self, state):
        assert state[0] == b"\xff"
        self.epoch, self.step = state["at"]


@pytest.mark.parametrize("batch_size", [12, None])
@pytest.mark.parametrize("resident", [2**29, 0])
@pytest.mark.slow
def test_steps_give_exactly_the_same_result_as_the_equivalent_epochs(
    monkeypatch, batch_size, resident
):
    monkeypatch.setattr("jaxnn._backend.tuning.MAX_DATASET_BYTES_ON_DEVICE", resident)
    options = ARRAYS | {"batch_size": batch_size}
    by_epochs = fit(MODEL, PARAMS, X, Y, epochs=3, **options)
    by_steps = fit(MODEL, PARAMS, X, Y, steps=15 if batch_size else 3, report_every=2, **options)
    assert_identical(trained_arrays(by_steps), trained_arrays(by_epochs))
    close(by_steps.history["val_loss"][-1], by_epochs.history["val_loss"][-1])


@pytest.mark.slow
def test_reports_have_the_right_steps_validations_and_speeds():
    received, results = [], []
    hooks = {"on_report": lambda *arguments: received.append(arguments), "on_epoch": results.append}
    run = fit(MODEL, PARAMS, X, Y, steps=11, report_every=2, validate_every=4, **ARRAYS, **hooks)
    assert run.history["step"].tolist() == [2, 4, 6, 8, 10, 11]
    assert np.isnan(run.history["val_loss"]).tolist() == [True, False, True, False, True, False]
    assert list(run.history) == ["step", "loss", "val_loss", "val_accuracy"]
    assert [report for report, _ in received] == list(range(6)) and run.best_epoch in (1, 3, 5)
    scored = jaxnn.evaluate(MODEL, results[1].params, X[:9], Y[:9], state=results[1].state)
    close(received[1][1]["val_loss"], scored["loss"])
    rows = [metrics["seconds"] * metrics["rows_per_second"] for _, metrics in received]
    close(rows, [24, 24, 14, 24, 14, 12])
    last = received[-1][1]
    close(last["flops_per_second"] * last["seconds"], run.plan.flops)
    each = fit(MODEL, PARAMS, X, Y, steps=4, report_every=1, **ARRAYS).history["loss"]
    close(run.history["loss"][:2], each.reshape(2, 2).mean(axis=1))


@pytest.mark.slow
def test_patience_counts_validations():
    options = ARRAYS | {"report_every": 1, "validate_every": 3, "min_delta": 100.0}
    run = fit(MODEL, PARAMS, X, Y, steps=50, patience=2, **options)
    assert (run.best_epoch, run.epochs_run) == (2, 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either epochs= or steps="),
        ({"epochs": 1, "steps": 1}, "either epochs= or steps="),
        ({"epochs": 1, "report_every": 1}, "need steps="),
        ({"steps": 9, "validate_every": 50}, "multiple of report_every=100"),
        ({"steps": 9, "report_every": 2, "checkpoint": "x", "checkpoint_every": 3}, "multiple"),
        ({"steps": 9, "track": lambda *_: {"step": 1.0}}, "reports 'step' itself"),
    ],
)
def test_conflicting_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(MODEL, PARAMS, X, Y, **ARRAYS, **options)


def train(source, start=PARAMS, **options):
    if source == "arrays":
        return fit(MODEL, start, X, Y, **ARRAYS | options)
    loader = {"function": batches, "list": list(batches(0)), "stateful": StatefulLoader()}[source]
    return fit_batches(MODEL, start, loader, **COMMON | options)


@pytest.mark.breadth
@pytest.mark.parametrize("first", [7, 4, 6])
@pytest.mark.parametrize("source", ["arrays", "stateful", "function", "list"])
@pytest.mark.slow
def test_a_run_continues_from_the_middle_of_an_epoch(tmp_path, source, first):
    reference, path = train(source, steps=13, report_every=2), tmp_path / "run"
    partial_run = train(source, steps=first, report_every=2, checkpoint=path)
    again = train(source, steps=first, report_every=2, checkpoint=path, on_report=pytest.fail)
    assert_identical((again.params, again.history), (partial_run.params, partial_run.history))
    for state in (partial_run.train_state, jaxnn.load_train_state(path, MODEL, ADAM)):
        more = train(source, state, steps=13 - first, report_every=2)
        assert_identical(trained_arrays(more), trained_arrays(reference))
        assert more.history["step"][-1] == 13
    resumed = train(source, steps=13, report_every=2, checkpoint=path)
    assert_identical(
        (trained_arrays(resumed), resumed.history), (trained_arrays(reference), reference.history)
    )
    with pytest.raises(ValueError, match="already past steps=5"):
        train(source, steps=5, report_every=2, checkpoint=path)


@pytest.mark.parametrize(("first", "epochs"), [(6, 2), (4, 2)])
@pytest.mark.slow
def test_epochs_after_steps_finish_the_epoch_that_was_begun(first, epochs):
    more = train("function", train("function", steps=first).train_state, epochs=epochs)
    assert_identical(trained_arrays(more), trained_arrays(train("function", epochs=3)))


@pytest.mark.parametrize(
    "length", [{"steps": 20, "report_every": 3}, {"epochs": 5}, {"epochs": 4, "steps_per_epoch": 5}]
)
@pytest.mark.slow
def test_a_loader_with_a_position_is_not_replayed(tmp_path, length):
    options = COMMON | length | {"checkpoint": tmp_path / "run"}
    with pytest.raises(OSError, match="the disk is gone") as caught:
        fit_batches(MODEL, PARAMS, StatefulLoader(fails_at=16), **options)
    done, loader = int(caught.value.result.train_state.step), StatefulLoader()
    resumed = fit_batches(MODEL, PARAMS, loader, **options)
    assert done in (15, 16) and loader.batches_read == 1 + 20 - done  # The first batch is compared.
    assert_identical(trained_arrays(resumed), trained_arrays(train("stateful", **length)))


def test_an_iterator_loses_no_batch_between_calls():
    stream = (batch for epoch in range(3) for batch in batches(epoch))
    first = fit_batches(MODEL, PARAMS, stream, steps=5, **COMMON)
    second = fit_batches(MODEL, first.train_state, stream, steps=7, **COMMON)
    assert_identical(trained_arrays(second), trained_arrays(train("function", epochs=3)))
    with pytest.raises(ValueError, match="ran out"):
        fit_batches(MODEL, PARAMS, batches(0), steps=5, **COMMON)


@pytest.mark.slow
def test_a_run_continues_with_another_learning_rate_or_schedule(tmp_path):
    path, rate = tmp_path / "run", optax.linear_schedule(0.02, 0.0, 10)
    partial_run = train("arrays", steps=6, checkpoint=path)
    with pytest.raises(ValueError, match="load_train_state"):
        train("arrays", steps=9, checkpoint=path, optimizer=optax.adam(rate))
    state = jaxnn.load_train_state(path, MODEL, optax.adam(rate))
    one = train("arrays", state, steps=1, optimizer=optax.adam(rate))
    fixed = train("arrays", partial_run.train_state, steps=1, optimizer=optax.adam(0.008))
    close(one.params, fixed.params, atol=1e-7)
    back = train("arrays", one.train_state, steps=1)
    close(back.params, train("arrays", fixed.train_state, steps=1).params, atol=1e-6)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        jaxnn.load_train_state(path, MODEL, optax.sgd(0.1, momentum=0.9))
    with pytest.raises(ValueError, match=r"shapes in its .* differ from this model"):
        jaxnn.load_train_state(path, jaxnn.mlp([3, 8, 4]), ADAM)


@pytest.mark.slow
def test_an_injected_learning_rate_comes_from_the_new_optimizer(tmp_path):
    make = optax.inject_hyperparams(optax.sgd)
    train("arrays", steps=2, checkpoint=tmp_path / "run", optimizer=make(0.1))
    state = jaxnn.load_train_state(tmp_path / "run", MODEL, make(0.25))
    assert state.opt_state.hyperparams["learning_rate"] == 0.25


@pytest.fixture
def large(monkeypatch):
    """Treats every model as large, so that its buffers are donated and updated in place."""
    monkeypatch.setattr("jaxnn._backend.tuning.IN_PLACE_BYTES", 0)


def test_a_large_run_loses_no_step(large):
    def interrupting(epoch):
        for i, batch in enumerate(batches(epoch)):
            if (epoch, i) == (1, 2):
                os.kill(os.getpid(), signal.SIGINT)
            yield batch

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    options = COMMON | {"steps": 30, "report_every": 3}
    for loader, error in ((StatefulLoader(fails_at=7), OSError), (interrupting, KeyboardInterrupt)):
        with pytest.raises(error) as caught:
            fit_batches(MODEL, PARAMS, loader, **options)
        run = caught.value.result
        assert int(run.train_state.step) >= 6
        assert_identical(
            trained_arrays(run), trained_arrays(train("function", steps=int(run.train_state.step)))
        )


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.slow
def test_divergence_keeps_the_last_finite_step(request, is_large):
    if is_large:
        request.getfixturevalue("large")
    breaks = {"after_step": lambda p, step: jax.tree.map(lambda a: a / (step != 8), p)}
    with pytest.raises(FloatingPointError, match="within steps 7 to 9") as caught:
        train("arrays", steps=20, report_every=3, **breaks)
    assert caught.value.result.history["step"].tolist() == [3, 6]
    close(caught.value.result.params, train("arrays", steps=7).params, atol=1e-6)


def test_the_bar_counts_steps(capsys):
    train("function", steps=6, report_every=3, progress=True)
    shown = capsys.readouterr().err
    assert "6/6" in shown and "loss=" in shown and "step" in shown


def test_a_train_state_is_saved_with_its_progress(tmp_path):
    state = train("stateful", steps=6).train_state
    jaxnn.save(tmp_path / "state", None, state)
    like = dataclasses.replace(state, progress=None)
    assert_identical(jaxnn.load(tmp_path / "state", like=like).params, state)


@pytest.mark.parametrize("pads", [True, False])
@pytest.mark.slow
def test_continuing_with_another_batch_size_uses_each_row_once(pads):
    def counting(params, ids):
        return params["seen"][ids]

    def loss(seen, _):
        return -seen

    counting.traits = loss.traits = jaxnn.Traits() if pads else None
    ids, options = np.arange(50), {"key": KEY, "optimizer": optax.sgd(1.0), "loss": loss}
    first = fit(counting, {"seen": np.zeros(50)}, ids, steps=2, batch_size=8, **options)
    rest = fit(counting, first.train_state, ids, epochs=1, batch_size=12, **options)
    # Each row's param has grown by 1 / (the size of its batch).
    close(np.sort(1 / rest.params["seen"]), np.repeat([8, 10, 12], [16, 10, 24]))
    more = fit(counting, first.train_state, ids, epochs=2, batch_size=12, **options)
    gained = more.params["seen"] - rest.params["seen"]
    close(np.sort(1 / gained), np.repeat([2, 12], [2, 48]), rtol=1e-4)


@pytest.mark.slow
def test_a_checkpoint_does_not_load_into_parts_of_other_names(tmp_path):
    def model(*names):
        return jaxnn.Sequential(dict.fromkeys(names, jaxnn.Dense(3, 3)))

    old, path = model("encode", "decode"), tmp_path / "run"
    fit(old, old.init(KEY), X, Y % 3, steps=1, checkpoint=path, **COMMON)
    with pytest.raises(ValueError, match="names or shapes in its params differ"):
        jaxnn.load_train_state(path, model("first", "second"), ADAM)


def test_a_callback_that_raises_leaves_a_finite_result():
    def fail_at_step_4(step):
        if step == 4:
            raise ArithmeticError("step 4")
        return np.float32(0)

    def after_step(params, step):
        zero = jax.pure_callback(fail_at_step_4, np.float32(0), step)
        return jax.tree.map(lambda leaf: leaf + zero, params)

    with pytest.raises(Exception, match="step 4") as caught:
        train("function", steps=9, after_step=after_step)
    close(caught.value.result.params, train("function", steps=3).params, atol=1e-6)


def test_a_finished_call_holds_no_array_but_those_of_its_result():
    train("arrays", steps=3)
    gc.collect()
    before = len(jax.live_arrays())
    gc.disable()  # A reference cycle would keep a large model on the device.
    try:
        train("arrays", steps=3)
        assert len(jax.live_arrays()) == before
    finally:
        gc.enable()
