"""Caches never hide a change in the user's code or globals, and their size stays bounded."""

import gc
import types
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Activation, Dense
from jaxnn._backend import compiling
from tests.support import KEY, close, problem, random_params

ONES = np.ones((5, 1), "f4")


def scale(params, x):
    return params["w"] * x


def fit_scale(optimizer, **options):
    """Fits `scale` to zeros, starting at w = 1, where the gradient is 2."""
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error} | options
    return jaxnn.fit(scale, {"w": 1.0}, ONES, 0 * ONES, optimizer=optimizer, **options)


@pytest.mark.parametrize("model", [scale, Dense(1, 1, use_bias=False)])
def test_an_optimizer_sees_a_changed_global(model):
    settings, params = (
        types.SimpleNamespace(),
        {"w": 1.0} if model is scale else {"weight": ONES[:1]},
    )
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error}
    optimizer = optax.sgd(lambda step: settings.rate)
    for settings.rate, expected in [(0.1, 0.8), (0.4, 0.2)]:
        run = jaxnn.fit(model, params, ONES, 0 * ONES, optimizer=optimizer, **options)
        close(jax.tree.leaves(run.params)[0], expected)


def test_sublayers_are_looked_up_on_each_call():
    settings = types.SimpleNamespace()

    class ChangingParts(jaxnn.Composite):
        def parts(self):
            return {
                "dense": Dense(1, settings.width),
                "activation": Activation(settings.activation),
            }

        def call(self, run, x):
            return run("activation", run("dense", x))

    model = jaxnn.Sequential([ChangingParts()])
    for settings.activation, settings.width, expected in [
        ("relu", 1, 0),
        ("tanh", 1, -1),
        ("tanh", 2, -1),
    ]:
        params = jax.tree.map(lambda a: -np.ones(a.shape, "f4"), model.init(KEY))
        close(
            jaxnn.predict(model, params, ONES), np.full((5, settings.width), expected * np.tanh(2))
        )


def test_losses_that_differ_only_in_a_term_name_are_cached_separately():
    def loss_with(name):
        return lambda z, y: {"loss": (z - y)[:, 0] ** 2, name: z[:, 0]}

    for name in ("size", "width"):
        assert list(jaxnn.evaluate(scale, {"w": 1.0}, ONES, ONES, loss=loss_with(name)))[1] == name
        assert list(fit_scale(optax.sgd(0.1), loss=loss_with(name)).history) == ["loss", name]


def test_a_global_that_a_hook_changes_does_not_reach_a_later_call():
    settings, no_update = types.SimpleNamespace(factor=1.0), optax.sgd(0.0)

    def loss(z, y):
        return settings.factor * jaxnn.squared_error(z, y)

    def hook(*_):
        settings.factor = 100.0

    options = {"loss": loss, "validation": (ONES, 0 * ONES), "epochs": 2}
    close(fit_scale(no_update, on_report=hook, **options).history["val_loss"], np.ones(2))
    close(fit_scale(no_update, **options).history["val_loss"], np.full(2, 100.0))
    settings.factor = 1.0
    close(fit_scale(no_update, **options).history["val_loss"], np.ones(2))


@pytest.mark.slow
def test_a_checkpoint_describes_the_code_as_it_was_before_any_hook(tmp_path):
    settings, sgd = types.SimpleNamespace(factor=1.0), optax.sgd(0.1)

    def loss(z, y):
        return settings.factor * jaxnn.squared_error(z, y)

    def hook(*_):
        settings.factor = 100.0

    options = {"loss": loss, "checkpoint": tmp_path / "run"}
    fit_scale(sgd, on_report=hook, **options)
    with pytest.raises(ValueError, match="another run"):
        fit_scale(sgd, epochs=2, **options)
    settings.factor = 1.0
    close(fit_scale(sgd, epochs=2, **options).params["w"], 0.8**2)


def test_a_change_to_a_global_that_only_the_last_batch_reads_is_seen():
    settings = types.SimpleNamespace()

    def loss(z, y):
        return jaxnn.squared_error(z, y) * (settings.factor if len(z) == 1 else 1)

    for settings.factor in (6.0, 11.0):
        expected = (4 + settings.factor) / 5
        close(fit_scale(optax.sgd(0.0), loss=loss, batch_size=4).history["loss"][0], expected)
        score = partial(jaxnn.evaluate, scale, {"w": 1.0}, ONES, 0 * ONES, loss=loss)
        close(score(batch_size=4)["loss"], expected)
        batches = [(ONES[:4], 0 * ONES[:4]), (ONES[:1], 0 * ONES[:1])]
        close(jaxnn.evaluate_batches(scale, {"w": 1.0}, batches, loss=loss)["loss"], expected)


def test_a_rebound_callback_is_the_one_that_runs():
    settings = types.SimpleNamespace()

    def model(params, x):
        return jax.pure_callback(settings.function, x, x)

    for settings.function, expected in [(np.negative, -1), (np.exp, np.e)]:
        close(jaxnn.predict(model, {}, ONES), expected * ONES)


def test_changing_a_closed_over_array_does_not_recompile(compiles):
    table, x = np.zeros(3, "f4"), np.arange(50) % 3

    def model(params, ids):
        return jnp.asarray(table)[ids, None]

    model.traits = jaxnn.Traits()
    jaxnn.predict(model, {}, x)
    jaxnn.predict(model, {}, x, batch_size=16)
    compiles.clear()
    table[:] = 4, 5, 6
    close(jaxnn.predict(model, {}, x), table[x, None])
    assert not compiles
    # In tiles, JAX 0.12 compiles again for the new values. The result must be correct either way.
    close(jaxnn.predict(model, {}, x, batch_size=16), table[x, None])


def test_a_redefined_derivative_rule_is_used():
    def model_with(slope):
        clipped = jax.custom_jvp(lambda a: a)
        clipped.defjvps(lambda tangent, *_: slope * tangent)
        return lambda params, x: clipped(params["w"] * x)

    options = {"x": ONES, "y": 0 * ONES, "loss": jaxnn.squared_error}
    for slope in (1.0, 3.0):
        model = model_with(slope)
        run = jaxnn.fit(model, {"w": 1.0}, key=KEY, epochs=1, optimizer=optax.sgd(0.1), **options)
        close(run.params["w"], 1 - 0.2 * slope)
        gradient = jax.grad(lambda p, model=model: jaxnn.evaluate(model, p, **options)["loss"])
        close(gradient({"w": 1.0})["w"], 2 * slope)


def test_a_derivative_rule_gets_only_the_tangents_that_training_has():
    @jax.custom_jvp
    def times(w, x):
        return w * x

    @partial(times.defjvp, symbolic_zeros=True)
    def rule(primals, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero), "Unexpected tangent"
        return times(*primals), tangents[0] * primals[1]

    options = {"key": KEY, "epochs": 1, "optimizer": optax.sgd(0.1), "loss": jaxnn.squared_error}
    run = jaxnn.fit(lambda p, x: times(p["w"], x), {"w": 1.0}, ONES, 0 * ONES, **options)
    close(run.params["w"], 0.8)


@pytest.mark.slow
def test_a_changing_scalar_does_not_grow_the_cache_without_bound():
    client, counts = jax.devices()[0].client, []
    for i in range(3 * compiling.CACHE_SIZE):
        close(jaxnn.predict(lambda _, x, i=i: x + i, {}, ONES), ONES + i)
        if (i + 1) % compiling.CACHE_SIZE == 0:
            gc.collect()
            counts.append(len(client.live_executables()))
    assert counts[2] <= counts[0]


def test_no_cache_keeps_an_array_that_the_users_code_closed_over():
    table = jnp.arange(3.0)
    table_ref = weakref.ref(table)
    jaxnn.predict(partial(lambda table, _, x: x * table[None], table), {}, ONES)
    del table
    gc.collect()
    assert table_ref() is None


def test_log_cosh_is_not_mistaken_for_a_loss_on_logits():
    model = jaxnn.mlp([1, 1], output="sigmoid")
    params = random_params(model)
    expected = np.log(np.cosh(np.float64(model.apply(params, ONES)) - 1)).mean()
    run = jaxnn.fit(model, params, ONES, ONES, key=KEY, epochs=1, loss=optax.log_cosh)
    close(run.history["loss"][0], expected, rtol=1e-4)


@pytest.mark.parametrize("weights", [None, np.arange(50.0)])
def test_without_jit_a_layer_and_a_loss_get_concrete_values(weights):
    seen, (dense, params, x, y) = [], problem((3, 4))

    class RecordsInputs(jaxnn.Layer):
        def forward(self, params, state, x, context):
            seen.append(float(x.sum()))
            return x, state

    def loss(z, y):
        return jaxnn.softmax_cross_entropy(z, y) if z.max() < 1e9 else z

    expected = jaxnn.evaluate(dense, params, x, y, weights=weights)["loss"]
    model = jaxnn.Sequential([RecordsInputs(), dense])
    with jaxnn.plain(), jax.disable_jit():
        close(
            jaxnn.evaluate(model, [{}, params], x, y, weights=weights, loss=loss)["loss"], expected
        )
        jaxnn.predict(model, [{}, params], x)
    close([seen[0], seen[-1]], [x.sum()] * 2, rtol=1e-4)
