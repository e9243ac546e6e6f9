"""Tests of `evaluate_batches`."""

import numpy as np
import pytest

import jaxnn
from tests.support import close, numpy_logits, numpy_metrics, problem


@pytest.mark.slow
def test_uneven_batches_give_the_metrics_of_all_rows_with_few_compilations(compiles):
    model, params, x, y = problem(rows=sum(range(100)))
    split_points = np.cumsum(np.arange(99))
    actual = jaxnn.evaluate_batches(
        model, params, zip(np.split(x, split_points), np.split(y, split_points), strict=True)
    )
    assert len(compiles) <= 6
    close(actual, numpy_metrics(numpy_logits(params, x), y))


def test_batches_with_and_without_weights_mix(rng):
    model, params, x, y = problem()
    w = np.r_[np.ones(20), rng.random(30)]
    actual = jaxnn.evaluate_batches(model, params, [(x[:20], y[:20]), [x[20:], y[20:], w[20:]]])
    close(actual, numpy_metrics(numpy_logits(params, x), y, w))


def test_errors_name_the_batch():
    model, params, x, y = problem()
    with pytest.raises(ValueError, match=r"batch 1: labels\[0\] is 9"):
        jaxnn.evaluate_batches(model, params, [(x, y), (x[:1], [9])])
    with pytest.raises(TypeError, match=r"batch 0 must be \(x, y\)"):
        jaxnn.evaluate_batches(model, params, (x, y))
    with pytest.raises(ValueError, match="used up"):
        jaxnn.evaluate_batches(model, params, iter([]))


def test_a_generator_of_array_like_objects_is_accepted():
    class Tensor:
        def __init__(self, array):
            self.array = array

        def __array__(self, dtype=None, copy=None):
            return self.array

    model, params, x, y = problem()
    loader = ([Tensor(x[i : i + 16]), Tensor(y[i : i + 16])] for i in range(0, 50, 16))
    close(jaxnn.evaluate_batches(model, params, loader), numpy_metrics(numpy_logits(params, x), y))
