"""Tests that training with default options either gives the correct result or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics

import jaxnn
from jaxnn import Activation, BatchNorm, Dense, Frozen, Sequential, fit, fit_batches
from tests.support import KEY, assert_identical, close, problem, random_params

MODEL, PARAMS, X, Y = problem()


@pytest.mark.parametrize("batch_size", [None, 32])
@pytest.mark.parametrize("rate", [0.05, 0.01])
@pytest.mark.parametrize("first", [[Dense(4, 4)], []])
@pytest.mark.slow
def test_running_statistics_quickly_forget_their_initial_values(first, rate, batch_size):
    y = np.arange(130) % 2
    x = np.random.default_rng(0).normal(5, 0.3, (130, 4)) + y[:, None] * [1.0, -1.0, 1.0, 0.0]
    model = Sequential([*first, BatchNorm(4), Dense(4, 2)])
    options = {"batch_size": batch_size, "epochs": 2 if batch_size else 10}
    run = fit(model, model.init(KEY), x, y, key=KEY, optimizer=optax.adam(rate), **options)
    training_accuracy = jaxnn.accuracy(
        jaxnn.apply_training(model, run.params, x, state=run.state)[0], y
    )
    assert (
        jaxnn.evaluate(model, run.params, x, y, state=run.state)["accuracy"]
        > training_accuracy - 0.05
    )


def test_a_frozen_batch_norm_needs_its_state():
    model = Sequential([Frozen(BatchNorm(3)), Dense(3, 4)])
    with pytest.raises(ValueError, match=r"frozen BatchNorm\(3\).*state="):
        fit(model, model.init(KEY), X, Y, key=KEY, epochs=1)
    with pytest.raises(ValueError, match="state="):
        jaxnn.init_train_state(model, model.init(KEY), optax.sgd(0.1), key=KEY)


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.slow
def test_16_bit_params_train_as_a_float32_copy(tmp_path, dtype):
    params_16_bit = jax.tree.map(lambda a: jnp.asarray(a, dtype), PARAMS)
    options = {"key": KEY, "optimizer": optax.adam(1e-4)}
    float32_run = fit(MODEL, jax.tree.map(np.float32, params_16_bit), X, Y, epochs=1000, **options)
    fit(MODEL, params_16_bit, X, Y, epochs=500, checkpoint=tmp_path / "run", **options)
    run = fit(MODEL, params_16_bit, X, Y, epochs=1000, checkpoint=tmp_path / "run", **options)
    assert float32_run.history["loss"][-1] < 0.8 * float32_run.history["loss"][0]
    close(run.history["loss"][-1], float32_run.history["loss"][-1], rtol=5e-3)
    assert run.params[0]["weight"].dtype == dtype
    assert_identical(
        run.train_state, fit(MODEL, params_16_bit, X, Y, epochs=1000, **options).train_state
    )


@pytest.mark.slow
def test_a_checkpoint_compares_the_first_batch_and_each_param(tmp_path):
    options = {"key": KEY, "checkpoint": tmp_path / "run"}
    model, params, x, y = problem((20000, 2), rows=8)
    stream = [(x[:4], y[:4]), (x[4:], y[4:])]
    fit_batches(model, params, stream, epochs=1, **options)
    with pytest.raises(ValueError, match="different first batch"):
        fit_batches(model, params, [(a, 1 - b) for a, b in stream], epochs=1, **options)
    negated = jax.tree.map(np.array, params)
    negated[0]["weight"][7] *= -1
    with pytest.raises(ValueError, match="different set of starting params"):
        fit_batches(model, negated, stream, epochs=1, **options)
    reshuffled = [(x[1::2], y[1::2]), (x[::2], y[::2])]
    assert fit_batches(model, params, reshuffled, epochs=2, **options).train_state.step == 4


@pytest.mark.breadth
@pytest.mark.parametrize("entry_point", [fit, jaxnn.sweep])
def test_the_best_epoch_is_kept_when_continuing_from_a_train_state(entry_point):
    def train(start, epochs, labels=(Y + 1) % 4):
        options = {"key": KEY, "epochs": epochs, "patience": 8, "validation": (X, labels)}
        if entry_point is fit:
            return fit(MODEL, start, X, Y, optimizer=optax.adam(0.1), **options)
        return jaxnn.sweep(MODEL, X, Y, params=start, grid={"learning_rate": [0.1]}, **options)

    first, reference = train(PARAMS, 5), train(PARAMS, 10)
    second = train(first.train_state, 5)
    assert reference.best_epoch < 5 and (second.best_epoch is None or second.best_epoch < 0)
    assert first.epochs_run + second.epochs_run == reference.epochs_run
    assert_identical(second.params, reference.params)
    # With other validation data, the earlier best epoch no longer counts.
    assert train(first.train_state, 5, Y).best_epoch >= 0


@pytest.mark.slow
def test_a_wrapped_penalty_still_excludes_stacked_biases():
    model = Sequential([jaxnn.Repeat(Dense(3, 3), 2), Dense(3, 4)])
    params, l2 = random_params(model), jaxnn.l2_penalty(0.1)

    def train(penalty):
        options = {"key": KEY, "epochs": 1, "optimizer": optax.sgd(1.0), "penalty": penalty}
        return fit(model, params, X, Y, **options).params

    expected = train(l2)
    close(train(lambda p: l2(p)), expected)
    close(train(lambda p: l2(p[0]) + l2(p[1])), expected)
    with pytest.raises(ValueError, match="model="):
        train(lambda p: l2(jax.tree.map(jnp.tanh, p[0])))


def test_multi_steps_skips_what_is_not_finite():
    skipping = optax.MultiSteps(optax.sgd(0.1), 2, should_skip_update_fn=optax.skip_not_finite)
    good = [(X[i : i + 10], Y[i : i + 10]) for i in range(0, 40, 10)]
    bad = [(np.full_like(X[:10], np.nan), Y[:10])]
    options = {"key": KEY, "epochs": 1, "optimizer": skipping}
    options["after_step"] = lambda params, _: jax.tree.map(lambda a: a / 2, params)
    clean = fit_batches(MODEL, PARAMS, good, **options)
    run = fit_batches(MODEL, PARAMS, good[:2] + bad * 2 + good[2:], **options)
    assert_identical((run.params, run.history), (clean.params, clean.history))
    assert run.skipped == 2


@pytest.mark.slow
def test_flattening_a_schedule_free_optimizer_changes_nothing():
    inner = optax.contrib.schedule_free_sgd(0.1)
    runs = [
        fit(MODEL, PARAMS, X, Y, key=KEY, epochs=3, optimizer=o)
        for o in (inner, optax.flatten(inner))
    ]
    close(runs[1].params, runs[0].params, atol=1e-6)


def test_the_error_for_scaling_frozen_params_suggests_a_fix_that_works():
    model = Sequential([Frozen(Dense(3, 8)), Activation("relu"), Dense(8, 4)])
    scales = jax.tree.map(lambda _: 0.5, PARAMS)

    def train(function):
        optimizer = optax.chain(optax.sgd(0.2), optax.stateless(function))
        return fit(model, PARAMS, X, Y, key=KEY, epochs=1, optimizer=optimizer).params

    with pytest.raises(ValueError, match="u if u is None else s"):
        train(lambda updates, _: jax.tree.map(jnp.multiply, updates, scales))
    found = train(lambda us, _: jax.tree.map(lambda s, u: u if u is None else s * u, scales, us))
    close(found, fit(model, PARAMS, X, Y, key=KEY, epochs=1, optimizer=optax.sgd(0.1)).params)


class Elementwise(jaxnn.Layer):
    function: object

    def forward(self, params, state, x, context):
        return self.function(x), state


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.log, r"Before any update, layer 1/1, Elementwise.*gives NaN"),
        (
            lambda x: jnp.sqrt(x - jax.lax.stop_gradient(x)),
            "not its gradient with respect to .*0/weight",
        ),
    ],
)
@pytest.mark.slow
def test_nan_at_the_start_names_its_cause(function, message):
    block = jaxnn.Repeat(Sequential([Dense(4, 4), Elementwise(function)]), 2)
    model = Sequential([Dense(3, 4), block])
    with pytest.raises(FloatingPointError, match=message) as caught:
        fit(model, random_params(model), X, Y, key=KEY, epochs=2, batch_size=10)
    assert "learning rate" not in str(caught.value)


@pytest.mark.parametrize("weighted", [False, True])
def test_multilabel_metrics_match_scikit_learn(weighted):
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(40, 4)), rng.random((40, 4)) < 0.4
    logits[:, 3], targets[:, 3] = -1, False
    weights = rng.random(40) if weighted else None
    names = [
        f"{how}_{s}"
        for how in ("macro", "weighted", "class")
        for s in ("precision", "recall", "f1")
    ]
    model = Sequential([Activation("sigmoid")])
    found = jaxnn.evaluate(model, [{}], logits, targets, metrics=names, weights=weights)
    for name in names:
        how, score = name.split("_")
        options = {"average": None if how == "class" else how, "sample_weight": weights}
        close(
            found[name],
            getattr(metrics, f"{score}_score")(targets, logits > 0, zero_division=0, **options),
        )
