"""The classification metrics, compared with scikit-learn or with their definitions."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxnn
from tests.support import close

sk = pytest.importorskip("sklearn.metrics")
METRICS = {
    "accuracy": jaxnn.accuracy,
    "top_2": partial(jaxnn.top_k_accuracy, k=2),
    "balanced": jaxnn.balanced_accuracy,
    "precision": partial(jaxnn.precision, average="macro"),
    "recall": partial(jaxnn.recall, average="weighted"),
    "f1": partial(jaxnn.f1_score, average=None),
    "brier": jaxnn.brier_score,
    "calibration": jaxnn.calibration_error,
}
for_each_metric = pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
PROBS, LABELS = np.float32([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.2, 0.2, 0.6]]), np.array([0, 2, 2])


def random_problems(classes, weighted):
    """Yields `(probs, labels, weights)` with many ties, and classes never true or predicted."""
    rng = np.random.default_rng(classes)
    for _ in range(6):
        logits = rng.integers(3, size=(40, classes)) - 5.0 * (rng.random(classes) < 0.2)
        labels = rng.choice(rng.permutation(classes)[: max(2, classes - 2)], 40)
        yield softmax(logits, axis=1), labels, rng.uniform(0.1, 3, 40) if weighted else None


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:The number of unique classes")
@pytest.mark.parametrize("classes", [2, 5, 23])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.slow
def test_class_metrics_match_scikit_learn(classes, weighted):
    for probs, y, w in random_problems(classes, weighted):
        ours = lambda f, **k: f(probs, y, weights=w, **k)  # noqa: B023, E731
        reference = lambda f, **k: f(y, probs.argmax(1), sample_weight=w, **k)  # noqa: B023, E731
        all_classes = np.arange(classes)
        close(ours(jaxnn.accuracy), reference(sk.accuracy_score))
        close(ours(jaxnn.balanced_accuracy), reference(sk.balanced_accuracy_score))
        close(ours(jaxnn.confusion_matrix), reference(sk.confusion_matrix, labels=all_classes))
        close(
            ours(jaxnn.brier_score),
            sk.brier_score_loss(y, probs, sample_weight=w, labels=all_classes),
        )
        for average in (None, "macro", "weighted"):
            options = {
                "average": average,
                "labels": None if average else all_classes,
                "zero_division": 0,
            }
            expected = reference(sk.precision_recall_fscore_support, **options)[:3]
            actual = [
                ours(f, average=average) for f in (jaxnn.precision, jaxnn.recall, jaxnn.f1_score)
            ]
            close(tuple(actual), expected)


@pytest.mark.parametrize("classes", [5, 23])
def test_top_k_ranks_ties_by_lowest_index(classes):
    for probs, y, w in random_problems(classes, True):
        hit = (np.argsort(-probs, axis=1, kind="stable")[:, :3] == y[:, None]).any(axis=1)
        close(jaxnn.top_k_accuracy(probs, y, 3, weights=w), np.average(hit, weights=w))


def test_calibration_error_matches_its_definition(rng):
    probs, y, w = (
        softmax(2 * rng.normal(size=(500, 4)), 1),
        rng.integers(4, size=500),
        rng.random(500),
    )
    gaps, bins = (probs.argmax(1) == y) - probs.max(1), np.ceil(probs.max(1) * 10).astype(int)
    expected = abs(np.bincount(bins, w * gaps)).sum() / w.sum()
    close(jaxnn.calibration_error(probs, y, bins=10, weights=w), expected)


def test_a_calibration_bin_includes_its_upper_edge():
    close(jaxnn.calibration_error([[0.75, 0.25], [0.7, 0.3]], [0, 1], bins=4), 0.225)


@pytest.mark.parametrize("weighted", [False, True])
def test_roc_auc_matches_scikit_learn(weighted):
    for probs, y, w in random_problems(2, weighted):
        scores = np.float32(probs[:, 1])
        close(jaxnn.roc_auc(scores, y, weights=w), sk.roc_auc_score(y, scores, sample_weight=w))


def test_roc_auc_edge_cases():
    assert jaxnn.roc_auc([1, 1 + 1e-12], [0, 1]) == 1
    assert jaxnn.roc_auc([1, 2, np.nan], [0, 1, 7], weights=[1, 1, 0]) == 1
    assert np.isnan(jaxnn.roc_auc([1, 2], [1, 1]))
    assert np.isnan(jaxnn.roc_auc([1, 2, np.nan], [0, 1, 1]))
    assert np.isnan(jax.jit(jaxnn.roc_auc)(jnp.arange(3.0), jnp.arange(3)))
    with pytest.raises(ValueError, match=r"labels\[2\] is 2"):
        jaxnn.roc_auc([1, 2, 3], [0, 1, 2])


def test_binary_accuracy_is_elementwise():
    scores, targets = [[0.2, 0.9], [0.6, 0.6]], [[0, 1], [0, 1]]
    assert jaxnn.binary_accuracy(scores, targets, threshold=0.5) == 0.75
    assert jaxnn.binary_accuracy(scores, targets, threshold=0.0, weights=[1, 3]) == 0.5
    assert np.isnan(jaxnn.binary_accuracy([np.nan], [0], threshold=0.5))


def test_balanced_weights_match_scikit_learn():
    from sklearn.utils.class_weight import compute_sample_weight

    labels = [0, 0, 0, 3, 3, 1]
    close(jaxnn.balanced_weights(labels, 5), compute_sample_weight("balanced", labels))


@for_each_metric
@pytest.mark.breadth
def test_invalid_data_raises_or_gives_nan_unless_its_row_has_weight_zero(metric):
    nan_probs, bad_labels = np.r_[PROBS, [[np.nan, 0, 0]]], np.r_[LABELS, 9]
    with pytest.raises(ValueError, match=r"labels\[3\] is 9"):
        metric(nan_probs, bad_labels)
    traced = jax.jit(lambda p, y, w: metric(p, y, weights=w))
    valid_probs, ones = np.r_[PROBS, PROBS[:1]], np.ones(4)
    for arguments in [
        (nan_probs, bad_labels % 3, ones),
        (valid_probs, bad_labels, ones),
        (valid_probs, bad_labels % 3, 0 * ones),
        (valid_probs, bad_labels % 3, -ones),
    ]:
        assert np.isnan(traced(*arguments)).all()
    close(traced(nan_probs, bad_labels, np.array([1.0, 1, 1, 0])), metric(PROBS, LABELS))


@for_each_metric
@pytest.mark.breadth
def test_sequences_one_hot_labels_and_vmap_give_the_same_value(metric):
    expected = metric(PROBS, LABELS)
    with jax.numpy_dtype_promotion("strict"):
        close(metric(PROBS[None], np.eye(3)[LABELS][None]), expected)
        close(jax.vmap(metric)(PROBS[None], LABELS[None])[0], expected)
        close(metric(PROBS.astype(jnp.bfloat16), LABELS), expected, atol=0.01)


@pytest.mark.parametrize("weights", [None, np.ones(3), np.ones(3, bool)])
def test_an_invalid_row_gives_nan_even_if_it_is_misclassified(weights):
    binary = jax.jit(partial(jaxnn.binary_accuracy, threshold=0.5))
    assert np.isnan(binary(np.ones(3), np.array([1, 1, -1]), weights=weights))
    assert np.isnan(jax.jit(jaxnn.accuracy)(PROBS, LABELS + 1, weights=weights))
    assert np.isnan(jaxnn.accuracy(np.r_[PROBS[:2], [[np.nan] * 3]], LABELS, weights=weights))


def test_an_invalid_traced_label_fills_the_confusion_matrix_with_minus_one():
    assert (jax.jit(jaxnn.confusion_matrix)(PROBS, LABELS + 1) == -1).all()


def test_counts_stay_exact_past_2_to_the_24():
    rows = 2**24 + 3
    matrix = jaxnn.confusion_matrix(jnp.zeros((rows, 2), jnp.bfloat16), jnp.zeros(rows, jnp.int8))
    assert matrix.tolist() == [[rows, 0], [0, 0]]


@for_each_metric
@pytest.mark.breadth
def test_no_metric_needs_memory_quadratic_in_rows_or_classes(metric):
    rows, classes = 2**16, 8
    for shape in ((rows, classes), (classes, rows // 4)):
        outputs, labels = (jax.ShapeDtypeStruct(*s) for s in ((shape, "f4"), (shape[:1], "i4")))
        largest = max(
            math.prod(map(int, sizes.split("x")[:-1]))
            for sizes in re.findall(
                r"tensor<([\dx]+x)\w+>", jax.jit(metric).lower(outputs, labels).as_text()
            )
        )
        assert largest <= max(math.prod(shape), jax.eval_shape(metric, outputs, labels).size)
