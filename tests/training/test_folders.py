"""Checkpoints in a folder, which Orbax writes."""

import os
import signal
import sys

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import CheckpointFolder, fit
from tests.support import KEY, busy_model, close, output_of, problem, same_bits, start_python

MODEL, PARAMS, X, Y = problem(model=busy_model())
ADAM = optax.adam(0.02)
OPTIONS = {"key": KEY, "optimizer": ADAM, "batch_size": 12, "validation": (X[:9], Y[:9])}
OPTIONS |= {"report_every": 2, "patience": 50, "ema": 0.5}


def listing(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_it_resumes_keeps_the_latest_and_leaves_another_runs_alone(tmp_path):
    folder = CheckpointFolder(tmp_path / "new" / "run")
    part = fit(MODEL, PARAMS, X, Y, steps=6, checkpoint=folder, checkpoint_every=2, **OPTIONS)
    assert sorted(os.listdir(folder.path)) == ["4", "6"]
    same_bits(jaxnn.load_train_state(folder.path, MODEL, ADAM), part.train_state)
    before = listing(folder.path)
    with pytest.raises(ValueError, match="another run, with a different data set"):
        fit(MODEL, PARAMS, X, Y[::-1], steps=9, checkpoint=folder, **OPTIONS)
    assert listing(folder.path) == before
    resumed = fit(MODEL, PARAMS, X, Y, steps=9, checkpoint=folder, **OPTIONS)
    whole = fit(MODEL, PARAMS, X, Y, steps=9, **OPTIONS)
    same_bits((resumed.train_state, resumed.history), (whole.train_state, whole.history))
    (tmp_path / "theirs" / "100").mkdir(parents=True)
    with pytest.raises(ValueError, match="jaxnn did not write"):
        fit(
            MODEL,
            PARAMS,
            X,
            Y,
            steps=2,
            checkpoint=CheckpointFolder(tmp_path / "theirs"),
            **OPTIONS,
        )
    assert os.listdir(tmp_path / "theirs") == ["100"]


@pytest.mark.parametrize("damage", ["bit", "zeros", "digit"])
@pytest.mark.breadth
def test_a_damaged_folder_is_refused(tmp_path, damage):
    folder = CheckpointFolder(tmp_path)
    fit(MODEL, PARAMS, X, Y, steps=2, checkpoint=folder, **OPTIONS)
    path = tmp_path / "2" / "tensors" / "runs-0-learner-train_state-params-0-weight" / "0.0"
    path = tmp_path / "2" / "jaxnn" / "metadata" if damage == "digit" else path
    content = bytearray(path.read_bytes())
    if damage == "bit":
        content[5] ^= 1
    elif damage == "zeros":
        content[8:16] = bytes(8)
    else:
        content = content.replace(b'"patience": 50', b'"patience": 51')
    path.write_bytes(content)
    with pytest.raises(ValueError, match="does not match its checksum"):
        fit(MODEL, PARAMS, X, Y, steps=4, checkpoint=folder, **OPTIONS)
    with pytest.raises(ValueError, match="does not match its checksum"):
        jaxnn.load_train_state(folder, MODEL, ADAM)


@pytest.mark.slow
def test_a_sweep_resumes(tmp_path):
    options = {"key": KEY, "repeats": 3, "checkpoint": CheckpointFolder(tmp_path), "folds": 2}
    jaxnn.sweep(MODEL, X, Y, epochs=2, **options)
    resumed = jaxnn.sweep(MODEL, X, Y, epochs=4, **options)
    whole = jaxnn.sweep(MODEL, X, Y, epochs=4, **options | {"checkpoint": None})
    same_bits((resumed.params, resumed.history), (whole.params, whole.history))


@pytest.mark.devices
@pytest.mark.breadth
@pytest.mark.parametrize("kind", [CheckpointFolder, str])
def test_sharded_params_resume_on_other_devices(tmp_path, kind):
    model, params, x, y = problem((3, 512, 4))
    options = {"key": KEY, "optimizer": ADAM, "batch_size": 12}

    def on(count):
        mesh = jax.make_mesh((count,), ("all",), devices=jax.devices("cpu")[:count])
        return mesh, jax.device_put(params, jaxnn.shardings(model, mesh))

    checkpoint = kind(tmp_path / "run")
    fit(model, on(4)[1], x, y, steps=3, checkpoint=checkpoint, **options)
    mesh, start = on(2)
    state = jaxnn.load_train_state(checkpoint, model, ADAM, mesh=mesh)
    assert state.opt_state[0].mu[0]["weight"].addressable_shards[0].data.shape == (3, 256)
    whole = fit(model, params, x, y, steps=7, **options)
    close(fit(model, state, x, y, steps=4, **options).params, whole.params, atol=1e-5)
    resumed = fit(model, start, x, y, steps=7, checkpoint=checkpoint, **options)
    close(resumed.params, whole.params, atol=1e-5)


def wide_run(folder, **options):
    model, params, x, y = problem((3, 4096, 4))
    every = {"report_every": 1} | ({"checkpoint_every": 1, "checkpoint": folder} if folder else {})
    return fit(
        model, params, x, y, key=KEY, optimizer=ADAM, batch_size=12, steps=6, **every, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["kill", "full"])
def test_a_kill_or_a_full_disk_within_a_write_loses_nothing(tmp_path, trouble):
    process = start_python(__file__, tmp_path, trouble)
    if trouble == "kill":
        process.communicate(timeout=300)
        assert process.returncode == -signal.SIGKILL
        assert any("tmp" in name for name in os.listdir(tmp_path))
    else:
        assert output_of(process).split()[-1] in ("4", "5")
    heard = []
    resumed = wide_run(CheckpointFolder(tmp_path), on_report=lambda entry, _: heard.append(entry))
    assert heard == [3, 4, 5] and sorted(os.listdir(tmp_path)) == ["5", "6"]
    close(resumed.params, wide_run(None).params, atol=1e-6)


if __name__ == "__main__":
    import resource
    import time
    from pathlib import Path

    from orbax.checkpoint import JsonCheckpointHandler

    path, save = Path(sys.argv[1]), JsonCheckpointHandler._save_fn

    async def killed(*arguments):
        await save(*arguments)
        if (path / "3").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    def fill_the_disk(entry, _):
        while entry == 3 and not (path / "3").exists():
            time.sleep(0.01)
        if entry == 3:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    if sys.argv[2] == "kill":
        JsonCheckpointHandler._save_fn = killed
    with pytest.raises(OSError, match="earlier ones are whole") as caught:
        wide_run(CheckpointFolder(path), on_report=fill_the_disk if sys.argv[2] == "full" else None)
    assert np.isfinite(caught.value.result.history["loss"]).all()
    print(caught.value.result.epochs_run)
