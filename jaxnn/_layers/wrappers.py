"""Layers around one layer, whose params and state they keep as they are."""

import dataclasses
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxnn._backend import tuning
from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import common_float, is_float, is_untouched
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._layers import precision
from jaxnn._layers.advancing import advance_part
from jaxnn._layers.containers import merged
from jaxnn._layers.context import Context
from jaxnn._layers.fields import store
from jaxnn._layers.protocol import Layer, Name, Outputs, Traits, forecast, require_layer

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

    @forecast
    def output_steps(self, real_steps: Array) -> Array | None:
        return self.layer.output_steps(real_steps)

    def parts(self) -> dict[Name, Layer]:
        return {None: self.layer}

    def _split_head(self) -> tuple[Layer, str | None]:
        body, head = self.layer._split_head()
        return dataclasses.replace(self, layer=body) if head else self, head

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        return self.layer._input_rule(x)


def if_changed(new_state: State, state: State) -> State:
    """None for a state that stays. Out of `scan`, `vmap` or `checkpoint` it would look new."""
    return None if is_untouched(new_state, state) else new_state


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

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        x = context.padded(x)
        y, state = context.run(None, self.layer, params, state, x)
        before, after = (jax.tree.map(np.shape, padded.plain(side)) for side in (x, y))
        if before != after:
            raise ValueError(
                f"a Residual's layer must keep its input's shape {before}, but gave {after}."
            )
        return context.unpadded(merged(_sum, [x, y])), state

    def _split_head(self) -> tuple[Layer, str | None]:
        return self, None


def _sum(pair: list[Array]) -> Array:
    return jnp.add(*(array.astype(common_float(*pair)) for array in pair))


class Remat(Wrapper, _built_in=True):
    """Computes `layer` again in the backward pass, so that training keeps only its input.

    Its params and state are those of `layer`, and so are its values and gradients.

    >>> from jaxnn import Activation
    >>> Remat(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()
    [[0.0, 2.0]]
    """

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        def run(params: Params, x: Inputs) -> Outputs:
            y, new_state = context.run(None, self.layer, params, state, x)
            return y, if_changed(new_state, state)

        is_plain = context._watched is not None or tuning.is_plain()
        y, new_state = (run if is_plain else jax.checkpoint(run))(params, context.padded(x))
        return context.unpadded(y), state if new_state is None else new_state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def run(params: Params, carry: PyTree, x: Inputs) -> tuple[Inputs, PyTree]:
            return advance_part(None, self.layer, params, state, carry, x, context)

        is_plain = context._watched is not None or not context.training
        y, carry = (run if is_plain else jax.checkpoint(run))(params, carry, context.padded(x))
        return context.unpadded(y), carry


class LowPrecision(Wrapper, _built_in=True):
    """Computes `layer` in a 16-bit float type, which is quicker on a GPU or TPU.

    The params, running statistics, normalizations, softmax and outputs stay in float32.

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
        store(self, dtype=name)

    def traits(self) -> Traits:
        return Traits(stepwise=True)

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        def run_in(dtype: str | None) -> Outputs:
            inner = dataclasses.replace(context, _low=dtype)
            y, new_state = inner.run(None, self.layer, params, state, context.padded(x))
            return precision.widened(y), new_state

        y, new_state = run_in(self.dtype)
        if self.dtype == "float16" and context._watched is None and not tuning.is_plain():
            y = jax.tree.map(_with_derivative_of, y, run_in(None)[0])
        return context.unpadded(y), new_state

    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def run_in(dtype: str | None) -> tuple[Inputs, PyTree]:
            inner = dataclasses.replace(context, _low=dtype)
            y, new_carry = advance_part(
                None, self.layer, params, state, carry, context.padded(x), inner
            )
            return precision.widened(y), new_carry

        result = run_in(self.dtype)
        if self.dtype == "float16" and context.training:
            result = jax.tree.map(_with_derivative_of, result, run_in(None))
        return context.unpadded(result[0]), result[1]


def _with_derivative_of(narrow: Leaf, wide: Leaf) -> Leaf:
    if not is_float(narrow):
        return narrow
    return precision.with_derivative_of(jax.lax.stop_gradient(narrow), wide.astype(narrow.dtype))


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

    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        # The tag lets training find a frozen layer that the user's code has hidden.
        params = jax.lax.stop_gradient(checkpoint_name(params, FROZEN_TAG))
        inference = dataclasses.replace(context, training=False)
        y, _ = inference.run(None, self.layer, params, state, context.padded(x))
        return context.unpadded(y), state
