"""Each call runs the user's code as it is now, and the compile cache stays bounded."""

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
    """From w = 1, the gradient is 2."""
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error} | options
    return jaxnn.fit(scale, {"w": 1.0}, ONES, 0 * ONES, optimizer=optimizer, **options)


@pytest.mark.parametrize("model", [scale, Dense(1, 1, use_bias=False)])
def test_an_optimizer_sees_a_changed_global(model):
    now, params = types.SimpleNamespace(), {"w": 1.0} if model is scale else {"weight": ONES[:1]}
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error}
    optimizer = optax.sgd(lambda step: now.rate)
    for now.rate, right in [(0.1, 0.8), (0.4, 0.2)]:
        run = jaxnn.fit(model, params, ONES, 0 * ONES, optimizer=optimizer, **options)
        close(jax.tree.leaves(run.params)[0], right)


def test_parts_are_asked_for_on_each_call():
    now = types.SimpleNamespace()

    class Changing(jaxnn.Composite):
        def parts(self):
            return {"dense": Dense(1, now.width), "activation": Activation(now.activation)}

        def call(self, run, x):
            return run("activation", run("dense", x))

    model = jaxnn.Sequential([Changing()])
    for now.activation, now.width, right in [("relu", 1, 0), ("tanh", 1, -1), ("tanh", 2, -1)]:
        params = jax.tree.map(lambda a: -np.ones(a.shape, "f4"), model.init(KEY))
        close(jaxnn.predict(model, params, ONES), np.full((5, now.width), right * np.tanh(2)))


def test_closures_that_differ_in_the_name_of_a_term_keep_their_own():
    def loss_with(name):
        return lambda z, y: {"loss": (z - y)[:, 0] ** 2, name: z[:, 0]}

    for name in ("size", "width"):
        assert list(jaxnn.evaluate(scale, {"w": 1.0}, ONES, ONES, loss=loss_with(name)))[1] == name
        assert list(fit_scale(optax.sgd(0.1), loss=loss_with(name)).history) == ["loss", name]


def test_a_global_that_a_hook_changes_does_not_reach_a_later_call():
    now, still = types.SimpleNamespace(factor=1.0), optax.sgd(0.0)

    def loss(z, y):
        return now.factor * jaxnn.squared_error(z, y)

    def hook(*_):
        now.factor = 100.0

    options = {"loss": loss, "validation": (ONES, 0 * ONES), "epochs": 2}
    close(fit_scale(still, on_report=hook, **options).history["val_loss"], np.ones(2))
    close(fit_scale(still, **options).history["val_loss"], np.full(2, 100.0))
    now.factor = 1.0
    close(fit_scale(still, **options).history["val_loss"], np.ones(2))


@pytest.mark.slow
def test_a_checkpoint_describes_the_code_as_it_was_before_any_hook(tmp_path):
    now, sgd = types.SimpleNamespace(factor=1.0), optax.sgd(0.1)

    def loss(z, y):
        return now.factor * jaxnn.squared_error(z, y)

    def hook(*_):
        now.factor = 100.0

    options = {"loss": loss, "checkpoint": tmp_path / "run"}
    fit_scale(sgd, on_report=hook, **options)
    with pytest.raises(ValueError, match="another run"):
        fit_scale(sgd, epochs=2, **options)
    now.factor = 1.0
    close(fit_scale(sgd, epochs=2, **options).params["w"], 0.8**2)


def test_a_global_that_only_the_last_batch_reads():
    now = types.SimpleNamespace()

    def loss(z, y):
        return jaxnn.squared_error(z, y) * (now.factor if len(z) == 1 else 1)

    for now.factor in (6.0, 11.0):
        right = (4 + now.factor) / 5
        close(fit_scale(optax.sgd(0.0), loss=loss, batch_size=4).history["loss"][0], right)
        score = partial(jaxnn.evaluate, scale, {"w": 1.0}, ONES, 0 * ONES, loss=loss)
        close(score(batch_size=4)["loss"], right)
        batches = [(ONES[:4], 0 * ONES[:4]), (ONES[:1], 0 * ONES[:1])]
        close(jaxnn.evaluate_batches(scale, {"w": 1.0}, batches, loss=loss)["loss"], right)


def test_a_rebound_callback_is_the_one_that_runs():
    now = types.SimpleNamespace()

    def model(params, x):
        return jax.pure_callback(now.function, x, x)

    for now.function, right in [(np.negative, -1), (np.exp, np.e)]:
        close(jaxnn.predict(model, {}, ONES), right * ONES)


def test_an_array_that_is_closed_over_is_an_argument(compiles):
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
    # In tiles, JAX 0.12 compiles again for the new values. The result must be right either way.
    close(jaxnn.predict(model, {}, x, batch_size=16), table[x, None])


def test_a_rebuilt_derivative_rule_is_the_one_that_counts():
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
    watched = weakref.ref(table)
    jaxnn.predict(partial(lambda table, _, x: x * table[None], table), {}, ONES)
    del table
    gc.collect()
    assert watched() is None


def test_a_loss_with_a_logarithm_of_exponentials_is_not_taken_for_one_of_logits():
    model = jaxnn.mlp([1, 1], output="sigmoid")
    params = random_params(model)
    right = np.log(np.cosh(np.float64(model.apply(params, ONES)) - 1)).mean()
    run = jaxnn.fit(model, params, ONES, ONES, key=KEY, epochs=1, loss=optax.log_cosh)
    close(run.history["loss"][0], right, rtol=1e-4)


@pytest.mark.parametrize("weights", [None, np.arange(50.0)])
def test_without_jit_a_layer_and_a_loss_get_real_values(weights):
    seen, (dense, params, x, y) = [], problem((3, 4))

    class Reading(jaxnn.Layer):
        def forward(self, params, state, x, context):
            seen.append(float(x.sum()))
            return x, state

    def loss(z, y):
        return jaxnn.softmax_cross_entropy(z, y) if z.max() < 1e9 else z

    right = jaxnn.evaluate(dense, params, x, y, weights=weights)["loss"]
    model = jaxnn.Sequential([Reading(), dense])
    with jaxnn.plain(), jax.disable_jit():
        close(jaxnn.evaluate(model, [{}, params], x, y, weights=weights, loss=loss)["loss"], right)
        jaxnn.predict(model, [{}, params], x)
    close([seen[0], seen[-1]], [x.sum()] * 2, rtol=1e-4)
