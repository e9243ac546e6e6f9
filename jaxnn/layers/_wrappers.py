"""Wrappers that change how a layer runs: `Residual`, `Remat`, `LowPrecision` and `Frozen`.

A wrapper has the same params and state as the layer inside it, so it can be added to a trained
model or removed from one. Extras are the losses and logs that a layer adds beside its outputs. A
wrapper that applies a JAX transformation collects them inside it, and adds them again outside.

`forward` runs a whole input. `advance` runs the next time steps of a sequence, with a `carry` such
as a KV cache. `@attaches_sequence_lengths` ensures that both get padded sequences with lengths.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Literal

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
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer, SublayerField
from jaxnn._model.precision import PrecisionHook
from jaxnn._model.sublayers import as_sublayer
from jaxnn._model.traits import Traits
from jaxnn.layers._containers import merge_outputs

# Marks frozen params in a jaxpr, so that training can detect a frozen layer that user code runs
# without declaring it as a sublayer.
FROZEN_TAG = "jaxnn_frozen"


class Wrapper(Layer):
    """The base class of layers that hold one other layer, and share its params and state."""

    layer: SublayerField

    def __post_init__(self) -> None:
        set_fields(self, layer=as_sublayer("layer", self.layer))

    def init(self, key: Array) -> Params:
        return self.layer.init(key)

    def init_state(self) -> State:
        return self.layer.init_state()

    def parts(self) -> dict[PartName, Layer]:
        return {None: self.layer}  # The name None means that the params are not nested under a key.

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        """Separates a final softmax or sigmoid, so that the loss can be computed from logits."""
        logits_layer, activation = self.layer._split_final_activation()
        if not activation:
            return self, None
        return dataclasses.replace(self, layer=logits_layer), activation

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that input values must pass, such as the range of embedding ids."""
        return self.layer._input_rule(x)


class Residual(Wrapper):
    """A residual connection, which computes `x + layer(x)`.

    Args:
        layer: A layer that keeps the shape of its input. The wrapper has the same params and state.

    Raises:
        ValueError: `layer` changes the shape of its input.

    >>> from jaxnn import Activation
    >>> Residual(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()  # x + relu(x)
    [[-1.0, 4.0]]
    """

    def traits(self) -> Traits:
        return Traits(stepwise=True)  # The wrapper's own code mixes no examples or time steps.

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, state = context.run(None, self.layer, params, state, x)  # None is the name in `parts`.
        in_shape = jax.tree.map(np.shape, padded.strip_lengths(x))
        out_shape = jax.tree.map(np.shape, padded.strip_lengths(y))
        if in_shape != out_shape:
            raise ValueError(
                f"a Residual's layer must keep its input's shape {in_shape}, but gave {out_shape}."
            )
        return merge_outputs(_add_pair, [x, y]), state

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None  # The last operation is the addition, whatever `layer` ends with.


class Remat(Wrapper):
    """Gradient checkpointing, which saves memory by recomputing a layer in the backward pass.

    The params, state, outputs and gradients are the same as those of `layer`.

    Args:
        layer: Any layer.
        keep: What to store for the backward pass. `"inputs"` stores only the layer's input.
            `"products"` also stores the results of matmuls, convolutions and fused attention, so
            that only cheap operations are recomputed.

    >>> from jaxnn import Activation
    >>> Remat(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()
    [[0.0, 2.0]]
    """

    keep: Literal["inputs", "products"] = "inputs"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.choice("keep", self.keep, ["inputs", "products"])

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        def run(params: Params, x: Inputs) -> PyTree:
            (y, new_state), layer_extras = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x), context
            )
            return y, state_if_changed(new_state, state), layer_extras

        # `jaxnn.parts.capture` cannot take values out of a checkpoint, and `jaxnn.plain` turns all
        # optimizations off.
        skip_checkpoint = is_capturing(context) or in_plain_mode()
        y, new_state, layer_extras = (run if skip_checkpoint else self._checkpoint(run))(params, x)
        extras.add(context, layer_extras)
        return y, state if new_state is None else new_state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def run(params: Params, carry: PyTree, x: Inputs) -> tuple[Inputs, PyTree]:
            return advance_part(self.layer, params, state, carry, x, context)

        skip_checkpoint = is_capturing(context) or not context.training
        y, carry = (run if skip_checkpoint else self._checkpoint(run))(params, carry, x)
        return y, carry

    def _checkpoint(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        policy = repetition.is_matmul if self.keep == "products" else None
        return jax.checkpoint(function, policy=policy)


class LowPrecision(Wrapper):
    """Mixed precision, which runs a layer in a 16-bit float type for speed on a GPU or TPU.

    The params, running statistics, normalizations, softmax and outputs stay in float32. The code of
    a custom layer also stays in float32, but the built-in layers that it runs compute in 16 bits.
    The inputs and outputs have the shapes that they have for `layer`.

    Args:
        layer: Any layer. The wrapper has the same params and state.
        dtype: `"bfloat16"` or `"float16"`, or the dtype of that name. Small gradients would
            underflow in float16, so its backward pass runs in float32, and only inference is
            faster.

    >>> from jaxnn import Dense
    >>> layer = LowPrecision(Dense(1, 1, use_bias=False))
    >>> layer.apply({"weight": np.ones((1, 1))}, [[257.0]])  # bfloat16 rounds 257 to 256.
    Array([[256.]], dtype=float32)
    """

    _: KW_ONLY
    dtype: Literal["bfloat16", "float16"] | np.dtype | type = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name
        checks.choice("dtype", name, ["bfloat16", "float16"])
        set_fields(self, dtype=name)

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        def run_in(dtype: str | None) -> PyTree:
            (y, new_state), layer_extras = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x),
                _set_precision(context, dtype),
            )
            return (padded.upcast_to_float32(y), layer_extras), new_state

        results, new_state = run_in(str(self.dtype))
        # Inference may be differentiated too, so only capturing or plain mode skips the extra pass.
        may_be_differentiated = context.training or not (is_capturing(context) or in_plain_mode())
        if self.dtype == "float16" and may_be_differentiated:
            # Take the values from the float16 pass, and the derivatives from a float32 pass.
            float32_results, _ = run_in(None)
            results = jax.tree.map(_use_derivative_of, results, float32_results)
        y, layer_extras = results
        extras.add(context, layer_extras)
        return y, new_state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def run_in(dtype: str | None) -> tuple[Inputs, PyTree]:
            inner = _set_precision(context, dtype)
            y, new_carry = advance_part(self.layer, params, state, carry, x, inner)
            return padded.upcast_to_float32(y), new_carry

        y, new_carry = run_in(str(self.dtype))
        if self.dtype == "float16" and context.training:
            y, new_carry = jax.tree.map(_use_derivative_of, (y, new_carry), run_in(None))
        return y, new_carry


class Frozen(Wrapper):
    """A wrapper that excludes a layer from training, and always runs it in inference mode.

    The layer's params and running statistics never change. The optimizer keeps no state for them,
    and they take no part in gradient clipping or weight decay. Gradients still flow to the layer's
    input. To train the layer later, use it without the wrapper, with the same params.

    Args:
        layer: Any layer. The wrapper has the same params and state, and takes the same inputs.

    Raises:
        ValueError: In training, if custom code runs the `Frozen` without listing it in `parts`, so
            that training cannot tell which params are frozen.

    >>> from jaxnn import Dense
    >>> layer, params = Frozen(Dense(1, 1, use_bias=False)), {"weight": np.array([[2.0]])}
    >>> layer.apply(params, [[3.0]]).tolist()
    [[6.0]]
    >>> grads = jax.grad(lambda params: layer.apply(params, [[3.0]]).sum())(params)
    >>> grads["weight"].tolist()
    [[0.0]]
    """

    def traits(self) -> Traits:
        return Traits(stepwise=True, frozen=True)

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        params = jax.lax.stop_gradient(checkpoint_name(params, FROZEN_TAG))
        inference = dataclasses.replace(context, training=False)
        y, _ = inference.run(None, self.layer, params, state, x)
        return y, state


def state_if_changed(new_state: State, state: State) -> State | None:
    """Returns `new_state`, or None if it holds the very same arrays as `state`.

    Callers detect an updated state by the identity of its arrays. An unchanged state that passed
    through `scan`, `vmap` or `checkpoint` would come out as new arrays, and look updated.
    """
    return None if has_same_leaves(new_state, state) else new_state


def _add_pair(pair: list[Array]) -> Array:
    x, y = pair
    dtype = common_float_dtype(x, y)
    return jnp.add(x.astype(dtype), y.astype(dtype))


def _set_precision(context: Context, dtype: str | None) -> Context:
    """Returns a context in which layers compute in `dtype`, or in full precision for None."""
    if dtype is None:
        return context._without_hook(PrecisionHook)
    return context._with_hook(PrecisionHook(dtype))


def _use_derivative_of(value: Array, other: Array) -> Array:
    """Returns `value`, with the derivative of `other`. A non-float array is left unchanged."""
    if not is_float(value):
        return value
    return _swap_tangent(jax.lax.stop_gradient(value), other.astype(value.dtype))


@jax.custom_jvp
def _swap_tangent(value: Array, other: Array) -> Array:
    return value


_swap_tangent.defjvp(lambda primals, tangents: (_swap_tangent(*primals), tangents[1]))
