"""Tests `fit_batches` with lists, iterators, functions and data loaders."""

import itertools
import threading
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import tuning
from tests.support import (
    KEY,
    assert_identical,
    close,
    numpy_logits,
    numpy_metrics,
    problem,
    sequences,
)

MODEL, PARAMS, X, Y = problem()
SGD = optax.sgd(0.1)
BATCHES = [(X[i : i + 10], Y[i : i + 10]) for i in range(0, 50, 10)]
fit_batches = partial(jaxnn.fit_batches, MODEL, PARAMS, key=KEY, optimizer=SGD)


def train_step_by_step(batches):
    train_state = jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY)
    for batch in batches:
        train_state = jaxnn.train_step(MODEL, SGD, train_state, *batch)[0]
    return train_state.params


@pytest.mark.parametrize(
    ("source", "options", "taken"),
    [
        (lambda: BATCHES, {"epochs": 2}, BATCHES * 2),
        (lambda: iter(BATCHES), {"epochs": 1}, BATCHES),
        (lambda: itertools.cycle(BATCHES), {"epochs": 2, "steps_per_epoch": 3}, (BATCHES * 2)[:6]),
        (lambda: BATCHES, {"epochs": 2, "steps_per_epoch": 4}, (BATCHES * 2)[:8]),
        (lambda: lambda epoch: BATCHES[epoch:], {"epochs": 2}, BATCHES + BATCHES[1:]),
    ],
)
@pytest.mark.breadth
def test_each_kind_of_source_matches_train_step(source, options, taken):
    run = fit_batches(source(), validation=BATCHES[:2], **options)
    close(run.params, train_step_by_step(taken), atol=1e-6)
    expected = numpy_metrics(numpy_logits(run.params, X[:20]), Y[:20])
    close({name: run.history[f"val_{name}"][-1] for name in expected}, expected)


def test_a_source_that_runs_out_or_yields_bad_data_keeps_the_result():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit_batches(iter(BATCHES), epochs=2)
    with pytest.raises(ValueError, match="ran out in epoch 1, after 2 of its 3") as caught:
        fit_batches(iter(BATCHES), epochs=2, steps_per_epoch=3)
    close(caught.value.result.params, train_step_by_step(BATCHES), atol=1e-6)
    with pytest.raises(ValueError, match=r"batch 1 of epoch 2, labels\[0\] is 9") as caught:
        fit_batches(lambda epoch: [BATCHES[0], (X[:1], [9 if epoch == 2 else 0])], epochs=3)
    assert caught.value.result.epochs_run == 2 and caught.value.result.train_state.step == 5


def test_a_loader_runs_on_the_callers_thread_and_may_reuse_its_buffer():
    threads = set()

    def loader(epoch):
        buffers = [np.empty_like(array) for array in BATCHES[0]]
        for batch in BATCHES:
            threads.add(threading.current_thread())
            buffers[0][:], buffers[1][:] = batch
            yield buffers

    close(fit_batches(loader, epochs=1).params, train_step_by_step(BATCHES), atol=1e-6)
    assert threads == {threading.current_thread()}


@pytest.mark.slow
def test_many_batch_sizes_and_lengths_cause_few_compilations(rng, compiles):
    stream = []
    for rows, time in rng.integers(1, 60, size=(40, 2)):
        x = sequences(rng.integers(1, time + 1, size=rows), time=time)
        stream.append((x, rng.integers(4, size=(rows, time))))
    run = fit_batches(stream, epochs=1)
    assert len(compiles) <= 3 * 3 + 4
    params = jax.tree.map(np.float64, PARAMS)
    untrained = fit_batches(stream[:4], epochs=1, optimizer=optax.sgd(0.0))
    x, y = (
        np.concatenate(arrays)
        for arrays in zip(
            *((x.values[x.real_steps], y[x.real_steps]) for x, y in stream[:4]), strict=True
        )
    )
    close(untrained.history["loss"][0], numpy_metrics(numpy_logits(params, x), y)["loss"])
    assert run.train_state.step == 40


class Shuffling:
    """A seeded data loader that yields a different order in each pass."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((X[rows], Y[rows], 1.0 + rows) for rows in self.rng.permutation(50).reshape(5, 10))


@pytest.mark.slow
def test_a_seeded_source_resumes_exactly_from_the_middle_of_an_epoch(tmp_path, monkeypatch):
    def fail_in_second_epoch(source):
        for epoch in range(2):
            yield from itertools.islice(source, 5 - 2 * epoch)
        raise OSError("the disk is gone")

    options = {"epochs": 3, "steps_per_epoch": 5, "ema": 0.5}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr("jaxnn._training.checkpoint._SECONDS_BETWEEN_WRITES", 0)
        patch.setattr(tuning, "CALL_SECONDS", 0)
        fit_batches(fail_in_second_epoch(Shuffling()), checkpoint=tmp_path / "run", **options)
    epochs = []
    resumed = fit_batches(
        Shuffling(), checkpoint=tmp_path / "run", on_report=lambda e, _: epochs.append(e), **options
    )
    reference = fit_batches(Shuffling(), **options)
    assert epochs == [1, 2]
    assert_identical(*((run.params, run.train_state, run.history) for run in (resumed, reference)))
