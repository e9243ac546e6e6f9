"""Sharded params stay sharded, and give what one device gives."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, PartitionSpec

import jaxnn
from tests.support import KEY, close, random_params, same_bits

pytestmark = pytest.mark.devices
MODEL = jaxnn.transformer(64, 32, 2, 2)
PARAMS = jax.tree.map(lambda leaf: leaf / 4, random_params(MODEL))
IDS = np.random.default_rng(0).integers(64, size=(10, 5))
X, Y, OPTIMIZER = IDS[:, :-1], IDS[:, 1:], optax.sgd(0.1, momentum=0.5)
RULES = {
    "query/weight": PartitionSpec(None, "model"),
    "output/weight": PartitionSpec("model", "data"),
}


def mesh_of(kind):
    devices = np.array(jax.devices("cpu")[:4]).reshape(2, 2)
    return Mesh(devices, ("data", "model"), axis_types=(kind,) * 2)


def is_laid_out(tree, layout):
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(layout), strict=True)
    return all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf, sharding in pairs)


def test_rules_leave_out_the_stacked_axes_and_must_fit():
    mesh = mesh_of(AxisType.Auto)
    layout = jaxnn.shardings(MODEL, mesh, RULES)
    attention = layout[2][0][1]
    assert attention["query"]["weight"].spec == PartitionSpec(None, None, "model")
    assert attention["key"]["weight"].spec == PartitionSpec(None, "data", None)
    assert layout[3]["scale"].spec == PartitionSpec()
    with pytest.raises(ValueError, match=r"matches nothing.*query/weight"):
        jaxnn.shardings(MODEL, mesh, {"qeury/weight": PartitionSpec()})
    with pytest.raises(ValueError, match="does not fit 2/0/0/scale"):
        jaxnn.shardings(MODEL, mesh, {"scale": PartitionSpec("data", "model")})


def test_load_reads_straight_into_shardings(tmp_path):
    jaxnn.save(tmp_path / "model", MODEL, PARAMS)
    mesh = mesh_of(AxisType.Explicit)
    saved = jaxnn.load(tmp_path / "model", mesh=mesh, rules=RULES)
    assert is_laid_out(saved.params, jaxnn.shardings(MODEL, mesh, RULES))
    same_bits(saved.params, PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_every_entry_point_keeps_them_sharded_and_agrees_with_one_device(kind, tmp_path):
    mesh = mesh_of(kind)
    layout = jaxnn.shardings(MODEL, mesh, RULES)
    sharded = jax.device_put(PARAMS, layout)
    assert is_laid_out(jax.jit(MODEL.init, out_shardings=layout)(KEY), layout)
    options = {"key": KEY, "epochs": 2, "optimizer": OPTIMIZER, "ema": 0.5, "patience": 5}

    def results(params, name):
        start = jaxnn.init_train_state(MODEL, params, OPTIMIZER, key=KEY)
        stepped = jaxnn.train_step(MODEL, OPTIMIZER, start, X[:7], Y[:7])[0]
        arrays = options | {"batch_size": 4, "validation": (X, Y), "checkpoint": tmp_path / name}
        jaxnn.fit(MODEL, params, X, Y, **arrays | {"epochs": 1})
        runs = [
            jaxnn.fit(MODEL, params, X, Y, **arrays),
            jaxnn.fit_batches(MODEL, stepped, [(X[:3], Y[:3])], validation=[(X, Y)], **options),
        ]
        trees = [stepped.params, stepped.opt_state, *(run.params for run in runs)]
        trees += [run.train_state.opt_state for run in runs]
        figures = [run.history for run in runs], jaxnn.evaluate(MODEL, params, X, Y)
        outputs = jaxnn.predict(MODEL, params, X), MODEL.apply(params, X)
        text = jaxnn.generate(MODEL, params, X[:2], steps=2).values
        return trees, figures, outputs, text, jaxnn.evaluate_batches(MODEL, params, [(X, Y)])

    many, one = results(sharded, "many"), results(PARAMS, "one")
    close(many, one, atol=2e-5)
    assert all(is_laid_out(tree, layout) for tree in many[0])
    assert many[0][2][0]["weight"].sharding.mesh == mesh
    same_bits(sharded, PARAMS)
    with jax.set_mesh(mesh):
        close(results(sharded, "within")[1], one[1], atol=2e-5)
