"""Each metric as a function and in `metrics=`, against scikit-learn, and mistakes in calling it."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

import jaxnn
from jaxnn._engine.tiles import Bucket, Tiling
from tests.support import close, with_plans

sk = pytest.importorskip("sklearn.metrics")
IDENTITY = jaxnn.Dropout(0.5)  # It returns its inputs in evaluation.
PARAMS = IDENTITY.init(jax.random.key(0))
LOGITS, LABELS = np.float32([[2, 1, 0], [0, 2, 1], [1, 0, 3], [1, 2, 0]]), np.array([0, 2, 2, 1])
RANKING = {"roc_auc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
evaluate = partial(jaxnn.evaluate, IDENTITY, PARAMS)


def random_weights(rng, rows):
    return rng.uniform(0.1, 3, rows) * (rng.random(rows) > 0.2)


@pytest.mark.breadth
@pytest.mark.parametrize("shape", [(30,), (30, 3)])
def test_regression_metrics_match_scikit_learn_at_any_offset(rng, shape):
    for offset in (0, 1e3, 1.7e9):
        y = offset + rng.normal(size=shape) * rng.uniform(0.1, 10, shape[1:])
        p, w = y + rng.normal(size=shape), random_weights(rng, 30)
        expected = [
            f(y, p, sample_weight=w)
            for f in (sk.mean_squared_error, sk.mean_absolute_error, sk.r2_score)
        ]
        y[w == 0] = np.nan
        close(jaxnn.rmse(p, y, weights=w), np.sqrt(expected[0]))
        close(jaxnn.mae(p, y, weights=w), expected[1])
        close(jaxnn.r2(p, y, weights=w), expected[2])


@pytest.mark.slow
def test_one_huge_target_does_not_hide_the_small_errors():
    close(jaxnn.mae([1e12, 1.25, 2.5], [1e12, 1.0, 2.0]), 0.25)


@pytest.mark.slow
@pytest.mark.parametrize("metric", [jaxnn.rmse, jaxnn.mae, jaxnn.r2])
def test_a_row_of_weight_zero_reaches_no_derivative(metric):
    p, y = jnp.array([1.0, 2.5, 4, np.nan]), jnp.array([1.5, 2, 3, np.nan])
    masked = partial(metric, targets=y, weights=jnp.array([1, 1, 1, 0]))
    close(jax.grad(masked)(p), np.pad(jax.grad(metric)(p[:3], y[:3]), (0, 1)))
    close(jax.hessian(masked)(p), np.pad(jax.hessian(metric)(p[:3], y[:3]), (0, 1)))


@pytest.mark.breadth
@pytest.mark.parametrize("average", ["macro", None, "weighted"])
def test_iou_of_images_matches_scikit_learn(rng, average):
    for _ in range(5):
        scores = np.float32(rng.integers(3, size=(2, 4, 4, 5)) - 5 * (rng.random(5) < 0.3))
        y, w = rng.choice(rng.permutation(5)[:3], (2, 4, 4)), random_weights(rng, (2, 4, 4))
        kept, classes = w > 0, None if average else np.arange(5)
        expected = sk.jaccard_score(
            y[kept],
            scores.argmax(-1)[kept],
            average=average,
            labels=classes,
            sample_weight=w[kept],
            zero_division=0,
        )
        y[~kept] = 255
        close(jaxnn.iou(scores, y, average=average, weights=w), expected)
    name = f"{average or 'class'}_iou"
    close(evaluate(scores, y, weights=w, metrics=name)[name], expected)


@pytest.mark.breadth
@pytest.mark.parametrize("shape", [(40,), (40, 3)])
@pytest.mark.parametrize("name", list(RANKING)[::-1])
def test_ranking_metrics_match_scikit_learn_with_ties(rng, name, shape):
    for _ in range(5):
        scores, y = np.float32(rng.integers(-3, 3, shape)), rng.integers(2, size=shape)
        w = random_weights(rng, 40)
        expected = RANKING[name](y, scores, sample_weight=w)
        scores[w == 0], y[w == 0] = np.nan, 7
        close(getattr(jaxnn, name)(scores, y, weights=w), expected)


@pytest.mark.slow
def test_average_precision_edge_cases():
    assert jaxnn.average_precision([1, 1 + 1e-12], [0, 1]) == 1
    assert jaxnn.average_precision([1.0, 2.0], [0, 0]) == 0
    assert np.isnan(jaxnn.average_precision([1.0, 2.0], [0, 1], weights=[0, 0]))
    assert np.isnan(jaxnn.average_precision([1.0, np.nan], [0, 1]))
    assert np.isnan(jax.jit(jaxnn.average_precision)(jnp.arange(3.0), jnp.arange(3)))
    assert np.isnan(jaxnn.average_precision(np.zeros(0), np.zeros(0)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_new_metrics_skip_padding_and_map_in_any_precision(rng, dtype):
    lengths = np.array([300, 120, 0])
    is_real = np.arange(300) < lengths[:, None]
    p, y = (100 * rng.normal(size=(3, 300))).astype(dtype), rng.integers(2, size=(3, 300))
    references = {
        jaxnn.rmse: sk.root_mean_squared_error,
        jaxnn.mae: sk.mean_absolute_error,
        jaxnn.r2: sk.r2_score,
        jaxnn.average_precision: sk.average_precision_score,
        jaxnn.roc_auc: sk.roc_auc_score,
    }
    for metric, reference in references.items():
        sequences = jaxnn.Padded(jnp.where(is_real, p, np.nan), jnp.asarray(lengths))
        expected = reference(y[is_real], np.float64(p[is_real]))
        close(metric(sequences, y), expected)
        close(jax.jit(metric)(sequences, y), expected)
        close(jax.vmap(metric)(p, y)[1], reference(y[1], np.float64(p[1])))


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["one", "several", "two classes"])
def test_ranking_metrics_are_exact_however_the_rows_are_split(rng, outputs):
    shape = {"one": (37,), "several": (37, 3), "two classes": (37, 2)}[outputs]
    x, w = np.float32(rng.integers(-3, 3, shape)), random_weights(rng, 37)
    if outputs == "two classes":
        y, scores, loss = rng.integers(2, size=37), x[:, 1] - x[:, 0], None
    else:
        y, scores, loss = rng.integers(2, size=shape), x, jaxnn.sigmoid_cross_entropy
    options = {"metrics": [jaxnn.roc_auc, "average_precision"], "loss": loss}
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    batches = [(x[i : i + 5], y[i : i + 5], w[i : i + 5]) for i in range(0, 37, 5)]
    for results in (
        evaluate(x, y, weights=w, **options),
        evaluate(x, y, weights=w, batch_size=8, **options),
        evaluate(x, y, weights=w, batch_size=4, mesh=mesh, **options),
        jaxnn.evaluate_batches(IDENTITY, PARAMS, batches, **options),
    ):
        for name, reference in RANKING.items():
            close(results[name], reference(y, scores, sample_weight=w))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tiling", [Tiling(4, exact=False), Tiling(buckets=(Bucket(6, 2), Bucket(3, 4)))]
)
def test_ranking_metrics_count_each_time_step_once_in_any_tiles(rng, tiling):
    x, y = np.float32(rng.normal(size=(11, 6, 2))), rng.integers(2, size=(11, 6))
    lengths, w = np.arange(11) % 7, random_weights(rng, 11)
    weights = (np.arange(6) < lengths[:, None]) * w[:, None]
    scores = np.diff(x).ravel()
    expected = sk.average_precision_score(y.ravel(), scores, sample_weight=weights.ravel())
    with with_plans(lambda plan, _: dataclasses.replace(plan, tiling=tiling, output_steps=(6,))):
        results = evaluate(jaxnn.Padded(x, lengths), y, weights=w, metrics="average_precision")
    close(results["average_precision"], expected)


def test_a_function_stands_for_its_name():
    functions = [
        jaxnn.accuracy,
        partial(jaxnn.f1_score, average="macro"),
        partial(jaxnn.top_k_accuracy, k=2),
    ]
    results = evaluate(LOGITS, LABELS, metrics=[*functions, "macro_f1_score"])
    assert list(results) == ["loss", "accuracy", "macro_f1", "top_2_accuracy", "macro_f1_score"]
    close(np.array(list(results.values())[1:]), np.array([0.75, 7 / 9, 1, 7 / 9]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": jaxnn.f1_score}, '"macro_f1"'),
        ({"metrics": "iou"}, '"macro_iou"'),
        ({"metrics": jaxnn.top_k_accuracy}, '"top_5_accuracy"'),
        ({"metrics": [partial(jaxnn.calibration_error, bins=3)]}, "only set average= or k="),
        ({"metrics": [lambda outputs, y: 0.0]}, r"jaxnn\.Metric"),
        ({"metrics": "roc_auc"}, "have 3 classes"),
        ({"loss": jaxnn.rmse}, "Pass that in metrics="),
    ],
)
def test_a_metric_that_cannot_be_computed_says_what_to_pass(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        evaluate(LOGITS, LABELS, **options)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "function",
    [
        jaxnn.loss_and_accuracy,
        jaxnn.categorical_cross_entropy,
        jaxnn.brier_score,
        jaxnn.calibration_error,
    ],
)
def test_probabilities_must_sum_to_one(function):
    for probs in (expit(LOGITS), softmax(LOGITS, axis=0)):
        with pytest.raises(ValueError, match=r"probs\[0\] sums to .* softmax over the last axis"):
            function(probs, LABELS)
        assert np.isnan(jax.tree.leaves(jax.jit(function)(probs, LABELS))[0]).any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        partial(jaxnn.mean_loss, jaxnn.categorical_cross_entropy),
        jaxnn.brier_score,
        jaxnn.calibration_error,
    ],
)
def test_masked_rows_and_padding_need_not_sum_to_one(function):
    probs, w = softmax(LOGITS, axis=1) * np.float32([[1], [1], [1], [0]]), np.array([1, 1, 1, 0])
    value, grads = jax.value_and_grad(function)(probs[:3], LABELS[:3])
    close(function(probs, LABELS, weights=w), value)
    close(function(jaxnn.Padded(probs[None], np.array([3])), LABELS[None]), value)
    close(jax.grad(function)(probs, LABELS, weights=w), np.r_[grads, np.zeros((1, 3))])


@pytest.mark.parametrize(
    ("predicted", "labels"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 1]),
        ([0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]),
        (LOGITS.argmax(1), LABELS),
        (LOGITS.argmax(1), np.eye(3)[LABELS]),
        (LOGITS.argmax(1), LABELS[:, None]),
        ([[0, 0], [1, 1]], [[0, 1], [1, 0]]),
    ],
)
def test_predicted_classes_are_not_scores(predicted, labels):
    averaged = [jaxnn.precision, jaxnn.recall, jaxnn.f1_score, jaxnn.iou]
    for metric in (
        *(jaxnn.accuracy, jaxnn.balanced_accuracy, jaxnn.confusion_matrix, jaxnn.brier_score),
        *(jaxnn.loss_and_accuracy, jaxnn.calibration_error, partial(jaxnn.top_k_accuracy, k=1)),
        *(partial(function, average="macro") for function in averaged),
        jax.jit(jaxnn.accuracy),
    ):
        with pytest.raises(ValueError, match=r"scores.* no argmax"):
            metric(np.asarray(predicted), np.asarray(labels))


@pytest.mark.parametrize(
    ("function", "outputs", "targets", "message"),
    [
        (jaxnn.accuracy, LOGITS, list("abba"), "return_inverse=True"),
        (jaxnn.softmax_cross_entropy, LOGITS, np.array(list("abba"), object), "return_inverse"),
        (evaluate, LOGITS, list("abba"), r"classes, y = np\.unique\(y,"),
        (evaluate, LOGITS[:, 0], np.array([0, 0, 0, 1]), "For one score per example"),
        (jaxnn.softmax_cross_entropy, LABELS, LOGITS, "scores first"),
        (jaxnn.softmax_cross_entropy, np.eye(3)[LABELS], LOGITS, "outputs are the first argument"),
        (jaxnn.sigmoid_cross_entropy, LOGITS > 1, LOGITS, "outputs are the first argument"),
        (jaxnn.average_precision, [0, 1], [0.3, 0.8], "outputs are the first argument"),
        (jaxnn.softmax_cross_entropy, np.ones((2, 3, 4, 5)), np.ones((2, 4, 5)), "moveaxis"),
        (jaxnn.r2, LOGITS[:, :1], LABELS, r"targets\[:, None\]"),
        (jaxnn.squared_error, LABELS, LOGITS[:, :1], r"targets\[\.\.\., 0\]"),
        (jaxnn.sigmoid_cross_entropy, LOGITS, LABELS, "use softmax_cross_entropy"),
    ],
)
def test_a_common_mistake_gets_its_fix(function, outputs, targets, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(outputs, targets)


def test_class_probabilities_from_a_final_sigmoid_are_refused():
    model = jaxnn.Sequential([jaxnn.Activation("sigmoid")])
    with pytest.raises(ValueError, match="sum to 1, but the model ends in sigmoid"):
        jaxnn.evaluate(
            model,
            model.init(jax.random.key(0)),
            LOGITS,
            LABELS,
            loss=jaxnn.categorical_cross_entropy,
        )
