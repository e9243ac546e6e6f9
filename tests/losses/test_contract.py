"""The edge cases listed in docs/numerics.md give the values that the page states."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import mean_loss, sigmoid_cross_entropy, softmax_cross_entropy
from tests.support import KEY, close

INF, NAN = np.inf, np.nan

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("logits", "label", "value", "gradient"),
    [
        ([14, 0, 0], 0, 1.6630561e-6, None),
        ([30, 0, 0], 0, 1.8715246e-13, [-1.8715246e-13, 9.357623e-14, 9.357623e-14]),
        ([10002, 10000, 9999], 0, 0.16984602, None),
        ([3e38, 3e38, 0], 0, np.log(2), [-0.5, 0.5, 0]),
        ([1.5, -INF, 0.25], [1, 0, 0], 0.25192908, [-0.22270014, 0, 0.22270014]),
        ([1.5, -INF, 0.25], 0, 0.25192908, [-0.22270014, 0, 0.22270014]),
        ([2, 2, -1], 0, 0.71773592, None),
    ],
)
@pytest.mark.breadth
def test_extreme_logits_give_precise_losses_and_gradients(
    transform, logits, label, value, gradient
):
    actual = transform(jax.value_and_grad(softmax_cross_entropy))(
        np.float32(logits), np.array(label)
    )
    close(actual[0], value)
    if gradient:
        close(actual[1], np.array(gradient))


def test_hessian_at_a_tie():
    p = np.exp([2, 2, -1]) / np.exp([2, 2, -1]).sum()
    close(
        jax.hessian(softmax_cross_entropy)(np.float32([2, 2, -1]), 0), np.diag(p) - np.outer(p, p)
    )


def test_bfloat16_logits():
    close(softmax_cross_entropy(jnp.array([8, 1, 0], jnp.bfloat16), 0), 0.00124657)


def test_mean_of_many_float16_rows():
    logits = np.tile(np.float16([0.5, -1, 2]), (70_000, 1))
    close(mean_loss(softmax_cross_entropy, logits, np.zeros(70_000, int)), 1.7413113)


@pytest.mark.parametrize("label", [-1, 3])
def test_label_out_of_range_raises_or_is_nan(label):
    logits, labels = jnp.array([[0.5, -1, 2]]), jnp.array([label])
    with pytest.raises(ValueError, match=rf"labels\[0\] is {label}"):
        softmax_cross_entropy(logits, labels)
    traced = jax.jit(jax.value_and_grad(lambda z, y: softmax_cross_entropy(z, y).sum()))
    assert all(np.isnan(part).all() for part in traced(logits, labels))


def test_a_nan_row_of_weight_zero_is_ignored():
    value, gradient = jax.value_and_grad(
        lambda z: mean_loss(softmax_cross_entropy, z, [0, 1], weights=[1, 0])
    )(jnp.array([[0.5, -1, 2], [NAN, 0, 0]]))
    p = np.exp([0.5, -1, 2]) / np.exp([0.5, -1, 2]).sum()
    close((value, gradient), (1.7413113, np.array([p - [1, 0, 0], [0, 0, 0]])))


def test_a_model_with_a_final_softmax_trains_from_its_logits():
    model, sgd = jaxnn.mlp([1, 3], output="softmax"), optax.sgd(1.0)
    params = [{"weight": np.zeros((1, 3)), "bias": np.array([0.0, 25, 0])}, {}]
    start = jaxnn.init_train_state(model, params, sgd, key=KEY)
    after, _ = jaxnn.train_step(model, sgd, start, [[1.0]], [0])
    close(-after.params[0]["weight"][0], np.array([-1, 1, 1.3887944e-11]))


def test_sigmoid_loss_derivatives_at_zero():
    gradient = jax.grad(sigmoid_cross_entropy)
    close((gradient(0.0, 1), jax.grad(gradient)(0.0, 1)), (-0.5, 0.25))


def test_sigmoid_loss_when_certain():
    close(jax.value_and_grad(sigmoid_cross_entropy)(30.0, 1), (9.357623e-14, -9.357623e-14))


def test_sigmoid_loss_rejects_a_negative_target():
    with pytest.raises(ValueError, match=r"targets\[0\] is -1"):
        sigmoid_cross_entropy([-4.0], [-1])


def test_sigmoid_loss_does_not_broadcast():
    with pytest.raises(ValueError, match="never broadcast"):
        jax.jit(sigmoid_cross_entropy)(jnp.zeros((2, 1)), jnp.zeros(2))


def test_bfloat16_probability_of_one():
    close(jaxnn.binary_cross_entropy(jnp.ones(1, jnp.bfloat16), [1]), 1e-7)


def test_accuracy_of_nan_logits_is_nan():
    assert np.isnan(jaxnn.accuracy([[NAN, NAN, NAN]], [0]))


def test_top_2_of_tied_classes():
    assert jaxnn.top_k_accuracy(np.ones((4, 4)), [0, 1, 2, 3], 2) == 0.5


@pytest.mark.slow
def test_streamed_accuracy_past_2_to_the_24():
    big = np.tile(np.float32([1, 0]), (2**20, 1)), np.zeros(2**20, np.int32)
    batches = [big] * 16 + [(big[0][:1], [i % 2]) for i in range(200)]
    actual = jaxnn.evaluate_batches(lambda params, x: x, {}, batches)
    close(actual["accuracy"], 0.99999404, rtol=1e-7)


def test_roc_auc_outside_the_unit_interval():
    assert jaxnn.roc_auc([6, 7, 8, 9], [0, 0, 1, 1]) == 1


def test_batch_norm_with_a_large_offset():
    x = np.float32([[10000], [10001], [10002], [10005]])
    close(jaxnn.batch_norm(*jaxnn.init_batch_norm(1), x, training=True)[0][0, 0], -1.0690434)


def test_a_dropout_rate_above_one_raises():
    with pytest.raises(ValueError, match="rate must be"):
        jaxnn.dropout(KEY, [1.0], 1.5)
