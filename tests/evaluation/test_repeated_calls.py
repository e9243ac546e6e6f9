"""What is cached for a shape never hides the values, dtypes or devices of a later call."""

import jax
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, close, numpy_logits, numpy_metrics, problem

MODEL, PARAMS, X, Y = problem()
X, Y = np.array(X), np.array(Y)
SGD = optax.sgd(0.1)


def train_step(x, y):
    state = jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY)
    return jaxnn.train_step(MODEL, SGD, state, x, y)[1]


def evaluate(x, y):
    return jaxnn.evaluate(MODEL, PARAMS, x, y, metrics=["accuracy", "confusion_matrix"])


@pytest.mark.parametrize("function", [evaluate, train_step])
def test_labels_are_checked_in_every_call(function):
    for place, bad_labels in ((np.int64, (-1, 4, 2**32 + 1)), (jax.numpy.int32, (-1, 4))):
        close(function(X, place(Y))["loss"], numpy_metrics(numpy_logits(PARAMS, X), Y)["loss"])
        for bad in bad_labels:
            with pytest.raises(ValueError, match=rf"labels\[7\] is {bad}"):
                function(X, place(np.where(np.arange(50) == 7, bad, np.int64(Y))))


def test_ids_are_checked_in_every_call():
    model = jaxnn.Embedding(3, 2)
    for function in (model.apply, lambda *a: jaxnn.predict(model, *a), jaxnn.embedding):
        params = model.init(KEY)
        close(function(params, np.array([2, 0])), params["weight"][np.array([2, 0])])
        with pytest.raises(ValueError, match=r"\[1\] is 3"):
            function(params, np.array([2, 3]))


@pytest.mark.devices
def test_arrays_of_the_same_shape_on_another_device_run_there():
    for device in jax.devices("cpu")[:2]:
        assert jaxnn.predict(MODEL, jax.device_put(PARAMS, device), X).devices() == {device}


@pytest.mark.slow
def test_a_buffer_may_be_refilled_as_soon_as_predict_returns():
    layer, params = jaxnn.Dense(512, 512), {"weight": jax.numpy.eye(512), "bias": np.zeros(512)}
    memory = np.zeros(2048 * 512 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX reads an aligned array in place.
    buffer, outputs = memory[start : start + 2048 * 512].reshape(2048, 512), []
    for value in range(5):
        buffer[:] = value
        outputs.append(jaxnn.predict(layer, params, buffer))
    assert [set(np.unique(y)) for y in outputs] == [{value} for value in range(5)]


def test_an_eager_function_compiles_once_and_still_checks_its_options(compiles):
    params, state = jaxnn.init_batch_norm(3)

    def call(momentum):
        jaxnn.layer_norm(params, X + momentum, eps=0.5)
        jaxnn.batch_norm(params, state, X, training=True, momentum=momentum)
        jaxnn.dropout(KEY, X, momentum)

    call(0.5)
    compiles.clear()
    call(0.25)
    assert not compiles
    with pytest.raises(ValueError, match="eps must be"):
        jaxnn.layer_norm(params, X, eps=-1.0)
