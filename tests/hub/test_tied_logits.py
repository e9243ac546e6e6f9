"""A tied table gives its logits in another way for a few vectors than for many."""

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.hub._layers import TiedLogits
from tests.support import random_params

MODEL = TiedLogits(("embed",), (jaxnn.Embedding(7, 3),), True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 3), (3, 3)])
def test_logits_and_their_gradient_are_the_formulas(shape):
    ids, params = np.arange(np.prod(shape)).reshape(shape) % 7, random_params(MODEL)

    def formula(params, ids):
        table = params["embed"]["weight"]
        return table[ids] @ table.T + params["bias"][None, None]

    def results(function):
        def total(params):
            each = jax.vmap(function, (None, 0))(params, np.stack([ids, 6 - ids]))
            return jax.numpy.sin(each).sum(), each

        return jax.tree.leaves(jax.jit(jax.grad(total, has_aux=True))(params))

    for found, expected in zip(results(MODEL.apply), results(formula), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
