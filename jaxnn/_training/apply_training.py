"""`apply_training`: a model as training runs it."""

from jaxnn._core import checks
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Array, Inputs, Outputs, Params, State
from jaxnn._model.applying import accepted, compiled
from jaxnn._model.function import Model, as_layer


@entry_point
def apply_training(
    model: Model, params: Params, x: Inputs, *, key: Array | None = None, state: State = None
) -> Outputs:
    """Runs a model as training does, for a loop of your own. Like `jax.jit`, it keeps its trace.

    Dropout is on, and batch norm uses the batch's statistics.

    Args:
        model: A `Layer`.
        params: The model's parameters.
        x: An array, a `Padded`, or a dict of them.
        key: For dropout, and for layers that sample. Use a fresh one for each step.
        state: The running statistics, if the model has any.

    Returns:
        The outputs, as `apply` gives them, and the new state.

    >>> from jaxnn import BatchNorm
    >>> norm = BatchNorm(1, momentum=0.5)
    >>> y, state = apply_training(norm, norm.init(None), [[0.0], [4.0]], state=norm.init_state())
    >>> y.round().tolist(), state["mean"].tolist()
    ([[-1.0], [1.0]], [1.0])
    """
    layer = as_layer(model)
    x = accepted(layer, params, state, x)
    return compiled(layer, params, state, x, checks.optional_key(key), training=True)
