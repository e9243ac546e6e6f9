"""Layers around one layer, whose params and state they keep as they are."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxnn._backend import repetition
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import common_float_dtype, has_same_leaves, is_float
from jaxnn._core.plain_mode import in_plain_mode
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
from jaxnn._model import extras
from jaxnn._model.advancing import advance_part
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer, require_layer
from jaxnn._model.precision import PrecisionHook
from jaxnn._model.traits import Traits
from jaxnn.layers._containers import merged

FROZEN_TAG = "jaxnn_frozen"


class Wrapper(Layer, _built_in=True):
    """A container with one part, whose params and state are its own."""

    layer: Layer

    def __post_init__(self) -> None:
        require_layer("layer", self.layer)

    def init(self, key: Array) -> Params:
        return self.layer.init(key)

    def init_state(self) -> State:
        return self.layer.init_state()

    def parts(self) -> dict[PartName, Layer]:
        return {None: self.layer}

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        body, ending = self.layer._split_final_activation()
        return dataclasses.replace(self, layer=body) if ending else self, ending

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        return self.layer._input_rule(x)


def state_if_changed(new_state: State, state: State) -> State:
    """None for a state that stays. Out of `scan`, `vmap` or `checkpoint` it would look new."""
    return None if has_same_leaves(new_state, state) else new_state


class Residual(Wrapper, _built_in=True):
    """`x + layer(x)`. Its params and state are those of `layer`.

    Raises:
        ValueError: `layer` changes the shape of its input.

    >>> from jaxnn import Activation
    >>> Residual(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()
    [[-1.0, 4.0]]
    """

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, state = context.run(None, self.layer, params, state, x)
        before, after = (jax.tree.map(np.shape, padded.strip_lengths(side)) for side in (x, y))
        if before != after:
            raise ValueError(
                f"a Residual's layer must keep its input's shape {before}, but gave {after}."
            )
        return merged(_sum, [x, y]), state

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None


def _sum(pair: list[Array]) -> Array:
    return jnp.add(*(array.astype(common_float_dtype(*pair)) for array in pair))


class Remat(Wrapper, _built_in=True):
    """Computes `layer` again in the backward pass, so that training keeps less of it.

    Its params and state are those of `layer`, and so are its values and gradients.

    Args:
        layer: Any layer.
        keep: `"inputs"` keeps only the layer's input. `"products"` also keeps the results of its
            matmuls, convolutions and fused attention, so that only cheap work is done again.

    >>> from jaxnn import Activation
    >>> Remat(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()
    [[0.0, 2.0]]
    """

    keep: str = "inputs"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("keep", self.keep, ["inputs", "products"])

    def _recomputed(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        policy = repetition.is_matmul if self.keep == "products" else None
        return jax.checkpoint(function, policy=policy)

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        def run(params: Params, x: Inputs) -> PyTree:
            (y, new_state), added = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x), context
            )
            return y, state_if_changed(new_state, state), added

        keeps_all = is_capturing(context) or in_plain_mode()
        y, new_state, added = (run if keeps_all else self._recomputed(run))(params, x)
        extras.add(context, added)
        return y, state if new_state is None else new_state

    @takes_padded
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def run(params: Params, carry: PyTree, x: Inputs) -> tuple[Inputs, PyTree]:
            return advance_part(self.layer, params, state, carry, x, context)

        keeps_all = is_capturing(context) or not context.training
        y, carry = (run if keeps_all else self._recomputed(run))(params, carry, x)
        return y, carry


class LowPrecision(Wrapper, _built_in=True):
    """Computes `layer` in a 16-bit float type, which is quicker on a GPU or TPU.

    The params, running statistics, normalizations, softmax and outputs stay in float32. So does
    code of your own, while the built-in parts that it runs compute in 16 bits.

    Args:
        layer: Any layer. Its params and state are kept as they are.
        dtype: `"bfloat16"` or `"float16"`. Small gradients would vanish in float16, so there the
            backward pass is in float32, and only inference gains speed.

    >>> from jaxnn import Dense
    >>> LowPrecision(Dense(1, 1, use_bias=False)).apply({"weight": np.ones((1, 1))}, [[257.0]])
    Array([[256.]], dtype=float32)
    """

    _: KW_ONLY
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        checks.choice("dtype", name, ["bfloat16", "float16"])
        set_fields(self, dtype=name)

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        def run_in(dtype: str | None) -> PyTree:
            (y, new_state), added = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x),
                _in_precision(context, dtype),
            )
            return (padded.upcast_inputs(y), added), new_state

        (y, added), new_state = run_in(self.dtype)
        may_be_differentiated = context.training or not (is_capturing(context) or in_plain_mode())
        if self.dtype == "float16" and may_be_differentiated:
            y, added = jax.tree.map(_with_derivative_of, (y, added), run_in(None)[0])
        extras.add(context, added)
        return y, new_state

    @takes_padded
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def run_in(dtype: str | None) -> tuple[Inputs, PyTree]:
            inner = _in_precision(context, dtype)
            y, new_carry = advance_part(self.layer, params, state, carry, x, inner)
            return padded.upcast_inputs(y), new_carry

        result = run_in(self.dtype)
        if self.dtype == "float16" and context.training:
            result = jax.tree.map(_with_derivative_of, result, run_in(None))
        return result[0], result[1]


def _in_precision(context: Context, dtype: str | None) -> Context:
    return (
        context._with_hook(PrecisionHook(dtype)) if dtype else context._without_hook(PrecisionHook)
    )


@jax.custom_jvp
def _value_of_first(value: Array, other: Array) -> Array:
    """`value`, whose derivative is that of `other`."""
    return value


_value_of_first.defjvp(lambda pair, changes: (_value_of_first(*pair), changes[1]))


def _with_derivative_of(narrow: AnyArray, wide: AnyArray) -> AnyArray:
    if not is_float(narrow):
        return narrow
    return _value_of_first(jax.lax.stop_gradient(narrow), wide.astype(narrow.dtype))


class Frozen(Wrapper, _built_in=True):
    """Runs `layer` as at inference, and keeps its params and statistics out of training.

    No optimizer changes them or holds state for them, and they count in no clipping or decay.
    Gradients still reach the layer's input. To train it later, use `layer` with the same params.

    Raises:
        ValueError: In training, if code of your own runs it, so that its params cannot be found.

    >>> from jaxnn import Dense, init_train_state
    >>> model, key = Frozen(Dense(2, 3)), jax.random.key(0)
    >>> init_train_state(model, model.init(key), optax.sgd(0.1), key=key).frozen
    (0, 1)
    """

    def traits(self) -> Traits:
        return Traits(stepwise=True, frozen=True)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        # The tag lets training find a frozen layer that the user's code has hidden.
        params = jax.lax.stop_gradient(checkpoint_name(params, FROZEN_TAG))
        inference = dataclasses.replace(context, training=False)
        y, _ = inference.run(None, self.layer, params, state, x)
        return y, state
