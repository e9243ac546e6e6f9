"""Tests padded sequences, dicts and file-backed arrays as inputs to the public functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Activation, BatchNorm, Dense, Padded
from jaxnn._backend import tuning
from tests.support import (
    KEY,
    assert_identical,
    close,
    numpy_logits,
    numpy_metrics,
    problem,
    sequences,
)

SGD = optax.sgd(0.1)


def test_pad_fills_with_zeros_and_mismatched_lengths_raise():
    padded = jaxnn.pad([[1, 2], [], [3]], length=3)
    assert padded.values.tolist() == [[1, 2, 0], [0, 0, 0], [3, 0, 0]]
    assert padded.values.dtype.kind == "i"
    with pytest.raises(ValueError, match="never cuts"):
        jaxnn.pad([[1, 2]], length=1)
    too_long, model = Padded(np.ones((2, 3, 1), "f4"), np.array([3, 4])), Activation("relu")
    with pytest.raises(ValueError, match=r"x.lengths\[1\] is 4"):
        jaxnn.predict(model, {}, too_long)
    assert np.isnan(jax.jit(model.apply)({}, too_long)).any(axis=(1, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"x\['b'\] \(3,\)"):
        jaxnn.predict(model, {}, {"a": np.ones(2), "b": np.ones(3)})


@pytest.mark.parametrize("padded_labels", [False, True])
@pytest.mark.parametrize("custom_loss", [False, True])
@pytest.mark.slow
def test_evaluation_prediction_and_training_ignore_the_padding(rng, padded_labels, custom_loss):
    model, params, _, _ = problem()
    x, weights = sequences(), np.array([1.0, 3, 1, 2])
    real = x.real_steps
    labels = np.where(real, rng.integers(4, size=real.shape), -7)
    logits = numpy_logits(params, x.values)
    expected = numpy_metrics(logits[real], labels[real], weights.repeat(x.lengths))
    y = Padded(labels, x.lengths) if padded_labels else labels
    loss = (lambda z, t: jaxnn.softmax_cross_entropy(z, t)) if custom_loss else None
    scoring = {"loss": loss, "metrics": ["accuracy", "perplexity"]}
    expected["perplexity"] = np.exp(expected["loss"])
    close(jaxnn.evaluate(model, params, x, y, weights=weights, batch_size=3, **scoring), expected)
    stream = [(x[:1], y[:1], weights[:1]), (x[1:], y[1:], weights[1:])]
    close(jaxnn.evaluate_batches(model, params, stream, **scoring), expected)
    close(jaxnn.predict(model, params, x), np.nan_to_num(logits), atol=1e-6)
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    unpadded = jaxnn.train_step(
        model, SGD, start, x.values[real], labels[real], weights=weights.repeat(x.lengths)
    )
    stepped, metrics = jaxnn.train_step(model, SGD, start, x, y, weights=weights, loss=loss)
    run = jaxnn.fit(
        model, params, x, y, key=KEY, epochs=1, weights=weights, loss=loss, optimizer=SGD
    )
    close([stepped.params, run.params], [unpadded[0].params] * 2, atol=1e-6)
    close([metrics["loss"], run.history["loss"][0]], [expected["loss"]] * 2)


def test_a_bad_label_outside_the_padding_raises():
    model, params, _, _ = problem()
    with pytest.raises(ValueError, match=r"labels\[0, 0\] is 9"):
        jaxnn.evaluate(model, params, sequences(), np.full((4, 6), 9))


def test_batch_statistics_leave_out_the_padding():
    x, model = sequences(), BatchNorm(3, momentum=0.0)
    run = jaxnn.fit(model, model.init(KEY), x, x, key=KEY, epochs=1, loss=jaxnn.squared_error)
    close(run.state, {"mean": np.nanmean(x.values, (0, 1)), "var": np.nanvar(x.values, (0, 1))})


@pytest.mark.parametrize("start", [2**24, 2**31])
def test_integer_features_that_float32_would_round_raise_or_give_nan(start):
    x = np.array([[start], [start + 1]])
    model, params = Dense(1, 1, use_bias=False), {"weight": np.ones((1, 1))}
    for function in (model.apply, jaxnn.dense, partial(jaxnn.predict, model)):
        with pytest.raises(ValueError, match=r"x\[1, 0\] is .* merge"):
            function(params, x)
    assert np.isnan(jax.jit(model.apply)(params, np.int32([[2**24 + 1]])))


def dict_model(params, x):
    return {"sum": params * x["a"] + x["b"]["c"], "first": x["a"]}


def named_losses(outputs, y):
    gap, size = jnp.square(outputs["sum"] - y["goal"]), abs(outputs["first"])
    return {"size": size, "loss": gap + size, "gap": gap}


@pytest.mark.slow
def test_dict_inputs_and_named_loss_terms_work_everywhere(rng):
    a, c, goal = rng.normal(size=(3, 11)).astype("f4")
    x, y = {"a": a, "b": {"c": c}}, {"goal": goal}
    gap, size = np.square(2 * a + c - goal).mean(), abs(a).mean()
    expected = {"loss": gap + size, "gap": gap, "size": size}
    close(jaxnn.evaluate(dict_model, 2.0, x, y, loss=named_losses, batch_size=4), expected)
    close(jaxnn.predict(dict_model, 2.0, x, batch_size=4), {"sum": 2 * a + c, "first": a})
    options = {
        "loss": named_losses,
        "optimizer": optax.sgd(0.0),
        "validation": (x, y),
        "batch_size": 4,
    }
    history = jaxnn.fit(
        dict_model, 2.0, x, y, key=KEY, epochs=1, monitor="val_gap", **options
    ).history
    close(history, expected | {f"val_{name}": value for name, value in expected.items()})
    (x_kept, y_kept), (x_held, _) = jaxnn.split(KEY, x, y)
    assert sorted([*x_kept["a"], *x_held["a"]]) == sorted(a)
    assert set(zip(x_kept["b"]["c"], y_kept["goal"], strict=True)) < set(zip(c, goal, strict=True))
    for loss, message in [
        (lambda o, y: {"gap": o["sum"]}, 'under "loss"'),
        (None, "loss of your own"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            jaxnn.evaluate(dict_model, 2.0, x, y, loss=loss)


def test_fit_and_split_accept_none_as_targets():
    def loss(outputs, targets):
        assert targets is None
        return jnp.square(outputs - 1)

    run = jaxnn.fit(
        lambda p, x: p * x, 0.0, np.ones(4), key=KEY, epochs=60, loss=loss, optimizer=SGD
    )
    close(run.params, 1, rtol=1e-4)
    (x, y), _ = jaxnn.split(KEY, sequences(), None, fraction=0.25)
    assert len(x) == 3 and y is None


class SliceOnlyArray:
    """A mock of a file-backed array. It supports only slicing, and records each read's size."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.reads.append(len(self.array[rows]))
        return self.array[rows]


@pytest.mark.parametrize("resident_bytes", [0, 2**20])
@pytest.mark.slow
def test_a_file_backed_array_is_read_a_few_rows_at_a_time(monkeypatch, resident_bytes):
    model, params, x, y = problem()
    monkeypatch.setattr(tuning, "PIECE_ELEMENTS", 48)
    monkeypatch.setattr(tuning, "MAX_DATASET_BYTES_ON_DEVICE", resident_bytes)
    lazy, logits = (SliceOnlyArray(x), SliceOnlyArray(y)), numpy_logits(params, x)
    close(jaxnn.evaluate(model, params, *lazy), numpy_metrics(logits, y))
    close(jaxnn.predict(model, params, lazy[0]), logits, atol=1e-6)
    runs = []
    for data in (lazy, (x, y)):
        train, held_out = jaxnn.split(KEY, *data)
        options = {"batch_size": 4, "validation": held_out, "optimizer": SGD}
        runs.append(jaxnn.fit(model, params, *train, key=KEY, epochs=2, **options))
    assert_identical(*((run.params, run.history) for run in runs))
    assert max(lazy[0].reads) <= 16
