"""Runs a metric that the user wrote, so that padding cannot reach it."""

import jax
import jax.numpy as jnp

from jaxnn._core import jaxprs, masked_rows, padded, proof, sums
from jaxnn._core.errors import PaddedAsArrayError, explain_padded_errors
from jaxnn._core.types import AnyArray, Array, Inputs, PyTree
from jaxnn._model.traits import function_traits
from jaxnn.losses._user_losses import with_symbolic_steps
from jaxnn.metrics._names import Metric


def statistics(metric: Metric, outputs: Inputs, targets: Inputs, weights: Inputs) -> PyTree:
    """`weights` are floats of the loss's shape, and a `Padded` if the loss has one for each step.

    The metric then gets plain arrays, if it is declared or proven to add up one term for each
    step. Otherwise outputs and targets keep their lengths.
    """
    floats, live = padded.strip_lengths(weights), sums.nonzero_mask(padded.strip_lengths(weights))
    if padded.is_padded(weights) and _sums_over_steps(metric, outputs, targets, weights):
        outputs, targets = padded.strip_lengths((outputs, targets))
    targets = padded.zero_padding(masked_rows.replace_masked_in_tree(targets, live))
    with explain_padded_errors():
        totals = metric.statistics(outputs, targets, floats)
        if padded.has_padding(totals):
            raise PaddedAsArrayError.here(
                f"the statistics of {metric.name!r} must be summed over steps."
            )
    return jax.tree.map(lambda leaf: _summable(leaf, live.any()), totals)


def _sums_over_steps(metric: Metric, outputs: Inputs, targets: Inputs, weights: Inputs) -> bool:
    if (traits := function_traits(metric.statistics)) and traits.stepwise:
        return True
    for _, arguments in with_symbolic_steps((outputs, targets, weights)):
        if proven := proof.prove_stepwise(metric.statistics, arguments, wanted=proof.TOTAL):
            # A sum that the weights never reach would count the padding.
            return all(jaxprs.depends_on(proven.program, [len(proven.program.in_avals) - 1]))
    return False


def _summable(leaf: AnyArray, keep: Array) -> Array:
    leaf = jnp.asarray(leaf)
    if leaf.dtype.itemsize < 4:
        leaf = leaf.astype(jnp.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.int32)
    return jnp.where(keep, leaf, 0)
