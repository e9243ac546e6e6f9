"""Traces a model to a jaxpr, which is analyzed to decide how to run the model, but never executed.

The trace uses the real input shapes, and `plain()`, which turns off the layers' optimized paths. It
gives the output shapes and the cost per row (one example of the batch). A layer may declare in its
`Traits` that it is independent across rows. For other code, `proof` tries to show that from the
jaxpr.
"""

import functools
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
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.structure import is_built_in, model_traits


class Variables(NamedTuple):
    """Everything that a model needs besides its inputs."""

    params: Params
    state: State
    key: Array | None = None


class ModelTrace:
    """A model's jaxpr for given input shapes, with the facts that follow from it.

    The constructor runs the user's code, and raises if the params, state or inputs do not fit.

    Attributes:
        is_masked: Whether the trace has a mask of rows, as it does when there are sample weights.
        variables: The params, state and key, as abstract values.
        x: The inputs, as abstract values.
        num_rows: The number of rows in `x`.
        jaxpr: Takes the leaves of `x` and then those of `variables`. Returns the leaves of the
            outputs and then the side outputs.
        outputs: The outputs, as abstract values.
        extras: The side outputs (losses and logs that layers add), as abstract values.
        declared_param_shapes: The shapes of the params and state of the layers that declare
            themselves independent across rows.
    """

    def __init__(
        self, model: Layer, training: bool, is_masked: bool, *, variables: Variables, x: Inputs
    ) -> None:
        self.model, self.training, self.is_masked = model, training, is_masked
        self.variables, self.x = abstract_like((variables, x))
        self._has_user_code = model._has_user_code  # If true, `memoize` caches for one call only.
        self.num_rows: int = jax.tree.leaves(self.x)[0].shape[0]
        wrap_declared = _WrapDeclaredLayers()

        def run(x: Inputs, variables: Variables) -> PyTree:
            state = check_params_and_state(model, variables.params, variables.state)
            has_mask = self.is_masked and not model_traits(model).mixes_rows
            mask = jnp.ones(self.num_rows, bool) if has_mask else None
            context = Context(key=variables.key, training=training, mask=mask)
            if not is_built_in(model):
                context = context._with_hook(wrap_declared)
            run_with_context = functools.partial(run_model, model, variables.params, state, x)
            (y, _), side_outputs = extras.collect(run_with_context, context)
            self.extras: extras.Extras = abstract_like(side_outputs)
            self.side_output_names = [*side_outputs.losses, *side_outputs.logs]
            return y, self._broadcast_to_rows(side_outputs)

        with plain():
            self.traced = tracing.trace(run, *_abstract_unless_jit_disabled((x, variables)))
        self.jaxpr, self.outputs = self.traced.jaxpr, self.traced.outputs[0]
        self.declared_param_shapes = wrap_declared.param_shapes
        self._check_outputs_have_rows()

    def _broadcast_to_rows(self, side_outputs: extras.Extras) -> list[Array]:
        """Gives each side output a batch axis, which the proof of row independence requires."""
        losses = [a if a.ndim else jnp.full(self.num_rows, a) for a in side_outputs.losses.values()]
        logs = [jnp.broadcast_to(a, (self.num_rows, *a.shape)) for a in side_outputs.logs.values()]
        return losses + logs

    @functools.cached_property
    def batch_level_extras(self) -> list[str]:
        """Names of the scalar losses and the logs that may depend on more than one row."""
        losses, logs = self.extras.losses, self.extras.logs
        if not (losses or logs):
            return []
        names = self.side_output_names
        result_reads_x = jaxprs.depends_on(self.jaxpr, range(len(jax.tree.leaves(self.x))))
        reads_x = dict(zip(names, result_reads_x[-len(names) :], strict=True))
        not_per_row = [name for name, loss in losses.items() if not loss.ndim] + list(logs)
        return [
            name for name in not_per_row if reads_x[name] or model_traits(self.model).reads_mask
        ]

    def _check_outputs_have_rows(self) -> None:
        """Raises unless every output has a batch axis."""
        sizes = {output.shape[:1] for output in padded.leaves(self.outputs)}
        has_scalar = () in sizes
        if sizes == {(self.num_rows,)} or (model_traits(self.model).mixes_rows and not has_scalar):
            return
        fix = (
            "Repeat a scalar for each row, with jnp.full(len(x), number)."
            if has_scalar
            else "If x is a single row, give it a batch axis with x[None]. If its rows interact by "
            "design, as the nodes of a graph do, give a layer Traits(rowwise=False)."
        )
        raise ValueError(
            f"the model must return an array or a pytree of arrays, with a row for each of the "
            f"{self.num_rows} rows of x, but gave {jax.tree.map(np.shape, self.outputs)}. {fix}"
        )

    def retrace(self, x: Inputs) -> "ModelTrace":
        """Returns the trace of the same model for inputs of other shapes."""
        rows = Rows(x, weights=True if self.is_masked else None)  # Any weights turn on the mask.
        return trace_model(self.model, self.variables, rows, training=self.training)

    def outputs_for(self, x: Inputs) -> Inputs:
        """Returns the abstract outputs for `x`, which may have any number of rows.

        If an output is a `Padded` (sequences and their lengths) whose lengths are copied from an
        input, it gets the concrete lengths from `x`.
        """
        inputs = jax.tree.leaves(x)
        num_rows = inputs[0].shape[0]
        outputs = self.outputs
        if num_rows != self.num_rows:
            outputs = abstract_with_rows(outputs, num_rows)
        if not padded.has_padding(outputs):
            return outputs

        def attach_lengths(output: Inputs, sources: Inputs) -> Inputs:
            if not padded.is_padded(output) or sources.lengths < 0:
                return output
            return padded.Padded(output.values, inputs[sources.lengths])

        return jax.tree.map(attach_lengths, outputs, self.output_sources, is_leaf=padded.is_padded)

    @functools.cached_property
    def output_sources(self) -> PyTree:
        """For each output leaf, the index of the leaf of `x` that it copies, or -1 if none."""
        num_inputs, copy_primitives = len(jax.tree.leaves(self.x)), ("convert_element_type", "copy")
        # Label each input with its index, and let only copies and casts pass a label on.
        marks = [str(i) if i < num_inputs else None for i in range(len(self.jaxpr.in_avals))]
        sources = jaxprs.propagate(
            self.jaxpr, marks, lambda name, marks, _: marks[0] if name in copy_primitives else None
        )
        indices = [-1 if source is None else int(source) for source in sources]
        leaves, structure = jax.tree.flatten(self.outputs)
        return jax.tree.unflatten(structure, indices[: len(leaves)])


def _abstract_unless_jit_disabled(tree: PyTree) -> PyTree:
    """Returns abstract values, except under `jax.disable_jit`, where code may need real ones."""
    return tree if tracing.is_jit_disabled() else abstract_like(tree)


_trace_by_shape = memoize_by_shape(ModelTrace)


def trace_model(
    model: Layer, variables: Variables, rows: Rows, *, training: bool = False
) -> ModelTrace:
    """Returns the model's trace for these shapes, from a cache if possible.

    A model that contains user code is traced again in each call of `fit`, `evaluate` and the like.
    """
    is_masked = rows.weights is not None
    return _trace_by_shape(model, training, is_masked, variables=variables, x=rows.x)


@memoize
def is_row_independent(trace: ModelTrace, tile_size: int, derivatives: bool) -> bool:
    """Returns whether the model is declared or proven to be independent across rows.

    If so, running it on `tile_size` rows at a time gives the same outputs as on the full batch.
    With `derivatives`, the proof covers custom derivative rules too. In training, rows may still
    interact through statistics that respect the mask, as in batch norm.
    """
    traits = model_traits(trace.model)
    if traits.declared or traits.mixes_rows:
        return not traits.mixes_rows
    statuses = _infer_rowwise(trace, tile_size, derivatives)
    return statuses is not None and all(status is proof.INDEPENDENT for status in statuses)


@memoize
def find_log_that_is_no_mean(trace: ModelTrace, tile_size: int) -> str | None:
    """Returns the name of a log whose average over tiles may differ from its full-batch value."""
    names = list(trace.extras.logs)
    if not set(names) & set(trace.batch_level_extras):
        return None
    statuses = _infer_rowwise(trace, tile_size, derivatives=False) or [proof.MIXED] * len(names)
    by_name = dict(zip(trace.side_output_names[::-1], statuses[::-1], strict=False))
    return next((n for n in names if by_name[n] not in (proof.MEAN, proof.INDEPENDENT)), None)


def _infer_rowwise(
    trace: ModelTrace, tile_size: int, derivatives: bool
) -> list[proof.Status] | None:
    """Returns what the proof knows about each of the model's outputs and side outputs."""

    def make_jaxpr(num_rows: int) -> jaxprs.AnyJaxpr:
        resized = trace
        if num_rows != trace.num_rows:
            resized = trace.retrace(abstract_with_rows(trace.x, num_rows))
        if resized.declared_param_shapes != trace.declared_param_shapes:
            # `infer_rowwise` catches this error, and returns None.
            raise ValueError("a layer's traits do not apply if its params depend on the batch.")
        return resized.jaxpr

    params, state, key = trace.variables
    known = proof.input_statuses((trace.x, params, state), key)
    return proof.infer_rowwise(
        make_jaxpr, trace.num_rows, tile_size, derivatives=derivatives, known=known
    )


@memoize
def is_proven_stepwise(trace: ModelTrace) -> bool:
    """Returns whether the input is one array, and its time steps (axis 1) provably never mix."""
    if not isinstance(trace.x, jax.ShapeDtypeStruct) or trace.x.ndim < 2:
        return False

    def run(x: Inputs, variables: Variables) -> Inputs:
        state = check_params_and_state(trace.model, variables.params, variables.state)
        context = Context(key=variables.key, training=trace.training)
        return run_model(trace.model, variables.params, state, x, context)[0]

    x = padded.abstract_with_length(trace.x, proof.symbolic_length())
    params, state, key = trace.variables
    known = proof.input_statuses((x, params, state), key)
    proven = proof.prove_stepwise(run, (x, trace.variables), known=known)
    return bool(proven and all(proof.time_axes(y) == [1] for y in jax.tree.leaves(proven.results)))


class _WrapDeclaredLayers:
    """Hook (a wrapper around every layer call) that runs each layer with traits in a named `jit`.

    The proof trusts the declared traits of such a call, and does not look inside it. JAX also
    caches the trace of a built-in layer, so tracing a model again costs only the user's own code.
    """

    def __init__(self) -> None:
        self.param_shapes: list[Shape] = []

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        # A layer such as softmax treats the only axis of a float vector as features, not as rows.
        has_float_vector = any(
            np.ndim(a) == 1 and is_float(abstract_like(a)) for a in jax.tree.leaves(call.x)
        )
        if has_float_vector or not model_traits(call.layer).ignores_masked_rows:
            return proceed(call)
        self.param_shapes += map(np.shape, jax.tree.leaves((call.params, call.state)))
        if not call.layer._has_user_code and is_built_in(call.layer):
            context = call.context._without_hook(_WrapDeclaredLayers)
            return run_with_cached_trace(call._replace(context=context))
        run = proof.jit_as_declared(lambda: _run_and_pack(call, proceed))
        return _unpack_results(call, *run())


def run_with_cached_trace(call: LayerCall) -> OutputsAndState:
    """Runs a layer that contains no user code under `jax.jit`, which caches its trace."""
    context = call.context._without_hook(extras.Collector)
    results = _run_built_in(call.layer, call.params, call.state, call.x, context)
    return _unpack_results(call, *results)


def _run_and_pack(call: LayerCall, proceed: Proceed) -> tuple[Inputs, State, extras.Extras]:
    """Runs a layer, and returns `(outputs, state, side outputs)` to be passed out of a `jit`.

    Unchanged state is returned as None, because it would come out of `jit` as new arrays and so
    look as if it had been updated.
    """
    (y, state), side_outputs = extras.collect(
        lambda context: proceed(call._replace(context=context)), call.context
    )
    return y, None if has_same_leaves(state, call.state) else state, side_outputs


def _unpack_results(
    call: LayerCall, y: Inputs, state: State, side_outputs: extras.Extras
) -> OutputsAndState:
    """Undoes `_run_and_pack`: forwards the side outputs, and returns `(outputs, state)`."""
    extras.add(call.context, side_outputs)
    return padded.map_padded(padded.mark_zero_padded, y), call.state if state is None else state


@proof.jit_as_declared
def _run_built_in(
    layer: Layer, params: Params, state: State, x: Inputs, context: Context
) -> PyTree:
    return _run_and_pack(LayerCall(layer, params, state, padded.zero_padding(x), context), forward)
