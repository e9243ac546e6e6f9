"""Side outputs through every container and plan, and other tools for the author of a layer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import Dense, Ensemble, Frozen, LowPrecision, Remat, Repeat, Sequential, parts
from jaxnn._engine.heads import Head
from jaxnn._engine.tiles import Tiling
from tests.support import KEY, close, problem, random_params, sequences, with_plans

_, _, X, Y = problem(rows=14)
WEIGHTS = np.float32(np.arange(14) % 3)
SGD = optax.sgd(1.0)


class Adding(jaxnn.Composite):
    """It adds a loss for each row and one of its params, and may log a mean over the rows."""

    logs: bool = False

    def parts(self):
        return {"dense": Dense(3, 3)}

    def traits(self):
        return jaxnn.Traits(stepwise=True)

    def call(self, run, x):
        h = jaxnn.tanh(run("dense", x))
        pooled = jaxnn.global_pool(h, "mean") if h.ndim > 2 else h
        run.add_loss("size", (pooled**2).sum(axis=-1) * (1 + run.index))
        run.add_loss("bias", (run.params["dense"]["bias"] ** 2).sum())
        if self.logs:
            run.log("largest", pooled.max(axis=0))
        return h


def by_hand(params, x, y, weights):
    """For `Sequential([Repeat(Adding(), 2), Dense(3, 4)])`: the objective, and its metrics."""
    size, largest = 0, []
    for i in range(2):
        x = jnp.tanh(x @ params[0]["dense"]["weight"][i] + params[0]["dense"]["bias"][i])
        size, largest = size + (x**2).sum(axis=-1) * (1 + i), [*largest, x[weights > 0].max(axis=0)]
    logits = x @ params[1]["weight"] + params[1]["bias"][None]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    figures = {
        "loss": jnp.average(losses, weights=weights),
        "size": jnp.average(size, weights=weights),
        "bias": (params[0]["dense"]["bias"] ** 2).sum(),
    }
    return sum(figures.values()), figures | {"largest": jnp.stack(largest)}


def stack(logs=False):
    return Sequential([Repeat(Adding(logs), 2), Dense(3, 4)])


PARAMS = jax.tree.map(jnp.asarray, random_params(stack()))
VARIANTS = {
    "whole": {},
    "tiles": {"tiling": Tiling(4)},
    "head": {"head": Head((1,), Dense(3, 4), 0, 4)},
    "threads": {"two_threads": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_added_losses_join_the_objective_under_every_plan(variant):
    with jax.numpy_rank_promotion("allow"):
        grads, figures = jax.grad(by_hand, has_aux=True)(PARAMS, X, Y, WEIGHTS)
    with with_plans(lambda plan, _: dataclasses.replace(plan, **VARIANTS[variant])):
        run = jaxnn.fit(stack(), PARAMS, X, Y, weights=WEIGHTS, key=KEY, epochs=1, optimizer=SGD)
    close(run.params, jax.tree.map(jnp.subtract, PARAMS, grads), atol=1e-5)
    close(run.history, {name: figures[name][None] for name in ("loss", "size", "bias")})


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.slow
def test_evaluate_and_train_step_report_them(monkeypatch, logs):
    monkeypatch.setattr("jaxnn._backend.cpu.rules.inference_tile_size", lambda *_, **__: 4)
    with jax.numpy_rank_promotion("allow"):
        expected = by_hand(PARAMS, X, Y, WEIGHTS)[1]
    expected = {name: value for name, value in expected.items() if logs or name != "largest"}
    close(jaxnn.evaluate(stack(logs), PARAMS, X, Y, weights=WEIGHTS, metrics=[]), expected)
    close(jaxnn.evaluate_batches(stack(logs), PARAMS, [(X, Y, WEIGHTS)], metrics=[]), expected)
    start = jaxnn.init_train_state(stack(logs), PARAMS, SGD, key=KEY)
    close(jaxnn.train_step(stack(logs), SGD, start, X, Y, weights=WEIGHTS)[1], expected)
    chosen, why = jaxnn.plan(stack(logs), PARAMS, X, Y).choices["tiles"]
    assert ("'largest'" in why and "none" in chosen) if logs else "4 of 14" in chosen


class Twice(jaxnn.Layer):
    layer: jaxnn.Layer
    in_a_scan: bool = False

    def init(self, key):
        return self.layer.init(key)

    def init_state(self):
        return self.layer.init_state()

    def parts(self):
        return {None: self.layer}

    def forward(self, params, state, x, context):
        def once(x, i):
            return context.child(i).run(None, self.layer, params, state, x)[0], None

        if self.in_a_scan:
            return jax.lax.scan(once, x, jnp.arange(2))[0], state
        return once(once(x, 0)[0], 1)[0], state


@pytest.mark.breadth
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: Remat(LowPrecision(layer, dtype="float16")),
        lambda layer: LowPrecision(Remat(layer, "products")),
        Frozen,
        lambda layer: parts.freeze(layer, "bias"),
    ],
)
@pytest.mark.slow
def test_wrappers_pass_them_on_once(wrap):
    inner, x = Ensemble(Repeat(Twice(Adding(logs=True)), 2), 3), sequences((5, 2, 3))
    params = random_params(inner)

    def total(params, model):
        extras = jaxnn.apply_with_extras(model, params, x)[2]
        return extras.losses["size"].mean(), extras

    (_, expected), (grads, found) = (
        jax.grad(total, has_aux=True)(params, m) for m in (inner, wrap(inner))
    )
    close(found, expected, rtol=0.05, atol=0.05)
    assert found.logs["largest"].shape == (3, 2, 2, 3)
    close(found.losses["bias"], 2 * (params["dense"]["bias"] ** 2).sum() / 3)
    assert grads["dense"]["weight"].any() == (wrap is not Frozen)


def test_nothing_is_dropped_silently():
    hidden = Twice(Adding(), in_a_scan=True)
    params = random_params(hidden)
    close(jaxnn.predict(hidden, params, X), Twice(Adding()).apply(params, X))
    with pytest.raises(ValueError, match="would be lost"):
        jaxnn.fit(hidden, params, X, Y % 3, key=KEY, epochs=1)
    with pytest.raises(ValueError, match="apply_with_extras"):
        jaxnn.apply_training(Adding(), params, X)


class Spread(jaxnn.Layer):
    name: str = "spread"
    axis: int | None = None

    def forward(self, params, state, x, context):
        context.add_loss(self.name, x.std(axis=self.axis))
        return x, state


@pytest.mark.parametrize(
    ("layer", "options", "words"),
    [
        (Spread(), {"micro_batch_size": 4}, "made of the whole batch"),
        (Spread(axis=0), {}, "one value for each row"),
        (Spread("accuracy"), {}, "Rename it"),
    ],
)
def test_what_cannot_be_added_raises(layer, options, words):
    model = Sequential([Dense(3, 4), layer])
    with pytest.raises(ValueError, match=words):
        jaxnn.fit(model, random_params(model), X, Y, key=KEY, epochs=1, **options)


@pytest.mark.slow
@pytest.mark.devices
def test_with_batches_a_mesh_a_sweep_and_a_checkpoint(tmp_path):
    model = stack(logs=True)
    options = {"key": KEY, "batch_size": 4, "validation": (X, Y), "weights": WEIGHTS + 1}
    with jaxnn.plain():
        whole = jaxnn.fit(model, PARAMS, X, Y, epochs=3, **options)
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    more = {"mesh": mesh, "checkpoint": tmp_path / "run"}
    jaxnn.fit(model, PARAMS, X, Y, epochs=1, **options, **more)
    close(
        jaxnn.fit(model, PARAMS, X, Y, epochs=3, **options, **more).history,
        whole.history,
        atol=1e-5,
    )
    runs = jaxnn.sweep(model, X, Y, epochs=2, repeats=2, monitor="val_size", **options)
    assert runs.history["val_largest"].shape == (2, 2, 2, 3)


class Counting(jaxnn.Composite):
    """It has statistics of its own, and makes its part's params."""

    def parts(self):
        return {"dense": Dense(3, 4, use_bias=False), "drop": jaxnn.Dropout(0.5)}

    def init_state(self):
        return super().init_state() | {"calls": jnp.zeros(())}

    def call(self, run, x):
        if run.training:
            run.state["calls"] += 1
        return run("drop", run("dense", x, params={"weight": 2 * run.params["dense"]["weight"]}))


@pytest.mark.slow
def test_own_statistics_other_params_and_capture_in_training():
    model, params = Counting(), random_params(Counting())
    run = jaxnn.fit(model, params, X, Y, key=KEY, epochs=3)
    assert run.state["calls"] == 3
    close(model.apply(params, X, state=run.state), 2 * X @ params["dense"]["weight"], atol=1e-6)
    options = {"state": run.state, "key": KEY}
    y, _ = parts.capture(model, params, X, "dense", training=True, **options)
    close(y, jaxnn.apply_training(model, params, X, **options)[0], atol=1e-6)
    assert (y == 0).any()


def test_blocks_keep_their_numbers_when_unrolled_or_advanced():
    class Numbered(jaxnn.Layer):
        def forward(self, params, state, x, context):
            return 10 * x + context.index, state

    model, x = Repeat(Numbered(), 3), np.ones((1, 2, 1), np.float32)
    unrolled, params, _ = parts.unroll(model, {})
    for y in (model.apply({}, x), unrolled.apply(params, x), jaxnn.advance(model, {}, x)[0]):
        close(y, 1012)


def test_drop_path_drops_whole_rows_at_a_growing_rate():
    model = Repeat(Sequential({"drop": jaxnn.DropPath(0.6, grows_over=3)}), 3)
    ones = np.ones((4000, 2), np.float32)
    each = parts.capture(model, {"drop": {}}, ones, "drop", key=KEY, training=True)[1]["drop"]
    close((each == 0).all(axis=-1).mean(axis=1), np.array([0, 0.3, 1 - 0.7 * 0.4]), atol=0.03)
    close(each.max(axis=(1, 2)), np.array([1, 1 / 0.7, 1 / 0.7 / 0.4]))


@pytest.mark.parametrize(
    "make",
    [
        lambda **option: jaxnn.transformer(50, 32, 1, 2, tie_embeddings=False, **option),
        lambda **option: Sequential(
            [
                jaxnn.PositionEmbedding(40, 32, **option),
                jaxnn.GRU(32, 32, **option),
                jaxnn.Conv(32, 16, (3,), **option),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_weight_init_reaches_every_weight(make):
    model = make(weight_init=("normal", 0.02))
    pairs = zip(
        *map(jax.tree.leaves, (jax.jit(model.init)(KEY), parts.matrices(model))), strict=True
    )
    for weight in (array for array, is_matrix in pairs if is_matrix):
        close(np.std(weight), 0.02, rtol=0.1)


def test_orthogonal_and_truncated_weights():
    weight = Dense(8, 4, weight_init=("orthogonal", 2)).init(KEY)["weight"]
    close(weight.T @ weight, 4 * np.eye(4), atol=1e-5)
    assert (
        0.039
        < abs(Dense(50, 50, weight_init=("truncated_normal", 0.02)).init(KEY)["weight"]).max()
        <= 0.04
    )
    with pytest.raises(ValueError, match="needs a scale"):
        Dense(2, 2, weight_init="normal")
