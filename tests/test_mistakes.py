"""Beginners' mistakes. Each error names the mistake, shows the fix, and prints no array."""

import re

import jax
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY


class TwoInputs(jaxnn.Composite):
    def parts(self):
        return {"part": jaxnn.Dense(2, 2)}

    def call(self, run, x):
        return run("part", x, x)


# Every array is filled with 0.625, so that a message which prints one can be recognized.
def filled(*shape):
    return np.full(shape, 0.625, np.float32)


MODEL = jaxnn.Sequential([jaxnn.Dense(2, 3), jaxnn.Dropout(0.5)])
PARAMS = [{"weight": filled(2, 3), "bias": filled(3)}, {}]
TRAIN_STATE = jaxnn.TrainState(PARAMS, [{}, {}], (), KEY, np.int32(0))
NAMES = vars(jaxnn) | {
    "jax": jax,
    "optax": optax,
    "filled": filled,
    "TwoInputs": TwoInputs,
    "key": KEY,
    "model": MODEL,
    "params": PARAMS,
    "x": filled(6, 2),
    "y": np.arange(6) % 3,
    "sgd": optax.sgd(0.1),
    "options": {"key": KEY, "epochs": 1},
    "run": jaxnn.FitResult(PARAMS, [{}, {}], {}, None, 0, TRAIN_STATE),
    "saved": jaxnn.SavedModel(MODEL, PARAMS, None, None, None, None),
}
ORDER = "in the right order?"

# Each call, with the phrases that its error must contain.
MISTAKES = {
    # Arguments that are missing or out of place.
    "model(x)": ["holds no params", "model.apply(params, x)"],
    "model.apply(x, params)": ["params must be", "shape (6, 2)", "model.apply(params, x)"],
    "model.apply(x)": ["params must be", "model.apply(params, x)"],
    "model.init()": ["missing", "'key'"],
    "fit(model, x, y)": ["params must be", "model.init(key)", "fit(model, params, x, y, key="],
    "fit(model, x, y, **options)": ["params must be", "fit(model, params, x, y, key="],
    "fit(params, model, x, y, **options)": ["params must be", "fit(model, params, x, y, key="],
    "fit(model, params, x, y, epochs=1)": ["'key'", "key=jax.random.key(0)"],
    "fit(model, params, y, x, **options)": ["x and y are swapped"],
    "fit_batches(model, params, x, y, **options)": ["fit_batches(model, params, batches, key="],
    "sweep(model, params, x, y, **options)": ["sweep(model, x, y, key="],
    "evaluate(model, x, y)": ["params must be", "evaluate(model, params, x, y)"],
    "predict(model, x, params)": ["params must be", "predict(model, params, x)"],
    "apply_training(model, params, x)": ["needs a key", "key= to apply_training"],
    "init_train_state(model, sgd, params, key=key)": ["init_train_state(model, params, optimizer"],
    "train_step(model, sgd, params, x, y)": ["must be a TrainState", "init_train_state"],
    "save(model, params, 'file')": ["path comes first"],
    "save('file', params)": ["save(path, model, params)"],
    "dropout(x, 0.5, key)": [ORDER],
    "dropout(key, 0.5, x)": ["rate must be one number", ORDER],
    "dense(x, params[0])": ["params must be a dict", ORDER],
    "layer_norm(x, {'scale': filled(2), 'bias': filled(2)})": ["params"],
    "standardize(x, {'mean': filled(2), 'scale': filled(2)})": ["scaler must be", ORDER],
    "init_dense(2, 3)": ["init_dense(key, in_features, out_features)"],
    "init_layer_norm(key)": ["features must be an integer", "a random key"],
    "Dense(3)": ["Dense(in_features, out_features)"],
    "Sequential(Dense(2, 3), Dense(3, 3))": ["Sequential(layers)"],
    "split(x, y)": ["split(key, x, y)"],
    "split(x, y, key)": ["key must be", ORDER],
    "batches(x, y, 2)": ["batches(x, y, batch_size=...)"],
    "TwoInputs().apply({'part': {'weight': filled(2, 2), 'bias': filled(2)}}, x)": [
        "third argument of run",
        "run('part', (x, t))",
    ],
    # A result in place of one of its fields.
    "evaluate(model, run, x, y)": ["a FitResult", "Pass its .params"],
    "evaluate(model, run.train_state, x, y)": ["a TrainState", "Pass its .params"],
    "model.apply(run, x)": ["a FitResult", "Pass its .params"],
    "fit(model, run, x, y, **options)": ["a FitResult", "Pass its .params"],
    "save('file', model, run)": ["a FitResult", "Pass its .params"],
    "train_step(model, sgd, run, x, y)": ["a FitResult", "Pass its .train_state"],
    "predict(saved, params, x)": ["a SavedModel", "Pass its .model"],
    "predict(dense, saved, x)": ["a SavedModel", "Pass its .params"],
    "generate(model, run, [[0]], steps=1)": ["a FitResult", "Pass its .params"],
    # The wrong kind of thing.
    "predict(Dense, params[0], x)": ["the class Dense", "Dense(...)"],
    "fit(model, model.init, x, y, **options)": ["the function init", "init(...)"],
    "fit(model, params, x, y, optimizer=optax.adam, **options)": ["function adam", "adam(...)"],
    "fit(model, params, x, y, augment=Dropout(0.5), **options)": ["augment must be a function"],
    "ModelGrid(model, {'width': [2]})": ["a function that makes a model"],
    "parts.freeze(model, Dense(2, 3))": ["where must be", "a Layer class"],
    "save('file', dense, params[0])": ["a function cannot be saved", "save(path, None, params)"],
    "init_dense(0, 2, 3)": ["jax.random.key(0)", "got 0"],
    "init_dense(jax.random.split(key), 2, 3)": ["keys of shape (2,)", "Pick one"],
    # Data in the wrong form.
    "predict(model, params, x[0])": ["single row", "x[None]"],
    "evaluate(model, params, x[0], y[0])": ["single row", "x[None]"],
    "dense({'weight': filled(1, 3)}, x[:, 0])": ["x[:, None]"],
    "dense({'weight': filled(9, 3)}, filled(2, 3, 3, 1))": ["Flatten()"],
    "conv({'weight': filled(1, 1, 3, 2)}, filled(2, 3, 5, 5))": ["moveaxis(x, 1, -1)"],
    "predict(model, params, [[0.625, 0.625], [0.625]])": ["differ in shape", "jaxnn.pad(x)"],
    "predict(model, params, ['good', 'bad'])": ["the text 'good'", "Encode text as numbers"],
    "predict(model, params, [[0.625, None]])": ["real numbers", "it has None"],
    "fit(model, params, zip(x, y), **options)": ["x must be an array", "a zip"],
}


@pytest.mark.parametrize("call", MISTAKES)
def test_the_error_names_the_mistake_and_the_fix(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError)) as error:
        eval(call, dict(NAMES))
    message = str(error.value)
    assert not [phrase for phrase in MISTAKES[call] if phrase not in message], message
    assert not re.search(r"0\.625|Tracer|0x", message)


class Scale(jaxnn.Layer):
    """A layer whose params are one array."""

    def init(self, key):
        return jax.numpy.ones(2)

    def forward(self, params, state, x, context):
        raise KeyError("the layer's own error")


@pytest.mark.parametrize("model", [Scale(), lambda params, x: Scale().apply(params, x)])
def test_params_that_are_rightly_one_array_are_not_blamed_for_another_error(model):
    with pytest.raises(KeyError, match="own error"):
        jaxnn.predict(model, filled(2), filled(6, 2))
