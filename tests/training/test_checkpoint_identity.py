"""Tests that a checkpoint can only be resumed by the same run, and by one process at a time."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense, Layer, Sequential
from tests.support import KEY, problem, random_params

_, _, X, Y = problem()


class TrainingOnly(Layer):
    function: object

    def forward(self, params, state, x, context):
        return self.function(x) if context.training else x, state


def train(path, scale=1.0, classes=(1, 1, 1, 1), rate=0.1, drop=5000, flip=1, **options):
    """Trains with a checkpoint. Each argument changes the run in one small way."""
    model, table = (
        Sequential([Dense(3, 4), TrainingOnly(lambda x: scale * x)]),
        jnp.array(classes, float),
    )
    return jaxnn.fit(
        model,
        jax.tree.map(lambda a: flip * a, random_params(model)),
        X,
        np.where(np.arange(50) < 20, 0, Y),
        key=KEY,
        loss=lambda z, y: table[y] * jaxnn.softmax_cross_entropy(z, y),
        optimizer=optax.MultiSteps(
            optax.sgd(optax.piecewise_constant_schedule(rate, {drop: 0.1})), 2
        ),
        checkpoint=path,
        **{"epochs": 2} | options,
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run"
    train(path)
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 1.0001}, "model's function"),
        ({"classes": (1, 1, 1, 2)}, "loss"),
        ({"rate": -0.1}, "optimizer"),
        ({"drop": 5001}, "optimizer"),
        ({"flip": -1}, "starting params"),
        ({"ema": 0.5}, "ema"),
        ({"augment": lambda key, x, y: (x, y)}, "augment"),
    ],
)
@pytest.mark.breadth
def test_a_change_to_the_users_code_or_the_initial_params_raises(path, change, message):
    with pytest.raises(ValueError, match=f"different .*{message}"):
        train(path, **change)


@pytest.mark.slow
def test_rebuilt_functions_are_the_same_and_after_an_upgrade_their_results_are_compared(
    path, monkeypatch
):
    assert train(path).epochs_run == 2
    monkeypatch.setattr(optax, "__version__", "another")
    with pytest.warns(UserWarning, match="another optax.*a few rows"):
        train(path)
    with pytest.raises(ValueError, match="different loss"):
        train(path, classes=(2, 1, 1, 1))
    with pytest.raises(ValueError, match="different loss, penalty, model's function"):
        train(path, scale=1.1)
    for change in ({"rate": -0.1}, {"rate": 0.101}, {"drop": 500}):
        with pytest.raises(ValueError, match="different optimizer"):
            train(path, **change)


def train_dense(path, **options):
    return jaxnn.fit(
        Dense(3, 4),
        **{"params": random_params(Dense(3, 4))} | options,
        x=X,
        y=Y,
        key=KEY,
        checkpoint=path,
    )


@pytest.mark.slow
def test_a_concurrent_run_on_the_same_checkpoint_raises(tmp_path):
    def second(*_):
        with pytest.raises(RuntimeError, match="still alive"):
            train_dense(tmp_path / "run", epochs=1)

    train_dense(tmp_path / "run", epochs=1, on_report=second)
    assert train_dense(tmp_path / "run", epochs=2).epochs_run == 2 and os.listdir(tmp_path) == [
        "run"
    ]


@pytest.mark.slow
def test_an_unwritable_folder_raises_before_the_first_step(tmp_path, monkeypatch):
    train_dense(tmp_path / "done", epochs=1)

    def read_only(lock):  # Real file permissions would not stop the superuser.
        raise PermissionError(13, "Permission denied", lock.lock_file)

    monkeypatch.setattr("filelock.FileLock.acquire", read_only)
    with pytest.raises(PermissionError, match="run"):
        train_dense(tmp_path / "run", epochs=1, on_report=lambda *_: pytest.fail("it took a step"))
    assert train_dense(tmp_path / "done", epochs=1).epochs_run == 1


@pytest.mark.devices
def test_resuming_keeps_the_device_and_a_flipped_bit_raises(tmp_path):
    path, device = tmp_path / "run", jax.devices("cpu")[2]
    params = jax.device_put(random_params(Dense(3, 4)), device)
    train_dense(path, epochs=1, params=params)
    assert train_dense(path, epochs=2, params=params).params["bias"].devices() == {device}
    content = bytearray(path.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        train_dense(path, epochs=3, params=params)
