"""Copies of one layer, whose params and state have a leading axis."""

import dataclasses
import functools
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
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._model import extras
from jaxnn._model.advancing import advance_part
from jaxnn._model.capturing import is_capturing
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.fields import set_fields
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits
from jaxnn.layers._activation import PROBABILITY_ACTIVATIONS, logits_of_mean
from jaxnn.layers._wrappers import Wrapper, state_if_changed


class Stacked(Wrapper, _built_in=True):
    def _count(self) -> int:
        raise NotImplementedError

    def init(self, key: Array) -> Params:
        fold = functools.partial(jax.random.fold_in, checks.random_key(key))
        return jax.vmap(lambda i: self.layer.init(fold(i)))(jnp.arange(self._count()))

    def init_state(self) -> State:
        return jax.vmap(self.layer.init_state, axis_size=self._count())()

    def _copy(self, tree: tuple[Params, State], i: int) -> tuple[Params, State]:
        return jax.tree.map(lambda array: jax.lax.index_in_dim(array, i, keepdims=False), tree)

    def _carries(self, carry: PyTree) -> Sequence[PyTree]:
        if carry is None:
            return [None] * self._count()
        if not isinstance(carry, list | tuple) or len(carry) != self._count():
            raise ValueError(
                f"the carry of this {type(self).__name__} must be a list of {self._count()}, but "
                f"got {jax.tree.map(np.shape, carry)}."
            )
        return carry


class Repeat(Stacked, _built_in=True):
    """Applies `layer` `times` times in turn, each with params of its own. It is traced once.

    The params and state are those of `layer`, with a leading axis of `times`. The layer must keep
    its input's shape. It finds its number in `context.index`. The losses that the blocks add are
    summed, and their logs are stacked.

    >>> from jaxnn import Dense
    >>> Repeat(Dense(2, 2), 24).init(jax.random.key(0))["weight"].shape
    (24, 2, 2)
    """

    times: int

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, times=checks.count("times", self.times))

    def _count(self) -> int:
        return self.times

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        return self, None

    def traits(self) -> Traits:
        return Traits(stepwise=True, stacked=1)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        y, new_state = self._scan(params, state, x, context)
        return y, state if new_state is None else new_state

    @takes_padded
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        def block(
            arrays: tuple[Params, State], carry: PyTree, x: Inputs, key: Array | None, i: AnyArray
        ) -> PyTree:
            inner = dataclasses.replace(context, key=key, index=i[0])
            return advance_part(self.layer, *arrays, carry, x, inner)

        # A loop would copy each block's weights and carry for every step. So the blocks are written
        # out, as calls of one function that is traced once.
        call = block if is_capturing(context) else staging.trace_once(block)
        carries = []
        for i, old in enumerate(self._carries(carry)):
            index = np.array([i], np.int32)  # A scalar would be compiled into each block.
            x, new = call(self._copy((params, state), i), old, x, context.child(i).key, index)
            carries.append(new)
        return x, carries if jax.tree.leaves(carries) else None

    def _scan(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        outlines: list[Inputs] = []  # Of a block's outputs, before they take the carry's type.

        def block(x: Inputs, copy: tuple[Params, State, Array]) -> OutputsAndState:
            block_params, block_state, i = copy
            (y, new_state), added = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, block_params, block_state, x),
                dataclasses.replace(context.child(i), index=i),
            )
            before, after = (jax.tree.map(np.shape, side) for side in (x, y))
            if jax.tree.flatten(before) != jax.tree.flatten(after):
                raise ValueError(
                    f"a Repeat's layer must keep its input's shape {before}, but gave {after}."
                )
            outlines.append(abstract_like(y))
            return match_dtypes(y, x), (state_if_changed(new_state, block_state), added)

        copies = params, state, jnp.arange(self.times)
        y, (new_state, added) = repetition.scan(
            block, x, copies, training=context.training, kernels=context._kernels
        )
        wider = jax.tree.map(_holding_both, x, outlines[0])
        if not has_same_leaves(wider, x):  # The loop's carry must hold what the layer gives.
            return self._scan(params, state, wider, context)
        extras.add(context, extras.reduce_over_copies(added, jnp.sum))
        return match_dtypes(y, outlines[0]), new_state


def _stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _holding_both(array: Array, other: AnyArray) -> Array:
    dtype = array.dtype if array.dtype == other.dtype else common_float_dtype(array, other)
    return array if dtype == array.dtype else value_checks.as_float(array, dtype)


class Ensemble(Stacked, _built_in=True):
    """The mean of the outputs of `members` copies of `layer`.

    The params and state are those of `layer`, with a leading axis of `members`, as a sweep's are.
    If `layer` ends in a softmax or sigmoid, the loss is that of the mean probability. The
    losses that the members add are averaged, and their logs are stacked.

    >>> from jaxnn import Dense
    >>> params = {"weight": np.array([[[1.0]], [[3.0]]])}
    >>> Ensemble(Dense(1, 1, use_bias=False), 2).apply(params, [[1.0]]).tolist()
    [[2.0]]
    """

    members: int

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, members=checks.count("members", self.members))

    def _count(self) -> int:
        return self.members

    def traits(self) -> Traits:
        return Traits(stepwise=True, stacked=1)

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        def member(params: Params, state: State, i: Array | int) -> PyTree:
            (y, new_state), added = extras.collect_if_wanted(
                lambda inner: inner.run(None, self.layer, params, state, x), context.child(i)
            )
            return y, state_if_changed(new_state, state), added

        if not is_capturing(context):
            y, new_state, added = jax.vmap(member)(params, state, jnp.arange(self.members))
        else:
            each = [member(*self._copy((params, state), i), i) for i in range(self.members)]
            y, new_state, added = _stack(each)
        extras.add(context, extras.reduce_over_copies(added, jnp.mean))
        return self._mean(y), state if new_state is None else new_state

    @takes_padded
    def advance(
        self, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
    ) -> tuple[Inputs, PyTree]:
        outputs, carries = [], []
        for i, old in enumerate(self._carries(carry)):
            copy = self._copy((params, state), i)
            y, new = advance_part(self.layer, *copy, old, x, context.child(i))
            outputs.append(y)
            carries.append(new)
        y = self._mean(_stack(outputs))
        return y, carries if jax.tree.leaves(carries) else None

    def _mean(self, members: Inputs) -> Inputs:
        def mean(y: Inputs) -> Inputs:
            if padded.is_padded(y):
                return Padded(self._merge(y.values), y.lengths[0])
            return self._merge(y)

        return padded.zero_padding(jax.tree.map(mean, members, is_leaf=padded.is_padded))

    def _merge(self, members: Array) -> Array:
        return upcast(members).mean(axis=0).astype(common_float_dtype(members))

    def _split_final_activation(self) -> tuple[Layer, str | None]:
        body, ending = self.layer._split_final_activation()
        if ending in PROBABILITY_ACTIVATIONS:
            return _EnsembleLogits(body, self.members, ending), ending
        return self, None


class _EnsembleLogits(Ensemble, _built_in=True):
    """The logits of a mean of probabilities, which the loss reads in its place."""

    head: str  # The ending. Checkpoints know the field by this name.

    def _merge(self, members: Array) -> Array:
        return logits_of_mean(self.head, members)
