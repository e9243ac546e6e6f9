"""The one reduction from row losses to a figure, and the weights that go into it."""

import functools
from collections.abc import Collection, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._backend.compiling import cached_jit
from jaxnn._core import checks, masked_rows, padded, sums, value_checks
from jaxnn._core.arrays import (
    as_numpy_or_jax,
    call_with_auto_axes,
    is_concrete,
    nan_where,
    to_jax_dtype,
    upcast,
)
from jaxnn._core.errors import entry_point
from jaxnn._core.input_specs import InputSpec, padding_to_weights
from jaxnn._core.inputs import as_inputs
from jaxnn._core.sample_weights import check_and_rescale
from jaxnn._core.types import AnyArray, Array, ArrayLike, Inputs, Loss
from jaxnn._model.traits import function_traits
from jaxnn.losses import _term_factors as term_factors
from jaxnn.losses import _user_losses as user_losses
from jaxnn.losses._functions import KINDS


class LossSums(NamedTuple):
    """Three sums over a term of the loss, which add up over tiles. They travel as one array.

    Where terms have weights of their own, the sums of `"loss"` have a leading axis of those terms.
    """

    stacked: Array

    @property
    def total(self) -> Array:
        """Of the weighted losses."""
        return self.stacked[..., 0]

    @property
    def weight(self) -> Array:
        return self.stacked[..., 1]

    @property
    def count(self) -> Array:  # type: ignore[override]
        """Of the live entries."""
        return self.stacked[..., 2]

    @property
    def total_and_weight(self) -> Array:
        return self.stacked[..., :2]

    @property
    def weight_and_count(self) -> Array:
        return self.stacked[..., 1:]

    @property
    def mean(self) -> Array:
        return sums.safe_divide(self.total, self.weight, empty=0.0)


class _WithOptions(functools.partial):
    """A `functools.partial` that is equal by value, so that an equal one compiles nothing."""

    def _value(self) -> Hashable:
        return self.func, tuple(sorted(self.keywords.items())), function_traits(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WithOptions) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())


def comparable_loss(loss: Loss) -> Loss:
    if not callable(loss):
        raise TypeError(
            f"loss must be a function of (outputs, targets), such as jaxnn.squared_error, "
            f"but got {loss!r}."
        )
    if not isinstance(loss, functools.partial) or loss.args:
        return loss
    if not all(isinstance(value, float | int | None) for value in loss.keywords.values()):
        return loss
    equal = _WithOptions(loss.func, **loss.keywords)
    vars(equal)["traits"] = function_traits(loss)
    return equal


def input_spec_of(loss: Loss) -> InputSpec | None:
    """What a built-in loss takes, with or without options. None for the user's own."""
    function = loss.func if isinstance(loss, functools.partial) else loss
    return next((kind for known, kind in KINDS.items() if known is function), None)


def unweighted_terms(loss: Loss, outputs: Inputs, targets: Inputs) -> user_losses.Terms:
    """The unweighted terms of any loss. One that has a value for each step is a `Padded`."""
    run = user_losses.call_checked if input_spec_of(loss) else user_losses.terms
    return run(loss, outputs, targets)


def term_weights(term: Inputs, weights: Array | None) -> AnyArray:
    """The weights of a term, which are 0 in its padding."""
    if weights is not None:
        checks.leading_shape("weights", weights.shape, term.shape)
    return sums.mask_weights(term.real_steps, weights) if padded.is_padded(term) else weights


def loss_sums(
    loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None
) -> dict[str, LossSums]:
    """The sums of each term of the loss."""
    by_name = _each_term(loss, outputs, targets, weights)
    require_objective(by_name)
    return by_name


def require_objective(names: Collection[str]) -> None:
    if "loss" not in names:
        raise ValueError(
            f'a loss that gives a dict needs its objective under "loss", but gave {list(names)}.'
        )


def _each_term(
    loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None
) -> dict[str, LossSums]:
    targets = padded.zero_padding(targets)
    if input_spec_of(loss):
        outputs, targets, weights = padding_to_weights(outputs, targets, weights)
    live = None if weights is None else jnp.asarray(sums.nonzero_mask(weights))
    if live is not None and not isinstance(outputs, dict):
        checks.leading_shape("weights", live.shape, outputs.shape if live.ndim else ())
    if not input_spec_of(loss):
        by_name = user_losses.terms(loss, padded.zero_padding(outputs), targets, live)
    elif live is None:
        by_name = user_losses.call_checked(loss, outputs, targets)
    else:
        by_name = user_losses.call_checked(
            loss, *masked_rows.mask_gradient(live, (outputs, targets))
        )
    return {name: sums_of_term(term, weights) for name, term in by_name.items()}


def sums_by_term(
    loss: Loss, outputs: Inputs, targets: Inputs, weights: Array, by_term: dict[str, Array]
) -> dict[str, LossSums]:
    """`loss_sums` where terms have weights of their own. `weights` serve the others."""
    parts = term_factors.factors(loss, outputs, targets, by_term)
    # Each term gets a call of its own, in which its dead targets are replaced. The compiler keeps
    # only that term of it.
    found = _each_term(loss, outputs, targets, weights)
    for name, own in by_term.items():
        live = sums.mask_weights(weights, own)
        term = user_losses.terms(
            loss,
            padded.zero_padding(outputs),
            padded.zero_padding(targets),
            sums.nonzero_mask(live),
        )
        found[name] = sums_of_term(term[name], live)
    scaled = [found[name].stacked.at[0].multiply(factor) for name, factor in parts.items()]
    return found | {"loss": LossSums(jnp.stack(scaled))}


def mean_of(name: str, term: LossSums) -> Array:
    """The figure of a term, a side output or the whole loss."""
    return term.mean.sum() if name == "loss" else term.mean


def sums_of_term(term: Inputs, weights: Array | None) -> LossSums:
    each = sums.row_weights(term_weights(term, weights), term.shape)
    totals = sums.weighted_sum_and_weight(padded.strip_lengths(term), each)
    count = totals[1] if each.dtype == bool else sums.nonzero_mask(each).sum(dtype=totals.dtype)
    return LossSums(jnp.append(totals, count))


def _mean(loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None) -> Array:
    return loss_sums(loss, outputs, targets, weights)["loss"].mean


@entry_point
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
            `(batch, time)` or a `Padded` their steps.

    >>> from jaxnn import squared_error
    >>> float(mean_loss(squared_error, [1.0, 3.0, float("nan")], [0, 0, 0], weights=[3, 1, 0]))
    3.0
    """
    loss = comparable_loss(loss)
    if kind := input_spec_of(loss):
        return cached_jit(_mean, loss)(*kind.accept(outputs, targets, weights))
    outputs, checked = as_inputs("outputs", outputs), check_and_rescale(weights)[0]
    targets = None if targets is None else as_inputs("targets", targets)
    # The user's function runs as it is, so that its own checks see values. With no live row there
    # is nothing valid to show them.
    nothing_live = checked is not None and is_concrete(checked) and not np.asarray(checked).any()
    mean = cached_jit(_mean, loss) if nothing_live else functools.partial(_mean, loss)
    return mean(*jax.tree.map(lambda a: jnp.asarray(to_jax_dtype(a)), (outputs, targets, checked)))


def balanced_weights(labels: ArrayLike, num_classes: int) -> Array:
    """Row weights that give each class the same total, and that average 1.

    As in scikit-learn's `compute_sample_weight`, a class with no rows is not counted.

    >>> balanced_weights([0, 0, 0, 0, 1], 2).tolist()
    [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    classes = checks.count("num_classes", num_classes)
    labels = as_numpy_or_jax("labels", labels)
    value_checks.check_values("labels", labels, value_checks.class_rule(classes))
    return _balanced_weights(to_jax_dtype(labels), classes)


@functools.partial(jax.jit, static_argnums=1)
def _balanced_weights(labels: Array, classes: int) -> Array:
    def weights(labels: Array, bad: Array) -> Array:
        counts = upcast(sums.bin_sums(labels, ~bad, classes))
        present = (counts > 0).sum(dtype=counts.dtype)
        return nan_where(labels.size / (present * counts[labels]), bad.any())

    return call_with_auto_axes(weights, *value_checks.class_indices(labels, classes))
