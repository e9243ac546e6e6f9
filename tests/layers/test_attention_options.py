"""Tests the mask, the bias and the `adjust_scores` override of `Attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from tests.support import KEY, close, random_params, sequences

LAYER = jaxnn.Attention(3, 1)
PARAMS = random_params(LAYER)


class Alibi(jaxnn.Attention):
    """Attention with ALiBi, a penalty proportional to the distance between query and key."""

    def adjust_scores(self, params, scores, queries, keys):
        return scores - 0.1 * abs(queries[:, None, :, None] - keys[:, None, None, :])


def test_a_document_mask_equals_running_each_document_separately(rng):
    x, document = rng.normal(size=(2, 5, 3)), np.array([0, 0, 1, 1, 1])
    y = LAYER.apply(PARAMS, {"query": x, "mask": np.tile(document[:, None] == document, (2, 1, 1))})
    separate = [LAYER.apply(PARAMS, part) for part in (x[:, :2], x[:, 2:])]
    close(y, np.concatenate(separate, axis=1), atol=1e-6)


def test_a_mask_combines_with_padding_and_a_fully_masked_query_gives_zeros():
    x, mask = sequences((5, 2)), np.ones((2, 6, 6), bool)
    mask[:, 0] = False
    expected = np.array(LAYER.apply(PARAMS, x))
    expected[:, 0] = 0
    close(LAYER.apply(PARAMS, {"query": x, "mask": mask}), expected, atol=1e-6)


@pytest.mark.slow
def test_fit_evaluate_and_predict_pass_a_mask_and_a_bias_through_unchanged(rng):
    x = {"query": sequences((3, 2, 3, 1), time=6), "mask": rng.random((4, 6, 6)) < 0.7}
    x["bias"], y = rng.normal(size=(4, 1, 6, 6)), rng.integers(3, size=(4, 6))
    logits = LAYER.apply(PARAMS, x)
    close(jaxnn.predict(LAYER, PARAMS, x), logits, atol=1e-6)
    loss = jaxnn.softmax_cross_entropy(logits, y)[x["query"].real_steps].mean()
    close(jaxnn.evaluate(LAYER, PARAMS, x, y)["loss"], loss)
    close(jaxnn.fit(LAYER, PARAMS, x, y, key=KEY, epochs=1).history["loss"][0], loss)


@pytest.mark.slow
@pytest.mark.optimized
def test_adjusted_scores_equal_a_bias_and_take_linear_memory(rng):
    layer, steps = Alibi(3, 1), np.arange(1100)
    x = rng.normal(size=(1, len(steps), 3))
    bias = -0.1 * abs(steps[:, None] - steps)[None]
    close(layer.apply(PARAMS, x), LAYER.apply(PARAMS, {"query": x, "bias": bias}), atol=1e-5)

    def temporary_bytes(length):
        gradient = jax.jit(jax.grad(lambda x: layer.apply(PARAMS, x).sum()))
        compiled = gradient.lower(jnp.ones((1, length, 3))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 2.5 * temporary_bytes(8192)


@pytest.mark.parametrize(
    ("extra", "error", "message"),
    [
        ({"mask": np.ones((2, 4, 4))}, TypeError, "boolean"),
        ({"bias": np.ones((2, 4, 4), bool)}, TypeError, "boolean"),
        ({"mask": np.ones((2, 3, 4), bool)}, ValueError, "broadcast"),
    ],
)
def test_a_mask_or_bias_of_the_wrong_dtype_or_shape_raises(extra, error, message):
    with pytest.raises(error, match=message):
        LAYER.apply(PARAMS, {"query": np.ones((2, 4, 3))} | extra)


def test_advance_rejects_a_mask():
    x = {"query": np.ones((2, 4, 3)), "mask": np.ones((2, 4, 4), bool)}
    with pytest.raises(ValueError, match="no mask"):
        jaxnn.advance(jaxnn.Attention(3, 1, causal=True), PARAMS, x, room=4)
