"""`Layer.apply`, and the checks of inputs that every entry point shares."""

import functools

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import caching, checks, padded, value_checks
from jaxnn._core.arrays import abstract_like, call_with_auto_axes, is_concrete, to_jax_dtype
from jaxnn._core.errors import SequenceLengthError
from jaxnn._core.inputs import as_inputs, named_arrays
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import (
    AnyArray,
    AnyLayer,
    Array,
    Inputs,
    OutputsAndState,
    Params,
    PyTree,
    State,
)
from jaxnn._model import extras
from jaxnn._model.call import run_model
from jaxnn._model.context import Context
from jaxnn._model.param_checks import checked_state
from jaxnn._model.structure import all_layers


def apply(model: AnyLayer, params: Params, x: Inputs, state: State, key: Array | None) -> Inputs:
    x = checked_inputs(model, params, state, x)
    return jitted_forward(model, params, state, x, checks.optional_key(key), training=False)[0]


@functools.partial(jax.jit, static_argnames=("training", "collects"))
def jitted_forward(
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
        (y, state), added = extras.collect(whole, context) if collects else (whole(context), None)
        return padded.strip_lengths(y), state if training else None, added

    is_sharded = any(map(devices.has_explicit_sharding, jax.tree.leaves(params)))
    return (
        call_with_auto_axes(run, params, state, x, key)
        if is_sharded
        else run(params, state, x, key)
    )


def checked_inputs(model: AnyLayer, params: Params, state: State, x: Inputs) -> Inputs:
    """`x`, checked and ready for `jit`."""
    x = as_inputs("x", x)
    with caching.scope(like_jit=True):
        check_inputs(model, params, state, x)
    return jax.tree.map(to_jax_dtype, x)


def check_inputs(
    model: AnyLayer, params: Params, state: State, x: Inputs, live: AnyArray = None
) -> None:
    """Raises for the first id, integer or length in a live row that the model would misread."""
    check_input_values(model, x, live)
    if padded.has_padding(x):
        check_input_lengths(model, params, state, x, live)


def check_input_values(model: AnyLayer, x: Inputs, live: AnyArray = None) -> None:
    for name, entry in named_arrays("x", x):
        array = padded.strip_lengths(entry)
        rule = model._input_rule(array) if entry is x else None
        if rule is None and value_checks.may_overflow_int32(array):
            rule = value_checks.FITS_32_BITS
        if rule is not None:
            value_checks.check_values(name, entry, rule, live)


@caching.memoize
def _lengths_taken(model: AnyLayer, sequences: int) -> list[tuple[float, float]] | None:
    """For each sequence, the range of lengths that the model is known to take. None: any."""
    limited = any(place.layer._limits_length() for place in all_layers(model))
    return [(np.inf, 0)] * sequences if limited else None


def check_input_lengths(
    model: AnyLayer, params: Params, state: State, x: Inputs, live: AnyArray = None
) -> None:
    """Compiled code cannot raise on a length, so the model is traced with the lengths in sight."""
    lengths = [entry.lengths for entry in padded.leaves(x) if padded.is_padded(entry)]
    taken = _lengths_taken(model, len(lengths))
    if taken is None or not all(map(is_concrete, [*lengths, live])):
        return
    lengths = [np.where(True if live is None else live, each, 0) for each in lengths]
    ranges = [
        (min([low, *each[each > 0].tolist()]), max(high, each.max(initial=0)))
        for each, (low, high) in zip(lengths, taken, strict=True)
    ]
    if lengths and ranges == taken:
        return

    def forward(params: Params, state: State, x: Inputs, key: Array) -> OutputsAndState:
        visible = iter(lengths)
        x = padded.map_padded(lambda sequence: Padded(sequence.values, next(visible)), x)
        return run_model(model, params, checked_state(model, params, state), x, Context(key=key))

    try:
        with plain():  # It is the quickest to trace.
            jax.eval_shape(
                forward, *abstract_like((params, state, x)), jax.eval_shape(jax.random.key, 0)
            )
    except SequenceLengthError:
        raise
    except (ValueError, TypeError):  # The real call has this error, if there is one.
        return
    taken[:] = ranges
