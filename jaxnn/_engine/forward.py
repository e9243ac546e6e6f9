"""Runs a model on one tile of rows, as a plan says. Training and scoring both come through here."""

import dataclasses
from typing import NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnn._core import padded
from jaxnn._core.types import Array, Inputs, OutputsAndState, State
from jaxnn._data.rows import Rows
from jaxnn._engine import buckets, dense_stack, masking
from jaxnn._engine.model_trace import Variables, run_with_cached_trace
from jaxnn._engine.plan import Plan
from jaxnn._model import extras
from jaxnn._model.call import Hook, LayerCall, Proceed, run_model
from jaxnn._model.context import Context
from jaxnn._model.layer import Layer
from jaxnn._model.structure import model_traits, parts_of


class Pass(NamedTuple):
    """What a model gave for some rows."""

    outputs: Inputs
    weights: Array | None  # For the loss.
    state: State
    extras: extras.Extras | None


class Forward:
    """The forward pass for the tiles of `rows`."""

    def __init__(self, model: Layer, plan: Plan, rows: Rows, *, training: bool) -> None:
        self.model, self.plan, self.training = model, plan, training
        self.stand_in = masking.stand_in_row(rows)

    def __call__(
        self,
        variables: Variables,
        tile: Rows,
        *,
        time: int | None = None,
        hooks: tuple[Hook, ...] = (),
        batch_norm_warmup: Array | None = None,
    ) -> Pass:
        """With `time`, the model gets only so many time steps of a `Padded`."""
        model, plan, (params, state, key) = self.model, self.plan, variables
        batch = masking.masked(tile, self.stand_in, plan.masking, training=self.training)
        # The caller's hooks must see every layer, so with them no earlier trace is used.
        hooks = hooks or (_cache_built_in_parts,) * model._has_user_code
        context = Context(
            key=key,
            training=self.training,
            # Where rows interact by design, a row that is not scored still takes part.
            mask=None if model_traits(model).mixes_rows else batch.mask,
            _unmasked_rows=batch.checked_rows,
            _kernels=plan.kernels,
            _hooks=(_GatherParams(tile.size), *hooks) if plan.gathers else hooks,
            _batch_norm_warmup=batch_norm_warmup,
        )
        x, context = buckets.shortened(batch.x, context, time)

        def run(context: Context) -> OutputsAndState:
            if plan.dense_layout == "plain":
                return run_model(model, params, state, x, context)
            return dense_stack.run(model, params, x, context, plan.dense_layout), state

        result, added = extras.collect(run, context) if plan.collects else (run(context), None)
        return Pass(result[0], batch.weights, result[1], added)


def _cache_built_in_parts(call: LayerCall, proceed: Proceed) -> OutputsAndState:
    """A hook with which tracing the user's model again costs only the user's own code."""
    if call.layer._has_user_code or call.method or not jax.tree.leaves(call.params):
        return proceed(call)
    hooks = tuple(hook for hook in call.context._hooks if hook is not _cache_built_in_parts)
    context = dataclasses.replace(call.context, _hooks=hooks)
    return run_with_cached_trace(call._replace(context=context))


@dataclasses.dataclass(frozen=True)
class _GatherParams:
    """A hook with which each layer gathers its sharded params just before it runs.

    Left alone, the compiler would often move the activations, which are far larger. The hook runs
    within that of `LowPrecision`, so the params travel in 16 bits.
    """

    rows: int  # Of the batch.

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        if parts_of(call.layer) or not jax.tree.leaves(call.params):
            return proceed(call)
        params = jax.tree.map(lambda array: _constrained(array, is_sharded=False), call.params)
        y, state = proceed(call._replace(params=params, x=self._sharded_by_row(call.x)))
        return self._sharded_by_row(y), state

    def _sharded_by_row(self, tree: Inputs) -> Inputs:
        def shard(entry: Inputs) -> Inputs:
            if getattr(entry, "shape", ())[:1] != (self.rows,):
                return entry
            if not padded.is_padded(entry):
                return _constrained(entry, is_sharded=True)
            return padded.mark_zero_padded(padded.Padded(shard(entry.values), entry.lengths))

        return jax.tree.map(shard, tree, is_leaf=padded.is_padded)


def _constrained(array: Array, *, is_sharded: bool) -> Array:
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return array
    axes = [mesh.axis_names[0] if is_sharded else None][: array.ndim]
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*axes)))
