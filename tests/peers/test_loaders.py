"""Real data loaders, files and modules of other libraries."""

import itertools
from functools import partial

import equinox
import grain
import h5py
import jax
import optax
import pytest
import torch
import zarr

import jaxnn
from jaxnn._backend import tuning
from tests.support import KEY, assert_identical, close, numpy_logits, numpy_metrics, problem

MODEL, PARAMS, X, Y = problem()
SGD = optax.sgd(0.1)
fit_batches = partial(jaxnn.fit_batches, MODEL, PARAMS, key=KEY, optimizer=SGD)


def pytorch():
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return torch.utils.data.DataLoader(
        data, 16, shuffle=True, generator=torch.Generator().manual_seed(0)
    )


def grains():
    return (
        grain.MapDataset.source(list(zip(X, Y, strict=True))).shuffle(0).batch(16).to_iter_dataset()
    )


@pytest.mark.parametrize("make", [pytorch, grains])
def test_a_loader_scores_trains_and_resumes(make, tmp_path):
    close(jaxnn.evaluate_batches(MODEL, PARAMS, make()), numpy_metrics(numpy_logits(PARAMS, X), Y))
    now, loader = jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY), make()
    for x, y in itertools.chain(loader, loader, loader):
        now = jaxnn.train_step(MODEL, SGD, now, x, y)[0]
    whole = fit_batches(make(), epochs=3, validation=make())
    close(whole.params, now.params, atol=1e-6)
    fit_batches(make(), epochs=2, validation=make(), checkpoint=tmp_path / "run")
    resumed = fit_batches(make(), epochs=3, validation=make(), checkpoint=tmp_path / "run")
    assert_identical(resumed.train_state, whole.train_state)


def test_h5py_and_zarr(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MAX_DATASET_BYTES_ON_DEVICE", 0)
    monkeypatch.setattr(tuning, "PIECE_ELEMENTS", 100)
    options = {"key": KEY, "epochs": 2, "batch_size": 8, "folds": 2}
    right = jaxnn.sweep(MODEL, X, Y, **options)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        x = file.create_dataset("x", data=X)
        y = zarr.create_array(tmp_path / "y.zarr", data=Y, chunks=(7,))
        close(jaxnn.evaluate(MODEL, PARAMS, x, y), numpy_metrics(numpy_logits(PARAMS, X), Y))
        assert_identical(
            jaxnn.sweep(MODEL, x, y, checkpoint=tmp_path / "run", **options).history, right.history
        )


def test_an_equinox_module(tmp_path):
    first, second = (equinox.nn.MLP(3, 2, 4, 1, key=key) for key in jax.random.split(KEY))
    jaxnn.save(tmp_path / "module", None, first)
    assert_identical(jaxnn.load(tmp_path / "module", like=second).params(X[0]), first(X[0]))


def test_a_distributed_sampler_is_told_each_epoch_and_a_bfloat16_tensor_gets_advice():
    data = torch.utils.data.TensorDataset(torch.arange(8.0)[:, None], torch.zeros(8, 1))
    sampler, orders = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0), []

    def collate(pairs):
        orders.append(tuple(int(x) for x, _ in pairs))
        return torch.utils.data.default_collate(pairs)

    loader = torch.utils.data.DataLoader(data, 8, sampler=sampler, collate_fn=collate)
    model, options = jaxnn.Dense(1, 1), {"key": KEY, "epochs": 3, "loss": jaxnn.squared_error}
    jaxnn.fit_batches(model, model.init(KEY), loader, **options)
    assert len(set(orders)) == 3
    with pytest.raises(TypeError, match=r"add \.float\(\)"):
        jaxnn.fit(model, model.init(KEY), *(a.bfloat16() for a in data.tensors), **options)
