"""Tests that models can be serialized with `jax.export`, and then run on any batch size."""

import jax
import numpy as np
import pytest

import jaxnn
from tests.support import close, random_params, sequences

POOLS = [jaxnn.MaxPool((2, 2)), jaxnn.AvgPool((2, 2), padding="same"), jaxnn.Flatten()]
MODELS = {
    "cnn": (
        jaxnn.Sequential(
            [jaxnn.Conv(2, 3, (3, 3)), jaxnn.BatchNorm(3), *POOLS, jaxnn.Dense(12, 2)]
        ),
        np.random.default_rng(0).normal(size=(4, 6, 6, 2)).astype("f4"),
    ),
    "mlp": (jaxnn.mlp([3, 8, 2]), np.random.default_rng(0).normal(size=(4, 3)).astype("f4")),
    "gru": (jaxnn.GRU(3, 4), np.random.default_rng(0).normal(size=(4, 5, 3)).astype("f4")),
    "transformer": (jaxnn.transformer(7, 8, 2, 2), np.arange(20, dtype="i4").reshape(4, 5) % 7),
    "padded": (
        jaxnn.Sequential([jaxnn.Attention(3, 1), jaxnn.LSTM(3, 2), jaxnn.GlobalPool("mean")]),
        jax.tree.map(jax.numpy.asarray, sequences()),
    ),
}


@pytest.mark.parametrize("is_portable", [True, False])
@pytest.mark.parametrize(("model", "x"), MODELS.values(), ids=MODELS)
@pytest.mark.breadth
def test_a_model_round_trips_through_jax_export_with_a_symbolic_batch(model, x, is_portable):
    params, state = random_params(model), model.init_state()

    def apply(x):
        return model.apply(params, x, state=state)

    function = jaxnn.portable(model, params, state=state) if is_portable else apply
    (rows,) = jax.export.symbolic_shape("rows")
    abstract_x = jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), x)
    saved = jax.export.export(jax.jit(function))(abstract_x).serialize()
    for batch in (x, jax.tree.map(lambda a: a[:1], x)):
        close(jax.export.deserialize(saved).call(batch), apply(batch), atol=1e-5)
