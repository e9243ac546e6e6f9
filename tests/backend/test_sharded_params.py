"""Tests that sharded params stay sharded, and give the same results as on one device."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec

import jaxnn
from tests.support import KEY, assert_identical, close, random_params

pytestmark = pytest.mark.devices
MODEL = jaxnn.transformer(64, 32, 2, 2)
PARAMS = jax.tree.map(lambda leaf: leaf / 4, random_params(MODEL))
IDS = np.random.default_rng(0).integers(64, size=(10, 5))
X, Y, OPTIMIZER = IDS[:, :-1], IDS[:, 1:], optax.sgd(0.1, momentum=0.5)
RULES = {
    "query/weight": PartitionSpec(None, "model"),
    "output/weight": PartitionSpec("model", "data"),
}


def make_mesh(axis_type):
    devices = np.array(jax.devices("cpu")[:4]).reshape(2, 2)
    return Mesh(devices, ("data", "model"), axis_types=(axis_type,) * 2)


def has_shardings(tree, shardings):
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf, sharding in pairs)


def test_sharding_rules_skip_stacked_axes_and_raise_if_they_do_not_fit():
    mesh = make_mesh(AxisType.Auto)
    shardings = jaxnn.shardings(MODEL, mesh, RULES)
    attention = shardings[2][0][1]
    assert attention["query"]["weight"].spec == PartitionSpec(None, None, "model")
    assert attention["key"]["weight"].spec == PartitionSpec(None, "data", None)
    assert shardings[3]["scale"].spec == PartitionSpec()
    with pytest.raises(ValueError, match=r"matches nothing.*query/weight"):
        jaxnn.shardings(MODEL, mesh, {"qeury/weight": PartitionSpec()})
    with pytest.raises(ValueError, match="does not fit 2/0/0/scale"):
        jaxnn.shardings(MODEL, mesh, {"scale": PartitionSpec("data", "model")})


def test_load_reads_straight_into_shardings(tmp_path):
    jaxnn.save(tmp_path / "model", MODEL, PARAMS)
    mesh = make_mesh(AxisType.Explicit)
    saved = jaxnn.load(tmp_path / "model", mesh=mesh, rules=RULES)
    assert has_shardings(saved.params, jaxnn.shardings(MODEL, mesh, RULES))
    assert_identical(saved.params, PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_every_entry_point_keeps_params_sharded_and_agrees_with_one_device(axis_type, tmp_path):
    mesh = make_mesh(axis_type)
    shardings = jaxnn.shardings(MODEL, mesh, RULES)
    sharded = jax.device_put(PARAMS, shardings)
    assert has_shardings(jax.jit(MODEL.init, out_shardings=shardings)(KEY), shardings)
    options = {"key": KEY, "epochs": 2, "optimizer": OPTIMIZER, "ema": 0.5, "patience": 5}

    def results(params, name):
        start = jaxnn.init_train_state(MODEL, params, OPTIMIZER, key=KEY)
        stepped = jaxnn.train_step(MODEL, OPTIMIZER, start, X[:7], Y[:7])[0]
        fit_options = options | {
            "batch_size": 4,
            "validation": (X, Y),
            "checkpoint": tmp_path / name,
        }
        jaxnn.fit(MODEL, params, X, Y, **fit_options | {"epochs": 1})
        runs = [
            jaxnn.fit(MODEL, params, X, Y, **fit_options),
            jaxnn.fit_batches(MODEL, stepped, [(X[:3], Y[:3])], validation=[(X, Y)], **options),
        ]
        trees = [stepped.params, stepped.opt_state, *(run.params for run in runs)]
        trees += [run.train_state.opt_state for run in runs]
        metrics = [run.history for run in runs], jaxnn.evaluate(MODEL, params, X, Y)
        outputs = jaxnn.predict(MODEL, params, X), MODEL.apply(params, X)
        text = jaxnn.generate(MODEL, params, X[:2], steps=2).values
        return trees, metrics, outputs, text, jaxnn.evaluate_batches(MODEL, params, [(X, Y)])

    many, one = results(sharded, "many"), results(PARAMS, "one")
    close(many, one, atol=2e-5)
    assert all(has_shardings(tree, shardings) for tree in many[0])
    assert many[0][2][0]["weight"].sharding.mesh == mesh
    assert_identical(sharded, PARAMS)
    with jax.set_mesh(mesh):
        close(results(sharded, "set_mesh")[1], one[1], atol=2e-5)
