"""A loader's small batches go to the device several at a time, which must never show."""

from functools import partial

import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, assert_identical, close, problem, record_chunks

MODEL, PARAMS, X, Y = problem()
SGD = optax.sgd(0.1)
BATCHES = [(np.array(X[i : i + 10]), np.array(Y[i : i + 10])) for i in range(40)]
fit_batches = partial(jaxnn.fit_batches, MODEL, PARAMS, key=KEY, optimizer=SGD, epochs=1)


@pytest.fixture(autouse=True)
def long_stacks(monkeypatch):
    """Lets stacks fill, however slow the machine is."""
    monkeypatch.setattr("jaxnn._backend.tuning.MAX_STACKING_SECONDS", 100)
    monkeypatch.setattr("jaxnn._backend.tuning.steps_per_call", lambda *_: 16)


def step_by_step(batches):
    state = jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY)
    for batch in batches:
        state, _ = jaxnn.train_step(MODEL, SGD, state, *batch)
    return state.params


def test_stacks_of_any_length_give_the_same_bits(monkeypatch):
    chunks = record_chunks(monkeypatch)
    batches = [*BATCHES[:20], (X[:7], Y[:7]), (X[:40], Y[:40]), *BATCHES[20:]]
    run = fit_batches(batches)
    assert len(chunks) < 12
    assert_identical(run.params, fit_batches(batches, prefetch=False).params)
    close(run.params, step_by_step(batches), atol=1e-5)


@pytest.mark.parametrize("fault", ["label", "feature", "loader", "interrupt"])
def test_the_batches_before_a_fault_are_trained_on(fault):
    def loader():
        yield from BATCHES[:25]
        if fault in ("loader", "interrupt"):
            raise (OSError if fault == "loader" else KeyboardInterrupt)("in batch 25")
        x, y = BATCHES[25]
        yield (x, y + 4) if fault == "label" else (x * np.nan, y)
        yield from BATCHES[26:]

    with pytest.raises((ValueError, OSError, KeyboardInterrupt), match="in batch 25") as caught:
        fit_batches(loader())
    assert caught.value.result.train_state.step == 25
    close(caught.value.result.params, step_by_step(BATCHES[:25]), atol=1e-5)


@pytest.mark.slow
def test_a_loader_is_never_read_past_a_report():
    batches, unread = iter(BATCHES), []

    def on_report(*_):
        unread.append(batches.__length_hint__())

    fit_batches(batches, epochs=None, steps=30, report_every=10, on_report=on_report)
    assert unread == [30, 20, 10]
