"""Tests the built-in containers and wrappers, such as `Parallel`, `Repeat` and `Frozen`."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax

import jaxnn
from jaxnn import (
    Activation,
    BatchNorm,
    Context,
    Dense,
    Dropout,
    Ensemble,
    Flatten,
    Frozen,
    LowPrecision,
    Parallel,
    Remat,
    Repeat,
    Reshape,
    Residual,
    Sequential,
)
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    numpy_logits,
    numpy_metrics,
    problem,
    random_params,
    sequences,
)

X, Y = problem()[2:]
BLOCK = Sequential([Dense(3, 3), Activation("tanh")])
WRAPPERS = {
    "Remat": Remat,
    "Frozen": Frozen,
    "LowPrecision": LowPrecision,
    "Residual": Residual,
    "Repeat": lambda layer: Repeat(layer, 2),
    "Ensemble": lambda layer: Ensemble(layer, 2),
    "Parallel": lambda layer: Parallel([layer, layer], merge="mean"),
}


def numpy_outputs(model, params, x):
    """Computes, in NumPy, the outputs of any nesting of `WRAPPERS` around `BLOCK`."""

    def copy_params(i):
        return jax.tree.map(lambda a: a[i], params)

    match model:
        case Repeat():
            return numpy_outputs(
                model.layer, copy_params(1), numpy_outputs(model.layer, copy_params(0), x)
            )
        case Ensemble():
            return np.mean(
                [numpy_outputs(model.layer, copy_params(i), x) for i in range(2)], axis=0
            )
        case Parallel():
            branches = zip(model.layers, params, strict=True)
            return np.mean([numpy_outputs(layer, p, x) for layer, p in branches], axis=0)
        case Sequential():
            return np.tanh(np.float64(x) @ params[0]["weight"] + params[0]["bias"])
    return numpy_outputs(model.layer, params, x) + (x if isinstance(model, Residual) else 0)


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.breadth
def test_wrappers_nest_in_any_order_and_survive_saving(outer, tmp_path):
    models = [WRAPPERS[outer](inner(BLOCK)) for inner in WRAPPERS.values()]
    model, x = Parallel(models), sequences()
    params = random_params(model)
    jaxnn.save(tmp_path / "model", model, params)
    saved = jaxnn.load(tmp_path / "model")
    assert saved.model == model and jaxnn.summary(model).count(outer) > len(models)
    (found,) = jaxnn.layer_outputs(Sequential([saved.model]), [saved.params], x)
    outputs = np.split(found, len(models), -1)
    for branch, branch_params, y in zip(models, params, outputs, strict=True):
        expected = np.nan_to_num(numpy_outputs(branch, branch_params, x.values))
        close(y, expected, atol=0.06 if "LowPrecision" in repr(branch) else 1e-6)


def test_parallel_concatenates_or_adds_and_reshape_keeps_the_batch_axis():
    pair, x = [Activation("relu"), Activation("tanh")], np.float32([[1, -2]])
    outputs = np.maximum(x, 0), np.tanh(x)
    close(Parallel(pair).apply([{}, {}], x), np.hstack(outputs))
    close(Parallel(pair, merge="add").apply([{}, {}], x), sum(outputs))
    assert Reshape((-1, 1)).apply({}, x).tolist() == [[[1], [-2]]]


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (Parallel([Dense(3, 1), Dense(3, 3)], merge="add"), X, "cannot be merged"),
        (Repeat(Dense(3, 2), 2), X, "keep its input's shape"),
        (Reshape((2, 2)), X, "cannot take the shape"),
        (Sequential([Dense(3, 3), Flatten()]), sequences(), "layer 1, Flatten.*padding"),
        (Reshape((-1,)), sequences(), "padding"),
        (Dense(2, 1), jaxnn.pad([[1.0, 2.0], [3.0]]), "time is the last axis"),
        (Activation("softmax", options={"axis": 1}), sequences(), "last axis"),
    ],
)
def test_incompatible_shapes_or_padding_raise(model, x, message):
    with pytest.raises(ValueError, match=message):
        model.apply(random_params(model), x)


@pytest.mark.slow
def test_each_block_of_a_repeat_has_its_own_params_statistics_and_key():
    model = Repeat(Sequential([Dense(3, 3), BatchNorm(3), Dropout(0.5)]), 2)
    params, context = model.init(KEY), Context(key=KEY, training=True)
    assert (params[0]["weight"][0] != params[0]["weight"][1]).all()
    y, state = jax.jit(model.forward)(params, model.init_state(), X, context)
    x = X
    for i in range(2):
        stacked = params, model.init_state(), state
        block_params, old_state, new_state = jax.tree.map(lambda a, i=i: a[i], stacked)
        x, block_state = jax.jit(model.layer.forward)(block_params, old_state, x, context.child(i))
        close(block_state, new_state, atol=1e-6)
    close(y, x, atol=1e-5)


def test_repeat_is_traced_once_and_remat_computes_twice():
    def count_matmuls(model):
        gradient = jax.grad(lambda p: model.apply(p, X).sum())
        return str(jax.make_jaxpr(gradient)(random_params(model))).count("dot_general")

    assert count_matmuls(Repeat(BLOCK, 24)) == count_matmuls(Repeat(BLOCK, 2))
    assert count_matmuls(Remat(BLOCK)) == count_matmuls(BLOCK) + 1


@pytest.mark.slow
def test_low_precision_runs_matmuls_in_16_bits_and_the_rest_in_float32():
    model = LowPrecision(Sequential([*dropout_batch_norm_model().layers, Activation("softmax")]))
    params, state = random_params(model), model.init_state()
    text = str(jax.make_jaxpr(model.forward)(params, state, X, Context(key=KEY, training=True)))
    for operation, dtype in [("dot_general", "bf16"), ("rsqrt", "f32"), ("exp", "f32")]:
        lines = [line for line in text.splitlines() if f"= {operation}" in line]
        assert lines and all(f":{dtype}[" in line for line in lines)
    run = jaxnn.fit(model, params, X, Y, key=KEY, epochs=60, optimizer=optax.adam(0.05))
    outputs = model.apply(run.params, X, state=run.state)
    assert {a.dtype.name for a in jax.tree.leaves((run.params, run.state, outputs))} == {"float32"}
    assert jaxnn.accuracy(outputs, Y) > 0.8


@pytest.mark.parametrize("name", ["Remat", "Frozen", "LowPrecision", "Ensemble", "Parallel"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_the_loss_is_computed_from_logits_when_the_final_activation_is_wrapped(name, activation):
    model = WRAPPERS[name](Activation(activation))
    y = [0] if activation == "softmax" else [[0, 1]]
    found = jaxnn.evaluate(model, random_params(model), np.float32([[0, 200]]), y, metrics=())
    close(found["loss"], 200 if activation == "softmax" else np.log(2) / 2)


def test_an_ensembles_loss_is_that_of_the_mean_probability():
    model = Ensemble(jaxnn.mlp([3, 4], output="softmax"), 2)
    params = random_params(model)
    members = [
        softmax(numpy_logits(jax.tree.map(lambda a, i=i: a[i], params), X), 1) for i in (0, 1)
    ]
    close(jaxnn.evaluate(model, params, X, Y), numpy_metrics(np.log(np.mean(members, 0)), Y))
    close(jaxnn.predict(model, params, X), np.mean(members, 0), atol=1e-6)


@pytest.mark.slow
def test_a_frozen_layer_is_unchanged_by_training_and_passes_gradients_through():
    model = Sequential([Dense(3, 3), Frozen(dropout_batch_norm_model()), Dense(4, 4)])
    params, optimizer = random_params(model), optax.adamw(0.05, weight_decay=0.5)
    options = {"optimizer": optimizer, "penalty": jaxnn.l2_penalty(0.1), "ema": 0.5}
    state = model.init_state()
    run = jaxnn.fit(model, params, X, Y, key=KEY, epochs=3, batch_size=16, state=state, **options)
    assert_identical((run.params[1], run.state), (params[1], state))
    assert (run.params[0]["bias"] != params[0]["bias"]).all()
    assert not jax.tree.leaves(run.train_state.opt_state[0].mu[1])
    unfrozen = Sequential([Dense(3, 3), dropout_batch_norm_model(), Dense(4, 4)])
    with pytest.raises(ValueError, match="other frozen parts"):
        jaxnn.fit(unfrozen, run.train_state, X, Y, key=KEY, epochs=1, optimizer=optimizer)
    with pytest.raises(ValueError, match="other frozen parts"):
        jaxnn.train_step(unfrozen, optimizer, run.train_state, X, Y)


def test_frozen_params_do_not_count_in_gradient_clipping():
    model = Sequential([Frozen(Dense(3, 8)), Dense(8, 4)])
    optimizer = optax.clip_by_global_norm(0.01)
    start = jaxnn.init_train_state(model, random_params(model), optimizer, key=KEY)
    after = jaxnn.train_step(model, optimizer, start, X, Y)[0]
    updates = jax.tree.leaves(jax.tree.map(np.subtract, after.params, start.params))
    close(np.sqrt(sum(np.square(update).sum() for update in updates)), 0.01, rtol=1e-3)


def test_a_frozen_layer_that_training_cannot_locate_raises():
    frozen = Frozen(Dense(3, 4))
    with pytest.raises(ValueError, match="Make the Frozen a part"):
        jaxnn.fit(lambda p, x: frozen.apply(p, x), random_params(frozen), X, Y, key=KEY, epochs=1)


def test_l2_penalty_does_not_mistake_stacked_biases_for_matrices():
    model = Ensemble(Repeat(Dense(3, 3), 2), 2)
    params, sgd = random_params(model), optax.sgd(1.0)
    expected = 0.5 * np.square(params["weight"]).sum()
    close(
        [jaxnn.l2_penalty(0.5, model=model)(params), jaxnn.l2_penalty(0.5)(params, model)],
        [expected] * 2,
    )
    start = jaxnn.init_train_state(model, params, sgd, key=KEY)
    options = {"loss": lambda outputs, _: 0 * outputs.sum(-1), "penalty": jaxnn.l2_penalty(0.5)}
    after = jaxnn.train_step(model, sgd, start, X, **options)[0].params
    close(after, {"weight": 0, "bias": params["bias"]}, atol=1e-6)
