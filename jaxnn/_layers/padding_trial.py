"""Tests whether padding changes what a model computes, where some layer has given no traits.

One short sequence goes through the model twice: alone, and with its padding.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxnn._core import checks, padded, trials
from jaxnn._core.arrays import is_float, is_readable, is_traced, narrow, pad_dims
from jaxnn._core.outlines import outline_key
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Leaf, Params, PyTree, State
from jaxnn._layers.calls import Call, run_layer
from jaxnn._layers.context import Context
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer, Outputs
from jaxnn._layers.structure import Path, places, promises, title, traits_of

_MASKED = -1e4  # A logit this low is there to rule its entry out.
_verdicts: dict[Hashable, str | None] = {}


def warn_if_padding_shows(
    model: Layer, params: Params, state: State, x: Inputs, live: Leaf, version: Hashable
) -> None:
    if promises(model).declared:
        return
    key = model, version, outline_key(x)
    if key not in _verdicts:
        # Under jit, even a new key is traced.
        if is_traced((params, state, live, jax.random.key(0))):
            return
        if not all(map(is_readable, jax.tree.leaves(x))):
            return
        if (row := _short_row(x, live)) is None:
            return
        if len(_verdicts) >= 1024:
            _verdicts.clear()
        _verdicts[key] = _trial(model, params, checked_state(model, params, state), x, row)
    if warning := _verdicts[key]:
        checks.warn(warning)


def _short_row(x: Inputs, live: Leaf) -> int | None:
    """A typical one of the live rows that have both steps and padding."""
    sequences = list(filter(padded.is_padded, padded.entries(x)))
    if len({leaf.shape[:1] for leaf in jax.tree.leaves(x)}) > 1:
        return None
    lengths = np.array([np.asarray(sequence.lengths) for sequence in sequences])
    is_short = lengths < np.array([[sequence.values.shape[1]] for sequence in sequences])
    usable = (lengths > 0).all(axis=0) & (True if live is None else np.asarray(live) != 0)
    shortness = is_short.sum(axis=0) * usable
    rows = np.flatnonzero((shortness == shortness.max(initial=0)) & (shortness > 0))
    return int(rows[lengths.sum(axis=0)[rows].argsort()[len(rows) // 2]]) if len(rows) else None


def _trial(model: Layer, params: Params, state: State, x: Inputs, row: int) -> str | None:
    with_padding = jax.tree.map(lambda array: narrow(np.asarray(array[row : row + 1])), x)
    alone = padded.map_padded(
        lambda one: Padded(one.values[:, : one.lengths[0]], one.lengths), with_padding
    )
    watched: list[tuple[Path, Layer]] = []

    def both(params: Params, state: State, inputs: PyTree, key: Array, fill: Array) -> PyTree:
        runs = [_watched_run(model, params, state, x, key, fill) for x in inputs]
        watched[:] = runs[1][0]
        return [outputs for _, outputs in runs]

    noisy, zero = trials.perturbed(params), np.float32(0)
    real = params if all(map(is_readable, jax.tree.leaves(params))) else noisy
    rest = state, (alone, with_padding), jax.random.key(0)
    if not (ready := trials.compiled(both, real, *rest, zero)):
        return None
    program, tolerance = ready
    for tried in (real, noisy):
        short, long = jax.tree.map(np.asarray, program(tried, *rest, zero))
        if any(map(_masks_its_padding, long)):
            # The logarithm of the zeros in the padding is -inf too, but not that of ones.
            with_ones = jax.tree.map(np.asarray, program(tried, *rest, np.float32(1)))[1]
            for place, outputs in zip(watched, with_ones, strict=True):
                if _masks_its_padding(outputs):
                    return _zeroing_warning(*place)
        if _difference(short[-1], long[-1], tolerance):
            return _padding_warning(model, watched, short, long, tolerance)
    return None


def _watched_run(
    model: Layer, params: Params, state: State, x: Inputs, key: Array, fill: Array
) -> tuple[list[tuple[Path, Layer]], list[Inputs]]:
    """The layers with no traits and then the model, with their outputs before any zeroing.

    Between layers, the padding holds `fill`.
    """
    level, watched, outputs = get_opaque_trace_state(), [], []

    def filled(sequence: Padded) -> Padded:
        array = jnp.asarray(sequence.values)
        other = jnp.asarray(fill if is_float(array) else 0).astype(array.dtype)
        real = pad_dims(sequence.real_steps, array.ndim)
        return padded.marked_clean(Padded(jnp.where(real, array, other), sequence.lengths))

    def watch(call: Call) -> Outputs:
        y, state = call.run()
        is_wanted = call.layer is model or traits_of(call.layer) is None
        if is_wanted and get_opaque_trace_state() == level:
            watched.append((call.context._path, call.layer))
            outputs.append(y)
        return padded.map_padded(filled, y), state

    x = padded.map_padded(filled, x)
    run_layer(Call(model, params, state, x, Context(key=key, _intercept=watch)))
    return watched, outputs


def _difference(alone: Inputs, with_padding: Inputs, tolerance: float) -> PyTree:
    """Compares the real steps. Of plain outputs that grew, it compares the leading corner."""

    def common(short: Inputs, long: Inputs) -> tuple[Leaf, Leaf]:
        sizes = list(map(min, padded.plain(short).shape, padded.plain(long).shape))
        if padded.is_padded(short):
            sizes[1] = min(sizes[1], int(short.lengths[0]))
        corner = tuple(map(slice, sizes))
        return padded.plain(short)[corner], padded.plain(long)[corner]

    pairs = list(map(common, padded.entries(alone), padded.entries(with_padding)))
    return trials.largest_difference([a for a, _ in pairs], [b for _, b in pairs], tolerance)


def _masks_its_padding(outputs: Inputs) -> bool:
    for sequence in filter(padded.is_padded, padded.entries(outputs)):
        is_masked = np.asarray(sequence.values[0], np.float32) <= _MASKED
        real, padding = np.split(is_masked, [int(sequence.lengths[0])])
        if padding.size and padding.all() and not real.all():
            return True
    return False


def _label(path: Path, layer: Layer) -> str:
    return title(layer) + (f" at {'/'.join(map(str, path))}" if path else "")


def _zeroing_warning(path: Path, layer: Layer) -> str:
    return (
        f"{_label(path, layer)} puts -inf or a huge negative number at padded steps, but outputs "
        "that have steps are set to 0 there, so a softmax over the steps would count the padding. "
        "To keep the values, give the layer a method output_steps that returns None."
    )


def _padding_warning(
    model: Layer,
    watched: list[tuple[Path, Layer]],
    short: list[Inputs],
    long: list[Inputs],
    tolerance: float,
) -> str:
    culprit, values = watched[-1], _difference(short[-1], long[-1], tolerance)
    if len(short) == len(long):  # A loop over the steps makes more calls where there are more.
        differences = (_difference(*pair, tolerance) for pair in zip(short, long, strict=True))
        culprit, values = next(pair for pair in zip(watched, differences, strict=True) if pair[1])
    if traits_of(culprit[1]) is not None:  # The cause ran in a loop, where it cannot be watched.
        undeclared = [(p.path, p.layer) for p in places(model) if traits_of(p.layer) is None]
        culprit = next((place for place in undeclared if place not in watched), undeclared[0])
    return (
        f"padding changes what {_label(*culprit)} computes: a sequence gives {values[0]:.4g} alone "
        f"and {values[1]:.4g} with its padding. Pool with GlobalPool, reverse with reverse=True, "
        "or leave out the steps where run.real_steps (in forward, context.real_steps) is false."
    )
