"""What can be known of a loss that the user wrote: its terms, and which entries it keeps apart."""

import contextlib
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import dead_rows, independence, padded, resizing
from jaxnn._core.arrays import is_float
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Array, Inputs, Leaf, Loss, Shape
from jaxnn._layers.structure import function_traits


def as_given(targets: Inputs) -> Inputs:
    """Targets as a user's loss gets them. A `Padded` within a dict keeps its lengths."""
    return targets.values if padded.is_padded(targets) else targets


def terms(loss: Loss, outputs: Inputs, targets: Inputs) -> dict[str, Array]:
    """The loss's terms by name, each with a value for each row."""
    outputs = padded.plain(outputs)
    result = loss(outputs, as_given(targets))
    by_name = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in by_name or not all(isinstance(name, str) for name in by_name):
        raise ValueError(
            f'a loss that gives a dict needs its objective under "loss", but gave {list(by_name)}.'
        )
    output_shapes = [array.shape for array in jax.tree.leaves(outputs)]
    for shape in map(np.shape, by_name.values()):
        if not any(
            shape == full[: len(shape)] and (shape or len(full) < 2) for full in output_shapes
        ):
            raise ValueError(
                "a loss must give one value for each row, but for outputs of shape "
                f"{', '.join(map(str, output_shapes))} it gave shape {shape}. Leave the mean over "
                "rows to jaxnn, and do not broadcast the targets."
            )
    return {name: jnp.asarray(term) for name, term in by_name.items()}


def shapes_of_terms(loss: Loss, outputs: Inputs, targets: Inputs) -> dict[str, Shape]:
    outlines = jax.eval_shape(functools.partial(terms, loss), outputs, targets)
    return {name: term.shape for name, term in outlines.items()}


def sequences_of(
    loss: Loss, name: str, shape: Shape, outputs: Inputs, targets: Inputs
) -> list[list[padded.Padded]]:
    """The outputs, and then the targets, whose steps the term `name` has a value for."""

    def has_steps(entry: Inputs, term: Shape) -> bool:
        return padded.is_padded(entry) and entry.values.shape[:2] == term[:2]

    entries = padded.entries((outputs, targets))
    fitting = [i for i, entry in enumerate(entries) if has_steps(entry, shape)]
    if fitting and (other := _at_another_length(loss, outputs, targets)):
        other_entries, other_shapes = other
        fitting = [i for i in fitting if has_steps(other_entries[i], other_shapes[name])]
    first_target = len(padded.entries(outputs))
    return [
        [entries[i] for i in fitting if i < first_target],
        [entries[i] for i in fitting if i >= first_target],
    ]


@by_outline
def _at_another_length(
    loss: Loss, outputs: Inputs, targets: Inputs
) -> tuple[list[Inputs], dict[str, Shape]] | None:
    for other_targets, other_outputs in resizing.variants((targets, outputs)):
        with contextlib.suppress(Exception):
            shapes = shapes_of_terms(loss, other_outputs, other_targets)
            return padded.entries((other_outputs, other_targets)), shapes
    return None


@by_outline
def keeps_apart(loss_and_shape: tuple[Loss, Shape], outputs: Inputs, targets: Inputs) -> bool:
    """Whether the loss says, or is proven, to treat each entry alone along a shape's last axis.

    The shape is a leading part of the terms': `(rows,)` asks about rows, `(rows, steps)` steps.
    """
    loss, shape = loss_and_shape
    traits, axis = function_traits(loss), len(shape) - 1
    if traits and axis == 0:
        return traits.rowwise is True
    if traits and axis == 1 and traits.stepwise:
        return True

    def trace(size: int) -> independence.Program:
        def resized(leaf: Leaf) -> Leaf:
            return (
                resizing.with_length(leaf, size, axis) if leaf.shape[: axis + 1] == shape else leaf
            )

        arguments = jax.tree.map(resized, (outputs, targets))
        return jax.make_jaxpr(functools.partial(terms, loss))(*arguments)

    rare, other, *_ = independence.rare_sizes((outputs, targets))
    try:
        program = trace(rare)
        has_axis = all(term.shape[axis:][:1] == (rare,) for term in program.out_avals)
        return has_axis and independence.is_proven(program, rare, trace(other))
    except Exception:  # It takes only some sizes, or cannot be traced.
        return False


def axes_kept_apart(loss: Loss, shape: Shape, outputs: Inputs, targets: Inputs) -> int:
    """Along how many of the leading axes of `shape` the loss treats each entry alone."""
    apart = 0
    while apart < len(shape) and keeps_apart((loss, shape[: apart + 1]), outputs, targets):
        apart += 1
    return apart


def without_dead(
    loss: Loss, outputs: Inputs, targets: Inputs, live: Array
) -> tuple[Inputs, Inputs]:
    """The loss's arguments, in which no entry of weight 0 can cause a NaN.

    Where the loss keeps entries apart, a live one stands in for each dead one. Elsewhere a live
    entry's loss may read a dead one, so only what is unusable is replaced.
    """
    apart = axes_kept_apart(loss, live.shape, outputs, targets)
    if apart or not live.ndim:
        coarse = live.any(axis=tuple(range(apart, live.ndim)))
        outputs, targets = (dead_rows.replace_dead_in(side, coarse) for side in (outputs, targets))
        outputs, targets = dead_rows.gradient_only_if(coarse, (outputs, targets))
    if apart < live.ndim:
        outputs = jax.tree.map(lambda a: dead_rows.replace_unusable(a, live, _is_usable), outputs)
        targets = jax.tree.map(lambda a: dead_rows.replace_unusable(a, live, _is_target), targets)
    return outputs, targets


def _is_usable(output: Array) -> Array:
    return output < jnp.inf if is_float(output) else jnp.ones_like(output, bool)  # -inf is a mask.


def _is_target(target: Array) -> Array:
    return jnp.isfinite(target) if is_float(target) else target >= 0
