"""Tests the entry points on meshes of four CPU devices, and their lowering for accelerators."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxnn
from jaxnn._backend import compiling, tuning
from tests.support import KEY, close, dropout_batch_norm_model, numpy_logits, numpy_metrics, problem

SGD = optax.sgd(0.1, momentum=0.5)
if len(jax.devices("cpu")) < 4:
    pytest.skip("these tests need four CPU devices", allow_module_level=True)
CPUS = np.array(jax.devices("cpu"))
MESHES = {
    "auto": Mesh(CPUS, ("rows",)),
    "explicit": Mesh(CPUS, ("x",), axis_types=(AxisType.Explicit,)),
    "two axes": Mesh(CPUS.reshape(2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2),
}
each_mesh = pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)


@each_mesh
@pytest.mark.parametrize("rows", [3, 50])
@pytest.mark.breadth
def test_evaluate_and_predict_on_a_mesh_match_numpy(rng, mesh, rows):
    model, params, x, y = problem(rows=rows)
    logits, w = numpy_logits(params, x), rng.random(rows) * (np.arange(rows) > rows / 2)
    close(jaxnn.evaluate(model, params, x, y, mesh=mesh, batch_size=5), numpy_metrics(logits, y))
    close(jaxnn.evaluate(model, params, x, y, weights=w, mesh=mesh), numpy_metrics(logits, y, w))
    close(jaxnn.predict(model, params, x, mesh=mesh), logits, atol=1e-6)
    batches = [(x[:2], y[:2]), (x[2:], y[2:])]
    close(jaxnn.evaluate_batches(model, params, batches, mesh=mesh), numpy_metrics(logits, y))


@each_mesh
@pytest.mark.slow
def test_sharded_inputs_work_under_set_mesh_and_jit(mesh):
    model, params, x, y = problem(rows=48)
    logits = numpy_logits(params, x)
    expected = numpy_metrics(logits, y)
    run = jaxnn.fit(model, params, x, y, key=KEY, epochs=2, batch_size=20, optimizer=SGD)
    host = x, y
    x, y = jax.device_put(host, NamedSharding(mesh, PartitionSpec(mesh.axis_names[0])))
    close(jaxnn.evaluate(model, params, x, y), expected)
    close(jax.jit(partial(jaxnn.evaluate, mesh=mesh))(model, params, *host), expected)
    with jax.set_mesh(mesh):
        close(jaxnn.evaluate(model, params, x, y, mesh=mesh), expected)
        close(jaxnn.evaluate(model, params, *host), expected)
        close(jaxnn.predict(model, params, x, mesh=mesh), logits, atol=1e-6)
        close(jax.jit(partial(jaxnn.evaluate, mesh=mesh))(model, params, x, y), expected)
        close(jax.jit(partial(jaxnn.evaluate, batch_size=10))(model, params, x, y), expected)
        options = {"key": KEY, "epochs": 2, "batch_size": 20, "optimizer": SGD, "mesh": mesh}
        close(jaxnn.fit(model, params, x, y, **options).params, run.params, atol=1e-6)


@each_mesh
@pytest.mark.parametrize("classes", [3, 20, 45])
@pytest.mark.slow
def test_the_pure_functions_take_sharded_rows(mesh, classes):
    model, params, x, y = problem((3, 8, classes), rows=48)

    def call_all(x, y, w):
        start = jaxnn.init_train_state(model, params, SGD, key=KEY)
        probs = jaxnn.softmax(model.apply(params, x))
        return (
            jaxnn.train_step(model, SGD, start, x, y, weights=w)[0].params,
            jaxnn.loss_and_accuracy(probs, y),
            jaxnn.f1_score(probs, y, average="macro", weights=w),
            jaxnn.confusion_matrix(probs, y),
            jaxnn.calibration_error(probs, y),
            jaxnn.roc_auc(probs[:, 0], y % 2 == 0),
            jaxnn.balanced_weights(y, classes),
            jaxnn.mean_loss(lambda z, t: jnp.square(z - t).sum(-1), x, 2 * x, weights=w),
            jaxnn.batch_norm(*jaxnn.init_batch_norm(3), x, training=True, mask=w),
            jaxnn.dropout(KEY, jaxnn.layer_norm(jaxnn.init_layer_norm(3), x), 0.5),
            jaxnn.softmax_cross_entropy(probs, y, label_smoothing=0.1),
            jax.jit(partial(jaxnn.predict, model, batch_size=10))(params, x),
        )

    data = x, y, np.arange(48.0)
    expected = call_all(*data)
    with jax.set_mesh(mesh):
        close(
            call_all(*jax.device_put(data, PartitionSpec(mesh.axis_names[0]))), expected, atol=1e-6
        )


@each_mesh
@pytest.mark.parametrize(("batch_size", "streamed"), [(None, False), (14, False), (14, True)])
@pytest.mark.slow
def test_fit_on_a_mesh_equals_one_device(monkeypatch, mesh, batch_size, streamed):
    model, params, x, y = problem(model=dropout_batch_norm_model())
    options = {"optimizer": SGD, "batch_size": batch_size, "validation": (x[:9], y[:9])}
    fit = partial(jaxnn.fit, model, params, x, y, key=KEY, epochs=3, **options)
    one = fit()
    if streamed:
        monkeypatch.setattr(tuning, "MAX_DATASET_BYTES_ON_DEVICE", 0)
    many = fit(mesh=mesh)
    close((many.params, many.state, many.history), (one.params, one.state, one.history), atol=1e-5)


@each_mesh
@pytest.mark.slow
def test_sweep_on_a_mesh_equals_one_device(mesh):
    model, _, x, y = problem(model=dropout_batch_norm_model())
    options = {"repeats": 3, "grid": {"learning_rate": [0.01, 0.1, 0.2]}, "batch_size": 14}
    sweep = partial(
        jaxnn.sweep, model, x, y, key=KEY, epochs=2, make_optimizer=optax.sgd, **options
    )
    one, many = sweep(), sweep(mesh=mesh)
    close((many.params, many.history), (one.params, one.history), atol=1e-5)


def hidden_axis_sizes(monkeypatch, run):
    """Calls `run`, and returns the axis sizes of the hidden activations on each device.

    Those are the arrays in the compiled code that have an axis of 37, the hidden width.
    """
    make_jitted, hlo_texts = compiling._make_jitted, []

    def spy(function, *key):
        def call(*arrays):
            if function.__name__ in ("outputs", "metric_sums", "_run_chunk_on_devices"):
                hlo_texts.append(make_jitted(function, *key).lower(*arrays).compile().as_text())
            return make_jitted(function, *key)(*arrays)

        return (
            call if not isinstance(jnp.zeros(()), jax.core.Tracer) else make_jitted(function, *key)
        )

    monkeypatch.setattr(compiling, "_make_jitted", spy)
    run()
    monkeypatch.undo()
    shapes = [tuple(map(int, s.split(","))) for s in re.findall(r"f32\[([\d,]+)\]", hlo_texts[0])]
    return {size for shape in shapes if 37 in shape for size in shape}


@pytest.mark.slow
def test_each_device_computes_only_its_shard(monkeypatch):
    model, params, x, y = problem((3, 37, 4), rows=800)
    mesh, sizes = MESHES["explicit"], partial(hidden_axis_sizes, monkeypatch)
    fit = partial(jaxnn.fit, model, params, x, y, key=KEY, epochs=1, mesh=mesh)
    assert max(sizes(lambda: jaxnn.predict(model, params, x, mesh=mesh))) == 200
    evaluate = partial(jaxnn.evaluate, model, params, x, y, mesh=mesh)
    assert max(sizes(evaluate)) == 200
    for batch, rows_per_device in [(None, 200), (400, 100)]:
        assert max(sizes(partial(fit, batch_size=batch))) == rows_per_device
    sweep = partial(jaxnn.sweep, model, x, y, key=KEY, epochs=1, repeats=28, mesh=mesh)
    found = sizes(sweep)
    assert 7 in found and 28 not in found


@pytest.mark.filterwarnings("ignore:the params are bfloat16")
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.breadth
def test_lowering_follows_the_target_platform(platform, dtype):
    model, params, _, _ = problem((2, 16, 20))
    params = jax.tree.map(lambda a: a.astype(dtype), params)
    x, y = jax.ShapeDtypeStruct((10**6, 2), dtype), jax.ShapeDtypeStruct((10**6,), np.int32)
    start = jaxnn.init_train_state(model, params, SGD, key=KEY)

    def lowered(function, *arguments):
        return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()

    for text in (
        lowered(partial(jaxnn.evaluate, model), params, x, y),
        lowered(partial(jaxnn.predict, model), params, x),
    ):
        assert ("stablehlo.while" in text) == (platform == "cpu")  # Only the CPU loops over tiles.
    text = lowered(partial(jaxnn.train_step, model, SGD), start, x, y)
    feature_major = bool(re.search(r"tensor<16x\d{4,}x", text))
    assert feature_major == (platform == "cpu")
