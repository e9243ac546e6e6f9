"""The package's shape: its import order, what importing does, and its promised signatures."""

import argparse
import ast
import dataclasses
import graphlib
import inspect
import re

import jax
import optax
import pytest

import jaxnn
from jaxnn._cli.arguments import make_parser
from tests.support import ROOT, output_of, start_python

LEVELS = [
    "_core",
    "_backend",
    "_model",
    "activations",
    "layers",
    "losses metrics datasets typing",
    "parts _data _files",
    "_engine",
    "_evaluation",
    "_training _generation",
    "plot testing",
    "__init__",
    "tabular sklearn hub",
    "_cli __main__",
]
LEVEL = {name: number for number, names in enumerate(LEVELS) for name in names.split()}


TOPICS = ("activations", "layers", "losses", "metrics")


def imports(path):
    """Each dotted name that a file takes from jaxnn, without the leading `jaxnn`."""
    tree = ast.parse(path.read_text("utf-8"))
    # What the package's root imports for type checkers, it loads on first use.
    for node in tree.body if path == ROOT / "jaxnn/__init__.py" else ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "jaxnn":
            names = [f"jaxnn.{node.attr}"]
        yield from (name.split(".")[1:] for name in names if name.split(".")[0] == "jaxnn")


def test_a_module_imports_only_from_its_own_and_lower_levels():
    paths = list((ROOT / "jaxnn").rglob("*.py"))
    assert len(paths) > len(LEVEL)
    for path in paths:
        own = path.relative_to(ROOT / "jaxnn").parts[0].removesuffix(".py")
        for name in imports(path):
            other = name[0] if name and name[0] in LEVEL else "__init__"
            assert LEVEL[other] <= LEVEL[own], f"{path} imports {other}"


@pytest.mark.parametrize(
    ("folder", "plumbing"), [("experiments", ""), ("jaxnn/_cli", "_cli _core _files")]
)
def test_experiments_and_commands_model_with_public_names_only(folder, plumbing):
    # No public name gives the program of `generate`, which this one file compiles for a GPU.
    paths = set((ROOT / folder).rglob("*.py")) - {ROOT / "experiments/gpu/work.py"}
    used = {name[0] for path in paths for name in imports(path) if name}
    assert "evaluate" in used and used - set(plumbing.split()) <= set(jaxnn.__all__)


def test_no_file_imports_itself_by_way_of_others():
    """Imports within functions and those for types count too."""
    folder = ROOT / "jaxnn"

    def file_of(name):
        for end in range(len(name), -1, -1):
            place = folder.joinpath(*name[:end])
            for path in (place.with_suffix(".py"), place / "__init__.py"):
                if path.is_file() and path.is_relative_to(folder):
                    return path

    graph = {path: set(map(file_of, imports(path))) - {path} for path in folder.rglob("*.py")}
    assert folder / "_model/context.py" in graph[folder / "_model/call.py"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the files of a cycle.


def test_all_lists_every_public_name():
    public = {name for name in dir(jaxnn) if not name.startswith("_")}
    assert sorted(public - {"sklearn"}) == sorted(jaxnn.__all__)


@pytest.mark.parametrize("topic", TOPICS)
def test_each_name_of_a_topic_is_also_at_the_top_level(topic):
    package = getattr(jaxnn, topic)
    assert package.__all__ and set(package.__all__) <= set(jaxnn.__all__)
    assert all(getattr(jaxnn, name) is getattr(package, name) for name in package.__all__)


def test_importing_changes_nothing_and_starts_nothing():
    code = """
import sys, jax
before = dict(jax.config.values)
optional = {"matplotlib", "sklearn", "pyarrow", "huggingface_hub", "tokenizers", "jinja2", "PIL"}
optional |= {"jaxnn.hub", "jaxnn.tabular"}
import jaxnn
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a back end has started.
print(len(jax.devices("cpu")), *optional & sys.modules.keys())
"""
    assert output_of(start_python("-c", code)).split() == ["3"]


def public_objects():
    """Every public function, class and method that jaxnn defines, by name."""
    for name in [*jaxnn.__all__, "sklearn"]:
        value = getattr(jaxnn, name)
        if name in (*TOPICS, "typing", "PartRunner"):
            continue
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
            if name == "hub":
                methods = ("encode", "chat", "examples", "decode", "prepare", "prepare_audio")
                yield from ((f"hub.Pretrained.{m}", getattr(value.Pretrained, m)) for m in methods)
            continue
        yield name, value
        if inspect.isclass(value) and (
            name in ("Layer", "Composite") or not issubclass(value, jaxnn.Layer)
        ):
            inherited = {"output_steps": value.output_steps} if name == "Composite" else {}
            for inner, method in (vars(value) | inherited).items():
                if inspect.isfunction(method) and not inner.startswith("_"):
                    yield f"{name}.{inner}", method


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.default) for parameter in parameters]


def signature(name, value):
    if name in jaxnn.activations.__all__:
        assert parameters_of(value) == parameters_of(getattr(jax.nn, name))
        return f"{name} = jax.nn.{name}"
    if name in (
        "FitResult",
        "SweepResult",
        "SavedModel",
        "Table",
        "hub.Pretrained",
    ):  # Users only read these.
        fields = (field.name for field in dataclasses.fields(value))
        return f"{name}: {' '.join(f'.{field}' for field in fields if field[0] != '_')}"
    if name in ("StopTraining", "Plan"):
        return f"{name}()"
    plain = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    text = f"{name}{inspect.Signature(plain)}"
    if name in ("Layer.forward", "Composite.call"):  # Users override these, and never call them.
        text = text.replace(", /", "")
    return text.replace(repr(optax.adam), "optax.adam")


def test_signatures_are_short_and_show_nothing_private():
    for name, value in public_objects():
        if name != "StopTraining":  # An exception class has no signature.
            text = str(inspect.signature(value))
            assert not re.search(r"[( ]_\w+[:=]|\._|Union\[", text), f"{name}{text}"
            assert len(text) < 800, f"{name}{text}"


def command_lines():
    (commands,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        words = (" ".join(a.option_strings) or a.dest.upper() for a in command._actions)
        yield f"jaxnn {name} {' '.join(words)}"


def recorded(name):
    return (ROOT / "tests" / "fixtures" / name).read_text().splitlines()


def current():
    return [*(signature(*item) for item in public_objects()), *command_lines()]


def test_public_signatures_are_the_recorded_ones():
    assert current() == recorded("signatures.txt")


def breaks(old, new):
    """Whether a program written against the line `old` may fail against the line `new`."""
    if "(" not in old:
        return not set(old.split()) <= set(new.split())
    before, after = (
        ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args for line in (old, new)
    )

    def defaults(own):
        values = [None] * (len(own.args) - len(own.defaults)) + own.defaults + own.kw_defaults
        return {
            a.arg: v and ast.dump(v) for a, v in zip(own.args + own.kwonlyargs, values, strict=True)
        }

    was, now = defaults(before), defaults(after)
    moved = [a.arg for a in before.args] != [a.arg for a in after.args[: len(before.args)]]
    changed = any(name not in now or value not in (None, now[name]) for name, value in was.items())
    return moved or changed or any(value is None for name, value in now.items() if name not in was)


def test_every_released_signature_still_works():
    def name(line):
        return re.match(r"jaxnn \w+|[\w.]+", line)[0]

    now = {name(line): line for line in current()}
    assert not [old for old in recorded("signatures_released.txt") if breaks(old, now[name(old)])]
    for new in (
        "f(b, a, *, c=1)",
        "f(a, b, *, c=2)",
        "f(a, b)",
        "f(a, b, *, c=1, d)",
        "f(a, *, b, c=1)",
    ):
        assert breaks("f(a, b, *, c=1)", new)


def test_the_reference_has_every_public_name_once():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").glob("*.md"))
    listed = re.findall(r"(?m)^::: jaxnn\.(\w+)$", text)
    own = [name for name in jaxnn.__all__ if name not in TOPICS]
    assert sorted(name for name in listed if name not in TOPICS) == sorted([*own, "sklearn"])


def test_every_public_function_and_class_has_an_example():
    # A method may rely on the example of its class.
    classes = {name for name, value in public_objects() if inspect.isclass(value)}
    entries = [item for item in public_objects() if item[0].rpartition(".")[0] not in classes]
    assert not [name for name, value in entries if ">>>" not in (value.__doc__ or "")]
