"""Losses, gradients and Hessians match mpmath for many scales, offsets and class counts."""

import itertools

import jax
import numpy as np
import pytest

import jaxnn
from tests.support import close

mp = pytest.importorskip("mpmath")
PRECISIONS = [(np.float32, 2e-5), (np.float64, 1e-13)]

pytestmark = pytest.mark.optimized


def with_derivatives(loss):
    """Returns a function that gives each row's loss, gradient and Hessian."""

    def value_grad_hessian(z, y):
        return loss(z, y), jax.grad(loss)(z, y), jax.hessian(loss)(z, y)

    return jax.jit(jax.vmap(value_grad_hessian))


def exact_softmax_loss(logits, label_probs):
    """Returns one row's loss, gradient and Hessian, computed with 90 digits."""
    with mp.workdps(90):
        terms = np.array([mp.exp(mp.mpf(float(z))) for z in logits])
        p, label_probs = terms / terms.sum(), np.array([mp.mpf(float(s)) for s in label_probs])
        value = -sum(s * mp.log(q) for s, q in zip(label_probs, p, strict=True))
        return float(value), np.float64(p - label_probs), np.float64(np.diag(p) - np.outer(p, p))


@pytest.mark.parametrize(("dtype", "rtol"), PRECISIONS)
@pytest.mark.parametrize("classes", [2, 3, 7, 20, 45])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.breadth
def test_softmax_loss_keeps_its_relative_precision(rng, dtype, rtol, classes, one_hot):
    settings = itertools.product([1e-6, 0.1, 1, 5, 18], [0, -300, 1e4, 3e6], range(2))
    logits = dtype([shift + size * rng.uniform(-1, 1, classes) for size, shift, _ in settings])
    labels = rng.integers(classes, size=len(logits))
    labels[::2] = logits[::2].argmax(axis=1)
    label_probs = np.eye(classes, dtype=dtype)[labels]
    with jax.enable_x64(dtype is np.float64):
        actual = with_derivatives(jaxnn.softmax_cross_entropy)(
            logits, label_probs if one_hot else labels
        )
    exact = zip(*map(exact_softmax_loss, logits, label_probs), strict=True)
    close(actual, tuple(map(np.array, exact)), rtol)


@pytest.mark.parametrize(("dtype", "rtol"), PRECISIONS)
def test_sigmoid_loss_keeps_its_relative_precision(rng, dtype, rtol):
    logits = dtype(rng.choice([-1, 1], 60) * np.geomspace(1e-8, 70, 60))
    targets = dtype(rng.choice([0, 1, 0.125], 60))
    with jax.enable_x64(dtype is np.float64):
        actual = with_derivatives(jaxnn.sigmoid_cross_entropy)(logits, targets)
    exact = [exact_softmax_loss([z, 0], [t, 1 - t]) for z, t in zip(logits, targets, strict=True)]
    value, gradient, hessian = map(np.array, zip(*exact, strict=True))
    close(actual, (value, gradient[:, 0], hessian[:, 0, 0]), rtol)


def test_binary_loss_of_tiny_probabilities():
    probs = np.geomspace(1e-30, 0.5, 30).astype(np.float32)
    exact = [float(-mp.log1p(-mp.mpf(float(p)))) for p in probs]
    close(jaxnn.binary_cross_entropy(probs, 0 * probs, clip=None), np.array(exact))


def test_loss_and_gradient_when_rows_do_not_divide_among_cpu_threads(rng, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    monkeypatch.setattr("jax.device_count", lambda: 1)
    logits, labels = rng.normal(size=(1031, 3)).astype("f4"), rng.integers(3, size=1031)
    losses, vjp = jax.vjp(lambda z: jaxnn.softmax_cross_entropy(z, labels), logits)
    probs = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum(axis=1, keepdims=True)
    close(losses, -np.log(probs[np.arange(1031), labels]))
    close(vjp(np.ones(1031, "f4"))[0], probs - np.eye(3)[labels])
