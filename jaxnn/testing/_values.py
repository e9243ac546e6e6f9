"""The laws that show in what a layer computes."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded
from jaxnn._core.arrays import append_axes, cast_floats, is_float, upcast
from jaxnn._core.errors import NotCausalError
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Params
from jaxnn._data.batches import pad_time_axis
from jaxnn._generation.advance import advance_model
from jaxnn._model.call import mask_over_steps, run_model
from jaxnn._model.context import Context
from jaxnn._model.structure import (
    all_layers,
    frozen_leaves,
    is_built_in,
    model_traits,
    overrides_advance,
    parts_of,
    traits_of,
)
from jaxnn._training.frozen import merge_frozen, trainable
from jaxnn.testing._subject import Subject, take

_MEND = "Use context.real_steps."


def rows_stay_apart(subject: Subject) -> Iterator[str]:
    if model_traits(subject.layer).mixes_rows:
        return
    x, live = subject.x, np.arange(subject.size) < subject.size - 1
    changed = subject.with_other_rows(~live)
    whole = subject.infer(x)
    alone = not subject.samples and subject.differ(
        subject.infer(take(x, slice(-1, None))), take(whole, slice(-1, None))
    )
    if alone or subject.differ(take(subject.infer(changed), live), take(whole, live)):
        yield "at inference, a row's outputs depend on the other rows."
    (y, *rest), (y_changed, *rest_changed) = (
        subject.measure(inputs, live, training=True) for inputs in (x, changed)
    )
    pairs = zip([take(y, live), *rest], [take(y_changed, live), *rest_changed], strict=True)
    for what, pair in zip(("the other rows", "the statistics", "the gradient"), pairs, strict=True):
        if subject.differ(*pair):
            yield f"in training, a row of weight 0 changes {what}. Respect context.mask."


def _cut(tree: Inputs) -> Inputs:
    """A single row, without its padding."""
    return padded.map_padded(lambda sequence: sequence.values[:, : sequence.lengths[0]], tree)


def _row_gives_the_same_alone(subject: Subject, longer: Inputs, row: int) -> Iterator[str]:
    """`longer` is the subject's inputs with more padding."""
    single = take(subject.x, slice(row, row + 1))
    # It stays a Padded, since the layer's code may be written for nothing else.
    bare = padded.map_padded(lambda sequence: Padded(_cut(sequence), sequence.lengths), single)
    y, _, grads = subject.measure(longer, np.arange(subject.size) == row)
    try:
        alone, _, grads_alone = subject.measure(bare, np.ones(1, bool))
    except ValueError:  # It is too short for this layer.
        return
    # Outputs that keep their values at padded steps are longer, and their real corner counts.
    real = jax.tree.map(
        lambda a, b: a[tuple(map(slice, b.shape))],
        _cut(take(y, slice(row, row + 1))),
        _cut(alone),
    )
    if subject.differ(real, _cut(alone)):
        yield f"a padded sequence gives other outputs than it gives alone. {_MEND}"
    if subject.differ(grads, grads_alone):
        yield f"a padded sequence gives another gradient than it gives alone. {_MEND}"


def padding_never_shows(subject: Subject) -> Iterator[str]:
    if subject.lost_steps:
        yield str(subject.lost_steps)
    x, everyone = subject.x, np.ones(subject.size, bool)
    if not padded.has_padding(x):
        return
    longer = padded.map_padded(
        lambda sequence: pad_time_axis(sequence, sequence.values.shape[1] + 3), x
    )
    shortest = np.min(
        [sequence.lengths for sequence in padded.leaves(x) if padded.is_padded(sequence)], axis=0
    )
    if shortest.any() and not subject.samples:
        row = int(np.where(shortest > 0, shortest, np.inf).argmin())
        yield from _row_gives_the_same_alone(subject, longer, row)
    if not subject.drops:
        short, long = (
            subject.measure(inputs, everyone, training=True)[1:] for inputs in (x, longer)
        )
        if subject.differ(short, long):
            yield f"in training, more padding changes the statistics or the gradient. {_MEND}"
    gets_the_array = traits_of(subject.layer) is not None and not parts_of(subject.layer)
    if gets_the_array and padded.is_padded(x) and is_float(x) and not subject.samples:
        steps, expected = longer.real_steps, subject.infer(longer)
        spoiled = np.where(append_axes(steps, x.values.ndim), longer.values, np.nan).astype(
            x.values.dtype
        )
        context = Context(key=subject.key, mask=mask_over_steps(None, steps), real_steps=steps)
        y = jax.jit(subject.layer.forward)(subject.params, subject.state, spoiled, context)[0]
        y = jax.tree.map(
            lambda a, b: padded.zero_padded_steps(a, b.real_steps) if padded.is_padded(b) else a,
            padded.strip_lengths(y),
            expected,
        )
        if subject.differ(y, padded.strip_lengths(expected)):
            yield f"a NaN in the padding reaches real outputs. Select with jnp.where. {_MEND}"


def empty_gives_zeros(subject: Subject) -> Iterator[str]:
    if not padded.has_padding(subject.x):
        return
    first = np.arange(subject.size) == 0
    empty = padded.map_padded(
        lambda sequence: Padded(sequence.values, sequence.lengths * ~first), subject.x
    )
    y, _, grads = subject.measure(empty, np.ones(subject.size, bool))
    if not all((array < np.inf).all() for array in jax.tree.leaves((y, jax.tree.map(abs, grads)))):
        yield "a sequence of length 0 gives outputs or gradients that are not finite."
    if padded.is_padded(empty) and not parts_of(subject.layer):  # Parts may follow with a bias.
        fresh = subject.layer.apply(subject.fresh, empty, state=subject.state, key=subject.key)
        if any(np.any(array[0][array[0] > -np.inf]) for array in jax.tree.leaves(fresh)):
            yield "a sequence of length 0 does not give zeros."


def is_causal(subject: Subject) -> Iterator[str]:
    x, other = subject.x, subject.other(subject.x)
    if isinstance(x, dict):
        return
    expected, time = padded.strip_lengths(subject.infer(x)), padded.strip_lengths(x).shape[1]
    for cut in range(1, time, max(1, time // 8)):
        early = append_axes(np.arange(time)[None] < cut, padded.strip_lengths(x).ndim)
        mixed = np.where(early, padded.strip_lengths(x), padded.strip_lengths(other))
        y = padded.strip_lengths(
            subject.infer(Padded(mixed, x.lengths) if padded.is_padded(x) else mixed)
        )
        steps = cut * jax.tree.leaves(y)[0].shape[1] // time
        if subject.differ(
            *(take(outputs, (slice(None), slice(steps))) for outputs in (y, expected))
        ):
            yield "a step's outputs depend on a later step."


def pieces_equal_the_whole(subject: Subject) -> Iterator[str]:
    """For a layer with an `advance` of its own, which `generate` trusts if it has traits."""
    layers = [place.layer for place in all_layers(subject.layer)]
    has_own = any(overrides_advance(layer) and not is_built_in(layer) for layer in layers)
    if not has_own or subject.samples:
        return
    expected = padded.strip_lengths(subject.infer(subject.x))
    time = jax.tree.leaves(expected)[0].shape[1]

    def piece(entry: Inputs, start: int, stop: int) -> Inputs:
        values = padded.strip_lengths(entry)[:, start:stop]
        if not padded.is_padded(entry):
            return values
        return Padded(values, (entry.lengths - start).clip(0, stop - start))

    def in_pieces(params: Params, x: Inputs) -> Inputs:
        carry, outputs, context = None, [], Context(key=subject.key, room=time)
        for span in itertools.pairwise(sorted({0, time // 2, time - 1, time})):
            # Of a dict, the ids go in pieces, as they do in `generate`.
            part = x | {"ids": piece(x["ids"], *span)} if isinstance(x, dict) else piece(x, *span)
            y, carry = advance_model(subject.layer, params, subject.state, carry, part, context)
            outputs.append(y)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *outputs)

    if isinstance(subject.x, dict) and "ids" not in subject.x:
        return
    try:
        found = jax.jit(in_pieces)(subject.params, subject.x)
    except NotCausalError:  # To refuse pieces keeps the law.
        return
    if subject.differ(found, expected):
        yield "advance gives other outputs than forward."


def derivatives_agree(subject: Subject) -> Iterator[str]:
    layer, context = subject.layer, Context(key=subject.key)
    frozen = frozen_leaves(layer, subject.params)
    leaves, structure = jax.tree.flatten((trainable(subject.params, frozen), subject.x))
    moving = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    directions = {i: subject.noise(leaves[i]).astype(np.float64) for i in moving}

    def along(t: Array) -> Array:
        """A number that depends on every output, on a line through the params and inputs."""
        moved = [leaf + t * directions[i] if i in moving else leaf for i, leaf in enumerate(leaves)]
        free, x = jax.tree.unflatten(structure, moved)
        params = merge_frozen(free, cast_floats(subject.params, t.dtype), frozen)
        y = padded.strip_lengths(
            run_model(layer, params, cast_floats(subject.state, t.dtype), x, context)[0]
        )
        return jnp.asarray(
            sum(
                jnp.sin(jnp.where(a == -jnp.inf, 0, upcast(a)) + 1).sum()
                for a in jax.tree.leaves(y)
            ),
            t.dtype,
        )

    def everything(t: Array) -> Array:
        one = (jnp.ones_like(t),)
        (value, back), (_, second) = jax.jvp(jax.value_and_grad(along), (t,), one)
        return jnp.stack([value, back, jax.jvp(along, (t,), one)[1], second])

    sizes = np.array([1e-6, 1e-4, 1e-2])
    with jax.enable_x64(True):
        try:
            table = np.asarray(jax.jit(jax.vmap(everything))(np.r_[0, sizes, -sizes]))
            single = float(jax.jit(along)(np.float64(0)))
        except Exception as error:
            yield f"jit, vmap, forward mode or a second derivative fails: {error}"
            return
    value, back, forward, second = table[0]
    slopes = (table[1:4] - table[4:]) / (2 * sizes[:, None])
    if not np.isclose(value, single, rtol=5e-2 if subject.is_coarse else 1e-4, atol=1e-4):
        yield "it gives another result under vmap."
    for name, found, column in [
        ("gradient", back, 0),
        ("forward-mode derivative", forward, 0),
        ("second derivative", second, 1),
    ]:
        # Rounding within the layer spoils small steps, and a kink spoils large ones.
        agrees = np.isclose(slopes[:, column], found, rtol=1e-2, atol=1e-5).any()
        if not (np.isfinite(found) if subject.is_coarse else agrees):
            yield f"its {name} is {found:.6g}, but finite differences give {slopes[1, column]:.6g}."
