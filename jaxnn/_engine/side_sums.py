"""Turns side outputs into sums that add up over tiles and batches, as a loss's do."""

import jax.numpy as jnp

from jaxnn._core import dead_rows, sums
from jaxnn._core.types import Array
from jaxnn._losses.means import LossSums, summed
from jaxnn._model.extras import Extras


def side_sums(added: Extras | None, weights: Array | None, rows: int) -> dict[str, LossSums]:
    """A loss for each row has the row's weight. Anything else counts once for each live row."""
    if not added:
        return {}
    if weights is not None and weights.ndim > 1:  # Those of steps only tell which rows are live.
        weights = dead_rows.any_step(sums.is_live(weights))
    count = rows if weights is None else sums.is_live(weights).sum()

    def of_the_batch(value: Array) -> LossSums:
        counts = jnp.full(value.shape, count, value.dtype)
        return LossSums(jnp.stack([sums.weighted(value, counts), counts, counts], axis=-1))

    losses = {
        name: summed(value, weights) if value.ndim else of_the_batch(value)
        for name, value in added.losses.items()
    }
    return losses | {name: of_the_batch(value) for name, value in added.logs.items()}
