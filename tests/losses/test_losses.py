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
LOGITS, SHARES = RNG.normal(size=(4, 3)), softmax(RNG.normal(size=(4, 3)), axis=1)
P, LABELS = softmax(LOGITS, axis=1), np.array([0, 2, 1, 2])
ROWS = np.arange(4)
BINARY = -(xlogy(SHARES, P) + xlogy(1 - SHARES, 1 - P)).mean(axis=1)
# A loss, its arguments and the right answer.
CASES = {
    "softmax": (jaxnn.softmax_cross_entropy, LOGITS, LABELS, -np.log(P[ROWS, LABELS])),
    "soft": (jaxnn.softmax_cross_entropy, LOGITS, SHARES, -xlogy(SHARES, P).sum(axis=1)),
    "smoothed": (
        partial(jaxnn.softmax_cross_entropy, label_smoothing=0.3),
        LOGITS,
        LABELS,
        -xlogy(0.7 * np.eye(3)[LABELS] + 0.1, P).sum(axis=1),
    ),
    "categorical": (jaxnn.categorical_cross_entropy, P, LABELS, -np.log(P[ROWS, LABELS])),
    "categorical soft": (jaxnn.categorical_cross_entropy, P, SHARES, -xlogy(SHARES, P).sum(axis=1)),
    "sigmoid": (jaxnn.sigmoid_cross_entropy, np.log(P / (1 - P)), SHARES, BINARY),
    "binary": (jaxnn.binary_cross_entropy, P, SHARES, BINARY),
    "squared": (jaxnn.squared_error, LOGITS, P, np.square(LOGITS - P).mean(axis=1)),
    "absolute": (jaxnn.absolute_error, LOGITS, P, abs(LOGITS - P).mean(axis=1)),
    "huber": (partial(jaxnn.huber_loss, delta=0.5), LOGITS, P, huber(0.5, LOGITS - P).mean(axis=1)),
}
each_loss = pytest.mark.parametrize(
    ("loss", "outputs", "targets", "right"), CASES.values(), ids=CASES
)


def test_the_classic_example():
    losses = jaxnn.categorical_cross_entropy(PROBS, [0, 1, 1])
    close(losses, np.array([0.356675, 0.693147, 0.105361]))
    close(jaxnn.loss_and_accuracy(PROBS, np.eye(3)[[0, 1, 1]]), (0.385061, 1))
    worse = [[0.7, 0.2, 0.1], [0.5, 0.1, 0.4], [0.02, 0.9, 0.08]]
    close(jaxnn.loss_and_accuracy(worse, [0, 1, 1])[1], 0.666667)


@each_loss
@pytest.mark.breadth
def test_value_for_lists_arrays_jit_and_vmap(loss, outputs, targets, right):
    close(loss(outputs.tolist(), targets.tolist()), right)
    with jax.numpy_dtype_promotion("strict"):
        close(jax.jit(loss)(outputs, targets), right)
    close(jax.vmap(loss)(outputs[:, None], targets[:, None]), right[:, None])


@each_loss
@pytest.mark.breadth
def test_float64_value_and_two_derivatives(x64, loss, outputs, targets, right):
    close(loss(outputs, targets), right, rtol=1e-13)
    check_grads(jax.jit(lambda z: loss(z, targets)), (outputs,), order=2, eps=1e-6)


@each_loss
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_outputs_are_scored_in_float32(loss, outputs, targets, right, dtype):
    with jax.numpy_dtype_promotion("strict"):
        found = loss(outputs.astype(dtype), targets)
    assert found.dtype == np.float32
    close(found, right, rtol=0.02)


@each_loss
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.breadth
def test_a_row_of_weight_zero_is_gone(wrap, loss, outputs, targets, right):
    weights = np.array([2.0, 0, 1, 3])
    broken, bad = outputs.copy(), targets.copy()
    broken[1], bad[1] = np.nan, -7
    mean = wrap(jax.value_and_grad(lambda z, y, w: jaxnn.mean_loss(loss, z, y, weights=w)))
    gradient = jax.grad(lambda z: loss(z, targets) @ weights / 6)(outputs)
    close(mean(broken, bad, weights), (right @ weights / 6, gradient), atol=1e-7)
    close(mean(broken, bad, 0 * weights), (0, 0 * outputs))


@each_loss
def test_misshapen_targets_raise_under_jit(loss, outputs, targets, right):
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
def test_a_bad_label_raises_and_traced_spoils_only_its_row(loss, labels):
    with pytest.raises(ValueError, match=r"labels\[1"):
        loss(P[:2], np.array(labels))
    both = jax.jit(lambda z, y: (loss(z, y), jax.grad(lambda z: loss(z, y).sum())(z)))
    for part in both(P[:2], np.float32(labels)):
        assert np.isfinite(part[0]).all() and np.isnan(part[1]).all()


@pytest.mark.parametrize("loss", [jaxnn.categorical_cross_entropy, jaxnn.binary_cross_entropy])
def test_logits_given_as_probabilities_are_refused(loss):
    with pytest.raises(ValueError, match="If these are logits"):
        loss([[0.5, 1.5]], [[1, 0]])
    assert np.isnan(jax.jit(loss)(jnp.array([[0.5, 1.5]]), jnp.array([[1, 0]]))).all()


def test_apply_if_finite_skips_a_step_with_a_traced_bad_label():
    optimizer, z = optax.apply_if_finite(optax.sgd(1.0), 5), jnp.asarray(LOGITS)
    gradient = jax.jit(jax.grad(partial(jaxnn.mean_loss, jaxnn.softmax_cross_entropy)))
    assert not optimizer.update(gradient(z, LABELS + 1), optimizer.init(z))[0].any()


def test_whole_floats_and_narrow_integers_are_labels():
    logits = RNG.normal(size=(2, 300))
    for labels in (np.uint8([255, 3]), [255.0, 3.0]):
        close(
            jaxnn.softmax_cross_entropy(logits, labels), -log_softmax(logits, 1)[[0, 1], [255, 3]]
        )


def test_one_class_column_is_refused():
    with pytest.raises(ValueError, match="at least 2 classes"):
        jaxnn.softmax_cross_entropy([[1.0]], [0])


def test_clipping_bounds_the_loss_and_none_does_not():
    probs = [[1.0, 0.0]] * 2
    close(jaxnn.categorical_cross_entropy(probs, [1, 0]), -np.log([1e-7, 1 - 1e-7]))
    close(jaxnn.categorical_cross_entropy(probs, np.eye(2), clip=None), np.array([0, np.inf]))


def test_smoothing_spreads_over_the_unmasked_classes():
    found = jaxnn.softmax_cross_entropy([1.5, -np.inf, 0.25], 0, label_smoothing=0.2)
    close(found, -log_softmax([1.5, 0.25]) @ [0.9, 0.1])


@pytest.mark.parametrize("classes", [3, 20, 45, 70])
def test_an_odd_number_of_rows_keeps_each_loss_and_gradient(classes):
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
    found = jax.jit(jax.hessian(jaxnn.softmax_cross_entropy))(logits, label)
    close(found, np.diag(p) - np.outer(p, p))


def test_elementwise_losses_keep_one_dimensional_input():
    close(jaxnn.squared_error([1.0, 2.0], [0, 0]), np.array([1, 4]))


def test_weights_cover_sequences_or_their_steps():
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


def test_a_loss_that_is_already_a_mean_is_refused():
    with pytest.raises(ValueError, match="one value for each row"):
        jaxnn.mean_loss(lambda z, y: jnp.square(z - y).mean(), LOGITS, P)


@pytest.mark.slow
def test_a_dead_row_does_not_reach_the_parameters_of_a_custom_loss():
    def mean(scale):
        loss = lambda z, y: scale * (z - y)  # noqa: E731
        return jaxnn.mean_loss(loss, [3.0, np.nan], [1.0, np.nan], weights=[1, 0])

    assert jax.grad(mean)(1.0) == 2
