"""`Layer.apply`, and the checks of inputs that every entry point shares."""

import functools

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import caching, checks, padded, values
from jaxnn._core.arrays import is_readable, narrow, structs, unpinned
from jaxnn._core.errors import BadLength
from jaxnn._core.formulas import plain
from jaxnn._core.inputs import as_inputs, named
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyLayer, Array, Inputs, Leaf, Outputs, Params, PyTree, State
from jaxnn._model import extras
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import places


def apply(model: AnyLayer, params: Params, x: Inputs, state: State, key: Array | None) -> Inputs:
    x = accepted(model, params, state, x)
    return compiled(model, params, state, x, checks.optional_key(key), training=False)[0]


@functools.partial(jax.jit, static_argnames=("training", "collects"))
def compiled(
    model: AnyLayer,
    params: Params,
    state: State,
    x: Inputs,
    key: Array | None,
    training: bool,
    collects: bool = False,
) -> tuple[Inputs, State, extras.Extras | None]:
    """The outputs, the new state in training, and the side outputs if it `collects` them."""
    state = checked_state(model, params, state)

    def run(params: Params, state: State, x: Inputs, key: Array | None) -> PyTree:
        whole = functools.partial(run_model, model, params, state, x)
        context = Context(key=key, training=training)
        (y, state), added = extras.collected(whole, context) if collects else (whole(context), None)
        return padded.plain(y), state if training else None, added

    is_sharded = any(map(devices.is_split_by_type, jax.tree.leaves(params)))
    return unpinned(run, params, state, x, key) if is_sharded else run(params, state, x, key)


def accepted(model: AnyLayer, params: Params, state: State, x: Inputs) -> Inputs:
    """`x`, checked and ready for `jit`."""
    x = as_inputs("x", x)
    with caching.scope(like_jit=True):
        check_inputs(model, params, state, x)
    return jax.tree.map(narrow, x)


def check_inputs(
    model: AnyLayer, params: Params, state: State, x: Inputs, live: Leaf = None
) -> None:
    """Raises for the first id, integer or length in a live row that the model would misread."""
    refuse_bad_values(model, x, live)
    if padded.has_padding(x):
        refuse_bad_lengths(model, params, state, x, live)


def refuse_bad_values(model: AnyLayer, x: Inputs, live: Leaf = None) -> None:
    for name, entry in named("x", x):
        array = padded.plain(entry)
        rule = model._input_rule(array) if entry is x else None
        if rule is None and values.may_wrap(array):
            rule = values.NARROWED
        if rule is not None:
            values.refuse(name, entry, rule, live)


@caching.memoize
def _lengths_taken(model: AnyLayer, sequences: int) -> list[tuple[float, float]] | None:
    """For each sequence, the range of lengths that the model is known to take. None: any."""
    limited = any(place.layer._limits_length() for place in places(model))
    return [(np.inf, 0)] * sequences if limited else None


def refuse_bad_lengths(
    model: AnyLayer, params: Params, state: State, x: Inputs, live: Leaf = None
) -> None:
    """Compiled code cannot raise on a length, so the model is traced with the lengths in sight."""
    lengths = [entry.lengths for entry in padded.entries(x) if padded.is_padded(entry)]
    taken = _lengths_taken(model, len(lengths))
    if taken is None or not all(map(is_readable, [*lengths, live])):
        return
    lengths = [np.where(True if live is None else live, each, 0) for each in lengths]
    ranges = [
        (min([low, *each[each > 0].tolist()]), max(high, each.max(initial=0)))
        for each, (low, high) in zip(lengths, taken, strict=True)
    ]
    if lengths and ranges == taken:
        return

    def forward(params: Params, state: State, x: Inputs, key: Array) -> Outputs:
        visible = iter(lengths)
        x = padded.map_padded(lambda sequence: Padded(sequence.values, next(visible)), x)
        return run_model(model, params, checked_state(model, params, state), x, Context(key=key))

    try:
        with plain():  # It is the quickest to trace.
            jax.eval_shape(forward, *structs((params, state, x)), jax.eval_shape(jax.random.key, 0))
    except BadLength:
        raise
    except (ValueError, TypeError):  # The real call has this error, if there is one.
        return
    taken[:] = ranges
