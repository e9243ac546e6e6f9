"""The tabular layers are written as a user's layers would be, yet load as built-in layers."""

import ast

import numpy as np
import pytest

import jaxnn
from tests.support import ROOT, output_of, start_python

TABLE_MODEL = ROOT / "tests" / "fixtures" / "table_v2.safetensors"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def find_non_public_names(source):
    """Returns the imports, attributes, methods and keywords that are outside the public API."""
    public = {"jaxnn": jaxnn.__all__, "jaxnn.typing": jaxnn.typing.__all__}
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [a.name for a in node.names if a.name.startswith("jaxnn.")]
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("jaxnn")):
            names += [a.name for a in node.names if a.name not in public.get(node.module, ())]
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            names.append(node.attr)
        elif isinstance(node, ast.keyword) and is_private(node.arg or ""):
            names.append(node.arg)
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = getattr(member, "targets", [getattr(member, "target", member)])
                defined = [getattr(t, "id", getattr(t, "name", "")) for t in targets]
                names += filter(is_private, defined)
    return names


def test_the_layers_use_only_public_names():
    source = (ROOT / "jaxnn" / "tabular" / "_layers.py").read_text("utf-8")
    assert "from jaxnn import" in source
    assert find_non_public_names(source) == []


def test_each_kind_of_private_name_is_detected():
    for source in (
        "import jaxnn._core",
        "from jaxnn import _core",
        "from jaxnn._model.layer import Layer",
        "from . import _recipe",
        "context._path",
        "class A(Layer, _is_library_code=True): pass",
        "class A(Layer): _is_container = True",
        "class A(Layer):\n    def _default_loss(self): pass",
    ):
        assert find_non_public_names(source), source


@pytest.mark.slow
def test_a_process_that_only_imports_jaxnn_can_load_a_table_model():
    code = """
import sys, jaxnn
assert "jaxnn.tabular" not in sys.modules
columns, blend = jaxnn.load(sys.argv[1]).model.layers[:2]
features = blend.layers[0].layer.layers[0]
print(*(type(layer).__name__ for layer in (columns, features, blend)))
"""
    names = output_of(start_python("-c", code, TABLE_MODEL)).split()
    assert names == ["TableColumns", "TableFeatures", "Blend"]


def test_integer_features_that_float32_would_round_become_nan():
    columns = jaxnn.load(TABLE_MODEL).model.layers[0]
    x = np.array([[3], [2**24 + 1]], np.int32).repeat(columns.width, axis=1)
    outputs = columns.apply({}, x)
    assert outputs[0, 0] == 3 and np.isnan(outputs[1, 0])
