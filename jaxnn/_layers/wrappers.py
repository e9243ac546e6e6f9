"""Layers around one layer, whose params and state they keep as they are."""

import dataclasses
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import common_float, is_float, is_untouched, widen
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._layers.base import Layer, Outputs, require_layer, shapes
from jaxnn._layers.containers import Container, merged
from jaxnn._layers.context import Context
from jaxnn._layers.fields import store

FROZEN_TAG = "jaxnn_frozen"


class Wrapper(Container):
    layer: Layer

    def __post_init__(self) -> None:
        require_layer("layer", self.layer)

    def init(self, key: Array) -> Params:
        return self.layer.init(key)

    def init_state(self) -> State:
        return self.layer.init_state()

    def output_steps(self, real_steps: Array) -> Array | None:
        return self.layer.output_steps(real_steps)

    def _places(self) -> list[tuple[int | str | None, Layer]]:
        return [(None, self.layer)]

    def _split_head(self) -> tuple[Layer, str | None]:
        body, head = self.layer._split_head()
        return dataclasses.replace(self, layer=body) if head else self, head

    def _input_rule(self, x: Leaf) -> values.Rule | None:
        return self.layer._input_rule(x)

    def _shapes(self) -> tuple[PyTree, PyTree]:
        return shapes(self.layer)

    def _check(self, params: Params, state: State) -> None:
        self.layer._check(params, state)

    def _changes(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        """Runs the layer. The state is None if it stays, which a transformation would hide."""
        y, new = self.layer._run(params, state, x, context)
        return y, None if is_untouched(new, state) else new


class Residual(Wrapper):
    """`x + layer(x)`. Its params and state are those of `layer`.

    Raises:
        ValueError: `layer` changes the shape of its input.

    >>> from jaxnn import Activation
    >>> Residual(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()
    [[-1.0, 4.0]]
    """

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        y, state = self.layer._run(params, state, x, context)
        before, after = (jax.tree.map(np.shape, padded.plain(own)) for own in (x, y))
        if before != after:
            raise ValueError(
                f"a Residual's layer must keep its input's shape {before}, but gave {after}."
            )
        return merged(
            lambda pair: jnp.add(*(a.astype(common_float(*pair)) for a in pair)), [x, y]
        ), state

    def _split_head(self) -> tuple[Layer, str | None]:
        return self, None


class Remat(Wrapper):
    """Computes `layer` again in the backward pass, so that training keeps only its input.

    Its params and state are those of `layer`, and so are its values and gradients.

    >>> from jaxnn import Activation
    >>> Remat(Activation("relu")).apply({}, [[-1.0, 2.0]]).tolist()
    [[0.0, 2.0]]
    """

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        changes = self._changes if context._cache else jax.checkpoint(self._changes)
        y, new = changes(params, state, x, context)
        return y, state if new is None else new


class LowPrecision(Wrapper):
    """Computes `layer` in a 16-bit float type, which is quicker on a GPU or TPU.

    The params, running statistics, normalizations, softmax and outputs stay in float32.

    Args:
        layer: Any layer. Its params and state are kept as they are.
        dtype: `"bfloat16"` or `"float16"`. The loss is not scaled, so in float16 very small
            gradients vanish.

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

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        y, state = self.layer._run(params, state, x, dataclasses.replace(context, _low=self.dtype))
        return jax.tree.map(lambda a: widen(a) if is_float(a) else a, y), state


class Frozen(Wrapper):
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

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        # The tag lets training find a frozen layer that the user's code has hidden.
        params = jax.lax.stop_gradient(checkpoint_name(params, FROZEN_TAG))
        y, _ = self.layer._run(params, state, x, dataclasses.replace(context, training=False))
        return y, state

    def _role(self) -> tuple[int, bool]:
        return 0, True
