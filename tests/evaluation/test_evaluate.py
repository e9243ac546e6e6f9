"""Tests of `evaluate` and `predict` against NumPy, and of their errors and memory use."""

import tracemalloc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax

import jaxnn
from jaxnn._backend import tuning
from jaxnn._backend.cpu import rules as cpu_rules
from jaxnn._engine.hardware import Hardware
from tests.support import close, numpy_logits, numpy_metrics, problem

METRIC_FUNCTIONS = {
    "balanced_accuracy": jaxnn.balanced_accuracy,
    "confusion_matrix": jaxnn.confusion_matrix,
    "macro_f1": partial(jaxnn.f1_score, average="macro"),
    "weighted_precision": partial(jaxnn.precision, average="weighted"),
    "class_recall": partial(jaxnn.recall, average=None),
    "top_2_accuracy": partial(jaxnn.top_k_accuracy, k=2),
    "brier_score": jaxnn.brier_score,
    "calibration_error": jaxnn.calibration_error,
}


@pytest.mark.parametrize("sizes", [(2, 4, 4, 3), (2, 64, 3), (256, 64, 5), (5, 8, 30)])
@pytest.mark.parametrize(
    ("rows", "batch_size", "cpu"),
    [(50, None, True), (50, 7, True), (5001, None, True), (50, 7, False)],
)
@pytest.mark.optimized
@pytest.mark.breadth
def test_every_layout_and_tiling_matches_numpy(monkeypatch, sizes, rows, batch_size, cpu):
    monkeypatch.setattr(Hardware, "from_arrays", lambda *_: Hardware(jax.devices()[0], cpu))
    model, params, x, y = problem(sizes, rows)
    logits = numpy_logits(params, x)
    close(jaxnn.evaluate(model, params, x, y, batch_size=batch_size), numpy_metrics(logits, y))
    close(jaxnn.predict(model, params, x, batch_size=batch_size), logits, atol=1e-5)


@pytest.mark.parametrize("output", [None, "softmax", "log_softmax"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.breadth
@pytest.mark.slow
def test_named_metrics_equal_the_functions_on_all_rows(rng, output, weighted):
    model, params, x, y = problem(output=output)
    w, logits = rng.random(50) if weighted else None, numpy_logits(params, x)
    actual = jaxnn.evaluate(
        model, params, x, y, weights=w, metrics=list(METRIC_FUNCTIONS), batch_size=16
    )
    assert list(actual) == ["loss", *METRIC_FUNCTIONS]
    expected = {
        name: metric(softmax(logits, axis=1), y, weights=w)
        for name, metric in METRIC_FUNCTIONS.items()
    }
    close(actual, expected | {"loss": numpy_metrics(logits, y, w)["loss"]})


def test_a_final_sigmoid_selects_the_binary_loss_and_metric():
    model, params, x, y = problem(output="sigmoid")
    p, targets = expit(numpy_logits(params, x)), np.eye(4)[y]
    loss = -np.log(np.where(targets, p, 1 - p)).mean()
    expected = {"loss": loss, "binary_accuracy": ((p > 0.5) == targets).mean()}
    close(jaxnn.evaluate(model, params, x, targets), expected)
    close(jaxnn.evaluate(model, params, x, targets, loss=jaxnn.binary_cross_entropy), expected)


def test_a_plain_function_with_a_custom_metric(rng):
    x, y = rng.normal(size=(2, 50, 1))
    bias = jaxnn.Metric(
        "bias", lambda z, y, w: (w @ (z - y)[:, 0], w.sum()), lambda total: total[0] / total[1]
    )
    options = {"loss": jaxnn.squared_error, "batch_size": 16}
    actual = jaxnn.evaluate(lambda p, x: p * x, 2.0, x, y, metrics=[bias], **options)
    close(actual, {"loss": np.square(2 * x - y).mean(), "bias": (2 * x - y).mean()})
    assert list(jaxnn.evaluate(lambda p, x: p * x, 2.0, x, y, **options)) == ["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": jaxnn.softmax_cross_entropy}, "applied twice"),
        ({"loss": partial(jaxnn.softmax_cross_entropy, label_smoothing=0.1)}, "applied twice"),
        ({"metrics": ["acuracy"]}, "one of 'accuracy'"),
        ({"metrics": ["accuracy", "accuracy"]}, "own name"),
        ({"metrics": [jaxnn.Metric("rows", lambda z, y, w: w, jnp.sum)]}, "summed over the rows"),
        ({"batch_size": 0}, "at least 1"),
        ({"weights": np.ones(4)}, "one entry for each row"),
    ],
)
def test_bad_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jaxnn.evaluate(*problem(output="softmax"), **options)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist])
@pytest.mark.parametrize("loss", [None, lambda z, y: jaxnn.softmax_cross_entropy(z, y)])
def test_a_bad_label_is_named_by_its_row(convert, loss):
    model, params, x, y = problem()
    y[37] = 4
    with pytest.raises(ValueError, match=r"labels\[37\] is 4"):
        jaxnn.evaluate(model, params, convert(x), convert(y), batch_size=8, loss=loss)


def test_traced_bad_labels_and_nan_features_give_nan():
    model, params, x, y = problem()
    assert np.isnan([*jax.jit(jaxnn.evaluate)(model, params, x, y + 1).values()]).all()
    x[7] = np.nan
    assert np.isnan([*jaxnn.evaluate(model, params, x, y, batch_size=8).values()]).all()


def test_empty_data_raises_in_evaluate_but_not_in_predict():
    model, params, x, y = problem()
    with pytest.raises(ValueError, match="empty"):
        jaxnn.evaluate(model, params, x[:0], y[:0])
    assert jaxnn.predict(model, params, x[:0]).shape == (0, 4)


@pytest.mark.parametrize("batch_size", [None, 8])
@pytest.mark.slow
def test_masked_rows_affect_neither_value_nor_gradient(batch_size):
    model, params, x, y = problem()
    expected = jax.value_and_grad(
        lambda p: -jax.nn.log_softmax(model.apply(p, x[20:]))[np.arange(30), y[20:]].mean()
    )(params)
    x[:20], y[:20] = np.nan, -1

    @jax.value_and_grad
    def loss(params, w):
        return jaxnn.evaluate(model, params, x, y, weights=w, batch_size=batch_size)["loss"]

    close(loss(params, np.arange(50) >= 20), expected, atol=1e-6)
    close(loss(params, np.zeros(50, bool)), jax.tree.map(np.zeros_like, expected))


def test_sequences_with_a_mask(rng):
    model, params, x, y = problem(rows=60)
    mask = rng.random(60) < 0.7
    expected = numpy_metrics(numpy_logits(params, x[mask]), y[mask])
    x[~mask], y[~mask] = np.nan, -100
    x, y, mask = x.reshape(12, 5, 3), y.reshape(12, 5), mask.reshape(12, 5)
    close(jaxnn.evaluate(model, params, x, y, weights=mask, batch_size=5), expected)


def test_vmap_over_params():
    model, params, x, y = problem()
    scaled = lambda s: jax.tree.map(lambda a: s * a, params)  # noqa: E731
    actual = jax.vmap(lambda s: jaxnn.evaluate(model, scaled(s), x, y, batch_size=8))(
        jnp.arange(3.0)
    )
    expected = [numpy_metrics(numpy_logits(scaled(s), x), y)["loss"] for s in range(3)]
    close(actual["loss"], np.array(expected))


def test_float64_and_bfloat16():
    model, params, x, y = problem()
    expected = numpy_metrics(numpy_logits(params, x), y)
    with jax.enable_x64(True):
        close(jaxnn.evaluate(model, params, np.float64(x), y, batch_size=8), expected, rtol=1e-13)
    params, x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x))
    actual = jaxnn.evaluate(model, params, x, y, batch_size=8)
    assert actual["loss"].dtype == np.float32
    assert jaxnn.predict(model, params, x).dtype == jnp.bfloat16
    close(actual, expected, atol=0.03)


def test_a_memmap_is_fed_in_pieces(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "PIECE_ELEMENTS", 2**16)
    model, params, x, y = problem((40, 3), rows=100_003)
    np.save(tmp_path / "x.npy", np.float64(x))
    mapped, logits = np.load(tmp_path / "x.npy", mmap_mode="r"), numpy_logits(params, x)
    close(jaxnn.evaluate(model, params, mapped, y), numpy_metrics(logits, y), rtol=1e-4)
    close(jaxnn.predict(model, params, mapped), logits, atol=1e-5)
    tracemalloc.start()
    jaxnn.evaluate(model, params, mapped, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_working_memory_does_not_grow_with_the_rows(on_cpu):
    model, params, _, _ = problem((2, 64, 3))

    def working_bytes(rows):
        data = jax.ShapeDtypeStruct((rows, 2), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
        compiled = jax.jit(jaxnn.evaluate).lower(model, params, *data).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert working_bytes(200_000_000) < 1.5 * working_bytes(20_000_000)


@pytest.mark.parametrize("cores", [1, 2, 3, 8, 96])
def test_tiles_cover_the_rows_within_the_limit(monkeypatch, rng, cores):
    monkeypatch.setattr(cpu_rules.os, "cpu_count", lambda: cores)
    for rows, max_rows in np.exp(rng.uniform(0, 16, (500, 2))).astype(int).tolist():
        size = tuning.even_tile_size(rows, max_rows, cpu=True)
        assert min(max_rows, rows) / 2 - 1 <= size <= min(max_rows, rows)
        if rows <= min(max_rows, cpu_rules.MAX_UNTILED_ROWS):
            assert size == rows
        elif cores > 1 and min(max_rows, rows) > 1024:
            assert size % 2 == 0


@pytest.mark.parametrize("rows", [1025, 4099])
@pytest.mark.breadth
def test_odd_rows_count_once_in_even_tiles(monkeypatch, rng, rows):
    monkeypatch.setattr(cpu_rules.os, "cpu_count", lambda: 6)
    monkeypatch.setattr(cpu_rules, "MAX_UNTILED_ROWS", 0)
    model, params, _, _ = problem((2, 4, 4, 3))
    x, y = rng.normal(size=(rows, 2)).astype(np.float32), rng.integers(3, size=rows)
    logits = numpy_logits(params, x)
    metrics = jaxnn.evaluate(model, params, x, y, metrics=["accuracy", "confusion_matrix"])
    assert metrics.pop("confusion_matrix").sum(axis=1).tolist() == np.bincount(y).tolist()
    close(metrics, numpy_metrics(logits, y))
    close(jaxnn.predict(model, params, x), logits, atol=1e-5)


def test_a_repeated_call_still_checks_its_arguments():
    model, params, x, y = problem()
    x, y = jnp.asarray(x), jnp.asarray(y)
    first = jaxnn.evaluate(model, params, x, y)
    again = jaxnn.evaluate(model, params, x, y)
    assert list(again) == ["loss", "accuracy"] and again == first
    with pytest.raises(ValueError, match=r"labels\[7\]"):
        jaxnn.evaluate(model, params, x, y.at[7].set(9))
    with pytest.raises(ValueError, match="needs params of shapes"):
        jaxnn.evaluate(model, [params[2], {}, params[0]], x, y)
