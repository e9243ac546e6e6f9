"""Every execution plan gives the result of `plain()`, which turns all optimizations off.

The data's last rows (examples) differ from the first, so a wrong split into tiles would show. These
tests cover what docs/numerics.md#batches promises about plans.
"""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense, GlobalPool, Sequential, Traits
from jaxnn._backend import tuning
from jaxnn._backend.cpu import costs
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._engine import heads
from jaxnn._engine.tiles import Tiling
from tests.support import KEY, MeanOverTime, close, random_params, with_plans
from tests.user_layers import Formula, Gain, MyDense, MyRepeat, MyResidual, wired

ROWS, TIME, WIDTH, CLASSES, SGD = 14, 12, 4, 5, optax.sgd(0.5)


def with_capacity(x):
    """Experts that take only the first rows that choose them."""
    chosen = jax.nn.one_hot(x.argmax(axis=-1), x.shape[-1])
    return x * (1 + chosen * (chosen.cumsum(axis=0) <= len(x) // 3))


def gated(run, x):
    return x * jaxnn.tanh(run("gate", x))


# Layers that declare row independence, layers for which it can be proven, and layers that lack it.
DECLARED = [
    Dense(WIDTH, WIDTH),
    MyDense(WIDTH, WIDTH),
    jaxnn.LayerNorm(WIDTH),
    jaxnn.GRU(WIDTH, WIDTH),
    jaxnn.Conv(WIDTH, WIDTH, (2,)),
    jaxnn.Attention(WIDTH, 2, causal=True),
]
PROVEN = [Gain(WIDTH), wired(gated, gate=Dense(WIDTH, WIDTH)), jaxnn.Dropout(0.2)]
MIXING = [Formula(lambda x: x / abs(x).max()), Formula(with_capacity), jaxnn.BatchNorm(WIDTH)]
WRAPPERS = [lambda layer: layer, MyResidual, jaxnn.Remat, lambda layer: MyRepeat(layer, 2)]


def declared_loss(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


declared_loss.traits = Traits(stepwise=True)


def relative_loss(logits, y):
    each = jaxnn.softmax_cross_entropy(logits, y)
    return each / abs(getattr(logits, "values", logits)).max()


def random_problem(seed):
    rng, kind, is_padded = np.random.default_rng(seed), seed % 3, seed % 2 == 0
    extra = [DECLARED, PROVEN, MIXING[2:] if is_padded else MIXING][kind]
    body = [WRAPPERS[rng.integers(4)](each[rng.integers(len(each))]) for each in (DECLARED, extra)]
    pool = [[], [GlobalPool("max")], [MeanOverTime()]][rng.integers(3)]
    model = Sequential([*rng.permutation(body), *pool, Dense(WIDTH, CLASSES)])
    losses = [None, declared_loss, lambda z, y: declared_loss(z, y), relative_loss]
    x = rng.normal(size=(ROWS, TIME, WIDTH)).astype("f4")
    x[-4:] = 3 * x[-4:] + [4, 0, 0, 0]
    if is_padded:
        x = jaxnn.Padded(x, np.r_[rng.integers(1, 5, ROWS - 3), TIME, 9, TIME])
    y = rng.integers(CLASSES, size=(ROWS,) if pool else (ROWS, TIME))
    options = {"loss": losses[rng.integers(2 + kind)]}
    if rng.random() < 0.5:
        options["weights"] = rng.random(ROWS) * (np.arange(ROWS) % 5 > 0)
    return model, random_params(model, seed), x, y, options


def run_entry_points(model, params, x, y, options):
    """Returns the results of `predict`, `evaluate` and `fit`."""
    state = model.init_state()
    run = jaxnn.fit(model, params, x, y, key=KEY, epochs=1, optimizer=SGD, **options)
    return (
        jaxnn.predict(model, params, x, state=state),
        jaxnn.evaluate(model, params, x, y, state=state, **options),
        (run.params, run.state, run.history),
    )


# For each optimization, the tuning functions to patch and the constants that they then return. The
# planner then uses that optimization wherever it considers it safe.
TUNING_PATCHES = {
    "tiles": [(cpu_rules, "inference_tile_size", 4), (tuning, "training_tile_size", 4)],
    "buckets": [
        (cpu_rules, "inference_tile_size", 3),
        (costs, "compile_seconds", 0.0),
        (costs, "bucket_rows", 3),
    ],
    "head": [(tuning, "is_large_head", True), (tuning, "training_tile_size", 4)],
    "threads": [(costs, "is_worth_threads", True), (tuning, "training_tile_size", 3)],
}


def tile_only_the_head(plan, planner):
    if not plan.trace.training or planner.task.loss_traits is None:
        return plan
    return dataclasses.replace(plan, tiling=Tiling(), head=heads.find_head(plan.trace, True))


def compare_with_plain(seed):
    """Asserts that each optimization matches `plain()`, and returns the plans that were used."""
    problem, used_plans = random_problem(seed), []
    with jaxnn.plain():
        expected = run_entry_points(*problem)
    for name, patches in TUNING_PATCHES.items():
        change = tile_only_the_head if name == "head" else lambda plan, _: plan
        with pytest.MonkeyPatch.context() as patch, with_plans(change) as plans:
            for module, function_name, answer in patches:
                patch.setattr(module, function_name, lambda *_, answer=answer, **__: answer)
            close(run_entry_points(*problem), expected, rtol=1e-3, atol=2e-4)
        used_plans += plans
    return used_plans


@pytest.mark.filterwarnings("ignore:the running statistics")
@pytest.mark.parametrize("seed", [1, 2, 3, 4, 5, 7, 8, 11, 17, 23])
@pytest.mark.breadth
@pytest.mark.slow
def test_every_plan_for_a_random_model_equals_plain(seed):
    assert compare_with_plain(seed)


@pytest.mark.slow
def test_the_tuning_patches_trigger_every_optimization():
    used_plans = list(itertools.chain(*map(compare_with_plain, [0, 6, 12])))
    assert {plan.tiling.exact for plan in used_plans if plan.tiling.rows} == {True, False}
    assert any(plan.tiling.buckets for plan in used_plans) and any(plan.head for plan in used_plans)
    assert any(plan.two_threads for plan in used_plans)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(cpu_rules, "inference_tile_size", lambda *_, **__: 8)


# The last rows are much smaller than the rest, which a look at the first rows would miss.
UNEVEN = np.r_[np.linspace(1, 2, 120), np.linspace(0, 0.1, 30)].reshape(50, 3).astype("f4")
WITH_NAN = np.where(np.arange(50)[:, None] % 7 == 6, np.nan, UNEVEN)
SUBTLE_MIXING = {
    "largest": (lambda x: x / x.max(), UNEVEN / 2),
    "size": (lambda x: x / jnp.array([len(x)])[None], UNEVEN / 50),
    "late branch": (lambda x: x if len(x) < 20 else -x, -UNEVEN),
}


@pytest.mark.parametrize("name", SUBTLE_MIXING)
def test_mixing_that_a_sample_would_miss_is_never_tiled(small_tiles, name):
    function, expected = SUBTLE_MIXING[name]
    close(jaxnn.predict(Formula(function), {}, UNEVEN), expected)


def test_data_without_nan_does_not_affect_later_data_of_that_shape(small_tiles):
    model = Formula(lambda x: jnp.where(jnp.isnan(x), jnp.nanmean(x, axis=0, keepdims=True), x))
    close(jaxnn.predict(model, {}, UNEVEN), UNEVEN)
    expected = np.where(np.isnan(WITH_NAN), np.nanmean(WITH_NAN, axis=0), WITH_NAN)
    close(jaxnn.predict(model, {}, WITH_NAN), expected)


def test_a_loss_that_is_divided_by_the_largest_target_gets_all_rows(small_tiles):
    actual = jaxnn.evaluate(
        Sequential([]), [], 0 * UNEVEN, UNEVEN, loss=lambda z, y: (y - z) / y.max()
    )
    close(actual["loss"], UNEVEN.mean() / 2)


def test_a_sublayer_that_gets_the_batch_as_its_params_is_not_tiled(small_tiles):
    class Lookup(jaxnn.Layer):
        def forward(self, params, state, x, context):
            ids, table = jnp.zeros(len(x), int), jaxnn.Embedding(50, 3)
            return context.run(None, table, {"weight": x}, {}, ids)[0], state

    close(jaxnn.predict(Lookup(), {}, UNEVEN), np.tile(UNEVEN[0], (50, 1)))


def test_micro_batches_reject_expert_capacity_and_a_backward_pass_that_mixes_rows():
    centred = jax.custom_vjp(lambda x: x)
    centred.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(axis=0, keepdims=True),))
    for function in (with_capacity, centred):
        model = Sequential([Dense(3, 3), Formula(function)])
        with pytest.raises(ValueError, match="micro_batch_size might change the gradient"):
            jaxnn.fit(
                model, random_params(model), UNEVEN, [0] * 50, key=KEY, epochs=1, micro_batch_size=8
            )
