"""Tests the logits of a tied embedding table, whose matmul differs for few and for many tokens."""

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.hub.layers import make_language_model
from tests.support import random_params

MODEL = make_language_model({"embed": jaxnn.Embedding(7, 3)}, jaxnn.Dense(3, 7), tied=True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 3), (3, 3)])
def test_logits_and_gradients_match_the_formula(shape):
    ids, params = np.arange(np.prod(shape)).reshape(shape) % 7, random_params(MODEL)

    def formula(params, ids):
        table = params["embed"]["weight"]
        return table[ids] @ table.T + params["bias"][None, None]

    def compute_gradients_and_logits(apply):
        def loss(params):
            logits = jax.vmap(apply, (None, 0))(params, np.stack([ids, 6 - ids]))
            return jax.numpy.sin(logits).sum(), logits

        return jax.tree.leaves(jax.jit(jax.grad(loss, has_aux=True))(params))

    results = compute_gradients_and_logits(MODEL.apply), compute_gradients_and_logits(formula)
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
