"""What only an accelerator would do, with stand-ins on CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend import devices, tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core import sums
from tests.support import KEY, busy_model, chunks_run, close, problem, random_params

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
def test_steps_in_blocks_of_a_fixed_length_give_the_same_run(monkeypatch, batch_size):
    model, params, x, y = problem(model=busy_model())
    options = {"key": KEY, "epochs": 60, "optimizer": SGD, "batch_size": batch_size}
    train = functools.partial(jaxnn.fit, model, params, x, y, patience=3, min_delta=0.05, **options)
    single = train(validation=(x, y))
    monkeypatch.setattr(cpu_rules, "steps_between_waits", lambda **_: 5)
    calls = chunks_run(monkeypatch)
    blocked = train(validation=(x, y), augment=lambda key, x, y: (x, y))
    assert blocked.epochs_run == single.epochs_run < 60 and calls
    close((blocked.params, blocked.history), (single.params, single.history), atol=1e-4)


@pytest.mark.parametrize(("free", "shape"), [(10**6, (50, 3)), (1000, (25, 3))])
def test_data_stays_on_the_host_by_the_devices_free_memory(monkeypatch, free, shape):
    monkeypatch.setattr(devices, "free_bytes", lambda *_: free)
    calls = chunks_run(monkeypatch)
    jaxnn.fit(*problem(), key=KEY, epochs=1, optimizer=SGD, batch_size=25)
    assert calls[0][1].data.rows.x.shape[-2:] == shape


def test_a_share_is_exactly_one_where_division_is_not(monkeypatch):
    monkeypatch.setattr(sums, "safe_divide", lambda part, whole, empty: part * (1 / whole))
    assert sums.safe_divide(jnp.float32(41), jnp.float32(41), 0) != 1
    assert sums.fraction(jnp.float32(41), jnp.float32(41), empty=0) == 1


def test_attention_draws_the_same_dropout_in_large_blocks(monkeypatch, rng):
    layer, x = jaxnn.Attention(4, 2, dropout=0.5), rng.normal(size=(2, 20, 4))
    monkeypatch.setattr(tuning, "attention_blocks", lambda *_, cpu, **__: (20, 4 if cpu else 16))

    def on(cpu):
        monkeypatch.setattr(tuning, "for_platform", lambda function, _: function(cpu))
        run = jax.jit(lambda p: layer.forward(p, {}, x, jaxnn.Context(key=KEY, training=True))[0])
        return run(random_params(layer)), str(run.trace(random_params(layer)).jaxpr)

    (small, text), (large, large_text) = on(True), on(False)
    close(large, small, atol=1e-5)
    assert "length=5" in text and "length=5" not in large_text
