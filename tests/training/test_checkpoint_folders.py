"""Tests `CheckpointFolder`, which Orbax writes. Runs that crash execute this file as a script."""

import os
import signal
import sys

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import CheckpointFolder, fit
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    output_of,
    problem,
    start_python,
)

MODEL, PARAMS, X, Y = problem(model=dropout_batch_norm_model())
ADAM = optax.adam(0.02)
OPTIONS = {"key": KEY, "optimizer": ADAM, "batch_size": 12, "validation": (X[:9], Y[:9])}
OPTIONS |= {"report_every": 2, "patience": 50, "ema": 0.5}


def read_all_files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_a_folder_resumes_keeps_the_latest_steps_and_rejects_other_runs(tmp_path):
    folder = CheckpointFolder(tmp_path / "new" / "run")
    partial_run = fit(
        MODEL, PARAMS, X, Y, steps=6, checkpoint=folder, checkpoint_every=2, **OPTIONS
    )
    assert sorted(os.listdir(folder.path)) == ["4", "6"]
    assert_identical(jaxnn.load_train_state(folder.path, MODEL, ADAM), partial_run.train_state)
    before = read_all_files(folder.path)
    with pytest.raises(ValueError, match="another run, with a different data set"):
        fit(MODEL, PARAMS, X, Y[::-1], steps=9, checkpoint=folder, **OPTIONS)
    assert read_all_files(folder.path) == before
    resumed = fit(MODEL, PARAMS, X, Y, steps=9, checkpoint=folder, **OPTIONS)
    reference = fit(MODEL, PARAMS, X, Y, steps=9, **OPTIONS)
    assert_identical(
        (resumed.train_state, resumed.history), (reference.train_state, reference.history)
    )


@pytest.mark.parametrize("damage", ["bit", "zeros", "digit", "dtype", "lost chunk"])
@pytest.mark.breadth
@pytest.mark.slow
def test_a_damaged_folder_raises(tmp_path, damage):
    folder = CheckpointFolder(tmp_path)
    fit(MODEL, PARAMS, X, Y, steps=2, checkpoint=folder, **OPTIONS)
    path = tmp_path / "2" / "tensors" / "runs-0-learner-train_state-params-0-weight" / "0.0"
    path = tmp_path / "2" / "jaxnn" / "metadata" if damage == "digit" else path
    path = path.with_name(".zarray") if damage == "dtype" else path
    content = bytearray(path.read_bytes())
    if damage == "bit":
        content[5] ^= 1
    elif damage == "zeros":
        content[8:16] = bytes(8)
    elif damage == "dtype":
        content = content.replace(b"<f4", b"<i4")
    else:
        content = content.replace(b'"patience": 50', b'"patience": 51')
    path.write_bytes(content)
    if damage == "lost chunk":
        path.unlink()
    with pytest.raises(ValueError, match="is damaged"):
        fit(MODEL, PARAMS, X, Y, steps=4, checkpoint=folder, **OPTIONS)
    with pytest.raises(ValueError, match="is damaged"):
        jaxnn.load_train_state(folder, MODEL, ADAM)


@pytest.mark.slow
def test_a_sweep_resumes(tmp_path):
    options = {"key": KEY, "repeats": 3, "checkpoint": CheckpointFolder(tmp_path), "folds": 2}
    jaxnn.sweep(MODEL, X, Y, epochs=2, **options)
    resumed = jaxnn.sweep(MODEL, X, Y, epochs=4, **options)
    reference = jaxnn.sweep(MODEL, X, Y, epochs=4, **options | {"checkpoint": None})
    assert_identical((resumed.params, resumed.history), (reference.params, reference.history))


@pytest.mark.devices
@pytest.mark.breadth
@pytest.mark.parametrize("kind", [CheckpointFolder, str])
@pytest.mark.slow
def test_sharded_params_resume_on_other_devices(tmp_path, kind):
    model, params, x, y = problem((3, 512, 4))
    options = {"key": KEY, "optimizer": ADAM, "batch_size": 12}

    def shard_over(count):
        mesh = jax.make_mesh((count,), ("all",), devices=jax.devices("cpu")[:count])
        return mesh, jax.device_put(params, jaxnn.shardings(model, mesh))

    checkpoint = kind(tmp_path / "run")
    fit(model, shard_over(4)[1], x, y, steps=3, checkpoint=checkpoint, **options)
    mesh, start = shard_over(2)
    state = jaxnn.load_train_state(checkpoint, model, ADAM, mesh=mesh)
    assert state.opt_state[0].mu[0]["weight"].addressable_shards[0].data.shape == (3, 256)
    reference = fit(model, params, x, y, steps=7, **options)
    close(fit(model, state, x, y, steps=4, **options).params, reference.params, atol=1e-5)
    resumed = fit(model, start, x, y, steps=7, checkpoint=checkpoint, **options)
    close(resumed.params, reference.params, atol=1e-5)


def train_large_model(folder, **options):
    model, params, x, y = problem((3, 4096, 4))
    every = {"report_every": 1} | ({"checkpoint_every": 1, "checkpoint": folder} if folder else {})
    return fit(
        model, params, x, y, key=KEY, optimizer=ADAM, batch_size=12, steps=6, **every, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["kill", "full"])
def test_a_kill_or_a_full_disk_within_a_write_loses_nothing(tmp_path, failure):
    process = start_python(__file__, tmp_path, failure)
    if failure == "kill":
        process.communicate(timeout=300)
        assert process.returncode == -signal.SIGKILL
        assert any("tmp" in name for name in os.listdir(tmp_path))
    else:
        assert output_of(process).split()[-1] in ("4", "5")
    received = []
    resumed = train_large_model(
        CheckpointFolder(tmp_path), on_report=lambda report, _: received.append(report)
    )
    assert received == [3, 4, 5] and sorted(os.listdir(tmp_path)) == ["5", "6"]
    close(resumed.params, train_large_model(None).params, atol=1e-6)


if __name__ == "__main__":
    import resource
    import time
    from pathlib import Path

    from orbax.checkpoint import JsonCheckpointHandler

    path, save = Path(sys.argv[1]), JsonCheckpointHandler._save_fn

    async def save_and_kill(*arguments):
        await save(*arguments)
        if (path / "3").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    def fill_the_disk(report, _):
        while report == 3 and not (path / "3").exists():
            time.sleep(0.01)
        if report == 3:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    if sys.argv[2] == "kill":
        JsonCheckpointHandler._save_fn = save_and_kill
    with pytest.raises(OSError, match="earlier ones are whole") as caught:
        train_large_model(
            CheckpointFolder(path), on_report=fill_the_disk if sys.argv[2] == "full" else None
        )
    assert np.isfinite(caught.value.result.history["loss"]).all()
    print(caught.value.result.epochs_run)
