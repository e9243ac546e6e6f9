"""Complex params train as the pairs of their real and imaginary parts do."""

import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, assert_identical, close

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 8, 2)).astype("f4")
PAIRS = {"w": RANDOM.normal(size=(2, 2, 2)).astype("f4"), "scale": np.float32(1)}
PARAMS = PAIRS | {"w": PAIRS["w"][0] + 1j * PAIRS["w"][1]}
SGD = optax.sgd(0.05, momentum=0.5)
OPTIONS = {"key": KEY, "epochs": 2, "loss": jaxnn.squared_error}


def model(params, x):
    z = x.astype(jnp.complex64) @ params["w"]
    return params["scale"] * (z.real + z.imag**2)


def real_model(params, x):
    return params["scale"] * (x @ params["w"][0] + (x @ params["w"][1]) ** 2)


def as_pairs(params):
    assert params["w"].dtype == np.complex64
    return params | {"w": np.stack([params["w"].real, params["w"].imag], axis=-3)}


def test_penalties_use_the_absolute_value():
    params = {"w": jnp.array([[3 + 4j, 1j, 0]])}
    for penalty, value, gradient in [
        (jaxnn.l2_penalty(1.0), 26.0, [[6 - 8j, -2j, 0]]),
        (jaxnn.l1_penalty(1.0), 6.0, [[0.6 - 0.8j, -1j, 0]]),
    ]:
        assert penalty(params).dtype == np.float32
        close(penalty(params), value)
        np.testing.assert_allclose(jax.grad(penalty)(params)["w"], gradient, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"ema": 0.5, "batch_size": 3, "validation": (X, Y), "patience": 5},
        {"micro_batch_size": 3, "penalty": jaxnn.l2_penalty(0.1), "weights": np.arange(8.0)},
        {"optimizer": optax.lbfgs(), "penalty": jaxnn.l2_penalty(0.1)},
        {"optimizer": optax.chain(SGD, optax.scale_by_backtracking_linesearch(5))},
        {"optimizer": optax.contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True)},
        {"optimizer": optax.apply_if_finite(SGD, 1)},
    ],
    ids=["ema", "micro", "lbfgs", "backtracking", "sam", "wrapped"],
)
def test_fit_matches_real_pairs(options):
    options = OPTIONS | {"optimizer": SGD} | options
    found = jaxnn.fit(model, PARAMS, X, Y, **options)
    expected = jaxnn.fit(real_model, PAIRS, X, Y, **options)
    close((as_pairs(found.params), found.history), (expected.params, expected.history), rtol=1e-4)


@pytest.mark.slow
def test_multi_steps_never_drops_the_imaginary_parts():
    def train(model, params, optimizer):
        return jaxnn.fit(model, params, X, Y, optimizer=optimizer, **OPTIONS).params

    steps = optax.MultiSteps(SGD, 2)
    expected = train(real_model, PAIRS, steps)
    close(as_pairs(train(model, PARAMS, optax.contrib.split_real_and_imaginary(steps))), expected)
    if "accumulator_dtype" in inspect.signature(optax.MultiSteps).parameters:  # It is real.
        with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="imaginary"):
            train(model, PARAMS, steps)
    else:
        close(as_pairs(train(model, PARAMS, steps)), expected)


def test_train_step_matches_real_pairs():
    def step(model, params):
        start = jaxnn.init_train_state(model, params, SGD, key=KEY)
        return jaxnn.train_step(model, SGD, start, X, Y, loss=jaxnn.squared_error)[0].params

    close(as_pairs(step(model, PARAMS)), step(real_model, PAIRS))


@pytest.mark.slow
def test_fit_batches_and_sweep_match_real_pairs():
    def train(model, params):
        grid = {"make_optimizer": optax.sgd, "grid": {"learning_rate": [0.01, 0.05]}}
        return [
            jaxnn.fit_batches(model, params, [(X, Y)], optimizer=SGD, **OPTIONS).params,
            jaxnn.sweep(model, X, Y, params=params, ema=0.5, **grid, **OPTIONS).params,
        ]

    close(list(map(as_pairs, train(model, PARAMS))), train(real_model, PAIRS))


class Complex(jaxnn.Layer):
    def init(self, key):
        return PARAMS

    def forward(self, params, state, x, context):
        return model(params, x), state


@pytest.mark.slow
def test_a_checkpoint_resumes_and_notices_other_imaginary_parts(tmp_path):
    model, path, adam = Complex(), tmp_path / "run", optax.adam(0.1)
    options = OPTIONS | {"optimizer": adam, "ema": 0.5, "epochs": 4}
    whole = jaxnn.fit(model, PARAMS, X, Y, **options)
    jaxnn.fit(model, PARAMS, X, Y, checkpoint=path, **options | {"epochs": 2})
    with pytest.raises(ValueError, match="starting params"):
        jaxnn.fit(model, PARAMS | {"w": PARAMS["w"].conj()}, X, Y, checkpoint=path, **options)
    assert_identical(
        jaxnn.fit(model, PARAMS, X, Y, checkpoint=path, **options).params, whole.params
    )
    loaded = jaxnn.load_train_state(path, model, adam)
    assert_identical(loaded.params, whole.train_state.params)


def test_complex_params_are_saved_and_loaded(tmp_path):
    layer, params = jaxnn.Dense(2, 2, use_bias=False), {"weight": PARAMS["w"]}
    jaxnn.save(tmp_path / "model", layer, params)
    assert_identical(jaxnn.load(tmp_path / "model").params, params)


def complex_outputs(params, x):
    return x.astype(jnp.complex64) @ params["w"]


def test_a_complex_loss_or_penalty_raises():
    with pytest.raises(TypeError, match="the loss is complex"):
        jaxnn.evaluate(complex_outputs, PARAMS, X, loss=lambda z, _: (z * z).sum(-1))
    with pytest.raises(TypeError, match="real numbers"):
        jaxnn.evaluate(complex_outputs, PARAMS, X, Y, loss=jaxnn.squared_error)
    with pytest.raises(TypeError, match="the penalty is complex"):
        jaxnn.fit(model, PARAMS, X, Y, penalty=lambda p: (p["w"] ** 2).sum(), **OPTIONS)
    with pytest.raises(TypeError, match="track returns a complex"):
        jaxnn.fit(model, PARAMS, X, Y, track=lambda _, g, u: {"sum": g["w"].sum()}, **OPTIONS)


@pytest.mark.slow
def test_check_layer_accepts_complex_params():
    jaxnn.testing.check_layer(Complex(), X)


def test_an_update_with_an_infinite_imaginary_part_is_not_applied():
    def spoil(params, step):
        return params | {"w": jax.lax.complex(params["w"].real, params["w"].imag / (step == 1))}

    with jax.numpy_dtype_promotion("standard"), pytest.raises(FloatingPointError) as error:
        jaxnn.fit(model, PARAMS, X, Y, after_step=spoil, **OPTIONS)
    assert error.value.result.train_state.step == 1
