"""Reduces per-example losses to a weighted mean, and computes class-balancing weights.

A loss returns an array with one value per row (example) or per time step, or a dict of such arrays
("terms") with the training objective under `"loss"`. Each term is reduced to sums rather than to a
mean, so that results from several slices of the data can be added before dividing.

Padding and masked rows (rows of weight 0) affect neither the mean nor its gradient. Padding is
marked by `Padded`, which holds sequences padded to one length together with their true lengths.
"""

from __future__ import annotations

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
from jaxnn._core.containers import is_tree
from jaxnn._core.input_specs import InputSpec, padding_to_weights
from jaxnn._core.inputs import as_inputs
from jaxnn._core.padded import Padded
from jaxnn._core.sample_weights import check_and_rescale
from jaxnn._core.types import Array, ArrayLike, Inputs, Loss
from jaxnn._model.boundary import api_boundary
from jaxnn._model.traits import function_traits
from jaxnn.losses import _term_factors as term_factors
from jaxnn.losses import _user_losses as user_losses
from jaxnn.losses._functions import INPUT_SPECS


@api_boundary
def mean_loss(
    loss: Loss, outputs: Inputs, targets: Inputs, *, weights: ArrayLike | Padded | None = None
) -> Array:
    """Computes `sum(weights * loss(outputs, targets)) / sum(weights)`.

    A row (example) of weight 0 affects neither the value nor the gradient, even if it holds NaN.
    If every weight is 0, the mean is 0. The derivative with respect to a weight of 0 is NaN, so
    mask learned weights with `jnp.where(mask, weights, 0)` rather than by multiplying.

    Args:
        loss: A function that returns one value per row, or a dict of such values with the one to
            average under `"loss"`. Bind its options with `functools.partial`.
        outputs: The loss's first argument: an array, a `Padded`, or a pytree of them.
        targets: The loss's second argument. If `outputs` or `targets` is a `Padded`, the padding
            gets weight 0.
        weights: Shape `(batch,)` for one weight per row, or `(batch, time)` or a `Padded` for one
            weight per time step. In general, any prefix of the loss's shape.

    Returns:
        The mean, as a scalar array.

    >>> from jaxnn import squared_error
    >>> predictions, targets = [1.0, 3.0, float("nan")], [0.0, 0.0, 0.0]
    >>> float(mean_loss(squared_error, predictions, targets, weights=[3, 1, 0]))  # (3 + 9) / 4
    3.0
    """
    loss = make_loss_comparable(loss)
    if spec := get_loss_input_spec(loss):  # A built-in loss.
        return cached_jit(_compute_mean, loss)(*spec.check_and_convert(outputs, targets, weights))

    outputs = as_inputs("outputs", outputs)
    scaled_weights, _ = check_and_rescale(weights)  # Scaling the weights leaves the mean unchanged.
    targets = None if targets is None else as_inputs("targets", targets)
    outputs, targets = padded.spoil_bad_rows((outputs, targets))
    all_masked = (
        scaled_weights is not None
        and is_concrete(scaled_weights)
        and not np.asarray(scaled_weights).any()
    )
    arguments = jax.tree.map(
        lambda array: jnp.asarray(to_jax_dtype(array)), (outputs, targets, scaled_weights)
    )
    # A user's loss runs without `jit`, so that any checks inside it see concrete values. If every
    # row is masked there are no valid values to show those checks, so the loss is traced instead.
    if all_masked:
        return cached_jit(_compute_mean, loss)(*arguments)
    return _compute_mean(loss, *arguments)


def _compute_mean(loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None) -> Array:
    return loss_sums(loss, outputs, targets, weights)["loss"].mean


def balanced_weights(labels: ArrayLike, num_classes: int | np.integer) -> Array:
    """Returns sample weights that give every class the same total weight, and that average 1.

    As in scikit-learn's `compute_sample_weight`, classes that have no examples are not counted.

    Args:
        labels: Class indices from 0 to `num_classes - 1`, of any shape.
        num_classes: The number of classes.

    Returns:
        Weights with the shape of `labels`.

    >>> balanced_weights([0, 0, 0, 0, 1], 2).tolist()
    [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    num_classes = checks.integer("num_classes", num_classes)
    labels = as_numpy_or_jax("labels", labels)
    value_checks.check_values("labels", labels, value_checks.class_rule(num_classes))
    return _balanced_weights(to_jax_dtype(labels), num_classes)


@functools.partial(jax.jit, static_argnums=1)
def _balanced_weights(labels: Array, num_classes: int) -> Array:
    def compute_weights(labels: Array, is_invalid: Array) -> Array:
        counts = upcast(sums.bin_sums(labels, ~is_invalid, num_classes))
        num_present = (counts > 0).sum(dtype=counts.dtype)
        return nan_where(labels.size / (num_present * counts[labels]), is_invalid.any())

    # JAX rejects the indexing above for explicitly sharded labels, so let XLA choose the shardings.
    return call_with_auto_axes(compute_weights, *value_checks.class_indices(labels, num_classes))


class LossSums(NamedTuple):
    """The three sums that the weighted mean of one loss term is computed from.

    They are stored in one array, `stacked = [total, weight, count]`, which can be added across
    batches. If the terms have separate sample weights, their means need separate divisors. The
    objective, `"loss"`, then has shape `(terms, 3)`, with one row for each term that it combines.
    """

    stacked: Array

    @property
    def total(self) -> Array:
        """The sum of the weighted losses."""
        return self.stacked[..., 0]

    @property
    def weight(self) -> Array:
        """The sum of the weights."""
        return self.stacked[..., 1]

    @property
    def count(self) -> Array:  # type: ignore[override]
        """The number of rows or time steps with nonzero weight."""
        return self.stacked[..., 2]

    @property
    def total_and_weight(self) -> Array:
        return self.stacked[..., :2]

    @property
    def weight_and_count(self) -> Array:
        return self.stacked[..., 1:]

    @property
    def mean(self) -> Array:
        """`total / weight`, or 0 if the weight is 0."""
        return sums.safe_divide(self.total, self.weight, empty=0.0)


def loss_sums(
    loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None
) -> dict[str, LossSums]:
    """Returns the sums of each term of the loss. Raises if there is no term named `"loss"`."""
    sums_by_name = _sum_all_terms(loss, outputs, targets, weights)
    require_objective(sums_by_name)
    return sums_by_name


def loss_sums_with_term_weights(
    loss: Loss, outputs: Inputs, targets: Inputs, weights: Array, weights_by_term: dict[str, Array]
) -> dict[str, LossSums]:
    """Returns the sums of each term of the loss, when some terms have their own sample weights.

    A term in `weights_by_term` uses those weights, but still leaves out the rows where `weights`
    is 0. Every other term uses `weights`.
    """
    # Read from the loss's jaxpr how it combines its terms: `sum(factors[name] * term)`.
    factors = term_factors.find_term_factors(loss, outputs, targets, weights_by_term)
    sums_by_name = _sum_all_terms(loss, outputs, targets, weights)
    # Call the loss again for each term with its own weights, since targets may be invalid where
    # those weights are 0. A per-pixel term can then have such targets replaced, even if another
    # term, such as a Dice loss, combines the pixels. The compiler drops that call's other terms.
    for name, own_weights in weights_by_term.items():
        own_weights = sums.apply_mask(weights, own_weights)
        terms = user_losses.compute_terms(
            user_losses.select_term(loss, name),
            padded.zero_padding(outputs),
            padded.zero_padding(targets),
            sums.nonzero_mask(own_weights),
        )
        sums_by_name[name] = sum_term(terms[name], own_weights)
    # Scale the `total` of each term by the term's factor in the objective.
    scaled = []
    for name in sorted(factors):
        stacked = sums_by_name[name].stacked
        scaled.append(stacked.at[0].multiply(jnp.asarray(factors[name], stacked.dtype)))
    return sums_by_name | {"loss": LossSums(jnp.stack(scaled))}


def _sum_all_terms(
    loss: Loss, outputs: Inputs, targets: Inputs, weights: Array | None
) -> dict[str, LossSums]:
    """Calls the loss, with padding and masked rows made harmless, and sums each of its terms."""
    is_built_in = get_loss_input_spec(loss) is not None
    targets = padded.zero_padding(targets)
    if is_built_in:
        outputs, targets, weights = padding_to_weights(outputs, targets, weights)
    mask = None if weights is None else jnp.asarray(sums.nonzero_mask(weights))
    if mask is not None and not is_tree(outputs):
        checks.leading_shape("weights", mask.shape, outputs.shape if mask.ndim else ())

    if is_built_in:
        # A built-in loss treats rows independently, so only a NaN gradient could leak from a
        # masked row.
        if mask is not None:
            outputs, targets = masked_rows.mask_gradient(mask, (outputs, targets))
        terms = user_losses.call_checked(loss, outputs, targets)  # Checks the result's shapes.
    else:  # A user's loss could spread a NaN, so `compute_terms` replaces masked data first.
        terms = user_losses.compute_terms(loss, padded.zero_padding(outputs), targets, mask)
    return {name: sum_term(term, weights) for name, term in terms.items()}


def sum_term(term: Array | Padded, weights: Array | None) -> LossSums:
    """Reduces one term's values, per row or per time step, to their `LossSums`."""
    # Broadcast the weights to the term's shape, with 0 in the padding.
    weights = sums.row_weights(weights_without_padding(term, weights), term.shape)
    total_and_weight = sums.weighted_sum_and_weight(padded.strip_lengths(term), weights)
    if weights.dtype == bool:
        count = total_and_weight[1]
    else:
        count = sums.nonzero_mask(weights).sum(dtype=total_and_weight.dtype)
    return LossSums(jnp.append(total_and_weight, count))


def weights_without_padding(term: Array | Padded, weights: Array | None) -> Array | None:
    """Checks `weights` against a term's shape, and returns them with 0 in the term's padding."""
    if weights is not None:
        checks.leading_shape("weights", weights.shape, term.shape)
    return sums.apply_mask(term.real_steps, weights) if isinstance(term, Padded) else weights


def reported_mean(name: str, term_sums: LossSums) -> Array:
    """Returns the mean to report for a loss term, or for a value that a layer logged.

    The sums of `"loss"` may hold several separately weighted terms, whose means are added.
    """
    return term_sums.mean.sum() if name == "loss" else term_sums.mean


def unweighted_terms(loss: Loss, outputs: Inputs, targets: Inputs) -> user_losses.Terms:
    """Returns the terms of any loss. For padded arguments, a per-time-step term is a `Padded`."""
    if get_loss_input_spec(loss):
        return user_losses.call_checked(loss, outputs, targets)
    return user_losses.compute_terms(loss, outputs, targets)


def require_objective(term_names: Collection[str]) -> None:
    """Raises unless one of a loss's terms is named `"loss"`."""
    if "loss" not in term_names:
        raise ValueError(
            'a loss that returns a dict needs its objective under "loss", but its keys are '
            f'{list(term_names)}. Add "loss", such as the sum of the terms. It may be left out '
            "only for data whose weights are a dict by term."
        )


def get_loss_input_spec(loss: Loss) -> InputSpec | None:
    """Returns the kinds of outputs and targets that a built-in loss expects.

    The loss may be wrapped in `functools.partial`. Returns None for a user's own loss.
    """
    function = loss.func if isinstance(loss, functools.partial) else loss
    # This compares by identity, since a user's callable may be unhashable.
    return next((spec for built_in, spec in INPUT_SPECS.items() if built_in is function), None)


def make_loss_comparable(loss: Loss) -> Loss:
    """Checks that `loss` is callable, and makes a `functools.partial` compare by value if it can.

    Two identical partials are not equal, so each new one would otherwise be compiled again.
    """
    if not callable(loss):
        raise TypeError(
            f"loss must be a function of (outputs, targets), such as jaxnn.squared_error, "
            f"but got {loss!r}."
        )
    if not isinstance(loss, functools.partial) or loss.args:
        return loss
    if not all(isinstance(value, float | int | None) for value in loss.keywords.values()):
        return loss
    comparable = _ComparablePartial(loss.func, **loss.keywords)
    # Copy the attribute in which a loss may declare that rows or time steps are independent.
    vars(comparable)["traits"] = function_traits(loss)
    return comparable


class _ComparablePartial(functools.partial):
    """A `functools.partial` that is compared and hashed by its function, keywords and traits."""

    def _key(self) -> Hashable:
        return self.func, tuple(sorted(self.keywords.items())), function_traits(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ComparablePartial) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())
