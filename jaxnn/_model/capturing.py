"""What a layer must know of a pass in which `parts.capture` takes the outputs of some parts."""

from jaxnn._core.types import OutputsAndState
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.context import Context
from jaxnn._model.structure import LayerPath


class CaptureHook:
    """A hook under which containers hide no call in a loop or a transformation."""

    paths: frozenset[LayerPath] = frozenset()  # Those whose outputs are wanted.

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        return proceed(call)


def is_capturing(context: Context) -> bool:
    return context._find_hook(CaptureHook) is not None
