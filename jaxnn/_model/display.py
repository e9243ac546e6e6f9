"""A model as an indented tree, for `print` and for notebooks."""

import html
from collections.abc import Iterator

from jaxnn._core.text_tables import printable
from jaxnn._core.types import AnyLayer, PartName
from jaxnn._model.fields import fields, short_repr
from jaxnn._model.structure import holds_layers, parts_of, unedited

_OPEN_LEVELS = 4  # In a notebook, deeper ones are opened by a click.


def _label(name: PartName, layer: AnyLayer) -> str:
    """The layer's name among its container's parts, and its options without those parts."""
    layer = unedited(layer)
    text = repr(layer)
    if parts_of(layer) and holds_layers(tuple(fields(layer).values())):
        text = short_repr(layer, lambda field, value: field[0] != "_" and not holds_layers(value))
        text = text.removesuffix("()")
    text = text if len(text) <= 160 else f"{text[:156]}...)"
    return printable(text if name is None else f"{name}: {text}")


def as_text(model: AnyLayer) -> str:
    def lines(name: PartName, layer: AnyLayer, depth: int) -> Iterator[str]:
        yield "  " * depth + _label(name, layer)
        for key, part in parts_of(layer).items():
            yield from lines(key, part, depth + 1)

    return "\n".join(lines(None, model, 0))


def as_html(model: AnyLayer) -> str:
    def node(name: PartName, layer: AnyLayer, depth: int) -> str:
        label = html.escape(_label(name, layer))
        if not (parts := parts_of(layer)):
            return f"<div style='margin-left:1.1em'>{label}</div>"
        within = "".join(node(key, part, depth + 1) for key, part in parts.items())
        return (
            f"<details{' open' * (depth < _OPEN_LEVELS)}><summary>{label}</summary>"
            f"<div style='margin-left:1.1em'>{within}</div></details>"
        )

    return f"<div style='font-family:monospace'>{node(None, model, 0)}</div>"
