"""Implements `Layer.apply`, and the checks of a model's inputs that all entry points share."""

import functools

import jax
import numpy as np

from jaxnn._backend import devices
from jaxnn._core import caching, checks, padded, value_checks
from jaxnn._core.arrays import (
    abstract_like,
    call_with_auto_axes,
    is_concrete,
    needs_cast,
    to_jax_dtype,
)
from jaxnn._core.errors import SequenceLengthError
from jaxnn._core.inputs import as_inputs, named_arrays
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import plain
from jaxnn._core.types import AnyArray, Array, Inputs, OutputsAndState, Params, PyTree, State
from jaxnn._model import extras
from jaxnn._model.call import run_model
from jaxnn._model.collector import Extras
from jaxnn._model.context import Context
from jaxnn._model.param_checks import check_params_and_state
from jaxnn._model.protocol import LayerLike
from jaxnn._model.structure import all_layers


def apply(model: LayerLike, params: Params, x: Inputs, state: State, key: Array | None) -> Inputs:
    """Checks the inputs, and returns the model's outputs in inference mode."""
    x = checked_inputs(model, params, state, x)
    return jitted_forward(model, params, state, x, checks.optional_key(key), training=False)[0]


@functools.partial(jax.jit, static_argnames=("training", "collects"))
def jitted_forward(
    model: LayerLike,
    params: Params,
    state: State,
    x: Inputs,
    key: Array | None,
    training: bool,
    collects: bool = False,
) -> tuple[Inputs, State, Extras | None]:
    """Runs the model on inputs that are already checked.

    Returns:
        The outputs, the new state (None unless `training`), and the auxiliary losses and logs that
        the layers added (None unless `collects`). Of a `Padded` output (padded sequences with their
        lengths), only the values are returned.
    """
    state = check_params_and_state(model, params, state)

    def run(params: Params, state: State, x: Inputs, key: Array | None) -> PyTree:
        forward = functools.partial(run_model, model, params, state, x)
        context, added = Context(key=key, training=training), None
        if collects:
            (y, state), added = extras.collect(forward, context)
        else:
            y, state = forward(context)
        return padded.strip_lengths(y), state if training else None, added

    if any(map(devices.has_explicit_sharding, jax.tree.leaves(params))):
        # JAX rejects some operations along an Explicit mesh axis, so let the compiler shard.
        return call_with_auto_axes(run, params, state, x, key)
    return run(params, state, x, key)


def checked_inputs(model: LayerLike, params: Params, state: State, x: Inputs) -> Inputs:
    """Checks `x` against the model, and converts it to the dtypes that `jit` takes."""
    x = as_inputs("x", x)
    with caching.scope(like_jit=True):  # Keeps cached results between calls, as `jit` does.
        if _needs_checks_or_casts(x, model):
            check_inputs(model, params, state, x)
            return jax.tree.map(to_jax_dtype, x)
    return x


@caching.memoize_by_placement
def _needs_checks_or_casts(x: Inputs, model: LayerLike) -> bool:
    return any(map(needs_cast, jax.tree.leaves(x))) or has_input_checks(model, x)


def has_input_checks(model: LayerLike, x: Inputs) -> bool:
    """Returns whether `check_inputs` has anything to check, which depends only on types."""
    return padded.has_padding(x) or bool(_input_rules(model, x))


def check_inputs(
    model: LayerLike, params: Params, state: State, x: Inputs, row_mask: AnyArray = None
) -> None:
    """Raises for an invalid value or sequence length, except in rows where `row_mask` is false."""
    check_input_values(model, x, row_mask)
    if padded.has_padding(x):
        check_input_lengths(model, params, state, x, row_mask)


def check_input_values(model: LayerLike, x: Inputs, row_mask: AnyArray = None) -> None:
    """Raises for values that the first layer rejects, and for integers that do not fit 32 bits."""
    for name, entry, rule in _input_rules(model, x):
        value_checks.check_values(name, entry, rule, row_mask)


def _input_rules(model: LayerLike, x: Inputs) -> list[tuple[str, Inputs, value_checks.ValueRule]]:
    """Returns the name, the array and the rule of each input whose values must be checked."""
    rules = []
    for name, entry in named_arrays("x", x):
        array = padded.strip_lengths(entry)
        # The model's rule, such as an embedding's range of ids, is for an `x` of one array.
        rule = model._input_rule(array) if entry is x else None
        if rule is None and value_checks.may_overflow_int32(array):
            rule = value_checks.FITS_32_BITS
        if rule is not None:
            rules.append((name, entry, rule))
    return rules


@caching.memoize
def _accepted_lengths(model: LayerLike, num_padded: int) -> list[tuple[float, float]] | None:
    """Returns, for each `Padded` input, the range of lengths that has passed the check so far.

    The list is cached and starts with empty ranges, which `check_input_lengths` extends in place.
    Returns None if no layer of the model limits the length.
    """
    is_limited = any(nested.layer._limits_length() for nested in all_layers(model))
    return [(np.inf, 0)] * num_padded if is_limited else None


def check_input_lengths(
    model: LayerLike, params: Params, state: State, x: Inputs, row_mask: AnyArray = None
) -> None:
    """Raises if a sequence is too long or too short for one of the model's layers.

    Compiled code cannot raise on a traced length, so this traces the model with concrete lengths.
    """
    lengths = [entry.lengths for entry in padded.leaves(x) if padded.is_padded(entry)]
    accepted = _accepted_lengths(model, len(lengths))
    if accepted is None or not all(map(is_concrete, [*lengths, row_mask])):
        return
    lengths = [np.where(True if row_mask is None else row_mask, each, 0) for each in lengths]
    # Widen each accepted `(shortest, longest)` range to include this batch's non-empty sequences.
    ranges = [
        (min([low, *each[each > 0].tolist()]), max(high, each.max(initial=0)))
        for each, (low, high) in zip(lengths, accepted, strict=True)
    ]
    if lengths and ranges == accepted:
        return

    def forward(params: Params, state: State, x: Inputs, key: Array) -> OutputsAndState:
        concrete = iter(lengths)
        x = padded.map_padded(lambda sequence: Padded(sequence.values, next(concrete)), x)
        return run_model(
            model, params, check_params_and_state(model, params, state), x, Context(key=key)
        )

    try:
        with plain():  # Turns off the layers' fast paths, which are slower to trace.
            key = jax.eval_shape(jax.random.key, 0)
            jax.eval_shape(forward, *abstract_like((params, state, x)), key)
    except SequenceLengthError:
        raise
    except (ValueError, TypeError):  # Any other error is left for the real call to raise.
        return
    accepted[:] = ranges
