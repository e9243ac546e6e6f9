"""What only an accelerator would do, with stand-ins on CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh

import jaxnn
from jaxnn._backend import attention, devices, tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._core import sums
from jaxnn._training import loop
from tests.support import KEY, busy_model, close, problem, random_params, spy_on

SGD = optax.sgd(0.1)


def like_cudnn(calls):
    """As cuDNN's attention: a custom_vjp around a partitioned call that needs equal shares."""
    plain = functools.partial(jax.nn.dot_product_attention, scale=1.0, is_causal=True)

    def partition(mesh, arguments, result):
        rows = jax.sharding.NamedSharding(mesh, devices.SPLIT)
        rows.shard_shape(result.shape)  # It raises for uneven shares.
        return mesh, plain, rows, (rows,) * 3

    kernel = custom_partitioning(lambda q, k, v: plain(q, k, v))
    kernel.def_partition(partition, sharding_rule="b t h d, b t h d, b t h d -> b t h d")
    fused = jax.custom_vjp(lambda *qkv: kernel(*qkv))
    fused.defvjp(lambda *qkv: (kernel(*qkv), qkv), lambda qkv, g: jax.vjp(plain, *qkv)[1](g))
    return lambda q, k, v, **_: calls.append(len(q)) or fused(q, k, v)


@pytest.mark.slow
@pytest.mark.devices
def test_fused_attention_gets_only_equal_shares_and_only_on_its_own_platform(monkeypatch, rng):
    calls, model = [], jaxnn.LowPrecision(jaxnn.Attention(8, 1, causal=True))
    x, params = rng.normal(size=(7, 4, 8)), random_params(model)
    options = {"key": KEY, "epochs": 1, "optimizer": SGD, "loss": jaxnn.squared_error}
    options |= {"batch_size": 4, "augment": lambda key, x, y: (x, y)}  # So there is no filler.
    monkeypatch.setattr(attention, "fused", like_cudnn(calls))
    with jax.default_device(jax.devices("cpu")[0]):
        plain = jaxnn.fit(model, params, x, x, **options)
    assert not calls
    monkeypatch.setattr(attention, "has_cudnn", lambda device: True)
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    close(jaxnn.fit(model, params, x, x, mesh=mesh, **options).params, plain.params, atol=0.05)
    assert set(calls) == {4}


@pytest.mark.devices
def test_the_target_is_the_default_device_unless_an_array_is_committed():
    first, second, third = jax.devices("cpu")[:3]
    with jax.default_device(second):
        assert devices.target(jnp.ones(1)) == second
        assert devices.target([np.ones(1), jax.device_put(1, third)]) == third
    with jax.default_device("cpu"):
        assert devices.target(()) == first


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 4])
def test_steps_in_blocks_of_a_fixed_length_give_the_same_run(monkeypatch, batch_size):
    model, params, x, y = problem(model=busy_model())
    options = {"key": KEY, "epochs": 60, "optimizer": SGD, "batch_size": batch_size}
    train = functools.partial(jaxnn.fit, model, params, x, y, patience=3, min_delta=0.05, **options)
    single = train(validation=(x, y))
    monkeypatch.setattr(cpu_rules, "steps_between_waits", lambda **_: 5)
    calls = spy_on(monkeypatch, loop, "advance")
    blocked = train(validation=(x, y), augment=lambda key, x, y: (x, y))
    assert blocked.epochs_run == single.epochs_run < 60 and calls
    close((blocked.params, blocked.history), (single.params, single.history), atol=1e-4)


@pytest.mark.parametrize(("free", "program"), [(10**6, "advance"), (1000, "take_steps")])
def test_data_stays_on_the_host_by_the_devices_free_memory(monkeypatch, free, program):
    monkeypatch.setattr(devices, "free_bytes", lambda *_: free)
    calls = spy_on(monkeypatch, loop, program)
    jaxnn.fit(*problem(), key=KEY, epochs=1, optimizer=SGD, batch_size=25)
    assert calls


def test_a_share_is_exactly_one_where_division_is_not(monkeypatch):
    monkeypatch.setattr(sums, "ratio", lambda part, whole, empty: part * (1 / whole))
    assert sums.ratio(jnp.float32(41), jnp.float32(41), 0) != 1
    assert sums.share(jnp.float32(41), jnp.float32(41), empty=0) == 1


def test_attention_draws_the_same_dropout_in_large_blocks(monkeypatch, rng):
    layer, x = jaxnn.Attention(4, 2, dropout=0.5), rng.normal(size=(2, 20, 4))
    monkeypatch.setattr(tuning, "attention_blocks", lambda *_, causal, cpu: (20, 4 if cpu else 16))

    def on(cpu):
        monkeypatch.setattr(tuning, "for_platform", lambda function, _: function(cpu))
        run = jax.jit(lambda p: layer.forward(p, {}, x, jaxnn.Context(key=KEY, training=True))[0])
        return run(random_params(layer)), str(run.trace(random_params(layer)).jaxpr)

    (small, text), (large, large_text) = on(True), on(False)
    close(large, small, atol=1e-5)
    assert "length=5" in text and "length=5" not in large_text
