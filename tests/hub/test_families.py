"""Tests that the built-in families use only jaxnn's public API, as a user's own family must."""

import ast
import importlib

import pytest

import jaxnn
from jaxnn import hub
from tests.support import KEY, ROOT, close

FAMILIES_PACKAGE = "jaxnn.hub._families"
FAMILY_FILES = sorted((ROOT / "jaxnn/hub/_families").glob("*.py"))
PUBLIC_MODULES = ("jaxnn", "jaxnn.typing", "jaxnn.hub.family", "jaxnn.hub.layers")


def is_private(dotted_name):
    return any(name.startswith("_") for name in dotted_name.split("."))


def is_allowed_import(module, name):
    """Returns whether a family's file may run `from module import name`."""
    if module == "__future__":
        return True
    if is_private(f"{module}.{name}".removeprefix(f"{FAMILIES_PACKAGE}.")):
        return False
    if module.startswith(FAMILIES_PACKAGE) or module.split(".")[0] != "jaxnn":
        return True
    return module in PUBLIC_MODULES and name in importlib.import_module(module).__all__


def find_private_uses(source):
    """Yields each import or attribute in the source code that reaches beyond the public API."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            is_allowed = not node.level and all(
                is_allowed_import(node.module, alias.name) for alias in node.names
            )
        elif isinstance(node, ast.Import):
            # After `import jaxnn`, the names that the file uses could not be checked here.
            is_allowed = not any(
                is_private(alias.name) or alias.name.split(".")[0] == "jaxnn"
                for alias in node.names
            )
        else:
            is_allowed = not (isinstance(node, ast.Attribute) and is_private(node.attr))
        if not is_allowed:
            yield ast.unparse(node)


@pytest.mark.parametrize("path", FAMILY_FILES, ids=lambda path: path.name)
def test_a_family_file_uses_only_public_names(path):
    assert list(find_private_uses(path.read_text("utf-8"))) == []


@pytest.mark.parametrize(
    "source",
    [
        "from jaxnn.layers._dense import Dense",
        "from jaxnn.hub.layers._heads import Answers",
        "from jaxnn.hub.family import Layer",
        "from jaxnn.hub import Family",
        "from jaxnn import _core",
        "from jaxnn.hub._families.llama import _make_llama_mlp",
        "from . import llama",
        "import jaxnn",
        "import jax._src.core",
        "model._names",
    ],
)
def test_the_check_finds_each_kind_of_private_use(source):
    assert FAMILY_FILES and list(find_private_uses(source)) == [source]


@pytest.mark.slow
def test_the_transformer_family_in_the_docs_can_be_saved_and_loaded(tmp_path):
    section = (ROOT / "docs/hub.md").read_text("utf-8").split("### Shared layers")[1]
    scope = {"jaxnn": jaxnn, "hub": hub, "key": KEY}
    exec(section.split("```python")[1].split("```")[0], scope)
    original = scope["tiny"]
    hub.save(tmp_path / "checkpoint", original)
    jaxnn.save(tmp_path / "file", original.model, original.params)
    expected = original.model.apply(original.params, [[3, 1, 4]])
    assert expected.shape == (1, 3, 100)
    for loaded in (
        hub.load(tmp_path / "checkpoint", family=scope["family"]),
        jaxnn.load(tmp_path / "file"),
    ):
        close(loaded.model.apply(loaded.params, [[3, 1, 4]]), expected)
