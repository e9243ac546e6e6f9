"""The one reduction from row losses to a figure, and the weights that go into it."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend import programs
from jaxnn._core import checks, dead_rows, padded, sums, values
from jaxnn._core.arrays import as_data, is_readable, narrow, poison, unpinned, widen
from jaxnn._core.inputs import as_inputs
from jaxnn._core.kinds import Kind, by_step
from jaxnn._core.types import Array, ArrayLike, Figures, Inputs, Leaf, Loss, Shape
from jaxnn._core.weights import accept_weights
from jaxnn._losses.functions import KINDS


@dataclasses.dataclass(frozen=True)
class _WithOptions:
    """A `functools.partial` that is equal by value, so that an equal one compiles nothing."""

    func: Loss
    options: tuple[tuple[str, float | None], ...]

    def __call__(self, outputs: Inputs, targets: Inputs) -> Inputs:
        return self.func(outputs, targets, **dict(self.options))


def by_value(loss: Loss) -> Loss:
    if not callable(loss):
        raise TypeError(
            f"loss must be a function of (outputs, targets), such as jaxnn.squared_error, "
            f"but got {loss!r}."
        )
    if isinstance(loss, functools.partial) and not loss.args:
        options = tuple(sorted(loss.keywords.items()))
        if all(isinstance(value, float | int | None) for _, value in options):
            return _WithOptions(loss.func, options)
    return loss


def kind_of(loss: Loss) -> Kind | None:
    """What a built-in loss takes, with or without options. None for the user's own."""
    function = loss.func if isinstance(loss, functools.partial | _WithOptions) else loss
    return next((kind for known, kind in KINDS.items() if known is function), None)


def as_given(targets: Inputs) -> Inputs:
    """Targets as a user's loss gets them. A `Padded` within a dict keeps its lengths."""
    return targets.values if padded.is_padded(targets) else targets


def _terms(loss: Loss, outputs: Inputs, targets: Inputs) -> dict[str, Array]:
    """The loss's terms by name, each with a value for each row."""
    given = padded.plain(outputs), as_given(targets)
    result = loss(*given)
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms or not all(isinstance(name, str) for name in terms):
        raise ValueError(
            f'a loss that gives a dict needs its objective under "loss", but gave {list(terms)}.'
        )
    found = [array.shape for array in jax.tree.leaves(given[0])]
    for shape in map(np.shape, terms.values()):
        fits = any(shape == own[: len(shape)] and (shape or len(own) < 2) for own in found)
        if not fits:
            raise ValueError(
                "a loss must give one value for each row, but for outputs of shape "
                f"{', '.join(map(str, found))} it gave shape {shape}. Leave the mean over rows to "
                "jaxnn, and do not broadcast the targets."
            )
    return {name: jnp.asarray(term) for name, term in terms.items()}


def term_shapes(loss: Loss, outputs: Inputs, targets: Inputs) -> dict[str, Shape]:
    if kind_of(loss):
        outputs, targets = jax.eval_shape(lambda a, b: by_step(a, b, None)[:2], outputs, targets)
    terms = jax.eval_shape(functools.partial(_terms, loss), outputs, targets)
    return {name: term.shape for name, term in terms.items()}


def term_weights(shape: Shape, outputs: Inputs, targets: Inputs, weights: Array | None) -> Leaf:
    """The weights of a term: 0 in the padding, if it has a value for each step."""
    if weights is not None:
        checks.prefix("weights", weights.shape, shape)
    sides = [
        [p for p in padded.entries(side) if padded.is_padded(p) and p.values.shape[:2] == shape[:2]]
        for side in (outputs, targets)
    ]
    for first, *others in filter(None, sides):
        weights = sums.only(first.real_steps, weights)
        for other in others:  # Nothing tells whose steps the term has.
            weights = padded.poison_rows(widen(weights), other.lengths != first.lengths)
    return weights


def loss_parts(loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None) -> Figures:
    """For each term: the weighted sum, the sum of the weights, and the number of live entries."""
    is_own = kind_of(loss) is None  # It may have parameters of its own, for a NaN to reach.
    targets = padded.cleaned(targets)
    if not is_own:
        outputs, targets, weights = by_step(outputs, targets, weights)
    gate, given = weights, (outputs, targets)
    if padded.has_padding(given):
        shapes = term_shapes(loss, *given)
        if len({shape[:2] for shape in shapes.values()}) == 1:
            gate = term_weights(shapes["loss"], *given, weights)
        outputs, targets = padded.plain(outputs), as_given(targets)
    if gate is not None:
        live = sums.is_live(gate)
        if not isinstance(outputs, dict):
            checks.prefix("weights", live.shape, outputs.shape if live.ndim else ())
        if is_own:
            outputs, targets = (dead_rows.replace_dead_in(own, live) for own in (outputs, targets))
        outputs, targets = dead_rows.gradient_only_if(live, (outputs, targets))

    def parts(term: Array) -> Array:
        each = sums.row_weights(term_weights(term.shape, *given, weights), term.shape)
        totals = sums.mean_parts(term, each)
        live = totals[1] if each.dtype == bool else sums.is_live(each).sum(dtype=totals.dtype)
        return jnp.append(totals, live)

    return {name: parts(term) for name, term in _terms(loss, outputs, targets).items()}


def mean_of(parts: Array) -> Array:
    return sums.ratio(parts[0], parts[1], empty=0.0)


def _mean(loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None) -> Array:
    return mean_of(loss_parts(loss, outputs, targets, weights)["loss"])


_compiled_mean = programs.kept(64)(_mean)


def mean_loss(
    loss: Loss, outputs: Inputs, targets: Inputs, *, weights: ArrayLike | None = None
) -> Array:
    """`sum(weights * loss(outputs, targets)) / sum(weights)`.

    A row of weight 0 affects neither the value nor the gradient, whatever it holds. With no live
    row the mean is 0.

    Args:
        loss: A function that gives one value for each row. Bind options with `functools.partial`.
            Of a dict of terms, the one named `"loss"` counts.
        outputs: The loss's first argument.
        targets: The loss's second argument. If either is a `Padded`, its padding has weight 0.
        weights: A leading part of the loss's shape: `(batch,)` weighs sequences, and
            `(batch, time)` their steps.

    >>> from jaxnn import squared_error
    >>> float(mean_loss(squared_error, [1.0, 3.0, float("nan")], [0, 0, 0], weights=[3, 1, 0]))
    3.0
    """
    loss = by_value(loss)
    if kind := kind_of(loss):
        return _compiled_mean(loss)(*kind.accept(outputs, targets, weights))
    outputs, checked = as_inputs("outputs", outputs), accept_weights(weights)[0]
    targets = None if targets is None else as_inputs("targets", targets)
    # The user's function runs as it is, so that its own checks see values. With no live row there
    # is nothing valid to show them.
    nothing_live = checked is not None and is_readable(checked) and not np.asarray(checked).any()
    mean = _compiled_mean(loss) if nothing_live else functools.partial(_mean, loss)
    return mean(*jax.tree.map(lambda a: jnp.asarray(narrow(a)), (outputs, targets, checked)))


def balanced_weights(labels: ArrayLike, num_classes: int) -> Array:
    """Row weights that give each class the same total, and that average 1.

    As in scikit-learn's `compute_sample_weight`, a class with no rows is not counted.

    >>> balanced_weights([0, 0, 0, 0, 1], 2).tolist()
    [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    classes = checks.count("num_classes", num_classes)
    labels = as_data("labels", labels)
    values.refuse("labels", labels, values.class_rule(classes))
    return _balanced_weights(narrow(labels), classes)


@functools.partial(jax.jit, static_argnums=1)
def _balanced_weights(labels: Array, classes: int) -> Array:
    def weights(labels: Array, bad: Array) -> Array:
        counts = widen(sums.bin_sums(labels, ~bad, classes))
        present = (counts > 0).sum(dtype=counts.dtype)
        return poison(labels.size / (present * counts[labels]), bad.any())

    return unpinned(weights, *values.class_indices(labels, classes))
