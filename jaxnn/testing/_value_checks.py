"""The checks of `check_layer` that run a layer on varied inputs and compare the results.

Each `check_*` function yields a message for every violation that it finds. A row is one example of
the batch, and a `Padded` is a batch of sequences with their lengths. Its real time steps are those
that are not padding. `harness.run(x, row_mask)` returns the outputs, the new state and the gradient
of a loss over the rows in `row_mask`. The other rows are masked, as if their sample weight were 0.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded
from jaxnn._core.arrays import append_axes, cast_floats, is_float, upcast
from jaxnn._core.containers import is_tree
from jaxnn._core.errors import NotCausalError
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Params
from jaxnn._data.batches import pad_time_axis
from jaxnn._generation.advance import advance_model
from jaxnn._model.call import run_model
from jaxnn._model.context import Context, mask_over_steps
from jaxnn._model.structure import (
    all_layers,
    frozen_leaves,
    is_built_in,
    model_traits,
    overrides_advance,
    parts_of,
    traits_of,
)
from jaxnn._training.frozen import merge_frozen, without_frozen_leaves
from jaxnn.testing._harness import LayerHarness, index_tree

_PADDING_ADVICE = "Use context.real_steps."


def check_rows_independent(harness: LayerHarness) -> Iterator[str]:
    """Checks that rows are independent at inference, and that a masked row is inert in training."""
    if model_traits(harness.layer).mixes_rows:  # The layer declares that its rows interact.
        return
    x, last_row = harness.x, slice(-1, None)
    all_but_last = np.arange(harness.num_rows) < harness.num_rows - 1
    x_perturbed = harness.perturb_rows(~all_but_last)
    y = harness.infer(x)
    differs_as_single_row = not harness.is_random_at_inference and harness.differ(
        harness.infer(index_tree(x, last_row)), index_tree(y, last_row)
    )
    if differs_as_single_row or harness.differ(
        index_tree(harness.infer(x_perturbed), all_but_last), index_tree(y, all_but_last)
    ):
        yield "at inference, one row's outputs depend on others."
    y, state, grads = harness.run(x, all_but_last, training=True)
    other_y, other_state, other_grads = harness.run(x_perturbed, all_but_last, training=True)
    comparisons = {
        "the other rows": (index_tree(y, all_but_last), index_tree(other_y, all_but_last)),
        "the statistics": (state, other_state),
        "the gradient": (grads, other_grads),
    }
    for what, pair in comparisons.items():
        if harness.differ(*pair):
            yield f"in training, a row of weight 0 changes {what}. Respect context.mask."


def _drop_padding(single_row: Inputs) -> Inputs:
    """Replaces each `Padded` in a batch of one row by an array of only its real time steps."""
    return padded.map_padded(lambda sequence: sequence.values[:, : sequence.lengths[0]], single_row)


def _compare_with_unpadded_row(harness: LayerHarness, longer_x: Inputs, row: int) -> Iterator[str]:
    """Checks that a row of `longer_x`, the inputs with extra padding, acts as it does unpadded."""
    single_row = index_tree(harness.x, slice(row, row + 1))
    # Keep the `Padded` wrapper, since the layer's code may not accept a plain array.
    unpadded_x = padded.map_padded(
        lambda sequence: Padded(_drop_padding(sequence), sequence.lengths), single_row
    )
    y, _, grads = harness.run(longer_x, np.arange(harness.num_rows) == row)
    try:
        unpadded_y, _, unpadded_grads = harness.run(unpadded_x, np.ones(1, bool))
    except ValueError:  # The sequence is too short for this layer.
        return
    expected = _drop_padding(unpadded_y)
    # An output that is a plain array still has entries for the padding. Crop it to the real steps.
    actual = jax.tree.map(
        lambda a, b: a[tuple(map(slice, b.shape))],
        _drop_padding(index_tree(y, slice(row, row + 1))),
        expected,
    )
    if harness.differ(actual, expected):
        yield f"a sequence gives different outputs with and without padding. {_PADDING_ADVICE}"
    if harness.differ(grads, unpadded_grads):
        yield f"a sequence gives different gradients with and without padding. {_PADDING_ADVICE}"


def check_padding_has_no_effect(harness: LayerHarness) -> Iterator[str]:
    """Checks that neither the amount nor the content of padding changes any result."""
    if harness.padding_error:
        yield str(harness.padding_error)
    x, all_rows = harness.x, np.ones(harness.num_rows, bool)
    if not padded.has_padding(x):
        return
    longer_x = padded.map_padded(
        lambda sequence: pad_time_axis(sequence, sequence.values.shape[1] + 3), x
    )
    lengths = np.min([value.lengths for value in padded.leaves(x) if padded.is_padded(value)], 0)
    if lengths.any() and not harness.is_random_at_inference:
        shortest_nonempty_row = int(np.where(lengths > 0, lengths, np.inf).argmin())
        yield from _compare_with_unpadded_row(harness, longer_x, shortest_nonempty_row)
    if not harness.is_random_in_training:
        state_and_grads = harness.run(x, all_rows, training=True)[1:]
        if harness.differ(state_and_grads, harness.run(longer_x, all_rows, training=True)[1:]):
            yield (
                "in training, more padding changes the statistics or the gradient. "
                f"{_PADDING_ADVICE}"
            )
    # A layer that declares `Traits` and has no sublayers gets a bare array instead of a `Padded`,
    # and must ignore the padding itself.
    gets_array = traits_of(harness.layer) is not None and not parts_of(harness.layer)
    if gets_array and padded.is_padded(x) and is_float(x) and not harness.is_random_at_inference:
        yield from _check_nan_in_padding(harness, longer_x)


def _check_nan_in_padding(harness: LayerHarness, x: Padded) -> Iterator[str]:
    """Calls `forward` directly with NaN in the padding, and checks that real outputs ignore it."""
    real_steps, expected = x.real_steps, harness.infer(x)
    with_nans = np.where(append_axes(real_steps, x.ndim), x.values, np.nan).astype(x.dtype)
    context = Context(
        key=harness.key,
        mask=mask_over_steps(mask=None, real_steps=real_steps),
        real_steps=real_steps,
    )
    y = jax.jit(harness.layer.forward)(harness.params, harness.state, with_nans, context)[0]
    y = jax.tree.map(
        lambda a, b: padded.zero_padded_steps(a, b.real_steps) if padded.is_padded(b) else a,
        padded.strip_lengths(y),
        expected,
    )
    if harness.differ(y, padded.strip_lengths(expected)):
        yield f"a NaN in the padding reaches real outputs. Select with jnp.where. {_PADDING_ADVICE}"


def check_empty_sequence(harness: LayerHarness) -> Iterator[str]:
    """Checks that a sequence of length 0 gives zeros and finite gradients."""
    if not padded.has_padding(harness.x):
        return
    not_first_row = np.arange(harness.num_rows) != 0
    x = padded.map_padded(  # Give the first row length 0.
        lambda sequence: Padded(sequence.values, sequence.lengths * not_first_row), harness.x
    )
    y, _, grads = harness.run(x, np.ones(harness.num_rows, bool))
    # Outputs may be -inf, as masked logits are. Gradients must be finite.
    if not all((array < np.inf).all() for array in jax.tree.leaves((y, jax.tree.map(abs, grads)))):
        yield "a sequence of length 0 gives outputs or gradients that are not finite."
    if padded.is_padded(x) and not parts_of(harness.layer):  # A later sublayer may add a bias.
        y = harness.layer.apply(harness.initial_params, x, state=harness.state, key=harness.key)
        if any(np.any(array[0][array[0] > -np.inf]) for array in jax.tree.leaves(y)):
            yield "a sequence of length 0 does not give zeros."


def check_causal(harness: LayerHarness) -> Iterator[str]:
    """Checks that changing later time steps does not change the outputs at earlier ones."""
    x, x_perturbed = harness.x, harness.perturb(harness.x)
    if is_tree(x):
        return
    expected, values = padded.strip_lengths(harness.infer(x)), padded.strip_lengths(x)
    length = values.shape[1]
    for split in range(1, length, max(1, length // 8)):
        is_early = append_axes(np.arange(length)[None] < split, values.ndim)
        mixed = np.where(is_early, values, padded.strip_lengths(x_perturbed))
        y = padded.strip_lengths(
            harness.infer(Padded(mixed, x.lengths) if padded.is_padded(x) else mixed)
        )
        # A strided layer has a different number of time steps in its outputs.
        early_outputs = np.s_[:, : split * jax.tree.leaves(y)[0].shape[1] // length]
        if harness.differ(index_tree(y, early_outputs), index_tree(expected, early_outputs)):
            yield "a time step's outputs depend on a later step."


def check_advance_matches_forward(harness: LayerHarness) -> Iterator[str]:
    """Checks that a custom `advance`, run segment by segment, gives the outputs of `forward`.

    `advance` processes the next few time steps, given a carry such as a key-value cache.
    `generate` relies on the two agreeing for any layer that declares traits.
    """
    layers = [node.layer for node in all_layers(harness.layer)]
    has_custom = any(overrides_advance(layer) and not is_built_in(layer) for layer in layers)
    if not has_custom or harness.is_random_at_inference:
        return
    expected = padded.strip_lengths(harness.infer(harness.x))
    length = jax.tree.leaves(expected)[0].shape[1]

    def get_segment(x: Inputs, start: int, stop: int) -> Inputs:
        values = padded.strip_lengths(x)[:, start:stop]
        if not padded.is_padded(x):
            return values
        return Padded(values, (x.lengths - start).clip(0, stop - start))

    def run_in_segments(params: Params, x: Inputs) -> Inputs:
        # `room` is the total length that a cache must hold.
        carry, outputs, context = None, [], Context(key=harness.key, room=length)
        for start, stop in itertools.pairwise(sorted({0, length // 2, length - 1, length})):
            if isinstance(x, dict):  # As in `generate`, only the "ids" are split.
                segment = x | {"ids": get_segment(x["ids"], start, stop)}
            else:
                segment = get_segment(x, start, stop)
            y, carry = advance_model(harness.layer, params, harness.state, carry, segment, context)
            outputs.append(y)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), *outputs)

    if is_tree(harness.x) and not (isinstance(harness.x, dict) and "ids" in harness.x):
        return  # Nothing says which of the inputs arrive in segments.
    try:
        actual = jax.jit(run_in_segments)(harness.params, harness.x)
    except NotCausalError:  # A layer may reject being run in segments.
        return
    if harness.differ(actual, expected):
        yield "advance() and forward() give different outputs."


def check_derivatives(harness: LayerHarness) -> Iterator[str]:
    """Checks first and second derivatives against finite differences, under `jit` and `vmap`."""
    layer, context = harness.layer, Context(key=harness.key)
    frozen = frozen_leaves(layer, harness.params)
    leaves, treedef = jax.tree.flatten((without_frozen_leaves(harness.params, frozen), harness.x))
    directions = {
        i: harness.make_noise(leaf).astype(np.float64)
        for i, leaf in enumerate(leaves)
        if is_float(leaf)
    }

    def loss_at(t: Array) -> Array:
        """Moves params and inputs by `t` in a random direction, and reduces outputs to a scalar."""
        moved = [a + t * directions[i] if i in directions else a for i, a in enumerate(leaves)]
        trainable_params, x = jax.tree.unflatten(treedef, moved)
        params = merge_frozen(trainable_params, cast_floats(harness.params, t.dtype), frozen)
        state = cast_floats(harness.state, t.dtype)
        y = padded.strip_lengths(run_model(layer, params, state, x, context)[0])
        # The `+ 1` keeps the derivatives of the sine nonzero at an output of 0.
        terms = (
            jnp.sin(jnp.where(a == -jnp.inf, 0, upcast(a)) + 1).sum() for a in jax.tree.leaves(y)
        )
        return jnp.asarray(sum(terms), t.dtype)

    def value_and_derivatives(t: Array) -> Array:
        tangents = (jnp.ones_like(t),)
        (value, gradient), (_, second) = jax.jvp(jax.value_and_grad(loss_at), (t,), tangents)
        return jnp.stack([value, gradient, jax.jvp(loss_at, (t,), tangents)[1], second])

    step_sizes = np.array([1e-6, 1e-4, 1e-2])
    with jax.enable_x64(True):
        try:
            points = np.r_[0, step_sizes, -step_sizes]
            results = np.asarray(jax.jit(jax.vmap(value_and_derivatives))(points))
            unbatched_value = float(jax.jit(loss_at)(np.float64(0)))
        except Exception as error:
            yield f"jit, vmap, forward mode or a second derivative fails: {error}"
            return
    value, gradient, forward_mode, second = results[0]
    # Central differences for each step size: column 0 is of the value, and 1 of the gradient.
    slopes = (results[1:4] - results[4:]) / (2 * step_sizes[:, None])
    rtol = 5e-2 if harness.is_low_precision else 1e-4
    if not np.isclose(value, unbatched_value, rtol=rtol, atol=1e-4):
        yield "the layer gives a different result under vmap."
    for name, derivative, estimates in [
        ("gradient", gradient, slopes[:, 0]),
        ("forward-mode derivative", forward_mode, slopes[:, 0]),
        ("second derivative", second, slopes[:, 1]),
    ]:
        # One step size that agrees is enough: rounding spoils small steps, and a kink large ones.
        agrees = np.isclose(estimates, derivative, rtol=1e-2, atol=1e-5).any()
        if not (np.isfinite(derivative) if harness.is_low_precision else agrees):
            yield f"the {name} is {derivative:.6g}, but finite differences give {estimates[1]:.6g}."
