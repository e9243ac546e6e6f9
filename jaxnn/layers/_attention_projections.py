"""The steps of multi-head attention before and after the formula: dense layers, norms and rotation.

The function `attention` and the layer `Attention` share these steps. They differ only in how they
run a dense layer or a norm, which they pass in as `run`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jaxnn._core import padded
from jaxnn._core.arrays import upcast
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array
from jaxnn._model.context import Context
from jaxnn.layers._attention_checks import AttentionInputs, AttentionOptions
from jaxnn.layers._attention_formula import attend, move_nans_to_keys, time_positions, visible_keys
from jaxnn.layers._rotary import rotary
from jaxnn.layers._sequences import Lengths, with_lengths


class Projections(NamedTuple):
    """The projections of one attention call.

    Queries, keys and values have shape `(batch, time, heads, head_features)`. An argument `start`
    is the position of each sequence's first time step, of shape `(batch,)`, or None for 0.

    Attributes:
        run: `run(name, x, lengths)` applies the sublayer `name` to `x`, whose padding is zero.
        inputs: The call's checked inputs.
        options: The call's settings.
    """

    run: Callable[[str, Array, Lengths], Array]
    inputs: AttentionInputs
    options: AttentionOptions

    def attend(self, context: Context) -> Array | Padded:
        """Computes multi-head attention over entire sequences."""
        q, (k, v) = self.queries(), self.keys_and_values()
        return self.outputs(attend(q, k, v, self.inputs, self.options, context))

    def queries(self, start: Array | None = None) -> Array:
        """Returns the queries, which are already scaled."""
        x, lengths = self.inputs.query, self.inputs.query_lengths
        q = self._project("query", x, lengths)
        return (self._encode("query", q, lengths, start) * self.options.scale).astype(q.dtype)

    def keys_and_values(self, start: Array | None = None) -> tuple[Array, Array]:
        x, lengths = self.inputs.memory, self.inputs.memory_lengths
        k = self._project("key", x, lengths)
        k = self._encode("key", k, lengths, start).astype(k.dtype)
        return move_nans_to_keys(k, self._project("value", x, lengths), self.inputs, self.options)

    def outputs(self, y: Array) -> Array | Padded:
        """Projects `y`, of shape `(batch, time, heads * head_features)`, to the outputs."""
        inputs, lengths = self.inputs, self.inputs.query_lengths
        y = padded.strip_lengths(with_lengths(y, lengths))  # Zeroes the padding.
        y = self.run("output", y, lengths)
        if inputs.is_cross or inputs.mask is not None:
            # A query with no visible key outputs zeros, without even the output layer's bias.
            positions = time_positions(0, y), time_positions(0, inputs.memory)  # Queries, keys.
            visible = visible_keys(*positions, inputs, self.options)
            if visible is not None:
                y = jnp.where(visible.any(axis=(1, 3))[..., None], y, 0.0)
        return y if lengths is None else padded.mark_zero_padded(Padded(y, lengths))

    def _project(self, name: str, x: Array, lengths: Lengths) -> Array:
        y, width = self.run(name, x, lengths), self.options.head_features
        return y.reshape(*y.shape[:2], y.shape[2] // width, width)

    def _encode(self, name: str, y: Array, lengths: Lengths, start: Array | None) -> Array:
        """Normalizes and rotates queries or keys. The result is in float32 or wider."""
        if f"{name}_norm" in self.options.norms:
            y = self.run(f"{name}_norm", y, lengths)
        if self.options.rotary is None:
            return upcast(y)
        positions = None
        if start is not None:
            positions = start[:, None] + jnp.arange(y.shape[1], dtype=jnp.int32)[None]
        return rotary(upcast(y), positions, base=self.options.rotary)
