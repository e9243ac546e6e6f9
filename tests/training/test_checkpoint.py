"""Tests checkpoint files. The runs that get killed execute this file as a script."""

import os
import signal
import sys
import time
from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import tuning
from tests.support import KEY, assert_identical, dropout_batch_norm_model, problem, start_python

ADAM = optax.adam(0.01)


def train(kind="fit", **changes):
    """Runs `jaxnn.fit` or `jaxnn.sweep`, as `kind` says, with `changes` to the usual options."""
    model, params, x, y = problem(model=dropout_batch_norm_model())
    options = {"model": model, "x": x, "y": y, "key": KEY, "epochs": 6, "batch_size": 16}
    options |= {"validation": (x[:20], y[:20]), "patience": 150}
    specific = {"params": params, "optimizer": ADAM} if kind == "fit" else {"repeats": 3}
    return getattr(jaxnn, kind)(**options | specific | changes)


def result_fields(run):
    return run.params, run.state, run.history, run.train_state, run.best_epoch, run.epochs_run


@pytest.mark.parametrize("kind", ["fit", "sweep"])
@pytest.mark.slow
def test_more_epochs_continue_a_finished_run(tmp_path, kind):
    path, epochs = tmp_path / "run", []
    first = train(kind, epochs=2, checkpoint=path)
    assert_identical(result_fields(train(kind, epochs=2, checkpoint=path)), result_fields(first))
    resumed = train(kind, checkpoint=path, on_report=lambda epoch, _: epochs.append(epoch))
    assert epochs == [2, 3, 4, 5]
    assert_identical(result_fields(resumed), result_fields(train(kind)))


@pytest.mark.slow
def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(tmp_path, monkeypatch):
    write = jaxnn._files.storage.write

    def write_and_stop(path, kind, record, tensors):
        write(path, kind, record, tensors)
        if tensors["runs/0/position"][1] == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jaxnn._training.checkpoint._SECONDS_BETWEEN_WRITES", 0)
        patch.setattr(tuning, "CALL_SECONDS", 0)
        patch.setattr("jaxnn._files.storage.write", write_and_stop)
        train(checkpoint=tmp_path / "run")
    assert_identical(result_fields(train(checkpoint=tmp_path / "run")), result_fields(train()))


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("kind", "signal_name"), [("fit", "SIGKILL"), ("sweep", "SIGKILL"), ("fit", "SIGINT")]
)
@pytest.mark.slow
def test_a_killed_run_resumes_to_exactly_the_same_result(tmp_path, kind, signal_name):
    path = tmp_path / "run"
    with start_python(__file__, kind, path) as process:
        try:
            assert process.stdout.readline() == "under way\n", process.stderr.read()
            time.sleep(0.05)
            process.send_signal(getattr(signal, signal_name))
            assert process.wait(60) == -getattr(signal, signal_name)
        finally:
            process.kill()
    epochs = []
    resumed = train(kind, epochs=400, checkpoint=path, on_report=lambda e, _: epochs.append(e))
    assert epochs[0] >= 3
    assert_identical(result_fields(resumed), result_fields(train(kind, epochs=400)))


@pytest.mark.slow
def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "run"
    train(epochs=2, checkpoint=path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        train(checkpoint=path)
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["run"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The path of a checkpoint whose run has finished."""
    path = tmp_path_factory.mktemp("finished") / "run"
    train(checkpoint=path)
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": jax.random.key(1)}, "key"),
        ({"y": np.roll(problem()[3], 1)}, "data set"),
        ({"weights": np.arange(50)}, "data set"),
        ({"batch_size": 17}, "batch_size"),
        ({"patience": 9}, "patience"),
        ({"optimizer": optax.adam(0.0101)}, "optimizer"),
        ({"optimizer": optax.adam(0.01, b2=0.99)}, "optimizer"),
        ({"optimizer": optax.adamw(0.01)}, "optimizer"),
        ({"optimizer": optax.adam(optax.cosine_decay_schedule(0.01, 10**6))}, "optimizer"),
        ({"penalty": jaxnn.l2_penalty(1e-6)}, "penalty"),
        ({"loss": partial(jaxnn.softmax_cross_entropy, label_smoothing=0.1)}, "loss"),
        ({"params": dropout_batch_norm_model().init(KEY)}, "starting params"),
        ({"model": jaxnn.mlp([3, 8, 4]), "params": problem()[1]}, "model"),
        ({"epochs": 5}, "already past"),
    ],
)
def test_a_checkpoint_of_another_run_is_rejected_and_not_modified(finished, changes, message):
    before = finished.read_bytes()
    with pytest.raises(ValueError, match=message):
        train(checkpoint=finished, **changes)
    assert finished.read_bytes() == before


def test_an_equal_rebuilt_optimizer_can_resume(finished):
    assert train(checkpoint=finished, optimizer=optax.adam(0.01)).epochs_run == 6


def test_an_unrelated_file_or_a_missing_folder_raises(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(ValueError, match="no safetensors file"):
        train(checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "my notes"
    with pytest.raises(FileNotFoundError, match="folder"):
        train(checkpoint=tmp_path / "missing" / "run")


def _print_when_under_way(epoch, _):
    if epoch == 3:
        print("under way", flush=True)
    if epoch == 100:  # However late the signal comes, the run is unfinished.
        time.sleep(120)


if __name__ == "__main__":
    jax.config.update("jax_default_matmul_precision", "highest")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    train(
        sys.argv[1],
        epochs=400,
        checkpoint=sys.argv[2],
        checkpoint_every=1,
        on_report=_print_when_under_way,
    )
