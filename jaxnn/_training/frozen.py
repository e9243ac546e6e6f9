"""Separates the trainable params from the frozen params, which belong to `Frozen` layers.

Frozen params are identified by their indices in `jax.tree.leaves(params)`.
"""

import jax

from jaxnn._core import jaxprs
from jaxnn._core.arrays import is_inexact
from jaxnn._core.types import Params
from jaxnn._engine.model_trace import ModelTrace
from jaxnn._model.structure import frozen_leaves
from jaxnn.layers._wrappers import FROZEN_TAG


def without_frozen_leaves(params: Params, frozen: tuple[int, ...]) -> Params:
    """Returns `params` with None in place of each frozen leaf."""
    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(
        structure, [None if i in frozen else leaf for i, leaf in enumerate(leaves)]
    )


def merge_frozen(trained: Params, params: Params, frozen: tuple[int, ...]) -> Params:
    """Returns `trained` with its None leaves filled in from the frozen leaves of `params`."""
    (leaves, structure), new = jax.tree.flatten(params), iter(jax.tree.leaves(trained))
    return jax.tree.unflatten(
        structure, [leaf if i in frozen else next(new) for i, leaf in enumerate(leaves)]
    )


def require_floats(trainable_params: Params) -> None:
    """Raises unless every trainable param has a floating-point or complex dtype."""
    if not all(map(is_inexact, jax.tree.leaves(trainable_params))):
        raise TypeError(
            "params must all be floats or complex to be trained. Keep integers in the state."
        )


def check_no_hidden_frozen(trace: ModelTrace) -> None:
    """Raises if a `Frozen` layer receives params that the optimizer would update.

    That happens if a custom layer calls a `Frozen` that it does not list among its sublayers. The
    check marks the trainable inputs of the model's jaxpr, and follows the marks through operations
    that only move data, such as reshapes.
    """
    if not trace.model._has_user_code:
        return

    def propagate_mark(
        primitive: str, marks: list[jaxprs.Mark], equation: jaxprs.Equation
    ) -> jaxprs.Mark:
        # `Frozen` tags its params with `checkpoint_name`, whose primitive is called "name".
        if primitive == "name" and equation.params["name"] == FROZEN_TAG and any(marks):
            raise ValueError(
                "the model calls a Frozen layer from custom code, so training cannot tell which "
                "params are frozen. Make the Frozen a part (sublayer) of a Composite or Sequential."
            )
        return marks[0] if marks and primitive in jaxprs.DATA_MOVEMENT_PRIMITIVES else None

    num_inputs, params = len(jax.tree.leaves(trace.x)), trace.variables.params
    trained = set(range(len(jax.tree.leaves(params)))) - set(frozen_leaves(trace.model, params))
    # The jaxpr takes the leaves of `x` first, and then those of the params.
    marks = [
        "trained" if i - num_inputs in trained else None for i in range(len(trace.jaxpr.in_avals))
    ]
    jaxprs.propagate(trace.jaxpr, marks, propagate_mark)
