"""Tests that splitting each batch between two host threads gives the same result as one thread."""

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend.cpu import costs
from jaxnn._training.threads import TwoThreads
from tests.support import KEY, assert_identical, close, random_params

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is only for a CPU")

RNG, SGD = np.random.default_rng(0), optax.sgd(0.1, momentum=0.5)
X, Y = RNG.normal(size=(22, 5, 3)).astype("f4"), RNG.integers(3, size=22)
HEAD = [jaxnn.GlobalPool("mean"), jaxnn.Dense(4, 3)]
CNN = jaxnn.Sequential([jaxnn.Conv(3, 4, (3,), padding="same"), jaxnn.Activation("tanh"), *HEAD])
LSTM = jaxnn.Sequential([jaxnn.LSTM(3, 4), *HEAD])


@pytest.fixture
def two_thread_steps(monkeypatch):
    """Forces two threads even on tiny data. Returns a list that grows with each such step."""
    calls, original = [], TwoThreads._both_halves
    monkeypatch.setattr(costs, "is_worth_threads", lambda *_: True)
    monkeypatch.setattr(TwoThreads, "_both_halves", lambda *a: calls.append(1) or original(*a))
    return calls


def train(model=CNN, x=X, **options):
    options = {"key": KEY, "epochs": 2, "batch_size": 7, "optimizer": SGD, **options}
    run = jaxnn.fit(model, random_params(model), x, Y, **options)
    return run.params, run.history


def terms(outputs, y):
    fit = optax.softmax_cross_entropy_with_integer_labels(outputs, y)
    return {"loss": fit + (outputs**2).mean(axis=1), "fit": fit}


terms.traits = jaxnn.Traits()


@pytest.mark.parametrize(
    "options",
    [
        {"weights": (np.arange(22) % 4 == 0) * np.arange(22.0)},
        {"model": LSTM, "x": jaxnn.Padded(X, np.arange(22) % 5 + 1), "batch_size": 8},
        {"batch_size": None, "penalty": jaxnn.l2_penalty(0.1), "validation": (X, Y), "ema": 0.5},
        {"loss": terms, "micro_batch_size": 2, "drop_last": True},
        {"augment": lambda key, x, y: (x + jax.random.normal(key, x.shape), y)},
        {"model": jaxnn.Sequential([jaxnn.Frozen(jaxnn.GRU(3, 4)), *HEAD])},
        {"optimizer": optax.lbfgs(), "batch_size": None},
    ],
    ids=["weights", "padded", "full batch", "terms", "augment", "frozen", "line search"],
)
@pytest.mark.breadth
@pytest.mark.slow
def test_two_threads_match_one_thread(options, two_thread_steps, monkeypatch):
    two_threads = train(**options)
    assert len(two_thread_steps) >= 2
    monkeypatch.setattr(costs, "is_worth_threads", lambda *_: False)
    close(two_threads, train(**options), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_float64_reaches_the_second_thread(two_thread_steps, x64, monkeypatch):
    def train_in_float64():
        params = jax.tree.map(np.float64, random_params(CNN))
        return jaxnn.fit(CNN, params, np.float64(X), Y, key=KEY, epochs=2, batch_size=8).params

    two_threads = train_in_float64()
    assert two_thread_steps
    monkeypatch.setattr(costs, "is_worth_threads", lambda *_: False)
    close(two_threads, train_in_float64(), rtol=1e-11)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_resumed_run_is_exactly_the_same(two_thread_steps, tmp_path):
    train(epochs=1, checkpoint=tmp_path / "run")
    assert_identical(train(epochs=3, checkpoint=tmp_path / "run"), train(epochs=3))
    assert two_thread_steps


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("sizes", [(8, 4), (6, 8, 3)])
def test_a_loader_resumed_at_a_smaller_batch_is_exactly_the_same(
    sizes, two_thread_steps, monkeypatch, tmp_path
):
    monkeypatch.setattr(costs, "is_worth_threads", lambda rows, *_: rows > 4)
    batches = [(X[size : 2 * size], Y[size : 2 * size]) for size in sizes]

    def stream(epochs, **options):
        def loader(epoch):
            return batches[::-1] if epoch % 2 else batches

        params = random_params(CNN)
        return jaxnn.fit_batches(CNN, params, loader, key=KEY, epochs=epochs, **options).params

    stream(1, checkpoint=tmp_path / "run")
    assert_identical(stream(3, checkpoint=tmp_path / "run"), stream(3))
    assert two_thread_steps


@pytest.mark.parametrize("layer", [jaxnn.BatchNorm(4), jaxnn.Dropout(0.5)])
@pytest.mark.slow
def test_batch_norm_and_dropout_use_one_thread(layer, two_thread_steps):
    train(jaxnn.Sequential([jaxnn.Conv(3, 4, (3,)), layer, *HEAD]), epochs=1)
    assert not two_thread_steps


@pytest.mark.parametrize(("width", "threads"), [(256, "two"), (48, "one")])
def test_only_a_wide_recurrent_model_gets_two_threads(width, threads, monkeypatch):
    monkeypatch.setattr(costs.os, "cpu_count", lambda: 2)
    model = jaxnn.Sequential([jaxnn.LSTM(64, width), jaxnn.GlobalPool("last")])
    x, y = np.zeros((64, 100, 64), np.float32), np.zeros(64, np.int32)
    plan = jaxnn.plan(model, jax.eval_shape(model.init, KEY), x, y, optimizer=optax.sgd(1))
    assert plan.choices["threads"][0] == threads
