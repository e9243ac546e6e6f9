"""Tests that inputs, targets and outputs may be any pytree, through every entry point."""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxnn
from jaxnn.testing import check_layer
from tests.support import KEY, close, random_params, sequences


class Named(NamedTuple):
    first: Any
    second: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Registered:
    first: Any
    second: Any
    unused: Any = None
    unit: str = dataclasses.field(default="metres", metadata={"static": True})


# For each kind of pytree: how to build it from two arrays, and how to get them back.
KINDS = {
    "tuple": (lambda a, b: (a, b), lambda tree: tree),
    "named": (Named, lambda tree: (tree.first, tree.second)),
    "dataclass": (Registered, lambda tree: (tree.first, tree.second)),
    "nested": (
        lambda a, b: (({"a": a}, None), Named(None, (b,))),
        lambda tree: (tree[0][0]["a"], tree[1].second[0]),
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS)

RNG = np.random.default_rng(0)
H, T = sequences((5, 2, 1, 3, 4, 6), 2), RNG.normal(size=(6, 2)).astype("f4")
U, V = RNG.normal(size=(2, 6, 2)).astype("f4")
SGD = optax.sgd(0.1)


class Model(jaxnn.Composite):
    """Maps a sequence and a vector to two vectors. Both pairs are pytrees of one kind."""

    kind: str

    def parts(self):
        return {"h": jaxnn.Dense(2, 2), "t": jaxnn.Dense(2, 2)}

    def call(self, run, x):
        pack, unpack = KINDS[self.kind]
        h, t = unpack(x)
        assert jax.tree.structure(x) == jax.tree.structure(pack(h, t))
        pooled = jaxnn.global_pool(run("h", h), "mean")
        return pack(pooled, pooled * run("t", t))


PARAMS = random_params(Model("tuple"))


def formula(params, h=H, t=T):
    mean = np.nanmean(h.values, axis=1)
    pooled = mean @ params["h"]["weight"] + params["h"]["bias"][None]
    return pooled, pooled * (t @ params["t"]["weight"] + params["t"]["bias"][None])


def pair_loss(outputs, targets):
    return ((outputs[0] - targets[0]) ** 2).sum(-1) + abs(outputs[1] - targets[1]).sum(-1)


def formula_loss(params, t=T, weights=None):
    return jnp.average(pair_loss(formula(params, t=t), (U, V)), weights=weights)


def descend(steps, t=T):
    params = PARAMS
    for _ in range(steps):
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(formula_loss)(params, t))
    return params


def task(kind):
    """Returns a model, its inputs, its targets and a loss."""
    pack, unpack = KINDS[kind]
    return Model(kind), pack(H, T), pack(U, V), lambda o, y: pair_loss(unpack(o), unpack(y))


def rows_of(tree, rows):
    return jax.tree.map(lambda array: array[rows], tree)


@each_kind
def test_the_model_gets_and_returns_the_pytree_as_given(kind):
    model, x, _, _ = task(kind)
    results = [
        model.apply(PARAMS, x),
        jax.jit(model.apply)(PARAMS, x),
        jaxnn.apply_training(model, PARAMS, x)[0],
        jaxnn.predict(model, PARAMS, x, batch_size=4),
        jaxnn.portable(model, PARAMS)(x),
        jaxnn.parts.capture(model, PARAMS, x, "t")[0],
    ]
    for y in results:
        close(y, KINDS[kind][0](*formula(PARAMS)), atol=1e-6)


@each_kind
@pytest.mark.breadth
def test_evaluate_and_evaluate_batches(kind):
    model, x, y, loss = task(kind)
    weights = np.float32([1, 0, 2, 1, 1, 3])
    expected = formula_loss(PARAMS, weights=weights)
    close(jaxnn.evaluate(model, PARAMS, x, y, weights=weights, loss=loss)["loss"], expected)
    batches = [rows_of((x, y, weights), rows) for rows in (slice(4), slice(4, 6))]
    close(jaxnn.evaluate_batches(model, PARAMS, batches, loss=loss)["loss"], expected)
    outputs = model.apply(PARAMS, x)
    close(jaxnn.mean_loss(loss, outputs, y, weights=weights), expected)


@each_kind
@pytest.mark.slow
def test_fit_with_validation_and_augment(kind):
    model, x, y, loss = task(kind)
    pack, unpack = KINDS[kind]

    def double_t(key, x, y):
        return pack(unpack(x)[0], 2 * unpack(x)[1]), y

    options = {"key": KEY, "epochs": 2, "optimizer": SGD, "loss": loss, "augment": double_t}
    run = jaxnn.fit(model, PARAMS, x, y, validation=(x, y), micro_batch_size=4, **options)
    close(run.params, descend(2, 2 * T), atol=1e-6)
    close(run.history["val_loss"][-1], formula_loss(run.params))


@each_kind
@pytest.mark.slow
def test_fit_batches_tells_one_validation_batch_from_several(kind):
    model, x, y, loss = task(kind)
    halves = [rows_of((x, y), rows) for rows in (slice(3), slice(3, 6))]
    options = {"key": KEY, "epochs": 2, "optimizer": SGD, "loss": loss}
    for validation in [(x, y), [x, y], (x, y, np.ones(6)), halves, tuple(halves)]:
        run = jaxnn.fit_batches(model, PARAMS, [(x, y)], validation=validation, **options)
        close(run.params, descend(2), atol=1e-6)
        close(run.history["val_loss"][-1], formula_loss(run.params))
    with pytest.raises(TypeError, match="Join its batches"):
        jaxnn.fit(model, PARAMS, x, y, validation=tuple(halves), **options)


@pytest.mark.slow
def test_a_tuple_of_two_batches_of_arrays_is_still_two_batches():
    model, batches = jaxnn.Dense(2, 2), ((T, U), (T[:2], V[:2]))
    options = {"key": KEY, "epochs": 1, "loss": jaxnn.squared_error}
    run = jaxnn.fit_batches(model, PARAMS["t"], [(T, U)], validation=batches, **options)
    outputs = T @ np.asarray(run.params["weight"]) + np.asarray(run.params["bias"])
    errors = np.concatenate([outputs - U, (outputs - V)[:2]])
    close(run.history["val_loss"][-1], np.mean(errors**2))


@each_kind
@pytest.mark.slow
def test_train_step_and_sweep(kind):
    model, x, y, loss = task(kind)
    start = jaxnn.init_train_state(model, PARAMS, SGD, key=KEY)
    close(jaxnn.train_step(model, SGD, start, x, y, loss=loss)[0].params, descend(1), atol=1e-6)
    options = {"key": KEY, "epochs": 2, "params": PARAMS, "loss": loss, "make_optimizer": optax.sgd}
    options["grid"] = {"learning_rate": [0.01, 0.1]}
    runs = jaxnn.sweep(model, x, y, validation=(x, y), **options)
    close(runs.run(1)[1].params, descend(2), atol=1e-6)
    by_fold = jaxnn.sweep(model, x, y, folds=2, **options)
    model, x, y, loss = task("tuple")
    close(by_fold.params, jaxnn.sweep(model, x, y, folds=2, **options | {"loss": loss}).params)


@each_kind
@pytest.mark.slow
@pytest.mark.devices
def test_a_run_on_a_mesh_resumes_from_its_checkpoint(kind, tmp_path):
    model, x, y, loss = task(kind)
    options = {"key": KEY, "optimizer": SGD, "loss": loss, "checkpoint": tmp_path / "run"}
    options["mesh"] = Mesh(jax.devices("cpu")[:2], ("rows",))
    jaxnn.fit(model, PARAMS, x, y, epochs=1, **options)
    close(jaxnn.fit(model, PARAMS, x, y, epochs=2, **options).params, descend(2), atol=1e-6)
    with pytest.raises(ValueError, match="data"):
        jaxnn.fit(model, PARAMS, KINDS[kind][0](H, U), y, epochs=3, **options)


@each_kind
def test_split_keeps_the_pytrees_and_their_rows_together(kind):
    _, x, y, _ = task(kind)
    expected = jaxnn.split(KEY, np.arange(6), None)
    for subset, (rows, _) in zip(jaxnn.split(KEY, x, y), expected, strict=True):
        assert jax.tree.structure(subset) == jax.tree.structure((x, y))
        close(subset, rows_of((x, y), rows), equal_nan=True)  # The padding holds NaN.


@each_kind
def test_plan_and_summary_take_arrays_or_shapes(kind):
    model, x, y, loss = task(kind)
    plans, summaries = set(), set()
    for inputs, targets in [(x, y), jax.eval_shape(lambda: (x, y))]:
        plans.add(str(jaxnn.plan(model, PARAMS, inputs, targets, loss=loss, optimizer=SGD)))
        summaries.add(jaxnn.summary(model, inputs))
    assert len(plans) == len(summaries) == 1
    assert "(6, 6, 2)" in summaries.pop()


@each_kind
@pytest.mark.slow
def test_check_layer(kind):
    model, x, _, _ = task(kind)
    check_layer(model, x, causal=True)


class Conditioned(jaxnn.Composite):
    kind: str

    def parts(self):
        return {"gru": jaxnn.GRU(2, 2), "position": jaxnn.PositionEmbedding(8, 2)}

    def call(self, run, x):
        pack, unpack = KINDS[self.kind]
        h, t = unpack(x)
        h = run("gru", run("position", h + t[:, None]))
        return pack(h, 2 * h)


@each_kind
@pytest.mark.breadth
def test_advance_gives_the_outputs_of_apply(kind):
    model, pack, h = Conditioned(kind), KINDS[kind][0], H.filled(0)
    params = random_params(model)
    first, carry = jaxnn.advance(model, params, pack(h[:, :3], T))
    rest, _ = jaxnn.advance(model, params, pack(h[:, 3:], T), carry)
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), first, rest)
    close(joined, model.apply(params, pack(h, T)), atol=1e-6)


@pytest.mark.parametrize(
    "x",
    [((1, 2), (3, 4)), ([1, 2], [3, 4]), [(1, 2), (3, 4)], [np.array([1, 2]), np.array([3, 4])]],
)
def test_a_list_or_a_nested_tuple_of_numbers_is_one_array(x):
    layer = jaxnn.Activation("relu")
    for apply in (layer.apply, jax.jit(layer.apply)):
        assert apply({}, x).tolist() == [[1, 2], [3, 4]]


def test_an_ordered_dict_keeps_its_order_and_an_unknown_mapping_becomes_a_dict():
    def model(params, x):
        return jnp.concatenate(list(x.values()), axis=1)

    assert jaxnn.predict(model, {}, collections.OrderedDict(b=[[1]], a=[[2]])).tolist() == [[1, 2]]
    assert jaxnn.predict(model, {}, collections.UserDict(a=[[1]], b=[[2]])).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "layer",
    [
        jaxnn.Dense(2, 2),
        jaxnn.Activation("relu"),
        jaxnn.LayerNorm(2),
        jaxnn.RMSNorm(2),
        jaxnn.GroupNorm(2, 1),
        jaxnn.BatchNorm(2),
        jaxnn.Dropout(0.5),
        jaxnn.DropPath(0.5),
        jaxnn.Embedding(5, 2),
        jaxnn.PositionEmbedding(8, 2),
        jaxnn.Flatten(),
        jaxnn.Reshape((2,)),
        jaxnn.Resize(2),
        jaxnn.GRU(2, 2),
        jaxnn.Conv(2, 2, (1,)),
        jaxnn.Attention(2, 1),
        jaxnn.GlobalPool("mean"),
        jaxnn.Experts(jaxnn.Dense(2, 2), 2, 2),
    ],
    ids=repr,
)
def test_a_layer_of_one_array_does_not_stack_a_tuple(layer):
    with pytest.raises(TypeError, match="but is a tuple"):
        jaxnn.apply_training(layer, random_params(layer), (T, U), key=KEY, state=layer.init_state())


def test_errors_name_the_array_and_the_fix():
    def identity(params, x):
        return x

    with pytest.raises(ValueError, match=r"x.first has shape \(6, 2\) and x.second\[0\] \(2, 2\)"):
        jaxnn.predict(identity, {}, Named(T, (T[:2],)))
    with pytest.raises(ValueError, match="A list of arrays is stacked"):
        jaxnn.evaluate(identity, {}, [T, U], V)
    with pytest.raises(TypeError, match="register_dataclass"):
        jaxnn.predict(identity, {}, dataclasses.make_dataclass("Plain", ["t"])(T))
    with pytest.raises(ValueError, match="no array"):
        jaxnn.predict(identity, {}, Named(None, None))
    with pytest.raises(TypeError, match="pass a loss of your own"):
        jaxnn.evaluate(identity, {}, (T, U), V)
