"""Tests behaviour that only an accelerator triggers, by patching it in on CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._backend.gpu import rules as gpu_rules
from jaxnn._core import sums
from tests.support import (
    KEY,
    close,
    dropout_batch_norm_model,
    problem,
    random_params,
    record_chunks,
)

SGD = optax.sgd(0.1)


@pytest.mark.devices
def test_the_target_is_the_default_device_unless_an_array_is_committed():
    first, second, third = jax.devices("cpu")[:3]
    with jax.default_device(second):
        assert devices.device_of(jnp.ones(1)) == second
        assert devices.device_of([np.ones(1), jax.device_put(1, third)]) == third
    with jax.default_device("cpu"):
        assert devices.device_of(()) == first


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 4])
def test_grouping_training_steps_as_on_a_gpu_gives_the_same_run(monkeypatch, batch_size):
    model, params, x, y = problem(model=dropout_batch_norm_model())
    options = {"key": KEY, "epochs": 60, "optimizer": SGD, "batch_size": batch_size}
    train = functools.partial(jaxnn.fit, model, params, x, y, patience=3, min_delta=0.05, **options)
    single = train(validation=(x, y))
    monkeypatch.setattr(cpu_rules, "steps_per_stop_check", lambda **_: 5)
    calls = record_chunks(monkeypatch)
    grouped = train(validation=(x, y), augment=lambda key, x, y: (x, y))
    assert grouped.epochs_run == single.epochs_run < 60 and calls
    close((grouped.params, grouped.history), (single.params, single.history), atol=1e-4)


@pytest.mark.parametrize(("free", "shape"), [(10**6, (50, 3)), (1000, (25, 3))])
def test_data_is_sent_batch_by_batch_if_the_device_has_little_free_memory(monkeypatch, free, shape):
    monkeypatch.setattr(devices, "free_bytes", lambda *_: free)
    calls = record_chunks(monkeypatch)
    jaxnn.fit(*problem(), key=KEY, epochs=1, optimizer=SGD, batch_size=25)
    assert calls[0][1].data.rows.x.shape[-2:] == shape


@pytest.mark.parametrize(
    ("rows", "max_size", "expected"), [(12, 5, 4), (7, 3, 3), (12, 20, 12), (12, 10**15, 10**15)]
)
def test_the_tile_size_is_a_divisor_if_one_is_near(rows, max_size, expected):
    assert gpu_rules.largest_divisor_near(rows, max_size) == expected


def test_a_fraction_is_exactly_one_even_if_division_is_inexact(monkeypatch):
    monkeypatch.setattr(sums, "safe_divide", lambda part, total, empty: part * (1 / total))
    assert sums.safe_divide(jnp.float32(41), jnp.float32(41), 0) != 1
    assert sums.fraction(jnp.float32(41), jnp.float32(41), empty=0) == 1


@pytest.mark.slow
def test_attention_samples_the_same_dropout_masks_on_cpu_and_gpu(monkeypatch, rng):
    layer, x = jaxnn.Attention(4, 2, dropout=0.5), rng.normal(size=(2, 20, 4))
    monkeypatch.setattr(tuning, "attention_blocks", lambda *_, cpu, **__: (20, 4 if cpu else 16))

    def outputs_and_jaxpr(cpu):
        monkeypatch.setattr(tuning, "for_platform", lambda function, _: function(cpu))
        run = jax.jit(lambda p: layer.forward(p, {}, x, jaxnn.Context(key=KEY, training=True))[0])
        return run(random_params(layer)), str(run.trace(random_params(layer)).jaxpr)

    cpu_outputs, cpu_jaxpr = outputs_and_jaxpr(cpu=True)
    gpu_outputs, gpu_jaxpr = outputs_and_jaxpr(cpu=False)
    close(gpu_outputs, cpu_outputs, atol=1e-5)
    assert "length=5" in cpu_jaxpr and "length=5" not in gpu_jaxpr
