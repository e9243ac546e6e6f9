"""A layer that the user wires together from named parts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import checks, jaxprs, padded
from jaxnn._core.arrays import abstract_like, has_same_leaves
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array, Inputs, OutputsAndState, Params, State, Unchecked
from jaxnn._model.call import run_part
from jaxnn._model.context import Context, takes_padded
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import checked_state
from jaxnn._model.stepwise_proof import WholeInputHook
from jaxnn._model.structure import parts_of


class PartRunner:
    """The first argument of `Composite.call`. `run(name, x)` applies the part of that name.

    It threads the part's params, state, key and padding. A second call shares the weights, and
    draws a fresh key. A part that is given a `Padded` returns one while its time axis lasts.

    Attributes:
        params: The composite's params, with any arrays that its `init` added.
        training: Whether this is a training pass.
        lengths: The lengths of the composite's input if that is a `Padded`, and otherwise None.
        real_steps: For such an input, which steps exist: booleans of shape `(batch, time)`.
        mask: Which rows, or steps, count in statistics across rows. None is all.
        index: The number of the block in the innermost `Repeat`, or 0. It may be traced.
    """

    def __init__(
        self, parts: dict[str, Layer], params: Params, state: State, x: Inputs, context: Context
    ) -> None:
        self.params, self.training = params, context.training
        self.mask, self.real_steps = context.mask, context.real_steps
        self.index, self.add_loss, self.log = context.index, context.add_loss, context.log
        self.lengths = x.lengths if padded.is_padded(x) else None
        self._parts, self._state, self._context = parts, dict(state), context
        self._calls, self._level = itertools.count(), get_opaque_trace_state()

    def key(self) -> Array:
        """A fresh random key."""
        if self._context.key is None:
            raise ValueError("run.key() needs a key. Pass key= to apply, evaluate or predict.")
        if self._is_transformed():
            raise _transformed("run.key() would repeat its randomness", "Draw the key before it.")
        return jax.random.fold_in(self._context.key, next(self._calls))

    @property
    def position(self) -> Array:
        """Each row's count of the steps before this call's. Outside `advance` it is zeros."""
        return self._context.position

    @property
    def state(self) -> State:
        """The composite's statistics, with any that its `init_state` added. Assign to its keys."""
        return self._state

    @state.setter
    def state(self, new: State) -> None:
        self._state.update(new)

    def __call__(self, name: str, x: Inputs, params: Params = None) -> Inputs:
        """Applies a part, with other `params` for this call if they are given."""
        return self._run(name, x, once=False, params=params)

    def once(self, name: str, x: Inputs) -> Inputs:
        """Applies a part to inputs that are whole, as an encoder's are.

        `advance` then keeps its outputs in the carry. Elsewhere this is `run(name, x)`.
        """
        return self._run(name, x, once=True)

    def _run(self, name: str, x: Inputs, *, once: bool, params: Params = None) -> Inputs:
        checks.choice("the name of a part", name, self._parts)
        for what, tree in (("params", self.params), ("state", self._state)):
            if name not in tree:
                checks.dict_keys(what, tree, list(self._parts))
        if params is not None:
            with error_prefix(f"part {name!r}"):
                checked_state(self._parts[name], params, self._state[name])
        params = self.params[name] if params is None else params
        number, context = next(self._calls), self._context
        context = context._with_hook(WholeInputHook()) if once else context
        run = functools.partial(run_part, name, self._parts[name], params, self._state[name], x)
        if not self._is_transformed():
            y, self._state[name] = run(context.child(number))
            return y
        with error_prefix(f"part {name!r}"):
            if context.key is not None and _draws(run, context):
                raise _transformed("it would repeat its randomness", "Run it outside.")
        # With no key, since a custom derivative such as odeint's cannot close over one.
        y, state = run(dataclasses.replace(context, key=None))
        if not has_same_leaves(state, self._state[name]):
            with error_prefix(f"part {name!r}"):
                raise _transformed(
                    "its new statistics would be lost", "Freeze it, or use LayerNorm."
                )
        return y

    def _is_transformed(self) -> bool:
        return bool(self._level != get_opaque_trace_state())


def _draws(run: Callable[[Context], OutputsAndState], context: Context) -> bool:
    def with_key(key: Array) -> OutputsAndState:
        return run(dataclasses.replace(context, key=key, _hooks=()))

    return jaxprs.uses_randomness(jax.make_jaxpr(with_key)(abstract_like(context.key)))


def _transformed(harm: str, mend: str) -> ValueError:
    return ValueError(f"under grad, jvp, vmap, scan or jit within call, {harm}. {mend}")


class Composite(Layer, _built_in=True):
    """A layer made of named parts. A subclass declares its fields, `parts` and `call`.

    The params and state are dicts with the keys of `parts`. To add arrays of its own, override
    `init` to return `super().init(key) | {"token": ...}`, and read them in `run.params`.
    Statistics of its own go likewise through `init_state` and `run.state`.

    >>> from jaxnn import Dense, tanh
    >>> class Gated(Composite):
    ...     width: int
    ...
    ...     def parts(self):
    ...         return {name: Dense(self.width, self.width) for name in ("gate", "value")}
    ...
    ...     def call(self, run, x):
    ...         return x + tanh(run("gate", x)) * run("value", x)
    >>> Gated(3).apply(Gated(3).init(jax.random.key(0)), np.ones((5, 3))).shape
    (5, 3)
    """

    _is_container = True

    def parts(self) -> dict[Unchecked, Layer]:
        """The layers that `call` may run, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define parts.")

    def call(self, run: PartRunner, x: Inputs) -> Inputs:
        """Returns the outputs. `run(name, x)` applies a part.

        `x` is a `Padded` wherever the data is one. Return one too, if the outputs have steps.

        `run` also has `.params`, `.training`, `.lengths`, `.real_steps`, `.mask`, `.key()`,
        `.index`, `.state`, `.add_loss(name, value)` and `.log(name, value)`, and for `advance`
        `.position` and `.once(name, x)`. Under `grad`, `jvp`, `vmap` or `scan`, it works for parts
        that need no key, update no state and add nothing.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call.")

    def init(self, key: Array) -> Params:
        fold = functools.partial(jax.random.fold_in, checks.random_key(key))
        return {name: part.init(fold(i)) for i, (name, part) in enumerate(self._parts.items())}

    def init_state(self) -> State:
        return {name: part.init_state() for name, part in self._parts.items()}

    @takes_padded
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        run = PartRunner(self._parts, params, state, x, context)
        y = self.call(run, x)
        if run.state.keys() != state.keys():
            raise ValueError(
                f"run.state has the keys {list(state)}, but call left {list(run.state)}. Give each "
                'a start in init_state, with super().init_state() | {"name": ...}.'
            )
        return y, run.state

    @property
    def _parts(self) -> dict[Unchecked, Layer]:
        parts = parts_of(self)
        if not all(isinstance(name, str) for name in parts):
            raise TypeError(f"parts must return a dict of layers by name, but gave {parts!r}.")
        return parts
