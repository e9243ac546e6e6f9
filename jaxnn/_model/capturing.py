"""Tells container layers when `jaxnn.parts.capture` is recording the outputs of sublayers."""

from jaxnn._model.collector import MarkerHook
from jaxnn._model.context import Context, LayerPath


class CaptureHook(MarkerHook):
    """Marks a forward pass in which the outputs of some sublayers are recorded.

    Outputs cannot be recorded from inside a `scan` or another transformation, so a container that
    finds this hook in its `Context` (the settings of the pass) calls its sublayers directly.
    """

    paths: frozenset[LayerPath] = frozenset()  # The layers whose outputs are recorded.


def is_capturing(context: Context) -> bool:
    return context._find_hook(CaptureHook) is not None
