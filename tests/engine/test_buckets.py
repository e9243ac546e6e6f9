"""Grouping sequences into buckets of similar length, to skip their padding, changes no result."""

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn._backend.cpu import costs
from jaxnn._engine import buckets
from tests.support import KEY, assert_identical, close, numpy_metrics, random_params
from tests.user_layers import Formula, MyDense, wired

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="buckets are only for a CPU")

TIME, SGD = 24, optax.sgd(0.1)
LENGTHS = np.array([3, 24, 1, 7, 2, 12, 5, 8, 16, 4, 6, 9, 2, 3, 1, 5, 7, 4, 2, 6, 8, 3, 5, 2])
RNG = np.random.default_rng(0)
IS_REAL = np.arange(TIME) < LENGTHS[:, None]
X = jaxnn.Padded(
    np.where(IS_REAL[..., None], RNG.normal(size=(24, TIME, 4)), np.nan).astype("f4"), LENGTHS
)
LABELS, STEP_LABELS = RNG.integers(3, size=24), RNG.integers(3, size=(24, TIME))
POOLED = [jaxnn.GlobalPool("mean"), jaxnn.Dense(4, 3)]
TAGGER = jaxnn.Sequential([jaxnn.Attention(4, 2), MyDense(4, 3)])
MODELS = {
    "tagger": TAGGER,
    "attention": jaxnn.Sequential([jaxnn.Attention(4, 2), *POOLED]),
    "backwards": jaxnn.Sequential([jaxnn.GRU(4, 4, reverse=True), *POOLED]),
    "strided": jaxnn.Sequential([jaxnn.Conv(4, 4, (3,), stride=2, padding="same"), *POOLED]),
    "positions": jaxnn.Sequential([jaxnn.PositionEmbedding(TIME, 4), jaxnn.Dense(4, 3)]),
}


@pytest.fixture
def chosen_buckets(monkeypatch):
    """Makes buckets worthwhile on tiny data, and returns a list of the buckets of each call."""
    seen, choose = [], buckets.choose_buckets
    monkeypatch.setattr(costs, "compile_seconds", lambda *_, **__: 0.0)
    monkeypatch.setattr(costs, "bucket_rows", lambda batch, *_, **__: min(batch, 3))

    def choose_and_record(*args, **kwargs):
        seen.append(choose(*args, **kwargs))
        return seen[-1]

    monkeypatch.setattr(buckets, "choose_buckets", choose_and_record)
    return seen


def labels_and_weights(outputs, weights):
    if outputs.ndim == 2:
        return LABELS, weights
    return STEP_LABELS, weights[:, None] * IS_REAL


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.slow
def test_inference_agrees_with_apply(model, chosen_buckets):
    params, weights = random_params(model), np.arange(24, dtype="f4") % 3
    expected = np.asarray(model.apply(params, X))
    close(jaxnn.predict(model, params, X, batch_size=5), expected, atol=1e-5)
    y, label_weights = labels_and_weights(expected, weights)
    metrics = jaxnn.evaluate(model, params, X, y, weights=weights, batch_size=5)
    close(metrics, numpy_metrics(expected, y, label_weights))
    assert [len(used) > 1 for used in chosen_buckets] == [True, True]


def custom_loss(outputs, y):
    return optax.softmax_cross_entropy_with_integer_labels(outputs, y)


custom_loss.traits = jaxnn.Traits()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tagger", {}),
        ("tagger", {"loss": custom_loss}),
        ("tagger", {"weights": RNG.uniform(size=(24, TIME)).astype("f4")}),
        ("attention", {"weights": np.arange(24.0) % 3, "micro_batch_size": 2}),
        ("attention", {"batch_size": 10, "ema": 0.5}),
        ("backwards", {}),
        ("strided", {"augment": lambda key, x, y: (x * jax.random.uniform(key), y)}),
    ],
)
@pytest.mark.breadth
@pytest.mark.slow
def test_training_is_the_same_without_buckets(name, options, chosen_buckets, monkeypatch):
    model, y = MODELS[name], STEP_LABELS if name == "tagger" else LABELS
    options = {"key": KEY, "epochs": 2, "batch_size": 12, "validation": (X, y), **options}

    def train():
        run = jaxnn.fit(model, random_params(model), X, y, optimizer=SGD, **options)
        return run.params, run.history

    with_buckets = train()
    assert [len(used) > 1 for used in chosen_buckets] == [True, True]
    monkeypatch.setattr(buckets, "choose_buckets", lambda *_, **__: ())
    close(with_buckets, train(), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_resumed_run_is_exactly_the_same(chosen_buckets, tmp_path):
    def train(epochs, **options):
        params = random_params(TAGGER)
        return jaxnn.fit(
            TAGGER, params, X, STEP_LABELS, key=KEY, epochs=epochs, batch_size=12, **options
        )

    train(1, checkpoint=tmp_path / "run")
    assert_identical(train(3, checkpoint=tmp_path / "run").params, train(3).params)
    assert len(chosen_buckets[0]) > 1 and len(set(chosen_buckets)) == 1


@pytest.mark.slow
def test_dicts_of_sequences_of_two_lengths(chosen_buckets):
    model = wired(
        lambda run, x: {"steps": run("mix", x["a"]), "mean": run("pool", x["b"]) + x["extra"]},
        mix=jaxnn.GRU(4, 3),
        pool=jaxnn.GlobalPool("mean"),
    )
    other = jaxnn.Padded(np.nan_to_num(X.values[:, :10]), LENGTHS[::-1].clip(1, 10))
    x, params = {"a": X, "b": other, "extra": np.ones((24, 4), "f4")}, random_params(model)
    close(jaxnn.predict(model, params, x), model.apply(params, x), atol=1e-5)


@pytest.mark.devices
@pytest.mark.slow
def test_on_a_mesh(chosen_buckets):
    params = random_params(TAGGER)
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    expected = np.asarray(TAGGER.apply(params, X))
    close(jaxnn.predict(TAGGER, params, X, mesh=mesh), expected, atol=1e-5)
    metrics = jaxnn.evaluate(TAGGER, params, X, STEP_LABELS, mesh=mesh)
    close(metrics, numpy_metrics(expected, STEP_LABELS, IS_REAL))
    assert all(chosen_buckets)


@pytest.mark.slow
def test_a_label_past_the_end_of_its_sequence_still_raises(chosen_buckets):
    y = jaxnn.Padded(STEP_LABELS, np.where(np.arange(24) == 0, TIME, LENGTHS))
    with pytest.raises(ValueError, match="length"):
        jaxnn.evaluate(TAGGER, random_params(TAGGER), X, y)


@pytest.mark.slow
def test_a_layer_without_traits_sees_every_time_step(chosen_buckets):
    model = Formula(lambda x: x * x.shape[1])
    close(jaxnn.predict(model, {}, X), np.nan_to_num(X.values) * TIME)


def test_a_cheap_model_gets_no_buckets_and_an_expensive_one_a_few():
    lengths = RNG.lognormal(3, 1, 4000).clip(1, 512).astype(int)
    assert costs.bucket_lengths(lengths, 512, 1e-9, 0.5, training=False) == []
    bucket_lengths = costs.bucket_lengths(lengths, 512, 1e-2, 0.5, training=False)
    assert 3 <= len(bucket_lengths) <= 5
    upper_bounds = np.array([*reversed(bucket_lengths), 512])
    assert upper_bounds[np.searchsorted(upper_bounds, lengths)].sum() < 1.7 * lengths.sum()
