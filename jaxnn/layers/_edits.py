"""The layers that `jaxnn.parts` puts into a model. Model files name them."""

import dataclasses
import functools
from dataclasses import KW_ONLY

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
    Unchecked,
)
from jaxnn._model.call import LayerCall, Proceed
from jaxnn._model.context import Context, require_features, takes_padded
from jaxnn._model.fields import check_count_fields, set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.structure import LayerPath, all_layers, parts_of, settings_of, traits_of
from jaxnn._model.traits import Traits
from jaxnn.layers._dense import Dense, dense
from jaxnn.layers._wrappers import FROZEN_TAG, Wrapper


@dataclasses.dataclass(frozen=True)
class _Replacing:
    """A hook that runs other layers in the place of some parts of one container."""

    replacements: tuple[tuple[PartName, Layer], ...]

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        layer = dict(self.replacements).get(call.name, call.layer)
        return proceed(call._replace(layer=layer, context=call.context._without_hook(_Replacing)))


@dataclasses.dataclass(frozen=True)
class _KeepingStatistics:
    """A hook under which the layers at these paths use and keep their running statistics."""

    paths: frozenset[LayerPath]

    def __call__(self, call: LayerCall, proceed: Proceed) -> OutputsAndState:
        has_statistics = jax.tree.leaves(call.state) and not parts_of(call.layer)
        if has_statistics and call.context._path in self.paths:
            call = call._replace(context=dataclasses.replace(call.context, training=False))
        return proceed(call)


class Edited(Layer, _built_in=True):
    """`layer`, with other layers in the place of some of its parts.

    A container that computes its parts from its fields cannot be rebuilt with others. So this holds
    them, and `context.run` looks them up. In all else it is `layer`, whose fields it shows too.
    """

    layer: Layer
    replacements: tuple[tuple[PartName, Layer], ...]

    def __getattr__(self, name: str) -> Unchecked:
        if name.startswith("_") or name == "layer":
            raise AttributeError(name)
        return getattr(self.layer, name)

    def _unedited(self) -> Layer:
        return self.layer

    def parts(self) -> dict[PartName, Layer]:
        return parts_of(self.layer) | dict(self.replacements)

    def traits(self) -> Traits | None:
        return traits_of(self.layer)

    def init(self, key: Array) -> Params:
        params = self.layer.init(key)
        for i, (name, part) in enumerate(self.replacements):
            part_key = jax.random.fold_in(key, 2**30 + i)
            params = self._with_entry(
                params, name, lambda n, p=part, k=part_key: p.init(jax.random.fold_in(k, n))
            )
        return params

    def init_state(self) -> State:
        state = self.layer.init_state()
        for name, part in self.replacements:
            if name is None or name in (state if isinstance(state, dict) else range(len(state))):
                state = self._with_entry(state, name, lambda _, part=part: part.init_state())
            elif jax.tree.leaves(part.init_state()):
                raise ValueError(
                    f"{self.layer!r} keeps no state for its part {name!r}, but {part!r} needs it."
                )
        return state

    def _with_entry(self, tree: PyTree, name: PartName, make: Unchecked) -> PyTree:
        """`make(number)` gives one copy of the entry, which has any stacked axes of the old one."""
        old = jax.tree.leaves(tree if name is None else tree[name])
        copies = np.shape(old[0])[: settings_of(self.layer).stacked] if old else ()
        stacked = functools.reduce(lambda function, _: jax.vmap(function), copies, make)
        entry = stacked(jnp.arange(np.prod(copies, dtype=int)).reshape(copies))
        if name is None:
            return entry
        if isinstance(name, str) or isinstance(tree, dict):
            return tree | {name: entry}
        return type(tree)([*tree[:name], entry, *tree[name + 1 :]])

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        return self.layer.forward(params, state, x, self._consulted(context))

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        return self.layer.advance(params, state, carry, x, self._consulted(context))

    def _consulted(self, context: Context) -> Context:
        return context._with_hook(_Replacing(self.replacements))

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return self.layer._input_rule(x) if not isinstance(self.layer, Wrapper) else None

    def _preserves_length(self) -> bool:
        return self.layer._preserves_length()

    def _limits_length(self) -> bool:
        return self.layer._limits_length()

    def _max_decoding_length(self) -> int | None:
        return self.layer._max_decoding_length()


class FrozenArrays(Wrapper, _built_in=True):
    """`layer`, of which training leaves the params at the paths `arrays` alone.

    Unlike in `Frozen`, dropout stays on. A layer whose params are all among them uses and keeps its
    running statistics. `for_lora` says that `merge_lora` takes this wrapper off again.
    """

    arrays: tuple[str, ...]
    _: KW_ONLY
    for_lora: bool = False

    def __repr__(self) -> str:
        return f"FrozenArrays({self.layer!r}, {len(self.arrays)} arrays)"

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        frozen = set(self.arrays)

        def held(keys: jax.tree_util.KeyPath, leaf: Array) -> Array:
            if paths.from_key_path(keys) not in frozen:
                return leaf
            return jax.lax.stop_gradient(checkpoint_name(leaf, FROZEN_TAG))

        still = {(*context._path, *place.path) for place in all_layers(self) if place.frozen}
        if context.training and jax.tree.leaves(state):
            outer = context._find_hook(_KeepingStatistics) or _KeepingStatistics(frozenset())
            context = context._with_hook(_KeepingStatistics(outer.paths | still))
        return context.run(None, self.layer, jax.tree.map_with_path(held, params), state, x)

    def _frozen_param_paths(self) -> tuple[str, ...]:
        return self.arrays


class LoRA(Dense, _built_in=True):
    """A `Dense` that adds `alpha / rank * x @ lora_a @ lora_b` (Hu et al., 2021).

    Beside a dense layer's params it has `lora_a` of shape `(in_features, rank)`, and `lora_b` of
    shape `(rank, out_features)`, which starts at zero.
    """

    _: KW_ONLY
    rank: int
    alpha: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count_fields(self, "rank")
        set_fields(self, alpha=checks.number("alpha", self.alpha, "finite and above 0"))

    def init(self, key: Array) -> Params:
        bound = self.in_features**-0.5
        shape, a_key = (self.in_features, self.rank), jax.random.fold_in(key, 2**30)
        return super().init(key) | {
            "lora_a": jax.random.uniform(a_key, shape, minval=-bound, maxval=bound),
            "lora_b": jnp.zeros((self.rank, self.out_features)),
        }

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        require_features(x, context)
        y = dense({name: array for name, array in params.items() if name[:5] != "lora_"}, x)
        x, a, b = (jnp.asarray(array) for array in (x, params["lora_a"], params["lora_b"]))
        dtype = common_float_dtype(y, a)
        low_rank = matmul(x.astype(dtype), a.astype(dtype)) * (self.alpha / self.rank)
        return (y.astype(dtype) + matmul(low_rank, b.astype(dtype))).astype(y.dtype), state

    def without_lora(self) -> Dense:
        sizes = self.in_features, self.out_features
        return Dense(*sizes, weight_init=self.weight_init, use_bias=self.use_bias)
