"""`advance`: a model on further steps of a sequence, and a trial of the user's code for that."""

import contextlib
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, padded, resizing, trials
from jaxnn._core.arrays import is_float, is_readable, is_traced, narrow, resized, structs, unpinned
from jaxnn._core.errors import BadLength, NotCausal
from jaxnn._core.inputs import as_inputs
from jaxnn._core.outlines import outline_key
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Params, PyTree, State
from jaxnn._layers import applying
from jaxnn._layers.advancing import advance_layer
from jaxnn._layers.calls import run_model
from jaxnn._layers.carries import POSITION
from jaxnn._layers.context import Context
from jaxnn._layers.function import Model, as_layer
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import BUILT_IN_CLASSES, Layer
from jaxnn._layers.structure import has_own_advance, places, traits_of, unedited

_TRIAL_STEPS = 4
_differences: dict[Hashable, tuple[float, float] | None] = {}


def advance(
    model: Model,
    params: Params,
    x: Inputs,
    carry: PyTree = None,
    *,
    room: int | None = None,
    state: State = None,
    key: Array | None = None,
    training: bool = False,
) -> tuple[Inputs, PyTree]:
    """Runs a causal model on further steps of its sequences. The pieces give what the whole gives.

    A carry is a pytree with the rows on each leaf's first axis. So `jax.tree.map` reorders one or
    stops its gradient, and zeroing a row restarts it. A container's carry mirrors its params, with
    None for a part that carries nothing, and a list for a `Repeat`, an `Ensemble` or a part that
    runs twice. You may make one: an `LSTM`'s is `{"hidden", "cell"}`, and a `GRU`'s `{"hidden"}`.

    Args:
        model: A `Layer`.
        params: The model's parameters.
        x: Any number of further steps: an array, a `Padded`, or a dict of them.
        carry: What the call before gave. None starts.
        room: The most steps that a sequence will have in all. Attention without a window needs it
            at the start.
        state: The running statistics, if the model has any.
        key: For dropout, and for layers that sample.
        training: Whether dropout is on. It raises if statistics would change.

    Returns:
        The outputs for the new steps, as `apply` gives them, and the next carry.

    Raises:
        ValueError: A layer is not causal, code of your own gives pieces that differ from its whole,
            or a sequence has passed `room` or a `max_length`. Under `jit`, that row gives NaN.

    >>> from jaxnn import GRU
    >>> layer, x = GRU(3, 8), np.ones((5, 4, 3))
    >>> params = layer.init(jax.random.key(0))
    >>> _, carry = advance(layer, params, x[:, :3])
    >>> rest, _ = advance(layer, params, x[:, 3:], carry)
    >>> np.allclose(rest, layer.apply(params, x)[:, 3:], atol=1e-6)
    True
    """
    layer, x = as_layer(model), as_inputs("x", x)
    applying.refuse_bad_values(layer, x)
    x, key = jax.tree.map(narrow, x), checks.optional_key(key)
    for array in jax.tree.leaves(padded.plain(x)):
        if array.ndim < 2 and not isinstance(x, dict):
            raise ValueError(f"x must have shape (batch, time, ...), but has shape {array.shape}.")
    options = checks.optional_count("room", room), checks.flag("training", training)
    y, new_carry, has_nan = _compiled(layer, options, params, state, carry, x, key)
    if not is_traced(has_nan) and has_nan is not None and has_nan:
        _refuse_bad_lengths(layer, options[0], params, state, carry, x)
    if difference := pieces_differ(layer, params, state, x):
        raise NotCausal(
            f"the model gives {difference[0]:.4g} for a whole sequence where its pieces give "
            f"{difference[1]:.4g}, so code of your own mixes steps or counts them. "
            "Override advance in that layer, read run.position, and leave out steps where "
            "real_steps is false."
        )
    return y, new_carry


def advance_model(
    model: Layer, params: Params, state: State, carry: PyTree, x: Inputs, context: Context
) -> tuple[Inputs, PyTree]:
    y, carry = advance_layer(model, params, state, carry, padded.cleaned(x), context)
    return padded.plain(padded.poison_bad_lengths(y, x)), carry


@functools.partial(jax.jit, static_argnums=1)
def _compiled(
    model: Layer,
    options: tuple[int | None, bool],
    params: Params,
    state: State,
    carry: PyTree,
    x: Inputs,
    key: Array | None,
) -> tuple[Inputs, PyTree, Array | None]:
    """The last result says if a model that counts steps gave NaN, as one past its limit does."""

    def run(params: Params, state: State, carry: PyTree, x: Inputs, key: Array | None) -> PyTree:
        context = Context(key=key, room=options[0], training=options[1])
        return advance_model(model, params, state, carry, x, context)

    y, carry = unpinned(run, params, checked_state(model, params, state), carry, x, key)
    if not any(_is_position(path) for path, _ in jax.tree.leaves_with_path(carry)):
        return y, carry, None
    return y, carry, jnp.any(jnp.array([jnp.isnan(array).any() for array in jax.tree.leaves(y)]))


def _is_position(path: jax.tree_util.KeyPath) -> bool:
    return bool(path) and str(getattr(path[-1], "key", "")).startswith(POSITION)


def _refuse_bad_lengths(
    model: Layer, room: int | None, params: Params, state: State, carry: PyTree, x: Inputs
) -> None:
    """Traces the model with the positions and lengths in sight, so that a layer can raise."""

    def forward(params: Params, state: State, traced: PyTree, key: Array) -> PyTree:
        seen_carry = jax.tree.map_with_path(
            lambda path, a, real: np.asarray(real) if _is_position(path) else a, traced[0], carry
        )
        seen_x = jax.tree.map(
            lambda a, real: (
                Padded(a.values, np.asarray(real.lengths)) if padded.is_padded(a) else a
            ),
            traced[1],
            x,
            is_leaf=padded.is_padded,
        )
        context = Context(key=key, room=room, _watched=frozenset())
        return advance_model(
            model, params, checked_state(model, params, state), seen_carry, seen_x, context
        )

    try:
        jax.eval_shape(forward, *structs((params, state, (carry, x))), jax.random.key(0))
    except BadLength:
        raise
    except (ValueError, TypeError):  # The NaN has another cause.
        pass


def needs_trial(model: Layer) -> bool:
    """Whether some layer has not promised that its pieces equal its whole."""
    return not all(has_promised(place.layer) for place in places(model))


def has_promised(layer: Layer) -> bool:
    traits = traits_of(layer)
    is_built_in = type(unedited(layer)) in BUILT_IN_CLASSES
    return traits is not None and (is_built_in or traits.stepwise or has_own_advance(layer))


def pieces_differ(
    model: Layer, params: Params, state: State, x: Inputs
) -> tuple[float, float] | None:
    """A whole short sequence against its pieces: the two values that differ most, if any do.

    The inputs are made up, in the form of `x`. Under a transformation the params are too.
    """
    if not needs_trial(model):
        return None
    sequences = list(filter(padded.is_padded, padded.entries(x)))
    is_uneven = any(
        not is_readable(s.lengths) or (np.asarray(s.lengths) < s.values.shape[1]).any()
        for s in sequences
    )
    key = (
        model,
        is_uneven,
        outline_key(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[2:], a.dtype), x)),
    )
    if key not in _differences:
        if len(_differences) >= 1024:
            _differences.clear()
        with jax.core.eval_context():
            if is_traced(state) or state is None:
                state = model.init_state()
            params = trials.perturbed(structs(params) if is_traced(params) else params)
            _differences[key] = trial(model, params, state, x, is_uneven)
    return _differences[key]


def trial(
    model: Layer, params: Params, state: State, x: Inputs, is_uneven: bool
) -> tuple[float, float] | None:
    entries, structure = jax.tree.flatten(resized(x, 2), is_leaf=padded.is_padded)
    context = Context(key=jax.random.key(0), room=_TRIAL_STEPS)

    def whole(params: Params, entries: list[Inputs]) -> Inputs:
        return padded.plain(
            run_model(model, params, state, jax.tree.unflatten(structure, entries), context)[0]
        )

    with_steps = [i for i, entry in enumerate(entries) if padded.plain(entry).ndim > 1]
    for streamed in resizing.subsets(with_steps):  # In a dict, those that the outputs follow.
        longer = [
            resizing.with_length(e, _TRIAL_STEPS + 1) if i in streamed else e
            for i, e in enumerate(entries)
        ]
        tried = [
            resizing.with_length(e, _TRIAL_STEPS) if i in streamed else e
            for i, e in enumerate(entries)
        ]
        with contextlib.suppress(Exception):
            steps = [
                {array.shape[1] for array in jax.tree.leaves(jax.eval_shape(whole, params, each))}
                for each in ([tried] if len(with_steps) == 1 else [tried, longer])
            ]
            if all(sizes == {_TRIAL_STEPS + i} for i, sizes in enumerate(steps)):
                break
    else:
        return None

    def both(params: Params, entries: list[Inputs]) -> PyTree:
        # If the lengths are uneven, the second row has one step less in the first piece.
        starts, carry, outputs = np.array([3, 3 - is_uneven]), None, []
        for steps, lengths in [
            (np.tile(np.arange(3), (2, 1)), starts),
            (starts[:, None], np.ones(2)),
        ]:
            piece = [
                _steps_of(e, steps, lengths) if i in streamed else e for i, e in enumerate(entries)
            ]
            y, carry = advance_model(
                model, params, state, carry, jax.tree.unflatten(structure, piece), context
            )
            outputs.append(y)
        pieces = jax.tree.map(lambda a, b: jnp.concatenate([a[:, :2], b], axis=1), *outputs)
        steps = np.column_stack([[0, 0], [1, 1], starts])
        return jax.tree.map(
            lambda array: _steps_of(array, steps, None), whole(params, entries)
        ), pieces

    made_up = list(map(_made_up, tried))
    if not (ready := trials.compiled(both, params, made_up)):
        return None
    expected, found = ready[0](params, made_up)
    return trials.largest_difference(expected, found, ready[1])


def _steps_of(entry: Inputs, steps: np.ndarray, lengths: np.ndarray | None) -> Inputs:
    values = padded.plain(entry)[np.arange(2)[:, None], steps]
    return Padded(values, np.asarray(lengths, np.int32)) if padded.is_padded(entry) else values


def _made_up(entry: Inputs) -> Inputs:
    if padded.is_padded(entry):
        return Padded(_made_up(entry.values), np.full(2, entry.values.shape[1], np.int32))
    if is_float(entry):
        return np.random.default_rng(0).uniform(0.1, 1, entry.shape).astype(entry.dtype)
    return (np.indices(entry.shape).sum(axis=0) % 2).astype(entry.dtype)  # Ids 0 and 1 are safe.
