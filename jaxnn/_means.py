"""The one reduction from row losses to a figure, and the weights that go into it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _checks, _devices, _rows, _sums, _values
from jaxnn._arrays import as_data, is_readable, narrow, poison, widen
from jaxnn._losses import KINDS
from jaxnn._types import Array, ArrayLike, Loss, Shape


@dataclasses.dataclass(frozen=True)
class _WithOptions:
    """A `functools.partial` that is equal by value, so that an equal one compiles nothing."""

    func: Loss
    options: tuple[tuple[str, Any], ...]

    def __call__(self, outputs: Array, targets: Array) -> Array:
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


def kind_of(loss: Loss) -> _values.Kind | None:
    """What a built-in loss takes, with or without options. None for the user's own."""
    function = loss.func if isinstance(loss, functools.partial | _WithOptions) else loss
    return next((kind for known, kind in KINDS.items() if known is function), None)


def check_row_losses(losses: Shape, outputs: Shape) -> None:
    if losses != outputs[: len(losses)] or (not losses and len(outputs) > 1):
        raise ValueError(
            f"a loss must give one value for each row, but for outputs of shape {outputs} it gave "
            f"shape {losses}. Leave the mean over rows to jaxnn, and do not broadcast the targets."
        )


def loss_parts(loss: Loss, outputs: Array, targets: Array, weights: Array | None) -> Array:
    """The weighted sum of the row losses, and the sum of their weights."""
    if weights is not None:
        live = _sums.is_live(weights)
        _checks.prefix("weights", live.shape, outputs.shape if live.ndim else ())
        if kind_of(loss) is None:  # It may have parameters of its own, for a NaN to reach.
            outputs, targets = _rows.replace_dead(outputs, live), _rows.replace_dead(targets, live)
        outputs = _rows.gradient_only_if(live, outputs)
        targets = _rows.gradient_only_if(_rows.live_rows(targets, live), targets)
    losses = jnp.asarray(loss(outputs, targets))
    check_row_losses(losses.shape, outputs.shape)
    if weights is not None:
        _checks.prefix("weights", weights.shape, losses.shape)
    return _sums.mean_parts(losses, _sums.row_weights(weights, losses.shape))


def mean_of(parts: Array) -> Array:
    return _sums.ratio(parts[0], parts[1], empty=0.0)


def _mean(loss: Loss, outputs: Array, targets: Array, weights: Array | None) -> Array:
    return mean_of(loss_parts(loss, outputs, targets, weights))


_compiled_mean = jax.jit(_mean, static_argnums=0)


def mean_loss(
    loss: Loss, outputs: ArrayLike, targets: ArrayLike, *, weights: ArrayLike | None = None
) -> Array:
    """`sum(weights * loss(outputs, targets)) / sum(weights)`.

    A row of weight 0 affects neither the value nor the gradient, whatever it holds. With no live
    row the mean is 0.

    Args:
        loss: A function that gives one value for each row. Bind options with `functools.partial`.
        outputs: The loss's first argument.
        targets: The loss's second argument.
        weights: A leading part of the loss's shape: `(batch,)` weighs sequences, and
            `(batch, time)` their steps.

    >>> from jaxnn import squared_error
    >>> float(mean_loss(squared_error, [1.0, 3.0, float("nan")], [0, 0, 0], weights=[3, 1, 0]))
    3.0
    """
    loss = by_value(loss)
    if kind := kind_of(loss):
        return _compiled_mean(loss, *kind.accept(outputs, targets, weights))
    scores, goals = (
        narrow(as_data(*pair)) for pair in [("outputs", outputs), ("targets", targets)]
    )
    checked: Any = _values.accept_weights(weights, scores.shape)
    # The user's function runs as it is, so that its own checks see values. With no live row there
    # is nothing valid to show them.
    nothing_live = checked is not None and is_readable(checked) and not np.asarray(checked).any()
    mean: Any = _compiled_mean if nothing_live else _mean
    return mean(loss, *jax.tree.map(jnp.asarray, (scores, goals, checked)))


def balanced_weights(labels: ArrayLike, num_classes: int) -> Array:
    """Row weights that give each class the same total, and that average 1.

    As in scikit-learn's `compute_sample_weight`, a class with no rows is not counted.

    >>> balanced_weights([0, 0, 0, 0, 1], 2).tolist()
    [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    classes = _checks.count("num_classes", num_classes)
    labels = as_data("labels", labels)
    _values.refuse("labels", labels, _values.class_rule(classes))
    return _balanced_weights(narrow(labels), classes)


@functools.partial(jax.jit, static_argnums=1)
def _balanced_weights(labels: Array, classes: int) -> Array:
    def weights(labels: Array, bad: Array) -> Array:
        counts = widen(_sums.bin_sums(labels, ~bad, classes))
        present = (counts > 0).sum(dtype=counts.dtype)
        return poison(labels.size / (present * counts[labels]), bad.any())

    return _devices.unpinned(weights, *_values.class_indices(labels, classes))
