"""`apply_training` and `apply_with_extras`: a model as training runs it."""

import jax

from jaxnn._core import checks
from jaxnn._core.errors import entry_point
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State
from jaxnn._model import extras
from jaxnn._model.apply import checked_inputs, jitted_forward
from jaxnn._model.extras import Extras
from jaxnn._model.function import Model, as_layer


@entry_point
def apply_training(
    model: Model, params: Params, x: Inputs, *, key: Array | None = None, state: State = None
) -> OutputsAndState:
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

    Raises:
        ValueError: A layer adds a loss, which needs `apply_with_extras`.

    >>> from jaxnn import BatchNorm
    >>> norm = BatchNorm(1, momentum=0.5)
    >>> y, state = apply_training(norm, norm.init(None), [[0.0], [4.0]], state=norm.init_state())
    >>> y.round().tolist(), state["mean"].tolist()
    ([[-1.0], [1.0]], [1.0])
    """
    y, state, added = _applied(model, params, x, key, state, training=True)
    if dropped := [*added.losses, *added._lost]:
        raise ValueError(
            f"a layer adds {dropped[0]!r}, which apply_training would drop. Use apply_with_extras, "
            "and add the mean of each of extras.losses to your objective."
        )
    return y, state


@entry_point
def apply_with_extras(
    model: Model,
    params: Params,
    x: Inputs,
    *,
    key: Array | None = None,
    state: State = None,
    training: bool = True,
) -> tuple[Inputs, State, Extras]:
    """`apply_training` with the losses and logs that layers add, or `apply` if not `training`.

    Returns:
        The outputs, the new state, and an object with the dicts `.losses` and `.logs`. A loss is
        a scalar or has one value for each row, as it was added.

    >>> from jaxnn import Layer
    >>> class Small(Layer):
    ...     def forward(self, params, state, x, context):
    ...         context.add_loss("size", abs(x).sum(axis=1))
    ...         return x, state
    >>> apply_with_extras(Small(), {}, [[1.0, -2.0]])[2].losses["size"].tolist()
    [3.0]
    """
    y, new_state, added = _applied(model, params, x, key, state, checks.flag("training", training))
    extras.check(added, len(jax.tree.leaves(y)[0]))
    return y, new_state if training else state, added


def _applied(
    model: Model, params: Params, x: Inputs, key: Array | None, state: State, training: bool
) -> tuple[Inputs, State, Extras]:
    layer = as_layer(model)
    x = checked_inputs(layer, params, state, x)
    return jitted_forward(
        layer, params, state, x, checks.optional_key(key), training, collects=True
    )
