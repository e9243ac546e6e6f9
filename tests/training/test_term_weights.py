"""Tests separate sample weights for each term of a loss. A target of weight 0 may be NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from tests.support import KEY, close, problem

MODEL, PARAMS, X, LABELS = problem()
RNG = np.random.default_rng(3)
WEIGHTS = {
    "kind": RNG.random(50) < 0.6,
    "size": np.float32(RNG.random(50) * (RNG.random(50) < 0.5)),
}
CLEAN = {"kind": LABELS % 3, "size": X.sum(axis=1)}
Y = {
    "kind": np.where(WEIGHTS["kind"], CLEAN["kind"], -1),
    "size": np.where(WEIGHTS["size"] > 0, CLEAN["size"], np.nan),
}
SGD = optax.sgd(1.0)


def terms(outputs, y):
    kind = jaxnn.softmax_cross_entropy(outputs[:, :3], y["kind"])
    return {"kind": kind, "size": (outputs[:, 3] - y["size"]) ** 2}


def with_total(outputs, y):
    losses = terms(outputs, y)
    return losses | {"loss": losses["kind"] + 0.25 * losses["size"]}


def means(params):
    losses = terms(MODEL.apply(params, X), CLEAN)
    return {name: jnp.average(losses[name], weights=np.float32(WEIGHTS[name])) for name in losses}


@pytest.mark.parametrize(("loss", "factor"), [(terms, 1.0), (with_total, 0.25)])
@pytest.mark.slow
def test_each_term_is_reported_as_its_own_weighted_mean(loss, factor):
    expected = means(PARAMS)
    expected["loss"] = expected["kind"] + factor * expected["size"]
    close(jaxnn.evaluate(MODEL, PARAMS, X, Y, loss=loss, weights=WEIGHTS), expected)
    pieces = [jax.tree.map(lambda a, i=i: a[i : i + 20], (X, Y, WEIGHTS)) for i in (0, 20, 40)]
    close(jaxnn.evaluate_batches(MODEL, PARAMS, pieces, loss=loss), expected)


@pytest.mark.parametrize("method", ["fit", "micro", "loader", "step", "sweep"])
@pytest.mark.slow
def test_the_gradient_is_that_of_the_means(method):
    grads = jax.grad(lambda p: means(p)["kind"] + 0.25 * means(p)["size"])(PARAMS)
    options = {"key": KEY, "epochs": 1, "loss": with_total, "validation": (X, Y, WEIGHTS)}
    if method == "step":
        start = jaxnn.init_train_state(MODEL, PARAMS, SGD, key=KEY)
        run, _ = jaxnn.train_step(MODEL, SGD, start, X, Y, loss=with_total, weights=WEIGHTS)
    elif method == "loader":
        run = jaxnn.fit_batches(MODEL, PARAMS, [(X, Y, WEIGHTS)], optimizer=SGD, **options)
    elif method == "sweep":
        options |= {"params": PARAMS, "weights": WEIGHTS, "make_optimizer": lambda: SGD}
        run = jaxnn.sweep(MODEL, X, Y, **options).run(0)[1]
    else:
        options |= {"weights": WEIGHTS, "micro_batch_size": 16 if method == "micro" else None}
        run = jaxnn.fit(MODEL, PARAMS, X, Y, optimizer=SGD, **options)
    close(run.params, jax.tree.map(jnp.subtract, PARAMS, grads), atol=1e-5)
    if method != "step":
        close(run.history["size"], means(PARAMS)["size"][None])
        close(run.history["val_size"], means(run.params)["size"][None], rtol=1e-4)


@pytest.mark.slow
def test_batches_resume_from_a_checkpoint(tmp_path):
    options = {"key": KEY, "loss": terms, "weights": WEIGHTS, "batch_size": 8}
    jaxnn.fit(MODEL, PARAMS, X, Y, epochs=1, checkpoint=tmp_path / "run", **options)
    resumed = jaxnn.fit(MODEL, PARAMS, X, Y, epochs=2, checkpoint=tmp_path / "run", **options)
    close(resumed.history, jaxnn.fit(MODEL, PARAMS, X, Y, epochs=2, **options).history)


def test_a_total_that_is_not_a_sum_or_an_unknown_term_raises():
    def product(outputs, y):
        losses = terms(outputs, y)
        return losses | {"loss": losses["kind"] * losses["size"]}

    with pytest.raises(ValueError, match="must be a sum of the other terms"):
        jaxnn.evaluate(MODEL, PARAMS, X, Y, loss=product, weights=WEIGHTS)
    with pytest.raises(ValueError, match="has the key 'sise'"):
        jaxnn.evaluate(MODEL, PARAMS, X, Y, loss=terms, weights={"sise": WEIGHTS["size"]})
