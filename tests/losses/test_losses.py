"""The built-in losses and `mean_loss`, compared with NumPy and SciPy in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from scipy.special import huber, log_softmax, softmax, xlogy

import jaxnn
from tests.support import close

PROBS = [[0.7, 0.1, 0.2], [0.1, 0.5, 0.4], [0.02, 0.9, 0.08]]
RNG = np.random.default_rng(0)
LOGITS, SOFT_LABELS = RNG.normal(size=(4, 3)), softmax(RNG.normal(size=(4, 3)), axis=1)
P, LABELS = softmax(LOGITS, axis=1), np.array([0, 2, 1, 2])
ROWS = np.arange(4)
BINARY_LOSSES = -(xlogy(SOFT_LABELS, P) + xlogy(1 - SOFT_LABELS, 1 - P)).mean(axis=1)
# Each case is a loss, its outputs, its targets and the expected losses.
CASES = {
    "softmax": (jaxnn.softmax_cross_entropy, LOGITS, LABELS, -np.log(P[ROWS, LABELS])),
    "soft": (jaxnn.softmax_cross_entropy, LOGITS, SOFT_LABELS, -xlogy(SOFT_LABELS, P).sum(axis=1)),
    "smoothed": (
        partial(jaxnn.softmax_cross_entropy, label_smoothing=0.3),
        LOGITS,
        LABELS,
        -xlogy(0.7 * np.eye(3)[LABELS] + 0.1, P).sum(axis=1),
    ),
    "categorical": (jaxnn.categorical_cross_entropy, P, LABELS, -np.log(P[ROWS, LABELS])),
    "categorical soft": (
        jaxnn.categorical_cross_entropy,
        P,
        SOFT_LABELS,
        -xlogy(SOFT_LABELS, P).sum(axis=1),
    ),
    "sigmoid": (jaxnn.sigmoid_cross_entropy, np.log(P / (1 - P)), SOFT_LABELS, BINARY_LOSSES),
    "binary": (jaxnn.binary_cross_entropy, P, SOFT_LABELS, BINARY_LOSSES),
    "squared": (jaxnn.squared_error, LOGITS, P, np.square(LOGITS - P).mean(axis=1)),
    "absolute": (jaxnn.absolute_error, LOGITS, P, abs(LOGITS - P).mean(axis=1)),
    "huber": (partial(jaxnn.huber_loss, delta=0.5), LOGITS, P, huber(0.5, LOGITS - P).mean(axis=1)),
}
for_each_loss = pytest.mark.parametrize(
    ("loss", "outputs", "targets", "expected"), CASES.values(), ids=CASES
)


def test_loss_and_accuracy_of_a_worked_example():
    losses = jaxnn.categorical_cross_entropy(PROBS, [0, 1, 1])
    close(losses, np.array([0.356675, 0.693147, 0.105361]))
    close(jaxnn.loss_and_accuracy(PROBS, np.eye(3)[[0, 1, 1]]), (0.385061, 1))
    worse = [[0.7, 0.2, 0.1], [0.5, 0.1, 0.4], [0.02, 0.9, 0.08]]
    close(jaxnn.loss_and_accuracy(worse, [0, 1, 1])[1], 0.666667)


@for_each_loss
@pytest.mark.breadth
def test_value_for_lists_arrays_jit_and_vmap(loss, outputs, targets, expected):
    close(loss(outputs.tolist(), targets.tolist()), expected)
    with jax.numpy_dtype_promotion("strict"):
        close(jax.jit(loss)(outputs, targets), expected)
    close(jax.vmap(loss)(outputs[:, None], targets[:, None]), expected[:, None])


@for_each_loss
@pytest.mark.breadth
def test_float64_value_and_first_two_derivatives(x64, loss, outputs, targets, expected):
    close(loss(outputs, targets), expected, rtol=1e-13)
    check_grads(jax.jit(lambda z: loss(z, targets)), (outputs,), order=2, eps=1e-6)


@for_each_loss
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_outputs_are_scored_in_float32(loss, outputs, targets, expected, dtype):
    with jax.numpy_dtype_promotion("strict"):
        actual = loss(outputs.astype(dtype), targets)
    assert actual.dtype == np.float32
    close(actual, expected, rtol=0.02)


@for_each_loss
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.breadth
def test_a_row_of_weight_zero_affects_neither_value_nor_gradient(
    transform, loss, outputs, targets, expected
):
    weights = np.array([2.0, 0, 1, 3])
    nan_outputs, bad_targets = outputs.copy(), targets.copy()
    nan_outputs[1], bad_targets[1] = np.nan, -7
    mean = transform(jax.value_and_grad(lambda z, y, w: jaxnn.mean_loss(loss, z, y, weights=w)))
    gradient = jax.grad(lambda z: loss(z, targets) @ weights / 6)(outputs)
    close(mean(nan_outputs, bad_targets, weights), (expected @ weights / 6, gradient), atol=1e-7)
    close(mean(nan_outputs, bad_targets, 0 * weights), (0, 0 * outputs))


@for_each_loss
def test_misshapen_targets_raise_under_jit(loss, outputs, targets, expected):
    for wrong in (targets[:1], targets[..., None], np.zeros((4, 1))):
        with pytest.raises(ValueError, match="shape"):
            jax.jit(loss)(outputs, wrong)


@pytest.mark.parametrize("loss", [jaxnn.softmax_cross_entropy, jaxnn.categorical_cross_entropy])
@pytest.mark.parametrize(
    "labels",
    [[0, -1], [0, 3], [0, 1.5], [0, np.nan], [0, 2**32 + 1], [[1, 0, 0], [0, 0, 0]],
     [[1, 0, 0], [1, 1, 0]], [[1, 0, 0], [2, -1, 0]]],
)  # fmt: skip
@pytest.mark.breadth
def test_an_invalid_label_raises_or_under_jit_gives_nan_in_its_row(loss, labels):
    with pytest.raises(ValueError, match=r"labels\[1"):
        loss(P[:2], np.array(labels))
    loss_and_grad = jax.jit(lambda z, y: (loss(z, y), jax.grad(lambda z: loss(z, y).sum())(z)))
    for result in loss_and_grad(P[:2], np.float32(labels)):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize("loss", [jaxnn.categorical_cross_entropy, jaxnn.binary_cross_entropy])
def test_logits_given_as_probabilities_are_rejected(loss):
    with pytest.raises(ValueError, match="If these are logits"):
        loss([[0.5, 1.5]], [[1, 0]])
    assert np.isnan(jax.jit(loss)(jnp.array([[0.5, 1.5]]), jnp.array([[1, 0]]))).all()


def test_apply_if_finite_skips_a_step_with_a_traced_bad_label():
    optimizer, z = optax.apply_if_finite(optax.sgd(1.0), 5), jnp.asarray(LOGITS)
    gradient = jax.jit(jax.grad(partial(jaxnn.mean_loss, jaxnn.softmax_cross_entropy)))
    assert not optimizer.update(gradient(z, LABELS + 1), optimizer.init(z))[0].any()


def test_labels_may_be_uint8_or_integer_valued_floats():
    logits = RNG.normal(size=(2, 300))
    for labels in (np.uint8([255, 3]), [255.0, 3.0]):
        close(
            jaxnn.softmax_cross_entropy(logits, labels), -log_softmax(logits, 1)[[0, 1], [255, 3]]
        )


def test_one_class_column_is_rejected():
    with pytest.raises(ValueError, match="at least 2 classes"):
        jaxnn.softmax_cross_entropy([[1.0]], [0])


def test_clipping_bounds_the_loss_and_none_does_not():
    probs = [[1.0, 0.0]] * 2
    close(jaxnn.categorical_cross_entropy(probs, [1, 0]), -np.log([1e-7, 1 - 1e-7]))
    close(jaxnn.categorical_cross_entropy(probs, np.eye(2), clip=None), np.array([0, np.inf]))


def test_label_smoothing_covers_only_the_unmasked_classes():
    actual = jaxnn.softmax_cross_entropy([1.5, -np.inf, 0.25], 0, label_smoothing=0.2)
    close(actual, -log_softmax([1.5, 0.25]) @ [0.9, 0.1])


@pytest.mark.parametrize("classes", [3, 20, 45, 70])
def test_an_odd_number_of_rows_gives_correct_losses_and_gradients(classes):
    random = np.random.default_rng(classes)
    logits, labels = random.normal(size=(1025, classes)), random.integers(classes, size=1025)
    weights, one_hot = random.uniform(size=1025), np.eye(classes)[labels]

    def total(logits):
        losses = jaxnn.softmax_cross_entropy(logits, labels)
        return losses @ weights, losses

    gradient, losses = jax.jit(jax.grad(total, has_aux=True))(logits)
    close(losses, -(log_softmax(logits, axis=1) * one_hot).sum(axis=1))
    close(gradient, weights[:, None] * (softmax(logits, axis=1) - one_hot))


@pytest.mark.parametrize("classes", [3, 9, 40, 45])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.breadth
def test_a_masked_class_is_absent_from_the_hessian(classes, one_hot):
    logits = np.r_[np.linspace(0, 1, classes - 1), -np.inf]
    p, label = softmax(logits), np.eye(classes)[1] if one_hot else 1
    actual = jax.jit(jax.hessian(jaxnn.softmax_cross_entropy))(logits, label)
    close(actual, np.diag(p) - np.outer(p, p))


def test_elementwise_losses_keep_one_dimensional_input():
    close(jaxnn.squared_error([1.0, 2.0], [0, 0]), np.array([1, 4]))


def test_weights_apply_to_sequences_or_to_time_steps():
    outputs = RNG.normal(size=(2, 3, 1))
    losses, mask = outputs[..., 0] ** 2, np.array([[1, 1, 0], [1, 0, 0]], bool)
    mean = partial(jaxnn.mean_loss, jaxnn.squared_error, outputs, 0 * outputs)
    close(mean(weights=[1, 3]), losses.mean(axis=1) @ [0.25, 0.75])
    close(mean(weights=mask), losses[mask].mean())
    with pytest.raises(ValueError, match="leading part"):
        mean(weights=[1, 1, 1])


@pytest.mark.parametrize("weight", [-1, np.inf, np.nan])
def test_a_bad_weight_raises_or_is_nan(weight):
    def mean(weights):
        return jaxnn.mean_loss(jaxnn.squared_error, [1.0, 2.0], [0, 0], weights=weights)

    with pytest.raises(ValueError, match=r"weights\[1\]"):
        mean([1, weight])
    assert np.isnan(jax.jit(mean)(np.float32([1, weight])))


def test_a_loss_that_is_already_a_mean_is_rejected():
    with pytest.raises(ValueError, match="one value for each row"):
        jaxnn.mean_loss(lambda z, y: jnp.square(z - y).mean(), LOGITS, P)


@pytest.mark.slow
def test_a_masked_row_does_not_reach_the_parameters_of_a_custom_loss():
    def mean(scale):
        loss = lambda z, y: scale * (z - y)  # noqa: E731
        return jaxnn.mean_loss(loss, [3.0, np.nan], [1.0, np.nan], weights=[1, 0])

    assert jax.grad(mean)(1.0) == 2
