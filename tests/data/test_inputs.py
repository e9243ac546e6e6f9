"""Padded sequences, dicts and arrays in files, through each entry point."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Activation, BatchNorm, Padded
from jaxnn._backend import tuning
from tests.support import KEY, close, numpy_figures, numpy_logits, problem, same_bits, sequences

SGD = optax.sgd(0.1)


def test_pad_and_its_refusals():
    padded = jaxnn.pad([[1, 2], [], [3]], length=3)
    assert (
        padded.values.tolist() == [[1, 2, 0], [0, 0, 0], [3, 0, 0]]
        and padded.values.dtype.kind == "i"
    )
    with pytest.raises(ValueError, match="never cuts"):
        jaxnn.pad([[1, 2]], length=1)
    too_long, model = Padded(np.ones((2, 3, 1), "f4"), np.array([3, 4])), Activation("relu")
    with pytest.raises(ValueError, match=r"x.lengths\[1\] is 4"):
        jaxnn.predict(model, {}, too_long)
    assert np.isnan(jax.jit(model.apply)({}, too_long)).any(axis=(1, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"x\['b'\] \(3,\)"):
        jaxnn.predict(model, {}, {"a": np.ones(2), "b": np.ones(3)})


@pytest.mark.parametrize("padded_labels", [False, True])
@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.slow
def test_every_route_scores_the_real_steps_alone(rng, padded_labels, own_loss):
    model, params, _, _ = problem()
    x, weights = sequences(), np.array([1.0, 3, 1, 2])
    real = x.real_steps
    labels = np.where(real, rng.integers(4, size=real.shape), -7)
    logits = numpy_logits(params, x.values)
    right = numpy_figures(logits[real], labels[real], weights.repeat(x.lengths))
    y = Padded(labels, x.lengths) if padded_labels else labels
    loss = (lambda z, t: jaxnn.softmax_cross_entropy(z, t)) if own_loss else None
    scoring = {"loss": loss, "metrics": ["accuracy", "perplexity"]}
    right["perplexity"] = np.exp(right["loss"])
    close(jaxnn.evaluate(model, params, x, y, weights=weights, batch_size=3, **scoring), right)
    stream = [(x[:1], y[:1], weights[:1]), (x[1:], y[1:], weights[1:])]
    close(jaxnn.evaluate_batches(model, params, stream, **scoring), right)
    close(jaxnn.predict(model, params, x), np.nan_to_num(logits), atol=1e-6)
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    flat = jaxnn.train_step(
        model, SGD, start, x.values[real], labels[real], weights=weights.repeat(x.lengths)
    )
    stepped, figures = jaxnn.train_step(model, SGD, start, x, y, weights=weights, loss=loss)
    run = jaxnn.fit(
        model, params, x, y, key=KEY, epochs=1, weights=weights, loss=loss, optimizer=SGD
    )
    close([stepped.params, run.params], [flat[0].params] * 2, atol=1e-6)
    close([figures["loss"], run.history["loss"][0]], [right["loss"]] * 2)


def test_a_bad_label_at_a_real_step_raises():
    model, params, _, _ = problem()
    with pytest.raises(ValueError, match=r"labels\[0, 0\] is 9"):
        jaxnn.evaluate(model, params, sequences(), np.full((4, 6), 9))


def test_batch_statistics_leave_out_the_padding():
    x, model = sequences(), BatchNorm(3, momentum=0.0)
    run = jaxnn.fit(model, model.init(KEY), x, x, key=KEY, epochs=1, loss=jaxnn.squared_error)
    close(run.state, {"mean": np.nanmean(x.values, (0, 1)), "var": np.nanvar(x.values, (0, 1))})


def two_heads(params, x):
    return {"sum": params * x["a"] + x["b"]["c"], "first": x["a"]}


def terms(outputs, y):
    gap, size = jnp.square(outputs["sum"] - y["goal"]), abs(outputs["first"])
    return {"size": size, "loss": gap + size, "gap": gap}


@pytest.mark.slow
def test_dicts_and_named_terms(rng):
    a, c, goal = rng.normal(size=(3, 11)).astype("f4")
    x, y = {"a": a, "b": {"c": c}}, {"goal": goal}
    gap, size = np.square(2 * a + c - goal).mean(), abs(a).mean()
    right = {"loss": gap + size, "gap": gap, "size": size}
    close(jaxnn.evaluate(two_heads, 2.0, x, y, loss=terms, batch_size=4), right)
    close(jaxnn.predict(two_heads, 2.0, x, batch_size=4), {"sum": 2 * a + c, "first": a})
    options = {"loss": terms, "optimizer": optax.sgd(0.0), "validation": (x, y), "batch_size": 4}
    history = jaxnn.fit(
        two_heads, 2.0, x, y, key=KEY, epochs=1, monitor="val_gap", **options
    ).history
    close(history, right | {f"val_{name}": value for name, value in right.items()})
    (x_kept, y_kept), (x_held, _) = jaxnn.split(KEY, x, y)
    assert sorted([*x_kept["a"], *x_held["a"]]) == sorted(a)
    assert set(zip(x_kept["b"]["c"], y_kept["goal"], strict=True)) < set(zip(c, goal, strict=True))
    for loss, message in [
        (lambda o, y: {"gap": o["sum"]}, 'under "loss"'),
        (None, "loss of your own"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            jaxnn.evaluate(two_heads, 2.0, x, y, loss=loss)


def test_no_targets():
    def loss(outputs, targets):
        assert targets is None
        return jnp.square(outputs - 1)

    run = jaxnn.fit(
        lambda p, x: p * x, 0.0, np.ones(4), key=KEY, epochs=60, loss=loss, optimizer=SGD
    )
    close(run.params, 1, rtol=1e-4)
    (x, y), _ = jaxnn.split(KEY, sequences(), None, fraction=0.25)
    assert len(x) == 3 and y is None


class OnlySlices:
    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        self.reads.append(len(self.array[rows]))
        return self.array[rows]


@pytest.mark.parametrize("resident", [0, 2**20])
@pytest.mark.slow
def test_an_array_that_only_slices_is_read_in_pieces(monkeypatch, resident, tmp_path):
    model, params, x, y = problem()
    monkeypatch.setattr(tuning, "PIECE_ELEMENTS", 48)
    monkeypatch.setattr(tuning, "RESIDENT_BYTES", resident)
    lazy, logits = (OnlySlices(x), OnlySlices(y)), numpy_logits(params, x)
    close(jaxnn.evaluate(model, params, *lazy), numpy_figures(logits, y))
    close(jaxnn.predict(model, params, lazy[0]), logits, atol=1e-6)
    runs = []
    for data in (lazy, (x, y)):
        train, held_out = jaxnn.split(KEY, *data)
        options = {"batch_size": 4, "validation": held_out, "optimizer": SGD}
        runs.append(jaxnn.fit(model, params, *train, key=KEY, epochs=2, **options))
    same_bits(*((run.params, run.history) for run in runs))
    assert max(lazy[0].reads) <= 16
