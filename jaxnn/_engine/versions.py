"""Tells what the user's functions compute now, since they may read values that have changed.

`jit` would keep its first trace for good. So each call of `evaluate`, `predict`, `generate` or
`fit` traces the user's code again, and a digest of that trace picks the compiled program.
"""

from collections.abc import Callable, Hashable

import jax

from jaxnn._core import traces
from jaxnn._core.arrays import structs
from jaxnn._core.formulas import plain
from jaxnn._core.signatures import as_it_is
from jaxnn._core.types import Inputs, PyTree
from jaxnn._data.rows import Rows
from jaxnn._engine.model_traces import ModelTrace, Trained, Version, trace
from jaxnn._engine.task import Task
from jaxnn._model.layer import Layer
from jaxnn._model.structure import is_built_in


class Digests:
    """Gathers a digest of each function of one call.

    Args:
        derivatives: Whether the rules of custom derivatives count, as they do in training.
    """

    def __init__(self, *, derivatives: bool = False) -> None:
        self.derivatives = derivatives
        self._digests: list[Hashable] = []
        self._fresh: list[ModelTrace] = []

    def add(self, digest: Hashable) -> None:
        self._digests.append(digest)

    def add_program(self, program: traces.Program, owner: Hashable) -> None:
        """`owner` is the user's function itself. A trace does not show what a callback does."""
        self.add(traces.digest(program))
        if traces.calls_back(program):
            self.add(as_it_is(owner))
        if self.derivatives:
            self.add(tuple(map(traces.digest, traces.derivative_rules(program))))

    def add_function(
        self, function: Callable[..., PyTree], owner: Hashable, *arguments: PyTree
    ) -> PyTree:
        """Returns the outline of the function's results."""
        with plain():
            # JAX keeps its trace of a function that it has seen, so it gets a new one.
            made = jax.make_jaxpr(lambda *arrays: function(*arrays), return_shape=True)(
                *structs(arguments)
            )
        self.add_program(made[0], owner)
        return structs(made[1])

    def add_model(self, model: Layer, trained: Trained, rows: Rows, *, training: bool) -> Inputs:
        """Returns the outline of the model's outputs."""
        if is_built_in(model):
            return trace(model, trained, rows, training=training).outputs
        self._fresh.append(ModelTrace(model, trained, rows, training=training))
        self.add_program(self._fresh[-1].program, model)
        self.add(jax.tree.structure(self._fresh[-1].extras))
        return self._fresh[-1].outputs

    def add_task(self, task: Task, trained: Trained, rows: Rows, *, training: bool) -> None:
        scores = self.add_model(task.body, trained, rows, training=training)
        if task.user_metrics and not training:
            weights = (rows.weights, rows.term_weights) if rows.term_weights else ()
            self.add_function(task.figures_of, task.functions, scores, rows.y, *weights)
        elif task.has_user_loss:
            self.add_function(task.loss_terms, task.loss, scores, rows.y)

    def version(self) -> Version:
        version = Version(tuple(self._digests))
        for fresh in self._fresh:
            fresh.keep(version)
        return version


def for_scoring(model: Layer, task: Task | None, trained: Trained, rows: Rows) -> Trained:
    """`trained` with the present version of the model, and of the task's loss and metrics."""
    if task.is_built_in if task else is_built_in(model):
        return trained
    digests = Digests()
    if task is None:
        digests.add_model(model, trained, rows, training=False)
    else:
        digests.add_task(task, trained, rows, training=False)
    return trained._replace(version=digests.version())
