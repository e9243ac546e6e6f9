"""Copies of one layer with stacked params, run in sequence (`Repeat`) or averaged (`Ensemble`).

The copies run under `scan` or `vmap`, so the layer is traced only once. Losses and logs that the
layer adds (its extras) cannot leave a JAX transformation as side effects. They are collected inside
it, returned with the outputs, and added again outside.

`advance` runs a layer on the next time steps of a sequence. Its carry is what the layer keeps
between those calls, such as a key-value cache.

`context.run(None, ...)` runs the wrapped layer, which has no name, and `context.child(i)` gives
copy `i` its own random key.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import repetition
from jaxnn._backend.cpu import staging
from jaxnn._core import checks, padded, value_checks
from jaxnn._core.arrays import (
    abstract_like,
    common_float_dtype,
    has_same_leaves,
    match_dtypes,
    upcast,
)
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._model import extras
from jaxnn._model.advancing import advance_part
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.fields import check_integer_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import PROBABILITY_ACTIVATIONS, ensemble_mean_logits
from jaxnn.layers._wrappers import Wrapper, state_if_changed


class Stacked(Wrapper):
    """The base class of wrappers that stack copies of `layer` along a new leading param axis."""

    def init(self, key: Array) -> Params:
        key = checks.random_key(key)
        indices = jnp.arange(self._num_copies())
        return jax.vmap(lambda i: self.layer.init(jax.random.fold_in(key, i)))(indices)

    def init_state(self) -> State:
        return jax.vmap(self.layer.init_state, axis_size=self._num_copies())()

    def _num_copies(self) -> int:
        raise NotImplementedError

    def _split_carry(self, carry: PyTree) -> Sequence[PyTree]:
        """Returns one carry per copy. On the first call of `advance`, each is None."""
        copies = self._num_copies()
        if carry is None:
            return [None] * copies
        if not isinstance(carry, list | tuple) or len(carry) != copies:
            raise ValueError(
                f"the carry of this {type(self).__name__} must be a list of {copies} entries, but "
                f"got {jax.tree.map(np.shape, carry)}."
            )
        return carry


class Repeat(Stacked):
    """A stack of identical blocks, each with its own params, that are applied in order.

    JAX traces the block once, however many there are, so a deep model compiles quickly. The params
    and the state are those of `layer`, with a leading axis of size `times`. Losses that the blocks
    add are summed, and the values that they log are stacked.

    Args:
        layer: The block. Its outputs must have the same shape as its inputs. It can read its
            position in the stack from `context.index`.
        times: The number of blocks.

    >>> from jaxnn import Dense
    >>> model = Repeat(Dense(1, 1, use_bias=False), 3)
    >>> params = {"weight": np.array([2.0, 3.0, 4.0]).reshape(3, 1, 1)}  # (times, in, out)
    >>> model.apply(params, [[1.0]]).tolist()  # 1 * 2 * 3 * 4
    [[24.0]]
    """

    times: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer_fields(self, "times")

    def traits(self) -> Traits:
        # The wrapper itself does not mix time steps, and it adds one leading axis to the params.
        return Traits(stepwise=True, stacked=1)

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, new_state = self._scan_blocks(params, state, x, context)
        return y, state if new_state is None else new_state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def advance_block(
            variables: tuple[Params, State],
            carry: PyTree,
            x: Inputs,
            key: Array | None,
            index: np.ndarray,
        ) -> tuple[Inputs, PyTree]:
            block_context = dataclasses.replace(context, key=key, index=index[0])
            return advance_part(self.layer, *variables, carry, x, block_context)

        # A `scan` would copy each block's weights and carry at every time step. So the blocks are
        # unrolled, as calls of one function that is traced once. `jaxnn.parts.capture` must see
        # the call of every block, so while it is active each block is traced separately.
        call = advance_block if is_capturing(context) else staging.trace_once(advance_block)
        new_carries = []
        for i, block_carry in enumerate(self._split_carry(carry)):
            index = np.array([i], np.int32)  # A scalar would be compiled into each block.
            variables = take_copy((params, state), i)
            x, block_carry = call(variables, block_carry, x, context.child(i).key, index)
            new_carries.append(block_carry)
        return x, new_carries if jax.tree.leaves(new_carries) else None

    def _scan_blocks(
        self, params: Params, state: State, x: Inputs, context: Context
    ) -> OutputsAndState:
        """Runs all blocks with `scan`. The returned state is None if no block changed it."""
        # Tracing records the shapes and dtypes of a block's outputs here, before they are cast.
        abstract_outputs: list[PyTree] = []

        def run_block(x: Inputs, block: tuple[Params, State, Array]) -> tuple[Inputs, PyTree]:
            block_params, block_state, i = block
            (y, new_state), block_extras = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, block_params, block_state, x),
                dataclasses.replace(context.child(i), index=i),
            )
            in_shape, out_shape = jax.tree.map(np.shape, x), jax.tree.map(np.shape, y)
            if jax.tree.flatten(in_shape) != jax.tree.flatten(out_shape):
                raise ValueError(
                    f"a Repeat's layer must keep its input's shape {in_shape}, "
                    f"but gave {out_shape}."
                )
            abstract_outputs.append(abstract_like(y))
            return match_dtypes(y, x), (state_if_changed(new_state, block_state), block_extras)

        blocks = params, state, jnp.arange(self.times)
        y, (new_state, stacked_extras) = repetition.scan(
            run_block, x, blocks, training=context.training, kernels=context._kernels
        )
        # `scan` keeps the dtype of `x` from block to block. If a block outputs a wider dtype, start
        # again from promoted inputs, so that no precision is lost between blocks.
        promoted_x = jax.tree.map(_promote_dtype, x, abstract_outputs[0])
        if not has_same_leaves(promoted_x, x):
            return self._scan_blocks(params, state, promoted_x, context)
        extras.add(context, extras.reduce_over_copies(stacked_extras, jnp.sum))
        return match_dtypes(y, abstract_outputs[0]), new_state

    def _num_copies(self) -> int:
        return self.times

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None  # An activation cannot be removed from the last block only.


class Ensemble(Stacked):
    """An ensemble of copies of one layer, each with its own params, whose outputs are averaged.

    The inputs and outputs have the shapes that they have for `layer`. The params and the state are
    those of `layer`, with a leading axis of size `members`, which is how `sweep` returns them. If
    `layer` ends in a softmax or sigmoid, the loss is computed on the mean probability. Losses that
    the members add are averaged, and the values that they log are stacked.

    Args:
        layer: The model that each member is a copy of.
        members: The number of copies.

    >>> from jaxnn import Dense
    >>> model = Ensemble(Dense(1, 1, use_bias=False), 2)
    >>> params = {"weight": np.array([1.0, 3.0]).reshape(2, 1, 1)}  # (members, in, out)
    >>> model.apply(params, [[10.0]]).tolist()  # The mean of 10 and 30.
    [[20.0]]
    """

    members: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer_fields(self, "members")

    def traits(self) -> Traits:
        # The wrapper itself does not mix time steps, and it adds one leading axis to the params.
        return Traits(stepwise=True, stacked=1)

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        def run_member(params: Params, state: State, i: Array | int) -> PyTree:
            (y, new_state), member_extras = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x), context.child(i)
            )
            return y, state_if_changed(new_state, state), member_extras

        if is_capturing(context):  # `jaxnn.parts.capture` cannot take values out of a `vmap`.
            per_member = []
            for i in range(self.members):
                member_params, member_state = take_copy((params, state), i)
                per_member.append(run_member(member_params, member_state, i))
            results = _stack(per_member)
        else:
            results = jax.vmap(run_member)(params, state, jnp.arange(self.members))
        outputs, new_state, stacked_extras = results
        extras.add(context, extras.reduce_over_copies(stacked_extras, jnp.mean))
        return self._average_outputs(outputs), state if new_state is None else new_state

    @attaches_sequence_lengths
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        outputs, new_carries = [], []
        for i, member_carry in enumerate(self._split_carry(carry)):
            member_params, member_state = take_copy((params, state), i)
            y, member_carry = advance_part(
                self.layer, member_params, member_state, member_carry, x, context.child(i)
            )
            outputs.append(y)
            new_carries.append(member_carry)
        y = self._average_outputs(_stack(outputs))
        return y, new_carries if jax.tree.leaves(new_carries) else None

    def _average_outputs(self, outputs: Inputs) -> Inputs:
        """Averages each array or `Padded` in `outputs` over its leading axis of members."""

        def average(y: Array | Padded) -> Array | Padded:
            if isinstance(y, Padded):
                return Padded(self._average_array(y.values), y.lengths[0])
            return self._average_array(y)

        return padded.zero_padding(jax.tree.map(average, outputs, is_leaf=padded.is_padded))

    def _average_array(self, members: Array) -> Array:
        return upcast(members).mean(axis=0).astype(common_float_dtype(members))

    def _num_copies(self) -> int:
        return self.members

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        """Separates a final softmax or sigmoid, so that the loss can be computed from logits."""
        logits_layer, activation = self.layer._split_final_activation()
        if activation in PROBABILITY_ACTIVATIONS:
            return _EnsembleLogits(logits_layer, self.members, activation), activation
        return self, None


class _EnsembleLogits(Ensemble):
    """An `Ensemble` that maps its members' logits to the logits of their mean probability.

    To compute the loss, it replaces an `Ensemble` that averages softmax or sigmoid outputs.
    """

    head: str  # The final activation that was removed. Checkpoints store it under this name.

    def _average_array(self, members: Array) -> Array:
        return ensemble_mean_logits(self.head, members)


def take_copy(stacked: PyTree, index: int) -> PyTree:
    """Returns one copy's params or state, by indexing the leading axis of every array."""
    return jax.tree.map(lambda array: jax.lax.index_in_dim(array, index, keepdims=False), stacked)


def _stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _promote_dtype(array: Array, other: jax.ShapeDtypeStruct) -> Array:
    """Promotes `array` to a common dtype with `other`, or returns `array` itself if unchanged."""
    if array.dtype == other.dtype:
        return array
    dtype = common_float_dtype(array, other)
    return array if dtype == array.dtype else value_checks.as_float(array, dtype)
