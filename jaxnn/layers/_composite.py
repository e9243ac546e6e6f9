"""`Composite`: the base class for a model that you write as a function of named sublayers.

A subclass lists its sublayers (its parts) in `parts`, and connects them in `call`. A `PartRunner`
gives each part its own params, state and random key, so that `call` handles only the data.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import checks, jaxprs, padded
from jaxnn._core.arrays import abstract_like, has_same_leaves
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array, ArrayLike, Inputs, OutputsAndState, Params, State
from jaxnn._model.call import run_part
from jaxnn._model.context import Context, attaches_sequence_lengths
from jaxnn._model.layer import Layer
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.stepwise_proof import WholeInputHook
from jaxnn._model.structure import parts_of


class Composite(Layer):
    """The base class for a model of your own that is made of named sublayers, called its parts.

    A subclass declares its options as dataclass fields, lists its sublayers in `parts`, and
    connects them in `call`. It inherits `init`, `init_state` and `apply`.

    The params and the state are dicts with the same keys as `parts`. To add parameters that belong
    to no part, override `init` to return `super().init(key) | {"token": ...}`, and read them from
    `run.params`. To add running statistics, override `init_state` likewise, and use `run.state`.

    >>> from jaxnn import Dense, tanh
    >>> class Gated(Composite):
    ...     width: int
    ...
    ...     def parts(self):
    ...         return {name: Dense(self.width, self.width) for name in ("gate", "value")}
    ...
    ...     def call(self, run, x):
    ...         return x + tanh(run("gate", x)) * run("value", x)
    >>> model = Gated(3)
    >>> params = model.init(jax.random.key(0))
    >>> list(params)
    ['gate', 'value']
    >>> model.apply(params, np.ones((5, 3))).shape
    (5, 3)
    """

    _is_container = True  # `forward` gets a `Padded` input with its lengths, not as an array.

    def parts(self) -> Mapping[str, Layer]:
        """Returns the sublayers that `call` may run, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define parts().")

    def call(self, run: PartRunner, x: Inputs, /) -> Inputs:
        """Computes the outputs of the layer.

        Args:
            run: A `PartRunner`. `run(name, x)` applies the part of that name. It also offers
                `.params`, `.state`, `.training`, `.lengths`, `.real_steps`, `.mask`, `.index`,
                `.key()`, `.add_loss(name, value)` and `.log(name, value)`. `.position` and
                `.once(name, x)` are for `jaxnn.advance`, which decodes a few time steps per call.
            x: The inputs. Sequences of different lengths arrive as a `Padded`: a padded array
                together with the true lengths.

        Returns:
            The outputs. If `x` is a `Padded` and the outputs still have its time axis, return a
            `Padded` too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    def init(self, key: Array) -> Params:
        key = checks.random_key(key)
        parts = _get_named_parts(self).items()
        return {name: part.init(jax.random.fold_in(key, i)) for i, (name, part) in enumerate(parts)}

    def init_state(self) -> State:
        return {name: part.init_state() for name, part in _get_named_parts(self).items()}

    @attaches_sequence_lengths
    def forward(self, params: Params, state: State, x: Inputs, context: Context) -> OutputsAndState:
        run = PartRunner(_get_named_parts(self), params, state, x, context)
        y = self.call(run, x)
        if run.state.keys() != state.keys():
            raise ValueError(
                f"run.state had the keys {list(state)} before call, but {list(run.state)} after "
                'it. Declare each key in init_state, with super().init_state() | {"name": ...}.'
            )
        return y, run.state


class PartRunner:
    """The `run` argument of `Composite.call`. `run(name, x)` applies the part of that name.

    The runner passes each part its params, state, random key and padding, and collects its new
    state. Running a part twice shares the weights, but uses a fresh key each time.

    Inside a `grad`, `jvp`, `vmap` or `scan` in `call`, a part can run only if it uses no random
    key, updates no state, and adds no loss or log.

    Attributes:
        params: The composite's params, including any arrays that its `init` added.
        training: Whether this is a training pass.
        lengths: The sequence lengths, of shape `(batch,)`, if the composite's input is a `Padded`.
            Otherwise None.
        real_steps: For a `Padded` input, booleans of shape `(batch, time)` that are False at the
            padding. Otherwise None.
        mask: Which rows of the batch, or which time steps, count in batch statistics. None means
            that all count.
        index: The index of the current block in the innermost `Repeat`, or 0 outside any `Repeat`.
            It may be a tracer.

    >>> from jaxnn import Dense
    >>> class Twice(Composite):
    ...     def parts(self):
    ...         return {"shared": Dense(1, 1, use_bias=False)}
    ...
    ...     def call(self, run, x):  # `run` is the PartRunner.
    ...         return run("shared", run("shared", x))
    >>> Twice().apply({"shared": {"weight": np.array([[3.0]])}}, [[1.0]]).tolist()
    [[9.0]]
    """

    params: Params
    training: bool
    lengths: Array | None
    real_steps: Array | None
    mask: Array | None
    index: Array | int

    def __init__(
        self, parts: Mapping[str, Layer], params: Params, state: State, x: Inputs, context: Context
    ) -> None:
        self.params = params
        self.training = context.training
        self.lengths = x.lengths if padded.is_padded(x) else None
        self.real_steps = context.real_steps
        self.mask = context.mask
        self.index = context.index
        self._parts = parts
        self._state = dict(state)
        self._context = context
        self._key_counter = itertools.count()  # Folded into the key, so that no key is used twice.
        self._trace_state = get_opaque_trace_state()  # It differs inside a JAX transformation.

    def __call__(self, name: str, x: Inputs, params: Params = None) -> Inputs:
        """Applies a part.

        Args:
            name: The part's key in `parts()`.
            x: The part's inputs.
            params: Params to use for this call, instead of the part's own.

        Returns:
            The part's outputs. A `Padded` input gives a `Padded`, unless the part removes the time
            axis.
        """
        return self._run_part(name, x, once=False, params=params)

    def once(self, name: str, x: Inputs) -> Inputs:
        """Applies a part whose inputs are complete before decoding starts, such as an encoder.

        `advance` runs the part once per sequence, and reuses its outputs on later calls. Outside
        `advance`, this is the same as `run(name, x)`.
        """
        return self._run_part(name, x, once=True)

    def key(self) -> Array:
        """Returns a fresh random key."""
        if self._context.key is None:
            raise ValueError(
                "run.key() needs a key. Pass key= to the function that runs the model."
            )
        if self._is_under_transformation():
            raise _transformation_error(
                "run.key() would repeat its randomness", "Get the key outside the transformation."
            )
        return jax.random.fold_in(self._context.key, next(self._key_counter))

    def add_loss(self, name: str, value: ArrayLike) -> None:
        """Adds a scalar, or one value per row, to the training loss, as in `Context.add_loss`."""
        self._context.add_loss(name, value)

    def log(self, name: str, value: ArrayLike) -> None:
        """Logs an array. `fit` and `evaluate` report its mean over the batches under `name`."""
        self._context.log(name, value)

    @property
    def position(self) -> Array:
        """The number of time steps that earlier calls of `advance` processed, per sequence.

        It has shape `(batch,)`, and is all zeros outside `advance`.
        """
        return self._context.position

    @property
    def state(self) -> dict[str, Any]:
        """The composite's running statistics. Update one with `run.state[name] = value`."""
        return self._state

    @state.setter
    def state(self, new: Mapping[str, Any]) -> None:
        self._state.update(new)

    def _run_part(self, name: str, x: Inputs, *, once: bool, params: Params = None) -> Inputs:
        checks.choice("the name of a part", name, self._parts)
        for tree_name, tree in (("params", self.params), ("state", self._state)):
            if name not in tree:
                checks.dict_keys(tree_name, tree, list(self._parts))  # Raises.
        part, state = self._parts[name], self._state[name]
        if params is None:
            params = self.params[name]
        else:
            try:
                check_params_and_state(part, params, state)
            except ValueError as error:
                raise ValueError(
                    f"part {name!r}: {error} The third argument of run replaces the part's params. "
                    f"To give a part several inputs, use run({name!r}, (x, t))."
                ) from None

        key_index = next(self._key_counter)
        # The hook tells the part that its input is an entire sequence, and not the next segment.
        context = self._context._with_hook(WholeInputHook()) if once else self._context
        apply_part = functools.partial(run_part, name, part, params, state, x)
        if not self._is_under_transformation():
            y, self._state[name] = apply_part(context.child(key_index))
            return y

        # A transformation traces the part once for many uses, and new state cannot leave it.
        with error_prefix(f"part {name!r}"):
            if context.key is not None and _uses_randomness(apply_part, context):
                raise _transformation_error(
                    "it would repeat its randomness", "Run the part outside the transformation."
                )
        # The key is removed because a custom derivative, such as odeint's, cannot close over one.
        y, new_state = apply_part(dataclasses.replace(context, key=None))
        if not has_same_leaves(new_state, state):
            with error_prefix(f"part {name!r}"):
                raise _transformation_error(
                    "its new statistics would be lost", "Freeze the part, or use LayerNorm."
                )
        return y

    def _is_under_transformation(self) -> bool:
        """Returns whether `call` has entered a JAX transformation, such as `vmap` or `scan`."""
        return bool(self._trace_state != get_opaque_trace_state())


def _get_named_parts(layer: Composite) -> Mapping[str, Layer]:
    """Returns `layer.parts()`. Raises unless all its keys are strings."""
    parts: Mapping[Any, Layer] = parts_of(layer)
    if not all(isinstance(name, str) for name in parts):
        raise TypeError(f"parts() must return a dict of layers by name, but gave {parts!r}.")
    return parts


def _uses_randomness(run: Callable[[Context], OutputsAndState], context: Context) -> bool:
    """Traces `run(context)`, and returns whether it generates random numbers."""

    def run_with_key(key: Array) -> OutputsAndState:
        return run(dataclasses.replace(context, key=key, _hooks=()))

    return jaxprs.uses_randomness(jax.make_jaxpr(run_with_key)(abstract_like(context.key)))


def _transformation_error(problem: str, fix: str) -> ValueError:
    """Makes the error. A `problem` that starts with "it" relies on a prefix that names the part."""
    return ValueError(f"under grad, jvp, vmap, scan or jit within call(), {problem}. {fix}")
