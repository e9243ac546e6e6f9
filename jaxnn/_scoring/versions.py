"""Tells what the user's functions compute now, since they may read values that have changed.

`jit` would keep its first trace for good. So each call of `evaluate` or `fit` traces the user's
code again, and a digest of that trace picks the compiled program. Built-in layers read nothing
that can change, so cheap stand-ins take their place in that trace.
"""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp

from jaxnn._core import traces
from jaxnn._core.arrays import is_float, structs
from jaxnn._core.outlines import by_outline
from jaxnn._core.signatures import as_it_is
from jaxnn._core.types import Inputs, Params, PyTree, State
from jaxnn._data.rows import Rows
from jaxnn._layers.calls import Call, Intercept, run_model
from jaxnn._layers.context import Context
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer, Outputs
from jaxnn._layers.structure import is_built_in
from jaxnn._scoring.model_traces import Trained, Version
from jaxnn._scoring.task import Task


def version_of(function: Callable[..., PyTree], owners: Hashable, *arguments: PyTree) -> Version:
    """Of `function(intercept, *arguments)`, which runs any model with that `_intercept`.

    `owners` are the user's functions themselves, for what a trace does not show.
    """
    layers: list[Layer] = []  # The user's code may make them afresh, from values that change.

    def intercept(call: Call) -> Outputs:
        if not is_built_in(call.layer):
            return call.run()
        layers.append(call.layer)
        return _stand_in(call), call.state

    try:
        program = jax.make_jaxpr(lambda *arrays: function(intercept, *arrays))(*structs(arguments))
        return Version(
            (traces.digest(program), traces.calls_back(program) and as_it_is(owners), *layers)
        )
    except Exception:  # The real call has this error, if there is one.
        return Version(object())


def for_scoring(task: Task, trained: Trained, rows: Rows) -> Trained:
    """`trained` with the present version of the model, the loss and the metrics."""
    if task.is_built_in:
        return trained

    def figures(intercept: Intercept, trained: Trained, rows: Rows) -> PyTree:
        scores = scores_with(intercept, task.body, trained, rows, training=False)[0]
        metrics = task.figures(task.statistics(scores, rows.y, None)) if task.user_metrics else {}
        return task.loss_terms(scores, rows.y), metrics

    return trained._replace(
        version=version_of(figures, task.functions, trained, rows.without_filler())
    )


def scores_with(
    intercept: Intercept, model: Layer, trained: Trained, rows: Rows, *, training: bool
) -> Outputs:
    mask = None if rows.weights is None else jnp.ones(rows.size, bool)
    context = Context(key=trained.key, training=training, mask=mask, _intercept=intercept)
    state = checked_state(model, trained.params, trained.state)
    return run_model(model, trained.params, state, rows.x, context)


def _stand_in(call: Call) -> Inputs:
    """Outputs of the right shapes, which depend on all the call's arguments."""
    context = Context(key=call.context.key, training=call.context.training, _low=call.context._low)
    like = _outputs_like((call.layer, call.implied), call.params, call.state, call.x, context)
    arguments = jax.tree.leaves((call[1:4], call.context.key, call.context.mask))
    tied = jax.lax.optimization_barrier(arguments)  # One operation that reads them all.
    source = next((array.sum() for array in reversed(tied) if is_float(array)), jnp.zeros(()))
    return jax.tree.map(lambda a: jnp.broadcast_to(source.astype(a.dtype), a.shape), like)


@by_outline
def _outputs_like(
    options: tuple[Layer, frozenset[int]], params: Params, state: State, x: Inputs, context: Context
) -> Inputs:
    layer, implied = options
    return jax.eval_shape(
        lambda p, s, x, c: Call(layer, p, s, x, c, implied).run()[0], params, state, x, context
    )
