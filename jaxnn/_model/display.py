"""Shows a model as an indented tree of its sublayers, for `print` and for notebooks."""

import html
from collections.abc import Iterator

from jaxnn._core.text_tables import printable
from jaxnn._core.types import PartName
from jaxnn._model.fields import fields, short_repr
from jaxnn._model.protocol import LayerLike
from jaxnn._model.structure import holds_layers, original_layer, parts_of

_OPEN_LEVELS = 4  # In a notebook, deeper levels of the tree start collapsed.


def _label(name: PartName, layer: LayerLike) -> str:
    """Returns one line of the tree: the layer's name, class and options, without its sublayers."""
    layer = original_layer(
        layer
    )  # A container whose sublayers were replaced shows its original class.
    text = repr(layer)
    # The parts (sublayers) get lines of their own, so leave out the fields that hold them.
    if parts_of(layer) and holds_layers(tuple(fields(layer).values())):
        text = short_repr(layer, lambda field, value: field[0] != "_" and not holds_layers(value))
        text = text.removesuffix("()")
    text = text if len(text) <= 160 else f"{text[:156]}...)"
    return printable(text if name is None else f"{name}: {text}")


def as_text(model: LayerLike) -> str:
    def lines(name: PartName, layer: LayerLike, depth: int) -> Iterator[str]:
        yield "  " * depth + _label(name, layer)
        for key, part in parts_of(layer).items():
            yield from lines(key, part, depth + 1)

    return "\n".join(lines(None, model, 0))


def as_html(model: LayerLike) -> str:
    def node(name: PartName, layer: LayerLike, depth: int) -> str:
        label = html.escape(_label(name, layer))
        if not (parts := parts_of(layer)):
            return f"<div style='margin-left:1.1em'>{label}</div>"
        children = "".join(node(key, part, depth + 1) for key, part in parts.items())
        return (
            f"<details{' open' * (depth < _OPEN_LEVELS)}><summary>{label}</summary>"
            f"<div style='margin-left:1.1em'>{children}</div></details>"
        )

    return f"<div style='font-family:monospace'>{node(None, model, 0)}</div>"
