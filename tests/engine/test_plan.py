"""`jaxnn.plan` reports a call's execution choices, and `jaxnn.plain` turns them all off."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense, Sequential
from jaxnn._backend import devices
from tests.support import KEY, close, numpy_logits, problem, random_params
from tests.user_layers import Formula, Gain

SGD = optax.sgd(0.5)


def abstract(*shape, dtype="f4"):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_plan(model, *data, **options):
    """Returns the plan for a model with abstract params."""
    return jaxnn.plan(model, jax.eval_shape(model.init, KEY), *data, **options)


def test_a_plan_gives_each_choice_with_its_reason_and_compiles_nothing(compiles, on_cpu):
    x = abstract(10**8, 64)
    proven, mixing = make_plan(Gain(64), x), make_plan(Formula(lambda x: x / x.max()), x)
    assert "at a time" in proven.choices["tiles"][0] and "proven" in proven.choices["tiles"][1]
    assert mixing.choices["tiles"][0].startswith("none") and "neither" in str(mixing)
    assert {"tiles", "buckets", "layout", "head", "blocks", "attention"} <= set(proven.choices)
    assert not compiles


def test_flops_count_loops_and_gradients_but_no_recomputation():
    x, y, matmul_flops = abstract(7, 4), abstract(7, dtype="i4"), 2 * 7 * 4 * 4
    model = Sequential([Dense(4, 4), jaxnn.Repeat(jaxnn.Remat(Dense(4, 4)), 6)])
    assert make_plan(model, x).flops == make_plan(model, x, y).flops == 7 * matmul_flops
    # The first layer's inputs need no gradient, and neither do frozen weights.
    assert make_plan(model, x, y, optimizer=SGD).flops == (2 + 6 * 3) * matmul_flops
    assert (
        make_plan(jaxnn.parts.freeze(model, "1"), x, y, optimizer=SGD).flops
        == (2 + 6 * 2) * matmul_flops
    )
    assert (
        make_plan(jaxnn.Conv(3, 5, (2, 2), stride=2), abstract(7, 4, 4, 3)).flops
        == 2 * 7 * 4 * 12 * 5
    )


def test_the_compiled_step_has_its_state_donated_and_a_large_head_in_tiles(on_cpu):
    model = Sequential([Gain(16), Dense(16, 32_000)])
    data = abstract(32, 128, 16), abstract(32, 128, dtype="i4")
    tiled = make_plan(model, *data, optimizer=SGD)
    with jaxnn.plain():
        untiled = make_plan(model, *data, optimizer=SGD)
    assert "at a time" in tiled.choices["head"][0] and "plain()" in untiled.choices["head"][1]
    assert 2e6 < tiled.memory < 150e6 and untiled.memory > 32 * 128 * 32_000 * 4
    assert tiled.compiled.memory_analysis().alias_size_in_bytes >= 16 * 32_000 * 4


@pytest.mark.slow
def test_a_result_has_the_plan_of_its_call_and_can_be_pickled():
    model, params, x, y = problem()
    options = {"optimizer": SGD, "batch_size": 20, "micro_batch_size": 5}
    run, requested = (
        jaxnn.fit(model, params, x, y, key=KEY, epochs=1, **options),
        jaxnn.plan(model, params, x, y, **options),
    )
    assert (
        run.plan.choices == requested.choices
        and run.plan.choices["tiles"][0] == "5 of 20 rows at a time"
    )
    assert run.plan.memory == requested.memory
    assert pickle.loads(pickle.dumps(run)).plan.flops == requested.flops


@pytest.mark.devices
@pytest.mark.slow
def test_sharded_abstract_params_give_the_memory_of_one_device():
    model, mesh = (
        jaxnn.mlp([256, 256, 256]),
        jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")),
    )
    params, data = jax.eval_shape(model.init, KEY), (abstract(6, 256), abstract(6, dtype="i4"))
    sharded = jax.tree.map(lambda a, s: a.update(sharding=s), params, jaxnn.shardings(model, mesh))
    replicated_plan, sharded_plan = (
        jaxnn.plan(model, p, *data, optimizer=optax.adam(0.1)) for p in (params, sharded)
    )
    assert sharded_plan.choices["devices"] == ("4 cpu", "the params are sharded")
    assert (
        sharded_plan.compiled.memory_analysis().argument_size_in_bytes
        < 0.3 * replicated_plan.compiled.memory_analysis().argument_size_in_bytes
    )
    assert jaxnn.plan(model, params, *data, mesh=mesh).memory > 0


def test_a_batch_that_cannot_be_split_and_does_not_fit_raises(monkeypatch):
    # The limit leaves room for the 32 MiB of workspace that a matmul takes on a GPU.
    monkeypatch.setattr(devices, "memory_bytes", lambda _: 10**8)
    model, x = Formula(lambda x: jax.nn.softmax(x @ x.T) @ x), np.ones((10_000, 2), "f4")
    with pytest.raises(ValueError, match=r"GiB.*Traits\(\).*batch_size"):
        jaxnn.predict(model, {}, x)
    close(jaxnn.predict(model, {}, x, batch_size=100), x, rtol=1e-4)


def test_plain_never_reuses_an_optimized_trace():
    model, x = jaxnn.Repeat(jaxnn.Remat(Dense(2, 2)), 2), np.ones((3, 2), "f4")
    apply = jax.jit(model.apply)
    assert "prevent_cse" in str(apply.trace(random_params(model), x).jaxpr)
    with jaxnn.plain():
        assert "prevent_cse" not in str(apply.trace(random_params(model), x).jaxpr)


@pytest.mark.slow
def test_plain_is_eager_without_jit():
    seen, (dense, params, x, y) = [], problem(rows=6)
    model = Sequential([Formula(lambda x: seen.append(x) or x), dense])
    with jaxnn.plain(), jax.disable_jit():
        close(jaxnn.predict(model, [{}, params], x), numpy_logits(params, x), atol=1e-5)
        close(np.asarray(seen[-1]), x)
        run = jaxnn.fit(model, [{}, params], x, y, key=KEY, epochs=1, optimizer=SGD)
        close(np.asarray(seen[-1]), x)
    close(
        run.params[1],
        jaxnn.fit(dense, params, x, y, key=KEY, epochs=1, optimizer=SGD).params,
        atol=1e-5,
    )


def test_the_error_for_a_scalar_output_suggests_a_fix_that_works():
    x = np.ones((5, 2), "f4")
    with pytest.raises(ValueError, match=r"jnp.full\(len\(x\), number\)"):
        jaxnn.predict(Formula(lambda x: {"logits": x, "aux": x.sum()}), {}, x)
    model = Formula(lambda x: {"logits": x, "aux": jnp.full(len(x), x.sum())})
    close(jaxnn.evaluate(model, {}, x, loss=lambda z, _: z["logits"][:, 0] + z["aux"])["loss"], 11)


@pytest.mark.parametrize(
    "loss",
    [
        optax.softmax_cross_entropy_with_integer_labels,
        lambda logits, labels: jaxnn.global_pool(logits, "mean").sum(axis=-1),
    ],
    ids=["per time step", "per sequence"],
)
def test_a_loss_of_padded_outputs_is_proven_independent_across_rows(loss):
    model, lengths = Dense(2, 3), np.arange(6) % 4
    x, y = (jaxnn.Padded(a, lengths) for a in (np.ones((6, 4, 2)), np.ones((6, 4), int)))
    options = {"optimizer": optax.sgd(0.1), "loss": loss, "micro_batch_size": 2}
    plan = jaxnn.plan(model, random_params(model), x, y, **options)
    assert plan.choices["tiles"][0] == "2 of 6 rows at a time"
