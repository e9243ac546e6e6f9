"""The forward pass on one tile (a slice of a batch's rows), shared by training and evaluation.

`Forward` follows a `Plan`, the execution choices made for this model and device. Rows of sample
weight 0 may hold NaN, so it overwrites them with a valid row. It also truncates padded sequences,
and installs hooks: functions `hook(call, proceed)` that wrap the call of every layer, where
`proceed(call)` runs the layer.
"""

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


class ForwardResult(NamedTuple):
    """The result of a forward pass on one tile."""

    outputs: Inputs  # `Inputs` is the type of any array, `Padded` or dict of them.
    weights: Array | None  # Sample weights for the loss, which are 0 in padding rows.
    state: State
    extras: extras.Extras | None  # Losses and logs that layers added, if the plan collects them.


class Forward:
    """A callable that runs the model on any tile of the batch `rows`."""

    def __init__(self, model: Layer, plan: Plan, rows: Rows, *, training: bool) -> None:
        self.model, self.plan, self.training = model, plan, training
        self.placeholder = masking.get_placeholder_row(rows)  # It replaces the rows of weight 0.

    def __call__(
        self,
        variables: Variables,
        tile: Rows,
        *,
        time: int | None = None,
        hooks: tuple[Hook, ...] = (),
        batch_norm_warmup: Array | None = None,
    ) -> ForwardResult:
        """Runs the model. If `time` is given, each `Padded` input is truncated to that length.

        `batch_norm_warmup` is passed on to batch norm, for the update of its running statistics.
        """
        model, plan = self.model, self.plan
        params, state, key = variables
        batch = masking.mask_batch(tile, self.placeholder, plan.masking, training=self.training)
        # The caller's hooks must see every layer run, so cached traces cannot be used with them.
        if not hooks and model._has_user_code:
            hooks = (_cache_built_in_layers,)
        # If rows interact by design, as in a graph, a row of weight 0 still takes part.
        mask = None if model_traits(model).mixes_rows else batch.mask
        context = dataclasses.replace(
            Context(key=key, training=self.training, mask=mask),
            _unmasked_rows=batch.unmasked_rows,  # Set if the other rows may hold invalid token ids.
            _kernels=plan.kernels,
            _hooks=(_GatherParams(tile.size), *hooks) if plan.gathers else hooks,
            _batch_norm_warmup=batch_norm_warmup,
        )
        x, context = buckets.truncate_inputs(batch.x, context, time)  # Truncates the mask too.

        def run(context: Context) -> OutputsAndState:
            if plan.dense_layout == "plain":  # The other layouts are fast paths for MLPs on CPU.
                return run_model(model, params, state, x, context)
            return dense_stack.run(model, params, x, context, plan.dense_layout), state

        if plan.collects_side_outputs:
            (outputs, new_state), side_outputs = extras.collect(run, context)
        else:
            (outputs, new_state), side_outputs = run(context), None
        return ForwardResult(outputs, batch.weights, new_state, side_outputs)


def _cache_built_in_layers(call: LayerCall, proceed: Proceed) -> OutputsAndState:
    """Hook that reuses the traces of built-in layers, so only the user's code is traced again."""
    # `call.method`, if set, is a function that runs in place of the layer's `forward`.
    if call.layer._has_user_code or call.method or not jax.tree.leaves(call.params):
        return proceed(call)
    hooks = tuple(hook for hook in call.context._hooks if hook is not _cache_built_in_layers)
    context = dataclasses.replace(call.context, _hooks=hooks)
    return run_with_cached_trace(call._replace(context=context))


@dataclasses.dataclass(frozen=True)
class _GatherParams:
    """Hook that all-gathers each layer's sharded params just before the layer runs.

    Without it, the compiler often moves the activations between devices instead, and those are far
    larger. A `LowPrecision` wrapper casts the params first, so they are gathered in 16 bits.
    """

    batch_size: int

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        # A container leaves the gathering to its sublayers (its "parts").
        if parts_of(call.layer) or not jax.tree.leaves(call.params):
            return proceed(call)
        params = jax.tree.map(lambda array: _constrain(array, shard_rows=False), call.params)
        y, state = proceed(call._replace(params=params, x=self._shard_rows(call.x)))
        return self._shard_rows(y), state

    def _shard_rows(self, tree: Inputs) -> Inputs:
        """Shards each array in `tree` along its first axis, if that is the batch axis."""

        def shard(value: Inputs) -> Inputs:
            if getattr(value, "shape", ())[:1] != (self.batch_size,):
                return value
            if not padded.is_padded(value):
                return _constrain(value, shard_rows=True)
            # The new `Padded` would otherwise lose the flag that says its padding is already 0.
            return padded.mark_zero_padded(padded.Padded(shard(value.values), value.lengths))

        return jax.tree.map(shard, tree, is_leaf=padded.is_padded)


def _constrain(array: Array, *, shard_rows: bool) -> Array:
    """Constrains `array` to be sharded along its first axis if `shard_rows`, else replicated."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return array
    axes = [mesh.axis_names[0] if shard_rows else None][: array.ndim]
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*axes)))
