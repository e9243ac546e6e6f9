"""The layers that `jaxnn.parts` inserts into a model to replace, freeze or adapt its sublayers.

A part is a named sublayer, and a path is the sequence of keys that leads to it in the params. A
hook is a callable, stored in the `Context`, that intercepts each layer call: it may change the
call, and then runs it with `proceed`. Saved models refer to these layers by their class names.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxnn._backend.cpu.dense import matmul
from jaxnn._core import checks, paths, value_checks
from jaxnn._core.arrays import common_float_dtype
from jaxnn._core.types import (
    AnyArray,
    Array,
    Inputs,
    OutputsAndState,
    Params,
    PartName,
    PyTree,
    State,
)
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.context import Context, attaches_sequence_lengths, check_has_feature_axis
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, all_layers, inherited_traits, parts_of, traits_of
from jaxnn._model.traits import Traits
from jaxnn.layers._dense import Dense, dense
from jaxnn.layers._dropout import Dropout
from jaxnn.layers._wrappers import FROZEN_TAG, Wrapper

# Folded into the random key of added params, to stay clear of the indices that `init` folds in.
_ADDED_PARAMS_KEY_OFFSET = 2**30


class Edited(Layer):
    """A container with some of its parts replaced by other layers.

    A container that computes its parts from its fields, as `Attention` does, cannot be rebuilt with
    different parts. So this class holds the replacements, and swaps them in when the container runs
    those parts. In all other respects it acts as `layer`, and it forwards attribute access to it.
    """

    layer: Layer
    replacements: tuple[tuple[PartName, Layer], ...]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "layer":
            raise AttributeError(name)
        return getattr(self.layer, name)

    def parts(self) -> dict[PartName, Layer]:
        return parts_of(self.layer) | dict(self.replacements)

    def traits(self) -> Traits | None:
        return traits_of(self.layer)

    def init(self, key: Array) -> Params:
        params = self.layer.init(key)
        for i, (name, part) in enumerate(self.replacements):
            part_key = jax.random.fold_in(key, _ADDED_PARAMS_KEY_OFFSET + i)

            def init_copy(index: Array, part: Layer = part, part_key: Array = part_key) -> Params:
                return part.init(jax.random.fold_in(part_key, index))

            params = self._replace_entry(params, name, init_copy)
        return params

    def init_state(self) -> State:
        state = self.layer.init_state()
        for name, part in self.replacements:
            if _has_entry(state, name):

                def init_copy(_index: Array, part: Layer = part) -> State:
                    return part.init_state()

                state = self._replace_entry(state, name, init_copy)
            elif jax.tree.leaves(part.init_state()):
                raise ValueError(
                    f"{self.layer!r} keeps no state for its part {name!r}, but the replacement "
                    f"{part!r} needs state. Use a layer without running statistics."
                )
        return state

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        context = context._with_hook(_ReplacePartsHook(self.replacements))
        return self.layer.forward(params, state, x, context)

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        """Runs the next time steps of a sequence. `carry` is kept between calls, as a cache is."""
        context = context._with_hook(_ReplacePartsHook(self.replacements))
        return self.layer.advance(params, state, carry, x, context)

    def _replace_entry(
        self, tree: PyTree, name: PartName, init_copy: Callable[[Array], PyTree]
    ) -> PyTree:
        """Returns the params or state `tree` with new arrays for the part `name`.

        If the container stacks copies of the part, as `Repeat` does, `init_copy(index)` is mapped
        over the copies. The name None means that all of `tree` belongs to the part.
        """
        old_leaves = jax.tree.leaves(tree if name is None else tree[name])
        stacked_shape: tuple[int, ...] = ()
        if old_leaves:
            # `stacked` is the number of leading axes that index the copies.
            stacked_shape = np.shape(old_leaves[0])[: inherited_traits(self.layer).stacked]
        init_all = init_copy
        for _ in stacked_shape:
            init_all = jax.vmap(init_all)
        entry = init_all(jnp.arange(np.prod(stacked_shape, dtype=int)).reshape(stacked_shape))
        if name is None:
            return entry
        if isinstance(name, str) or isinstance(tree, dict):
            return tree | {name: entry}
        return type(tree)([*tree[:name], entry, *tree[name + 1 :]])

    # The library's private queries about a layer are forwarded to the original container.

    def _unedited(self) -> Layer:
        return self.layer

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        # The rule checks input values. A wrapper's comes from its only part, which was replaced.
        return None if isinstance(self.layer, Wrapper) else self.layer._input_rule(x)

    def _preserves_length(self) -> bool:
        return self.layer._preserves_length()

    def _limits_length(self) -> bool:
        return self.layer._limits_length()

    def _max_decoding_length(self) -> int | None:
        return self.layer._max_decoding_length()


def _has_entry(state: State, name: PartName) -> bool:
    """Returns whether a container's `state`, a dict or a list, has a place for the part `name`."""
    if name is None:
        return True
    return name in (state if isinstance(state, dict) else range(len(state)))


@dataclasses.dataclass(frozen=True)
class _ReplacePartsHook:
    """A hook that runs replacement layers instead of some direct parts of one container."""

    replacements: tuple[tuple[PartName, Layer], ...]

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        layer = dict(self.replacements).get(call.name, call.layer)
        context = call.context._without_hook(_ReplacePartsHook)
        return proceed(call._replace(layer=layer, context=context))


class FrozenArrays(Wrapper):
    """A wrapper that excludes individual params of `layer` from training.

    Unlike in `Frozen`, dropout stays on. A sublayer whose params are all frozen uses its running
    statistics, and does not update them.

    Args:
        layer: Any layer.
        arrays: The paths of the frozen params, such as `"0/weight"`.
        for_lora: Whether `add_lora` added this wrapper, in which case `merge_lora` removes it.
    """

    arrays: tuple[str, ...]
    _: KW_ONLY
    for_lora: bool = False

    def __repr__(self) -> str:
        return f"FrozenArrays({self.layer!r}, {len(self.arrays)} arrays)"

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # The wrapper itself mixes neither examples nor time steps.

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        frozen_arrays = set(self.arrays)

        def stop_gradient_if_frozen(key_path: jax.tree_util.KeyPath, leaf: Array) -> Array:
            if paths.from_key_path(key_path) not in frozen_arrays:
                return leaf
            # The tag lets training recognize frozen params in a jaxpr.
            return jax.lax.stop_gradient(checkpoint_name(leaf, FROZEN_TAG))

        frozen_layers = {
            (*context._path, *nested.path) for nested in all_layers(self) if nested.frozen
        }
        if context.training and jax.tree.leaves(state):
            outer_hook = context._find_hook(_FreezeStatisticsHook)
            if outer_hook is not None:
                frozen_layers |= outer_hook.paths
            context = context._with_hook(_FreezeStatisticsHook(frozenset(frozen_layers)))
        params = jax.tree.map_with_path(stop_gradient_if_frozen, params)
        # A wrapper's only part has the name None.
        return context.run(None, self.layer, params, state, x)

    def _frozen_param_paths(self) -> tuple[str, ...]:
        return self.arrays


@dataclasses.dataclass(frozen=True)
class _FreezeStatisticsHook:
    """A hook that runs the layers at `paths` in inference mode, if they have running statistics."""

    paths: frozenset[LayerPath]

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        has_own_statistics = jax.tree.leaves(call.state) and not parts_of(call.layer)
        if has_own_statistics and call.context._path in self.paths:
            call = call._replace(context=dataclasses.replace(call.context, training=False))
        return proceed(call)


class LoRA(Dense):
    """A `Dense` plus the low-rank update `alpha / rank * x @ lora_a @ lora_b` (Hu et al., 2021).

    In addition to a dense layer's params, it has `lora_a` of shape `(in_features, rank)`, and
    `lora_b` of shape `(rank, out_features)`, which is initialized to zero. In training, the inputs
    of the low-rank update are dropped out at the rate `dropout`.
    """

    _: KW_ONLY
    rank: int
    alpha: float
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer_fields(self, "rank")
        set_fields(self, alpha=checks.number("alpha", self.alpha, "finite and above 0"))
        set_fields(self, dropout=checks.number("dropout", self.dropout, "at least 0 and below 1"))

    def init(self, key: Array) -> Params:
        bound = self.in_features**-0.5
        a_key = jax.random.fold_in(key, _ADDED_PARAMS_KEY_OFFSET)
        a_shape = self.in_features, self.rank
        return super().init(key) | {
            "lora_a": jax.random.uniform(a_key, a_shape, minval=-bound, maxval=bound),
            "lora_b": jnp.zeros((self.rank, self.out_features)),
        }

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # Examples are independent, and so are time steps.

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        check_has_feature_axis(x, context)
        y = dense({name: p for name, p in params.items() if not name.startswith("lora_")}, x)
        x, _ = Dropout(self.dropout).forward({}, {}, x, context)
        x, a, b = jnp.asarray(x), jnp.asarray(params["lora_a"]), jnp.asarray(params["lora_b"])
        dtype = common_float_dtype(y, a)
        low_rank = matmul(x.astype(dtype), a.astype(dtype)) * (self.alpha / self.rank)
        return (y.astype(dtype) + matmul(low_rank, b.astype(dtype))).astype(y.dtype), state

    def without_lora(self) -> Dense:
        """Returns the `Dense` layer that this layer adapts."""
        sizes = self.in_features, self.out_features
        return Dense(*sizes, weight_init=self.weight_init, use_bias=self.use_bias)
