import itertools
import threading
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import tuning
from tests.support import KEY, close, numpy_figures, numpy_logits, problem, same_bits, sequences

MODEL, PARAMS, X, Y = problem()
SGD = optax.sgd(0.1)
BATCHES = [(X[i : i + 10], Y[i : i + 10]) for i in range(0, 50, 10)]
fit_batches = partial(jaxnn.fit_batches, MODEL, PARAMS, key=KEY, optimizer=SGD)


def by_steps(batches):
    now = jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY)
    for batch in batches:
        now = jaxnn.train_step(MODEL, SGD, now, *batch)[0]
    return now.params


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
def test_each_kind_of_source(source, options, taken):
    run = fit_batches(source(), validation=BATCHES[:2], **options)
    close(run.params, by_steps(taken), atol=1e-6)
    right = numpy_figures(numpy_logits(run.params, X[:20]), Y[:20])
    close({name: run.history[f"val_{name}"][-1] for name in right}, right)


def test_a_source_that_ends_or_goes_bad_keeps_the_result():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        fit_batches(iter(BATCHES), epochs=2)
    with pytest.raises(ValueError, match="ran out in epoch 1, after 2 of its 3") as caught:
        fit_batches(iter(BATCHES), epochs=2, steps_per_epoch=3)
    close(caught.value.result.params, by_steps(BATCHES), atol=1e-6)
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

    close(fit_batches(loader, epochs=1).params, by_steps(BATCHES), atol=1e-6)
    assert threads == {threading.current_thread()}


@pytest.mark.slow
def test_many_sizes_and_lengths_compile_few_programs(rng, compiles):
    stream = []
    for rows, time in rng.integers(1, 60, size=(40, 2)):
        x = sequences(rng.integers(1, time + 1, size=rows), time=time)
        stream.append((x, rng.integers(4, size=(rows, time))))
    run = fit_batches(stream, epochs=1)
    assert len(compiles) <= 3 * 3 + 4
    params = jax.tree.map(np.float64, PARAMS)
    still = fit_batches(stream[:4], epochs=1, optimizer=optax.sgd(0.0))
    x, y = (
        np.concatenate(own)
        for own in zip(
            *((x.values[x.real_steps], y[x.real_steps]) for x, y in stream[:4]), strict=True
        )
    )
    close(still.history["loss"][0], numpy_figures(numpy_logits(params, x), y)["loss"])
    assert run.train_state.step == 40


class Shuffling:
    """Like a seeded data loader, it gives another order each time."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return ((X[rows], Y[rows], 1.0 + rows) for rows in self.rng.permutation(50).reshape(5, 10))


@pytest.mark.slow
def test_a_seeded_source_resumes_to_the_bit_from_the_middle_of_an_epoch(tmp_path, monkeypatch):
    def dying(source):
        for epoch in range(2):
            yield from itertools.islice(source, 5 - 2 * epoch)
        raise OSError("the disk is gone")

    options = {"epochs": 3, "steps_per_epoch": 5, "ema": 0.5}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr("jaxnn._training.checkpoint._SECONDS_BETWEEN_WRITES", 0)
        patch.setattr(tuning, "CALL_SECONDS", 0)
        fit_batches(dying(Shuffling()), checkpoint=tmp_path / "run", **options)
    epochs = []
    resumed = fit_batches(
        Shuffling(), checkpoint=tmp_path / "run", on_report=lambda e, _: epochs.append(e), **options
    )
    whole = fit_batches(Shuffling(), **options)
    assert epochs == [1, 2]
    same_bits(*((run.params, run.train_state, run.history) for run in (resumed, whole)))
