"""Tests that `save` and `load` round-trip a model, and reject invalid files."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jaxnn
from tests.support import (
    KEY,
    assert_identical,
    close,
    dropout_batch_norm_model,
    output_of,
    problem,
    start_python,
)


class Power(jaxnn.Layer):
    exponents: tuple[int, ...]

    def forward(self, params, state, x, context):
        return sum(x**exponent for exponent in self.exponents), state


@pytest.fixture
def path(tmp_path):
    model, params, _, _ = problem()
    jaxnn.save(tmp_path / "model", model, params)
    return tmp_path / "model"


def rewrite(path, change):
    """Rewrites a file after `change(record, tensors)` has edited its contents in place."""
    with safetensors.safe_open(path, "numpy") as file:
        record = json.loads(file.metadata()["jaxnn"])
    tensors = {name: a.copy() for name, a in safetensors.numpy.load_file(path).items()}
    change(record, tensors)
    path.write_bytes(safetensors.numpy.save(tensors, {"jaxnn": json.dumps(record)}))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64])
def test_everything_is_loaded_exactly_as_saved(path, dtype):
    model, params, x, _ = problem(model=dropout_batch_norm_model())
    params = jax.tree.map(lambda a: np.asfortranarray(a.astype(dtype)), params)
    arrays = {"state": model.init_state(), "scaler": jaxnn.fit_scaler(x)}
    jaxnn.save(path, model, params, **arrays, schema={"a": ["é"]}, metadata={"n": np.int64(3)})
    saved = jaxnn.load(path)
    assert (saved.model, saved.schema, saved.metadata) == (model, {"a": ["é"]}, {"n": 3})
    assert jax.tree.structure(saved.params) == jax.tree.structure(params)
    assert_identical((saved.params, saved.state, saved.scaler), (params, *arrays.values()))


@pytest.mark.slow
def test_a_fresh_process_needs_no_model_code(path):
    model, params, _, _ = problem()
    params = jax.tree.map(lambda a: a.astype(jnp.bfloat16), params)
    jaxnn.save(path, model, params)
    code = "import jaxnn, sys; s = jaxnn.load(sys.argv[1]); "
    code += "print(s.model.apply(s.params, [1., 2, 3]).tolist())"
    actual = json.loads(output_of(start_python("-c", code, path)))
    close(np.array(actual), model.apply(params, [1.0, 2, 3]), atol=0.01)


def test_a_custom_layer_loads_only_when_it_is_passed(path):
    model = jaxnn.Residual(Power((1, 2)))
    jaxnn.save(path, model, {})
    with pytest.raises(ValueError, match=r"unknown layer 'Power'. Pass its class"):
        jaxnn.load(path)
    assert jaxnn.load(path, custom_layers=[Power]).model.apply({}, 3.0) == 15


def first_layer(record):
    return record["model"]["fields"]["layers"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r, t: r.update(format_version=99), "Upgrade jaxnn"),
        (lambda r, t: r.update(kind="checkpoint"), "it is a checkpoint"),
        (lambda r, t: r.pop("model"), "damaged"),
        (lambda r, t: first_layer(r).update(layer="os.system"), "unknown layer"),
        (lambda r, t: first_layer(r)["fields"].update(in_features=10**12), "needs params"),
        (lambda r, t: t.pop("params/0/bias"), "is missing"),
        (lambda r, t: t.update(extra=np.ones(1)), "belongs to no layer"),
    ],
)
def test_an_inconsistent_file_raises(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        jaxnn.load(path)


def test_truncated_and_foreign_files_raise(path):
    original = path.read_bytes()
    for content in (b"", original[:50], original[:-1], b"\xff" * 99, safetensors.numpy.save({})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"truncated|did not write"):
            jaxnn.load(path)


def test_nesting_is_limited_in_save_and_load(path):
    model = jaxnn.Flatten()
    for _ in range(33):
        model = jaxnn.Residual(model)
    with pytest.raises(ValueError, match="limit of 32"):
        jaxnn.save(path, model, {})
    jaxnn.save(path, model.layer, {})
    assert jaxnn.load(path).model == model.layer
    rewrite(
        path, lambda r, _: r.update(model={"layer": "Residual", "fields": {"layer": r["model"]}})
    )
    with pytest.raises(ValueError, match="limit of 32"):
        jaxnn.load(path)


def test_a_failed_save_leaves_the_old_file(path):
    before, model = path.read_bytes(), jaxnn.Dense(2, 2)
    with pytest.raises(TypeError, match="JSON"):
        jaxnn.save(path, model, model.init(KEY), metadata=object())
    with pytest.raises(ValueError, match="needs params"):
        jaxnn.save(path, model, {})
    assert path.read_bytes() == before and os.listdir(path.parent) == ["model"]
