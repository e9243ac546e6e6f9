"""Runs a user's `Metric` so that padding and examples of weight 0 cannot affect its sums.

Padding is marked by `Padded`, which holds sequences padded to one length together with their true
lengths.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxnn._core import jaxprs, masked_rows, padded, proof, sums
from jaxnn._core.errors import PaddedAsArrayError, explain_padded_errors
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, PyTree
from jaxnn._model.traits import function_traits
from jaxnn.losses._user_losses import guess_time_axes
from jaxnn.metrics._names import Metric


def compute_metric_sums(
    metric: Metric, outputs: Inputs, targets: Inputs, weights: Array | Padded
) -> PyTree:
    """Calls `metric.statistics` on one batch, and returns sums that can be added across batches.

    Args:
        metric: The user's metric.
        outputs: The model's outputs: an array, a `Padded`, or a pytree of them.
        targets: The targets, in the same forms.
        weights: Sample weights with the shape of the unreduced loss, as a `Padded` if there is one
            per time step. In that case, a metric that is a weighted sum over time steps gets the
            outputs and targets as arrays, without lengths. Other metrics get them unchanged.
    """
    plain_weights = padded.strip_lengths(weights)
    has_weight = sums.nonzero_mask(plain_weights)
    if isinstance(weights, Padded) and _is_sum_over_time_steps(metric, outputs, targets, weights):
        outputs, targets = padded.strip_lengths((outputs, targets))
    # The targets of examples with weight 0 may be invalid, so replace them.
    targets = padded.zero_padding(masked_rows.replace_masked_in_tree(targets, has_weight))
    with explain_padded_errors():
        metric_sums = metric.statistics(outputs, targets, plain_weights)
        if padded.has_padding(metric_sums):
            raise PaddedAsArrayError.here(
                f"the statistics of {metric.name!r} must be summed over time steps."
            )
    return jax.tree.map(lambda leaf: _prepare_to_add(leaf, has_weight.any()), metric_sums)


def _is_sum_over_time_steps(
    metric: Metric, outputs: Inputs, targets: Inputs, weights: Padded
) -> bool:
    """Returns whether the metric is a weighted sum with one independent term per time step.

    The `statistics` function may declare this with `traits.stepwise`. Otherwise this has to be
    proven from the function's jaxpr, for some guess at which arguments have a time axis.
    """
    traits = function_traits(metric.statistics)
    if traits and traits.stepwise:
        return True
    for _, arguments in guess_time_axes((outputs, targets, weights)):
        proven = proof.prove_stepwise(metric.statistics, arguments, wanted=proof.TOTAL)
        if proven:
            # Every sum must depend on the weights, or else it would count the padding.
            weights_index = len(proven.jaxpr.in_avals) - 1  # The weights are the last argument.
            return all(jaxprs.depends_on(proven.jaxpr, [weights_index]))
    return False


def _prepare_to_add(batch_sum: ArrayLike, batch_has_weight: Array) -> Array:
    """Upcasts a sum to at least 32 bits, and zeroes it if every weight in the batch is 0."""
    batch_sum = jnp.asarray(batch_sum)
    if batch_sum.dtype.itemsize < 4:
        is_float = jnp.issubdtype(batch_sum.dtype, jnp.floating)
        batch_sum = batch_sum.astype(jnp.float32 if is_float else jnp.int32)
    return jnp.where(batch_has_weight, batch_sum, 0)
