"""Tests that checkpoints lose nothing: no file of the user's, no row of the data and no change."""

import dataclasses
import os
import shutil
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import CheckpointFolder, Dense
from jaxnn._files import checksums
from tests.support import KEY, ROOT, assert_identical, problem, random_params

MODEL, PARAMS, X, Y = problem((3, 4))
ADAM = optax.adam(0.02)


def train(checkpoint, steps, **options):
    options = {"key": KEY, "optimizer": ADAM, "batch_size": 10, "report_every": 2} | options
    return jaxnn.fit(MODEL, PARAMS, X, Y, steps=steps, checkpoint=checkpoint, **options)


def write_note(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def list_files(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_users_files_in_a_folder_are_kept_and_the_run_is_saved(tmp_path):
    names = "1/notes.txt", "100/notes.txt", "007/a", "6", "jaxnn/a", "3.orbax-checkpoint-tmp/a"
    notes = {write_note(tmp_path / name) for name in names}

    def write_samples(_, metrics):  # This runs just before the checkpoint of that step is written.
        if metrics["step"] != 6:
            notes.add(write_note(tmp_path / str(metrics["step"]) / "sample.txt"))

    folder = CheckpointFolder(tmp_path, keep=1)
    train(folder, 2)
    notes |= {write_note(tmp_path / "2" / name) for name in ("a", "tensors/a", "jaxnn/a")}
    train(folder, 8, checkpoint_every=2, on_report=write_samples)
    assert list_files(tmp_path) - list_files(tmp_path / "8-jaxnn") == notes
    reports = []
    resumed = train(folder, 10, on_report=lambda report, _: reports.append(report))
    assert reports == [4] and all(note.read_text() == "mine" for note in notes)
    assert_identical(resumed.train_state, train(None, 10).train_state)


@pytest.mark.slow
def test_a_checkpoint_that_the_user_has_linked_to_is_not_deleted(tmp_path):
    train(CheckpointFolder(tmp_path / "first"), 2)
    before = list_files(tmp_path / "first")
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / "2").symlink_to(tmp_path / "first" / "2")
    train(CheckpointFolder(tmp_path / "second", keep=1), 4)
    assert list_files(tmp_path / "first") == before


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["empty", "cut", "null", "missing", "no folder"])
def test_a_lost_record_is_named_as_the_cause(tmp_path, damage):
    train(CheckpointFolder(tmp_path), 4, checkpoint_every=2)
    record = tmp_path / "4" / "jaxnn" / "metadata"
    record.write_text({"cut": record.read_text()[:99], "null": "null"}.get(damage, ""))
    if damage == "missing":
        record.unlink()
    if damage == "no folder":
        shutil.rmtree(record.parent)
    with pytest.raises(ValueError, match=r"4 is damaged: its record.*move this folder away"):
        train(CheckpointFolder(tmp_path), 6)
    (tmp_path / "4").rename(tmp_path / "damaged")
    assert jaxnn.load_train_state(tmp_path, MODEL, ADAM).step == 2


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("gs://bucket/run"), Path("s3://b/run")])
def test_a_url_raises_and_nothing_is_written(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: CheckpointFolder(url),
        lambda: train(url, 2),
        lambda: jaxnn.load_train_state(url, MODEL, ADAM),
        lambda: jaxnn.save(url, MODEL, PARAMS),
    ):
        with pytest.raises(ValueError, match="is a URL"):
            call()
    assert not os.listdir(tmp_path)


def test_the_checksum_of_a_complex_tensor_covers_both_parts():
    z = np.array([3 + 4j, 1j], np.complex64)
    found = checksums.tensor_checksums({"host": z, "device": jnp.array(z), "conjugate": z.conj()})
    assert found["host"] == found["device"] != found["conjugate"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [CheckpointFolder, Path])
def test_ctrl_c_within_a_write_keeps_that_checkpoint(tmp_path, monkeypatch, kind):
    def interrupting(function):
        def call(*arguments, **options):
            signal.raise_signal(signal.SIGINT)
            return function(*arguments, **options)

        return call

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupting(os.replace))
        patch.setattr(checksums, "tensor_checksums", interrupting(checksums.tensor_checksums))
        train(kind(tmp_path / "run"), 8, checkpoint_every=4)
    assert jaxnn.load_train_state(tmp_path / "run", MODEL, ADAM).step == 4


@pytest.fixture
def restore_sigterm():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.slow
@pytest.mark.usefixtures("restore_sigterm")
@pytest.mark.parametrize("exits", [False, True])
def test_the_users_sigterm_handler_runs_after_the_save_and_decides(tmp_path, exits):
    path, saved_steps = tmp_path / "run", []

    def handler(*_):
        saved_steps.append(int(jaxnn.load_train_state(path, MODEL, ADAM).step))
        if exits:
            raise SystemExit(7)

    def terminate(_, metrics):
        if metrics["step"] == 4:
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, handler)
    try:
        result = train(path, 8, on_report=terminate)
    except SystemExit as error:
        assert error.code == 7
        result = error.result
    assert saved_steps == [4] and result.train_state.step == (4 if exits else 8)
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.slow
@pytest.mark.usefixtures("restore_sigterm")
def test_sigterm_at_the_last_report_is_not_dropped(tmp_path):
    path, saved = tmp_path / "run", []
    signal.signal(signal.SIGTERM, lambda *_: saved.append(path.exists()))
    train(path, 2, on_report=lambda *_: signal.raise_signal(signal.SIGTERM))
    assert saved == [True]


@pytest.mark.slow
def test_optimizer_state_never_goes_to_another_part(tmp_path):
    dense, path = Dense(3, 3), tmp_path / "run"
    model = jaxnn.Sequential({"encode": jaxnn.Frozen(dense), "decode": dense})
    options = {"key": KEY, "optimizer": ADAM, "epochs": 1, "checkpoint": path}
    run = jaxnn.fit(model, random_params(model), X, Y % 3, **options)
    assert_identical(jaxnn.load_train_state(path, model, ADAM), run.train_state)
    other = jaxnn.Sequential({"encode": dense, "decode": jaxnn.Frozen(dense)})
    with pytest.raises(ValueError, match="no optimizer state for the param encode/"):
        jaxnn.load_train_state(path, other, ADAM)


def test_a_checkpoint_of_format_2_does_not_load_into_renamed_layers():
    def load(*names):
        path = ROOT / "tests/fixtures/named_layers_run_v2.safetensors"
        model = jaxnn.Sequential(dict.fromkeys(names, Dense(1, 1, use_bias=False)))
        return jaxnn.load_train_state(path, model, optax.sgd(0.0)).params

    assert load("encode", "decode") == {"encode": {"weight": 1}, "decode": {"weight": 2}}
    with pytest.raises(ValueError, match="other names"):
        load("first", "second")


def regress(path, delta=100.0, clip=100.0, l2=1e-9, skip_above=1e4):
    optimizer = optax.MultiSteps(
        optax.chain(optax.clip_by_global_norm(clip), ADAM),
        2,
        should_skip_update_fn=lambda *a: optax.skip_large_updates(*a, skip_above**2),
    )
    return jaxnn.fit(
        MODEL,
        PARAMS,
        X,
        X[:, [0, 1, 2, 0]],
        key=KEY,
        epochs=2,
        loss=lambda z, y: optax.huber_loss(z, y, delta=delta).mean(-1),
        optimizer=optimizer,
        penalty=jaxnn.l2_penalty(l2),
        checkpoint=path,
    )


@pytest.mark.slow
def test_after_an_upgrade_a_threshold_that_the_data_has_not_reached_is_compared(
    tmp_path, monkeypatch
):
    regress(path := tmp_path / "run")
    monkeypatch.setattr(optax, "__version__", "another")
    with pytest.warns(UserWarning, match="another optax"):
        regress(path)
    for what, change in (
        ("loss", {"delta": 1000.0}),
        ("optimizer", {"clip": 1000.0}),
        ("penalty", {"l2": 2e-9}),
    ):
        with pytest.raises(ValueError, match=f"different {what}"):
            regress(path, **change)


def count_rows(params, ids):
    return params["seen"][ids]


# Each time that a row is trained on, its param grows.
COUNTING = {"key": KEY, "optimizer": optax.sign_sgd(1.0), "loss": lambda seen, _: -seen}
IDS, UNSEEN = np.arange(48), {"seen": np.zeros(48, np.float32)}


class Batches:
    """A loader over `IDS`."""

    def __init__(self, size):
        self.size, self.start, self.index = size, 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.index in range(start + 1, -(-48 // self.size) + 1):  # noqa: B020
            yield (IDS[(self.index - 1) * self.size :][: self.size],) * 2


class StatefulBatches(Batches):
    """A loader whose state counts batches, as Grain's does."""

    def get_state(self):
        return self.index

    def set_state(self, index):
        self.start = index


@pytest.mark.slow
@pytest.mark.parametrize("loader", [Batches, StatefulBatches])
@pytest.mark.parametrize("size", [4, 12, 20])
def test_a_loader_with_another_batch_size_gives_each_row_once(tmp_path, loader, size):
    state = jaxnn.fit_batches(count_rows, UNSEEN, loader(8), steps=2, **COUNTING).train_state
    for epochs in (1, 2):  # The second call resumes from the checkpoint of the first.
        options = COUNTING | {"epochs": epochs, "checkpoint": tmp_path / "run"}
        run = jaxnn.fit_batches(count_rows, state, loader(size), **options)
        assert run.params["seen"].tolist() == [epochs] * 48


@pytest.mark.slow
def test_another_batch_size_raises_if_the_position_is_a_number_of_batches():
    options = COUNTING | {"epochs": 1, "steps_per_epoch": 2}
    state = jaxnn.fit_batches(count_rows, UNSEEN, Batches(8), **options).train_state
    with pytest.raises(ValueError, match=r"batches of 8 rows.*batches of 4"):
        jaxnn.fit_batches(count_rows, state, Batches(4), **options)
    jaxnn.fit_batches(count_rows, dataclasses.replace(state, progress=None), Batches(4), **options)


@pytest.mark.slow
@pytest.mark.parametrize("pads", [False, True])
def test_going_on_with_a_full_batch_first_finishes_the_epoch(pads):
    def model(params, ids):
        return count_rows(params, ids)

    def loss(seen, _):
        return -seen

    model.traits = loss.traits = jaxnn.Traits() if pads else None
    options = COUNTING | {"loss": loss}
    state = jaxnn.fit(model, UNSEEN, IDS, steps=2, batch_size=8, **options).train_state
    run = jaxnn.fit(model, state, IDS, epochs=3, batch_size=None, **options)
    assert run.params["seen"].tolist() == [3] * 48
