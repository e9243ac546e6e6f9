"""Tells mkdocstrings what it cannot see: layers are dataclasses, and `>>>` starts an example."""

import textwrap

import griffe


class Reference(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.path.startswith("jaxnn._layers.") and cls.bases:
            name = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring and "\n>>>" in obj.docstring.value:
            text, example = obj.docstring.value.split("\n>>>", 1)
            obj.docstring.value = f"{text}\nExamples:\n{textwrap.indent('>>>' + example, '    ')}"
