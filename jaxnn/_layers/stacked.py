"""Copies of one layer, whose params and state have a leading axis."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import tuning
from jaxnn._core import checks, padded, values
from jaxnn._core.arrays import common_float, is_untouched, structs, widen
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._layers.activations import MIXED_HEADS, logits_of_mean
from jaxnn._layers.base import Layer, Outputs, shapes
from jaxnn._layers.containers import Sequential
from jaxnn._layers.context import Context
from jaxnn._layers.fields import store
from jaxnn._layers.wrappers import Wrapper


class Stacked(Wrapper):
    def _count(self) -> int:
        raise NotImplementedError

    def init(self, key: Array) -> Params:
        fold = functools.partial(jax.random.fold_in, checks.random_key(key))
        return jax.vmap(lambda i: self.layer.init(fold(i)))(jnp.arange(self._count()))

    def init_state(self) -> State:
        return jax.vmap(self.layer.init_state, axis_size=self._count())()

    def _role(self) -> tuple[int, bool]:
        return 1, False

    def _shapes(self) -> tuple[PyTree, PyTree]:
        return jax.tree.map(lambda a: a.update(shape=(self._count(), *a.shape)), shapes(self.layer))

    def _check(self, params: Params, state: State) -> None:
        for shape in map(np.shape, jax.tree.leaves((params, state))):
            if shape[:1] != (self._count(),):
                raise ValueError(
                    f"the params and state of this {type(self).__name__} need a leading axis of "
                    f"{self._count()}, but one array has shape {shape}."
                )
        one = jax.tree.map(lambda a: a.update(shape=a.shape[1:]), structs((params, state)))
        self.layer._check(*one)


class Repeat(Stacked):
    """Applies `layer` `times` times in turn, each with params of its own. It is compiled once.

    The params and state are those of `layer`, with a leading axis of `times`. The layer must keep
    its input's shape.

    >>> from jaxnn import Dense
    >>> Repeat(Dense(2, 2), 24).init(jax.random.key(0))["weight"].shape
    (24, 2, 2)
    """

    times: int

    def __post_init__(self) -> None:
        super().__post_init__()
        store(self, times=checks.count("times", self.times))

    def _count(self) -> int:
        return self.times

    def output_steps(self, real_steps: Array) -> Array | None:
        return Sequential([self.layer] * self.times).output_steps(real_steps)

    def _split_head(self) -> tuple[Layer, str | None]:
        return self, None

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        if context._cache:  # A loop would copy each block's weights and cache for every token.
            for own, kept in context._cache.unstacked((params, state), self.times):
                x = self.layer._run(own, kept, x, context)[0]
            return x, state
        given: list[Inputs] = []

        def block(x: Inputs, own: tuple[Params, State, Array]) -> Outputs:
            y, new = self._changes(*own[:2], x, context.child(own[2]))
            before, after = (jax.tree.map(np.shape, side) for side in (x, y))
            if jax.tree.flatten(before) != jax.tree.flatten(after):
                raise ValueError(
                    f"a Repeat's layer must keep its input's shape {before}, but gave {after}."
                )
            given.append(structs(y))
            return jax.tree.map(lambda a, b: a.astype(b.dtype), y, x), new

        each = params, state, jnp.arange(self.times)
        y, new = jax.lax.scan(block, x, each, unroll=self.times <= tuning.FEW_BLOCKS)
        wide = jax.tree.map(_holding_both, x, given[0])
        if not is_untouched(wide, x):  # The loop's carry must hold what the layer gives.
            return self._thread(params, state, wide, context)
        y = jax.tree.map(lambda a, b: a.astype(b.dtype), y, given[0])
        return y, state if new is None else new


def _holding_both(array: Array, other: Leaf) -> Array:
    dtype = array.dtype if array.dtype == other.dtype else common_float(array, other)
    return array if dtype == array.dtype else values.as_float(array, dtype)


class Ensemble(Stacked):
    """The mean of the outputs of `members` copies of `layer`.

    The params and state are those of `layer`, with a leading axis of `members`, as a sweep's are.
    If `layer` ends in a softmax or sigmoid, the loss is that of the mean probability.

    >>> from jaxnn import Dense
    >>> params = {"weight": np.array([[[1.0]], [[3.0]]])}
    >>> Ensemble(Dense(1, 1, use_bias=False), 2).apply(params, [[1.0]]).tolist()
    [[2.0]]
    """

    members: int

    def __post_init__(self) -> None:
        super().__post_init__()
        store(self, members=checks.count("members", self.members))

    def _count(self) -> int:
        return self.members

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        def member(params: Params, state: State, i: Array) -> Outputs:
            return self._changes(params, state, x, context.child(i))

        def mean(y: Inputs) -> Inputs:
            if padded.is_padded(y):
                return Padded(self._merge(y.values), y.lengths[0])
            return self._merge(y)

        if context._cache:
            members = context._cache.unstacked((params, state), self.members)
            outputs = (self.layer._run(own, kept, x, context)[0] for own, kept in members)
            y, new = jax.tree.map(lambda *own: jnp.stack(own), *outputs), None
        else:
            y, new = jax.vmap(member)(params, state, jnp.arange(self.members))
        y = padded.cleaned(jax.tree.map(mean, y, is_leaf=padded.is_padded))
        return y, state if new is None else new

    def _merge(self, members: Array) -> Array:
        return widen(members).mean(axis=0).astype(common_float(members))

    def _split_head(self) -> tuple[Layer, str | None]:
        body, head = self.layer._split_head()
        if head in MIXED_HEADS:
            return _EnsembleLogits(body, self.members, head), head
        return self, None


class _EnsembleLogits(Ensemble):
    head: str

    def _merge(self, members: Array) -> Array:
        return logits_of_mean(self.head, members)
