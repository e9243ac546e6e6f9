"""Parts the params that train from the frozen ones, which are given by their positions."""

import jax

from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_float
from jaxnn._core.types import Params
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._model.structure import frozen_leaves
from jaxnn.layers._wrappers import FROZEN_TAG


def trainable(params: Params, frozen: tuple[int, ...]) -> Params:
    """The params with None at the frozen leaves."""
    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(
        structure, [None if i in frozen else leaf for i, leaf in enumerate(leaves)]
    )


def merge_frozen(trained: Params, params: Params, frozen: tuple[int, ...]) -> Params:
    """The leaves of `trained`, and the frozen ones of `params`."""
    (leaves, structure), new = jax.tree.flatten(params), iter(jax.tree.leaves(trained))
    return jax.tree.unflatten(
        structure, [leaf if i in frozen else next(new) for i, leaf in enumerate(leaves)]
    )


def require_floats(trainable_params: Params) -> None:
    if not all(map(is_float, jax.tree.leaves(trainable_params))):
        raise TypeError("params must all be floats to be trained. Keep integers in the state.")


def check_no_hidden_frozen(trace: ModelTrace) -> None:
    """Raises if params that the optimizer would change go into a `Frozen`."""
    if not trace.model._has_user_code:
        return

    def rule(name: str, marks: list[jaxprs.Mark], equation: jaxprs.Equation) -> jaxprs.Mark:
        if name == "name" and equation.params["name"] == FROZEN_TAG and any(marks):
            raise ValueError(
                "the model runs a Frozen layer from code of its own, so training cannot tell "
                "which params to leave alone. Make the Frozen a part of a Composite or Sequential."
            )
        return marks[0] if marks and name in jaxprs.MOVES else None

    first, params = len(jax.tree.leaves(trace.x)), trace.variables.params
    trained = set(range(len(jax.tree.leaves(params)))) - set(frozen_leaves(trace.model, params))
    marks = ["trained" if i - first in trained else None for i in range(len(trace.jaxpr.in_avals))]
    jaxprs.propagate(trace.jaxpr, marks, rule)
