"""A batch is split into tiles only if its rows (examples) are independent of each other.

The last tests check that each call sees the current values of the globals that the user's code
reads. Together they cover what docs/numerics.md#batches promises about custom code.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import BatchNorm, Composite, Dense, Sequential, Traits
from jaxnn._backend.cpu import rules as cpu_rules
from tests.support import KEY, close, numpy_metrics, problem, random_params
from tests.user_layers import Formula, Gain, Neighbours, wired

SGD = optax.sgd(0.5)
X, Y = problem()[2:]
TRAINING_MASK = np.arange(50) % 3 == 0


@pytest.fixture
def small_tiles(monkeypatch, on_cpu):
    monkeypatch.setattr(cpu_rules, "inference_tile_size", lambda *_, **__: 8)


def train_one_step(model, params, *batch, **options):
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)
    after, metrics = jaxnn.train_step(model, SGD, start, *batch, **options)
    return after.params, metrics["loss"]


def reference_step(model, params, x, y, weights=None, loss=jaxnn.softmax_cross_entropy):
    """Returns the new params and the loss of one SGD step, computed with `jax.grad`."""

    def objective(params):
        outputs, _ = jaxnn.apply_training(model, params, x, state=model.init_state())
        return jnp.average(loss(outputs, y), weights=weights)

    value, grads = jax.jit(jax.value_and_grad(objective))(params)
    return jax.tree.map(lambda p, g: p - g / 2, params, grads), value


@pytest.mark.breadth
@pytest.mark.parametrize("traits", [None, Traits(rowwise=False)])
@pytest.mark.slow
def test_a_graph_with_its_training_mask_as_weights_has_the_loss_of_apply(small_tiles, traits):
    norm = [BatchNorm(3)] if traits else []
    model = Sequential([*norm, Neighbours(traits), Dense(3, 4)])
    params, state, mask = random_params(model), model.init_state(), TRAINING_MASK
    logits = model.apply(params, X, state=state)
    close(jaxnn.predict(model, params, X, state=state), logits, atol=1e-6)
    expected = numpy_metrics(np.float64(logits), Y, mask)
    unlabelled = np.where(mask, Y, -1)
    close(jaxnn.evaluate(model, params, X, unlabelled, state=state, weights=mask), expected)
    stepped = reference_step(model, params, X, Y, mask)
    close(train_one_step(model, params, X, unlabelled, weights=mask), stepped, atol=1e-6)
    options = {"key": KEY, "epochs": 1, "optimizer": SGD, "validation": (X, Y, ~mask)}
    run = jaxnn.fit(model, params, X, unlabelled, weights=mask, **options)
    close((run.params, run.history["loss"][0]), stepped, atol=1e-6)
    logits = np.float64(model.apply(run.params, X, state=run.state))
    close(run.history["val_loss"][0], numpy_metrics(logits, Y, ~mask)["loss"])


def test_a_closed_gate_does_not_hide_that_rows_interact(small_tiles):
    model = Sequential([Neighbours(), Gain(3)])
    params = model.init(KEY)
    close(jaxnn.predict(model, params, X), X)
    params[0]["gate"] = np.float32(1)
    close(jaxnn.predict(model, params, X), X + np.roll(X, 1, 0) + np.roll(X, -1, 0), atol=1e-6)


MIXING = {
    "mean": lambda x: x - x.mean(axis=0, keepdims=True),
    "count": lambda x: x / len(x),
    "position": lambda x: x + np.arange(len(x))[:, None],
    "pairs": lambda x: x @ x.T @ x,
    "sorted": lambda x: jnp.sort(x, axis=0),
    "index": lambda x: x[(7 * abs(x[:, 0])).astype(int)],
    "sums": lambda x: jax.ops.segment_sum(x, (7 * abs(x[:, 0])).astype(int), len(x)),
    "scrambled": lambda x: x.T.reshape(x.shape),
    "scan": lambda x: jax.lax.scan(lambda h, row: (h + row, h), x[0], x)[1],
    "shifted": lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "fixed": lambda x: np.tri(50, dtype="f4") @ x,
    "attention": lambda x: jaxnn.attention(random_params(jaxnn.Attention(3, 1)), x[None], heads=1)[
        0
    ],
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_interact_are_never_tiled(small_tiles, name):
    model = Formula(MIXING[name])
    close(jaxnn.predict(model, {}, X), model.apply({}, X), atol=1e-5)


def test_a_built_in_sublayer_that_gets_the_rows_as_time_steps_is_not_tiled(small_tiles):
    model = wired(lambda run, x: run("across", x[None])[0], across=jaxnn.GRU(3, 3))
    params = random_params(model)
    close(jaxnn.predict(model, params, X), model.apply(params, X), atol=1e-6)


INDEPENDENT = {
    "softmax": lambda x: jax.nn.softmax(jnp.sort(x, axis=1).cumsum(axis=1)),
    "picked": lambda x: jnp.take_along_axis(x, x.argsort(axis=1), axis=1),
    "indexed": lambda x: x[jnp.arange(len(x)), x.argmax(axis=1)][:, None],
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_tiled_and_the_proof_compiles_nothing(small_tiles, compiles, name):
    function = INDEPENDENT[name]
    shapes = []
    model = Formula(
        lambda x: jax.debug.callback(lambda a: shapes.append(a.shape), x) or x, Traits()
    )
    model = Sequential([model, Formula(function)])
    jax.random.key(0), compiles.clear()
    y = jaxnn.predict(model, [{}, {}], X).block_until_ready()
    assert len(compiles) <= 1 and shapes[-1][0] <= 8
    close(y, function(X), atol=1e-6)


def test_code_that_samples_gets_all_rows_at_once(small_tiles):
    model = wired(lambda run, x: x + jax.random.normal(run.key(), x.shape))
    close(jaxnn.predict(model, {}, X, key=KEY), model.apply({}, X, key=KEY), atol=1e-6)


def test_the_users_batch_size_is_kept_exactly():
    model = Formula(MIXING["mean"], Traits(rowwise=False))
    expected = np.concatenate([part - part.mean(axis=0) for part in np.split(X, [16, 32, 48])])
    close(jaxnn.predict(model, {}, X, batch_size=16), expected, atol=1e-6)
    metrics = jaxnn.evaluate(model, {}, X, 0 * X, loss=jaxnn.squared_error, batch_size=16)
    close(metrics["loss"], np.square(expected).mean())


@pytest.mark.slow
def test_a_loader_adds_no_padding_rows_for_code_without_traits():
    model = wired(lambda run, x: run("head", MIXING["mean"](x)), head=Dense(3, 4))
    params, stream = random_params(model), [(X[:4], Y[:4]), (X[4:7], Y[4:7])]
    expected = reference_step(model, reference_step(model, params, *stream[0])[0], *stream[1])[0]
    run = jaxnn.fit_batches(model, params, stream, key=KEY, epochs=1, optimizer=SGD)
    close(run.params, expected, atol=1e-6)
    each = [jaxnn.evaluate(model, params, *batch)["loss"] for batch in stream]
    close(jaxnn.evaluate_batches(model, params, stream)["loss"], np.average(each, weights=[4, 3]))


def test_only_invalid_entries_are_replaced_in_a_masked_row_that_others_read():
    def wiring(run, x):
        h = jnp.concatenate([run("embed", x["id"]), x["size"]], axis=1)
        return h + jnp.roll(h[:, ::-1], 1, axis=0)

    model = wired(wiring, embed=jaxnn.Embedding(4, 2))
    params, weights = random_params(model), np.array([1, 0, 1, 0])
    x = {"id": np.array([2, 3, 1, 99]), "size": np.float32([[1, 2], [np.nan, 7], [3, 4], [5, 6]])}
    valid_x = {"id": np.array([2, 3, 1, 0]), "size": np.nan_to_num(x["size"], nan=1)}
    expected = reference_step(model, params, valid_x, Y[:4], weights)
    close(train_one_step(model, params, x, Y[:4], weights=weights), expected, atol=1e-6)


class Graphs(Composite):
    def parts(self):
        return {"message": Dense(3, 3), "norm": BatchNorm(3), "head": Dense(3, 4)}

    def traits(self):
        return Traits(rowwise=False)

    def call(self, run, x):
        sent = run("message", x["nodes"])[x["edges"][:, 0]]
        nodes = run("norm", x["nodes"].at[x["edges"][:, 1]].add(sent))
        return run("head", jax.ops.segment_sum(nodes, x["graph"], 3))


@pytest.mark.breadth
@pytest.mark.parametrize("edges", [9, 7])  # 7 equals the number of nodes.
@pytest.mark.slow
def test_no_entry_point_splits_a_flat_batch_of_graphs(rng, edges, tmp_path):
    x = {"nodes": X[:7], "edges": rng.integers(7, size=(edges, 2)), "graph": np.arange(7) // 3}
    model, y, weights = Graphs(), Y[:3], np.float32([1, 0, 2])
    params, state = random_params(model), model.init_state()
    expected = reference_step(model, params, x, y, weights)
    close(train_one_step(model, params, x, y, weights=weights), expected, atol=1e-5)
    options = {"key": KEY, "epochs": 1, "optimizer": SGD, "validation": (x, y)}
    runs = [
        jaxnn.fit(model, params, x, y, weights=weights, checkpoint=tmp_path / "run", **options),
        jaxnn.fit_batches(model, params, [(x, y, weights)], **options),
    ]
    close([run.params for run in runs], [expected[0]] * 2, atol=1e-5)
    logits = model.apply(params, x, state=state)
    close(jaxnn.predict(model, params, x, state=state), logits, atol=1e-6)
    metrics = numpy_metrics(np.float64(logits), y)
    close(jaxnn.evaluate(model, params, x, y, state=state), metrics)
    close(jaxnn.evaluate_batches(model, params, [(x, y)] * 2, state=state), metrics)
    with pytest.raises(ValueError, match="cannot be cut into batches"):
        jaxnn.fit(model, params, x, y, batch_size=2, **options)
    with pytest.raises(ValueError, match=r"Traits\(rowwise=False\)"):
        jaxnn.evaluate(wired(lambda run, x: x["nodes"]), {}, x, y)


def contrastive(outputs, targets):
    return jaxnn.softmax_cross_entropy(outputs @ (targets + outputs).T, jnp.arange(len(outputs)))


@pytest.mark.slow
def test_a_loss_that_compares_rows_gets_all_rows_including_masked_ones(small_tiles):
    model = Dense(3, 3)
    params = random_params(model)
    expected = reference_step(model, params, X, X, TRAINING_MASK, contrastive)
    options = {"weights": TRAINING_MASK, "loss": contrastive}
    close(jaxnn.evaluate(model, params, X, X, **options)["loss"], expected[1])
    with_targets = jaxnn.mean_loss(contrastive, model.apply(params, X), X, weights=TRAINING_MASK)
    close(with_targets, expected[1])


@pytest.mark.slow
def test_micro_batches_reject_only_code_whose_rows_interact():
    options = {"key": KEY, "epochs": 1, "optimizer": SGD, "micro_batch_size": 8}
    with pytest.raises(ValueError, match="the loss is neither declared nor proven"):
        jaxnn.fit(Gain(3), random_params(Gain(3)), X, X, loss=contrastive, **options)
    for model in (Neighbours(), Neighbours(Traits(rowwise=False))):
        with pytest.raises(ValueError, match="the model is neither declared nor proven"):
            jaxnn.fit(model, model.init(KEY), X, Y % 3, **options)

    def indexed(logits, labels):
        return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels]

    params = random_params(Gain(3))
    run = jaxnn.fit(Gain(3), params, X, Y % 3, loss=indexed, **options)
    close(run.params, reference_step(Gain(3), params, X, Y % 3)[0], atol=1e-6)


class Settings:
    beta = 0.0


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (Settings.beta * g,))
USES_OF_SETTINGS = {
    "loss": {"loss": lambda z, y: jaxnn.squared_error(Settings.beta * z, y)},
    "layer": {"model": jaxnn.Remat(Formula(lambda x: Settings.beta * x, Traits()))},
    "augment": {"augment": lambda key, x, y: (Settings.beta * x, y)},
}


@pytest.mark.breadth
@pytest.mark.parametrize("reader", USES_OF_SETTINGS)
@pytest.mark.slow
def test_each_call_sees_the_current_value_of_a_global(monkeypatch, reader, compiles):
    options = {"model": Sequential([]), "loss": jaxnn.squared_error} | USES_OF_SETTINGS[reader]
    model = options.pop("model")
    params, batch = model.init(KEY), (X, 0 * X)
    for number, beta in enumerate([2.0, 3.0, 2.0]):
        monkeypatch.setattr(Settings, "beta", beta)
        compiles.clear()
        training = options | {"key": KEY, "epochs": 1, "validation": batch}
        histories = [
            jaxnn.fit(model, params, *batch, **training).history,
            jaxnn.fit_batches(model, params, [batch], **training).history,
            jaxnn.sweep(model, *batch, **training).history,
        ]
        losses = [history["loss"].item() for history in histories]
        if reader != "augment":
            losses += [history["val_loss"].item() for history in histories]
            losses += [jaxnn.evaluate(model, params, *batch, **options)["loss"]]
            losses += [jaxnn.evaluate_batches(model, params, [batch], **options)["loss"]]
        if reader == "layer":
            losses += [np.square(jaxnn.predict(model, params, X)).mean()]
        close(np.array(losses), beta**2 * np.square(X).mean())
        assert bool(compiles) == (number < 2)


@pytest.mark.slow
def test_a_derivative_rule_and_a_penalty_see_the_current_value_of_a_global(monkeypatch):
    model, params = Sequential([Gain(3), Formula(reversed_gradient)]), [{"gain": np.ones(3)}, {}]

    def penalty(params):
        return Settings.beta * params[0]["gain"].sum()

    options = {"key": KEY, "epochs": 1, "optimizer": SGD, "loss": lambda z, _: z.sum(axis=1)}
    for beta in (1.0, -1.0):
        monkeypatch.setattr(Settings, "beta", beta)
        for extra, slope in [({}, X.mean(axis=0)), ({"penalty": penalty}, 1 + X.mean(axis=0))]:
            run = jaxnn.fit(model, params, X, **options, **extra)
            close(run.params[0]["gain"], 1 - beta * slope / 2, atol=1e-6)
