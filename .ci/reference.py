"""Tells mkdocstrings what it cannot see: layers are dataclasses, and `>>>` starts an example."""

import importlib
import inspect
import textwrap

import griffe


class Reference(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.path.startswith("jaxnn.layers.") and cls.bases:
            name = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        """The options of training are declared once, and join each signature at import."""
        if any(str(decorator.value) == "takes_options" for decorator in func.decorators):
            function = getattr(importlib.import_module("jaxnn"), func.name)
            func.docstring.value = inspect.getdoc(function)
            _mark_examples(func)
            func.parameters = griffe.Parameters(
                *map(_parameter, inspect.signature(function).parameters.values())
            )

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        _mark_examples(obj)


def _mark_examples(obj: griffe.Object) -> None:
    if obj.docstring and "\n>>>" in obj.docstring.value:
        text, example = obj.docstring.value.split("\n>>>", 1)
        obj.docstring.value = f"{text}\nExamples:\n{textwrap.indent('>>>' + example, '    ')}"


def _parameter(parameter: inspect.Parameter) -> griffe.Parameter:
    default = getattr(parameter.default, "__name__", repr(parameter.default))
    return griffe.Parameter(
        parameter.name,
        annotation=" ",
        kind=griffe.ParameterKind(parameter.kind.description.replace("-or-", " or ")),
        default=None if parameter.default is parameter.empty else default,
    )
