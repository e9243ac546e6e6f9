"""A griffe extension that gives the API reference what static analysis of the source misses.

Layers are dataclasses without a decorator, the training functions get their options at import
time, docstring examples have no `Examples:` heading, and "as in `name`" is no link yet.
"""

import ast
import importlib
import inspect
import re
import textwrap

import griffe


class Reference(griffe.Extension):
    """The hooks that griffe calls for each class and function that mkdocstrings documents."""

    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        """Marks each layer as a dataclass, so that its fields are shown as its signature."""
        if cls.path.startswith(("jaxnn.layers.", "jaxnn.hub.layers.")) and cls.bases:
            name = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        """Uses the run-time signature and docstring of a function that has `takes_options`."""
        for decorator in func.decorators:
            if match := re.fullmatch(r"takes_options\((\w+)\)", str(decorator.value)):
                function = getattr(importlib.import_module("jaxnn"), func.name)
                func.docstring.value = inspect.getdoc(function)
                _link_references(func)
                _mark_examples(func)
                types = _option_types(match[1]) | {p.name: p.annotation for p in func.parameters}
                parameters = inspect.signature(function).parameters.values()
                func.parameters = griffe.Parameters(
                    *(_to_griffe_parameter(p, types[p.name]) for p in parameters)
                )

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        """Drops private fields, which would otherwise show in the signature of a dataclass."""
        for name, member in list(cls.members.items()):
            if member.is_attribute and name != "_" and name.startswith("_"):
                del cls.members[name]

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        _link_references(obj)
        _mark_examples(obj)


def _link_references(obj: griffe.Object) -> None:
    """Turns each "as in `name`" or "see `name`" into a link, if `name` is public."""

    def link(match: re.Match[str]) -> str:
        name = match[2].removeprefix("jaxnn.")
        # In `hub`, "load" means `hub.load`, so the docstring's own package is tried first.
        package = ".".join(obj.path.split(".")[:2])
        own = [f"{package}.{name}"] if package in ("jaxnn.hub", "jaxnn.tabular") else []
        path = next(filter(_is_public, [*own, f"jaxnn.{name}"]), None)
        return f"{match[1]}[`{match[2]}`][{path}]" if path else match[0]

    if obj.docstring:
        pattern = r"(?i)(\b(?:as\s+in|see)\s+)`([\w.]+)`"
        obj.docstring.value = re.sub(pattern, link, obj.docstring.value)


def _is_public(path: str) -> bool:
    module, _, name = path.rpartition(".")
    try:
        return name in importlib.import_module(module).__all__
    except ImportError:  # The path leads through a class, or is not jaxnn's.
        return False


def _mark_examples(obj: griffe.Object) -> None:
    """Puts the `>>>` example at the end of a docstring under an `Examples:` heading."""
    if obj.docstring and "\n>>>" in obj.docstring.value:
        text, example = obj.docstring.value.split("\n>>>", 1)
        obj.docstring.value = f"{text}\nExamples:\n{textwrap.indent('>>>' + example, '    ')}"


def _option_types(typed_dict: str) -> dict[str, str]:
    """Returns the type of each key of a TypedDict of training options, as the source spells it."""
    keywords = importlib.import_module("jaxnn._training.keywords")
    (node,) = ast.parse(inspect.getsource(getattr(keywords, typed_dict))).body
    types = {}
    for base in map(ast.unparse, node.bases):
        types |= {} if base == "TypedDict" else _option_types(base)
    fields = (line for line in node.body if isinstance(line, ast.AnnAssign))
    return types | {ast.unparse(field.target): ast.unparse(field.annotation) for field in fields}


def _to_griffe_parameter(parameter: inspect.Parameter, annotation: object) -> griffe.Parameter:
    default = getattr(parameter.default, "__name__", repr(parameter.default))
    return griffe.Parameter(
        parameter.name,
        annotation=annotation,
        kind=griffe.ParameterKind(parameter.kind.description.replace("-or-", " or ")),
        default=None if parameter.default is parameter.empty else default,
    )
