"""A layer that the user wires together from named parts."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import checks, padded, traces
from jaxnn._core.arrays import is_untouched, structs
from jaxnn._core.padded import Padded, UnknownSteps
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._layers.base import Layer, Outputs, naming, require_layer, shapes
from jaxnn._layers.containers import Container
from jaxnn._layers.context import Context, as_passed
from jaxnn._layers.timelines import Choices, Timelines, at_rare_lengths


class Run:
    """The first argument of `Composite.call`. `run(name, x)` applies the part of that name.

    It threads the part's params, state, key and padding. A second call shares the weights, and
    draws a fresh key. A part that is given a `Padded` returns one while its time axis lasts.

    Attributes:
        params: The composite's params, with any arrays that its `init` added.
        training: Whether this is a training pass.
        lengths: The lengths of the composite's input if that is a `Padded`, and otherwise None.
    """

    def __init__(
        self,
        parts: dict[str, Layer],
        params: Params,
        state: State,
        x: Inputs,
        context: Context,
        timelines: Timelines,
    ) -> None:
        self.params, self.training = params, context.training
        self.lengths = x.lengths if padded.is_padded(x) else None
        self._parts, self._state, self._context = parts, dict(state), context
        self._timelines, self._calls = timelines, itertools.count()
        self._level = get_opaque_trace_state()
        timelines.note(x)

    def key(self) -> Array:
        """A fresh random key."""
        if self._context.key is None:
            raise ValueError("run.key() needs a key. Pass key= to apply, evaluate or predict.")
        if self._level != get_opaque_trace_state():
            raise _transformed("run.key() would repeat its randomness", "Draw the key before it.")
        return jax.random.fold_in(self._context.key, next(self._calls))

    def __call__(self, name: str, x: Inputs) -> Inputs:
        checks.choice("the name of a part", name, self._parts)
        part, context = self._parts[name], self._context.child(next(self._calls))
        with naming(f"part {name!r}", part), jax.named_scope(name):
            given = padded.cleaned(x)
            if not isinstance(x, Mapping | Padded):
                needed = not part._is_stepwise() or bool(jax.tree.leaves(self._state[name]))
                given = self._timelines.attach(name, x, needed=needed)
            elif isinstance(x, Mapping) and part._reads_dicts():
                given, implied = self._timelines.attach_all(name, given)
                context = dataclasses.replace(context, _implied=implied)
            y, state = part._run(self.params[name], self._state[name], given, context)
            if self._level == get_opaque_trace_state():
                self._state[name] = state
                y = self._timelines.note(y, timeless=padded.has_padding(given))
            else:
                self._refuse_effects(name, given, context, state)
        return y if padded.has_padding(x) else padded.plain(y)

    def _refuse_effects(self, name: str, x: Inputs, context: Context, state: State) -> None:
        if not is_untouched(state, self._state[name]):
            raise _transformed("its new statistics would be lost", "Freeze it, or use LayerNorm.")
        if context.key is not None:
            own = functools.partial(self._parts[name]._run, self.params[name], state)
            if traces.draws(jax.make_jaxpr(own)(x, context)):
                raise _transformed("it would repeat its randomness", "Run it outside.")


def _transformed(harm: str, mend: str) -> ValueError:
    return ValueError(f"under grad, jvp, vmap, scan or jit within call, {harm}. {mend}")


class Composite(Container):
    """A layer made of named parts. A subclass declares its fields, `parts` and `call`.

    The params and state are dicts with the keys of `parts`. To add arrays of its own, override
    `init` to return `super().init(key) | {"token": ...}`, and read them in `run.params`.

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

    def parts(self) -> dict[str, Layer]:
        """The layers that `call` may run, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define parts.")

    def call(self, run: Run, x: Inputs) -> Inputs:
        """Returns the outputs. `run(name, x)` applies a part.

        `run` also has `.params`, `.training`, `.lengths` and `.key()`. Under `grad`, `jvp`, `vmap`
        or `scan`, it works for parts that need no key and update no state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call.")

    def init(self, key: Array) -> Params:
        fold = functools.partial(jax.random.fold_in, checks.random_key(key))
        return {name: part.init(fold(i)) for i, (name, part) in enumerate(self._parts.items())}

    def init_state(self) -> State:
        return {name: part.init_state() for name, part in self._parts.items()}

    def output_steps(self, real_steps: Array) -> Array | None:
        if all(part.output_steps(real_steps) is real_steps for part in self._parts.values()):
            return real_steps
        raise UnknownSteps(
            f"the steps after {self!r} are only known once it has run. Run it from a Composite, or "
            "give it an output_steps."
        )

    @functools.cached_property
    def _parts(self) -> dict[str, Layer]:
        parts = self.parts()
        if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
            raise TypeError(f"parts must return a dict of layers by name, but gave {parts!r}.")
        for name, part in parts.items():
            require_layer(f"the part {name!r}", part)
        return dict(parts)

    def _places(self) -> list[tuple[int | str | None, Layer]]:
        return list(self._parts.items())

    def _is_stepwise(self) -> bool:
        return False

    def _shapes(self) -> tuple[PyTree, PyTree]:
        own = {name: shapes(part) for name, part in self._parts.items()}
        return {name: own[name][0] for name in own}, {name: own[name][1] for name in own}

    def _check(self, params: Params, state: State) -> None:
        checks.arrays_in("params", params, list(self._parts))
        checks.arrays_in("state", state, list(self._parts))
        for name, part in self._parts.items():
            with naming(f"part {name!r}"):
                part._check(params[name], state[name])

    def _thread(self, params: Params, state: State, x: Inputs, context: Context) -> Outputs:
        choices = Choices()
        if padded.has_padding(x):
            outline = structs((params, state, dataclasses.replace(context, _cache=None)))
            leaves, structure = jax.tree.flatten((outline, at_rare_lengths(x)))
            choices = _choices(self, structure, tuple(leaves))
        return self._call(params, state, x, context, Timelines(choices))

    def _call(
        self, params: Params, state: State, x: Inputs, context: Context, timelines: Timelines
    ) -> Outputs:
        given, context = as_passed(x, context)
        run = Run(self._parts, params, state, x, context, timelines)
        y = self.call(run, x.values if padded.is_padded(x) else given)
        if self._defined_by_user("output_steps"):
            return y, run._state
        with naming(f"the outputs of {type(self).__name__}"):
            return timelines.attach_all(None, padded.cleaned(y))[0], run._state


@functools.lru_cache(maxsize=256)
def _choices(model: Composite, structure: PyTree, leaves: tuple[Leaf, ...]) -> Choices:
    """Which arrays of a call have a time axis, as a trace at a rare length shows."""
    (params, state, context), x = jax.tree.unflatten(structure, leaves)
    timelines = Timelines(None)

    def call(x: Inputs, params: Params, state: State, context: Context) -> list[Array]:
        model._call(params, state, x, context, timelines)
        return list(timelines.doubted.values())

    try:
        return timelines.choices(jax.make_jaxpr(call)(x, params, state, context), x)
    except Exception:  # It takes only some lengths. The real call has the error, if there is one.
        return {}
