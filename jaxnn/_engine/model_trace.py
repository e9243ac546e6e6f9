"""One trace of a whole model, from which the planner learns all that it knows before a run.

The trace is of the plain formulas, at the real shapes. It gives the shapes of the outputs, the
cost of a row, and the proof that rows stay apart. It is only read, and never run.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import jaxprs, padded, proof, tracing
from jaxnn._core.arrays import abstract_like, abstract_with_rows, has_same_leaves, is_float
from jaxnn._core.caching import memoize, memoize_by_shape
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PyTree, Shape, State
from jaxnn._data.rows import Rows
from jaxnn._model import extras
from jaxnn._model.call import LayerCall, Proceed, forward, run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import is_built_in, model_traits


class Variables(NamedTuple):
    """All that a model needs besides its inputs."""

    params: Params
    state: State
    key: Array | None = None


class ModelTrace:
    """Making one runs the user's code, and raises if the params, state or inputs do not fit."""

    def __init__(
        self, model: Layer, training: bool, is_masked: bool, *, variables: Variables, x: Inputs
    ) -> None:
        self.model, self.training, self.is_masked = model, training, is_masked
        self.variables, self.x = abstract_like((variables, x))
        self._has_user_code = model._has_user_code
        self.rows: int = jax.tree.leaves(self.x)[0].shape[0]
        parts = _DeclaredParts()

        def outputs(x: Inputs, variables: Variables) -> PyTree:
            state = checked_state(model, variables.params, variables.state)
            is_masked = self.is_masked and not model_traits(model).mixes_rows
            context = Context(
                key=variables.key,
                training=training,
                mask=jnp.ones(self.rows, bool) if is_masked else None,
                _hooks=() if is_built_in(model) else (parts,),
            )
            whole = functools.partial(run_model, model, variables.params, state, x)
            (y, _), added = extras.collect(whole, context)
            self.extras: extras.Extras = abstract_like(added)
            self._extra_names = [*added.losses, *added.logs]
            return y, self._for_each_row(added)

        with plain():
            self.traced = tracing.trace(outputs, *_for_tracing((x, variables)))
        # The jaxpr takes the leaves of `x` and then those of `variables`. It gives those of the
        # outputs, and then the side outputs.
        self.jaxpr, self.outputs = self.traced.jaxpr, self.traced.outputs[0]
        self.shapes_of_params = parts.shapes_of_params
        self._refuse_outputs_without_rows()

    def _for_each_row(self, added: extras.Extras) -> list[Array]:
        """The proof can only speak of results that have the rows."""
        losses = [a if a.ndim else jnp.full(self.rows, a) for a in added.losses.values()]
        return losses + [jnp.broadcast_to(a, (self.rows, *a.shape)) for a in added.logs.values()]

    @functools.cached_property
    def extras_of_the_batch(self) -> list[str]:
        """The side outputs in which the rows may meet, whatever the traits say."""
        losses, logs = self.extras.losses, self.extras.logs
        if not (losses or logs):
            return []
        reached = jaxprs.depends_on(self.jaxpr, range(len(jax.tree.leaves(self.x))))
        by_name = dict(zip(self._extra_names, reached[-len(self._extra_names) :], strict=True))
        without_rows = [name for name, loss in losses.items() if not loss.ndim] + list(logs)
        return [
            name for name in without_rows if by_name[name] or model_traits(self.model).reads_mask
        ]

    def _refuse_outputs_without_rows(self) -> None:
        sizes = {entry.shape[:1] for entry in padded.leaves(self.outputs)}
        if sizes == {(self.rows,)} or (model_traits(self.model).mixes_rows and () not in sizes):
            return
        fix = (
            "Repeat a single number for each row, with jnp.full(len(x), number)."
            if () in sizes
            else "If its rows interact by design, as the nodes of a graph do, give a layer "
            "Traits(rowwise=False)."
        )
        raise ValueError(
            f"the model must return an array or a dict of them, with a row for each of the "
            f"{self.rows} rows of x, but gave {jax.tree.map(np.shape, self.outputs)}. {fix}"
        )

    def for_inputs(self, x: Inputs) -> "ModelTrace":
        rows = Rows(x, weights=True if self.is_masked else None)
        return trace_model(self.model, self.variables, rows, training=self.training)

    def outputs_for(self, x: Inputs) -> Inputs:
        """The abstract outputs for more such rows, with any lengths that are those of `x`."""
        inputs, count = jax.tree.leaves(x), jax.tree.leaves(x)[0].shape[0]
        outputs = self.outputs if count == self.rows else abstract_with_rows(self.outputs, count)
        if not padded.has_padding(outputs):
            return outputs

        def with_lengths(entry: Inputs, sources: Inputs) -> Inputs:
            if not padded.is_padded(entry) or sources.lengths < 0:
                return entry
            return padded.Padded(entry.values, inputs[sources.lengths])

        return jax.tree.map(with_lengths, outputs, self.passed_through, is_leaf=padded.is_padded)

    @functools.cached_property
    def passed_through(self) -> Inputs:
        """For each leaf of the outputs, the number of the leaf of `x` that it is, or else -1."""
        count, copying = len(jax.tree.leaves(self.x)), ("convert_element_type", "copy")
        marks = [str(i) if i < count else None for i in range(len(self.jaxpr.in_avals))]
        sources = jaxprs.propagate(
            self.jaxpr, marks, lambda name, marks, _: marks[0] if name in copying else None
        )
        numbers = [-1 if source is None else int(source) for source in sources]
        leaves, structure = jax.tree.flatten(self.outputs)
        return jax.tree.unflatten(structure, numbers[: len(leaves)])


def _for_tracing(tree: PyTree) -> PyTree:
    return tree if tracing.is_jit_disabled() else abstract_like(tree)


_trace_by_shape = memoize_by_shape(ModelTrace)


def trace_model(
    model: Layer, variables: Variables, rows: Rows, *, training: bool = False
) -> ModelTrace:
    """The trace for these shapes. A model with user code is traced once in each call."""
    is_masked = rows.weights is not None
    return _trace_by_shape(model, training, is_masked, variables=variables, x=rows.x)


@memoize
def keeps_rows_apart(whole: ModelTrace, tile: int, derivatives: bool) -> bool:
    """Whether the model is declared or proven to give `tile` rows what it gives them among all.

    In training, rows may still meet through the mask, as they do in batch norm.
    """
    said = model_traits(whole.model)
    if said.declared or said.mixes_rows:
        return not said.mixes_rows

    def jaxpr_for(rows: int) -> jaxprs.AnyJaxpr:
        other = whole if rows == whole.rows else whole.for_inputs(abstract_with_rows(whole.x, rows))
        if other.shapes_of_params != whole.shapes_of_params:
            raise ValueError("traits say nothing of a part whose params are made of the rows.")
        return other.jaxpr

    return proof.prove_rowwise(jaxpr_for, whole.rows, tile, derivatives=derivatives)


@memoize
def is_proven_stepwise(whole: ModelTrace) -> bool:
    """Whether a model of one plain array computes each entry of its second axis alone."""
    if not isinstance(whole.x, jax.ShapeDtypeStruct) or whole.x.ndim < 2:
        return False

    def outputs(variables: Variables, x: Inputs) -> Inputs:
        state = checked_state(whole.model, variables.params, variables.state)
        context = Context(key=variables.key, training=whole.training)
        return run_model(whole.model, variables.params, state, x, context)[0]

    x = padded.abstract_with_length(whole.x, proof.symbolic_length())
    proven = proof.prove_stepwise(outputs, (whole.variables, x))
    return bool(proven and all(proof.time_axes(y) == [1] for y in jax.tree.leaves(proven.results)))


class _DeclaredParts:
    """A hook that makes one operation of each part with traits, which the proof then believes.

    JAX keeps the trace of a built-in one, so tracing the user's code again costs only that code.
    """

    def __init__(self) -> None:
        self.shapes_of_params: list[Shape] = []

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        # The one axis of a vector of floats may be taken for features, as a softmax takes it.
        is_vector = any(
            np.ndim(a) == 1 and is_float(abstract_like(a)) for a in jax.tree.leaves(call.x)
        )
        if is_vector or not model_traits(call.layer).ignores_masked_rows:
            return proceed(call)
        self.shapes_of_params += map(np.shape, jax.tree.leaves((call.params, call.state)))
        if not call.layer._has_user_code and is_built_in(call.layer):
            context = call.context._without_hook(_DeclaredParts)
            return run_with_cached_trace(call._replace(context=context))
        return _unpacked(call, *_as_one_operation(lambda: _all_results(call, proceed))())


def run_with_cached_trace(call: LayerCall) -> OutputsAndState:
    """Runs a layer that has no user code, under `jax.jit`, which keeps its trace."""
    context = call.context._without_hook(extras.Collector)
    return _unpacked(call, *_built_in(call.layer, call.params, call.state, call.x, context))


def _unpacked(call: LayerCall, y: Inputs, state: State, added: extras.Extras) -> OutputsAndState:
    extras.add(call.context, added)
    return padded.map_padded(padded.mark_zero_padded, y), call.state if state is None else state


def _as_one_operation(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    function.__name__ = proof.DECLARED
    return jax.jit(function)


def _all_results(call: LayerCall, proceed: Proceed) -> PyTree:
    """The outputs, state and extras. The state is None if it stays, or it would look new."""
    (y, state), added = extras.collect(lambda c: proceed(call._replace(context=c)), call.context)
    return y, None if has_same_leaves(state, call.state) else state, added


@_as_one_operation
def _built_in(layer: Layer, params: Params, state: State, x: Inputs, context: Context) -> PyTree:
    return _all_results(LayerCall(layer, params, state, padded.zero_padding(x), context), forward)
