"""What a layer must know of a pass in which `parts.capture` takes the outputs of some parts."""

from jaxnn._core.types import Outputs
from jaxnn._model.call import Call, Proceed
from jaxnn._model.context import Context
from jaxnn._model.structure import Path


class Watching:
    """A hook under which containers hide no call in a loop or a transformation."""

    paths: frozenset[Path] = frozenset()  # Those whose outputs are wanted.

    def __call__(self, call: Call, proceed: Proceed) -> Outputs:
        return proceed(call)


def is_watched(context: Context) -> bool:
    return context._hook(Watching) is not None
