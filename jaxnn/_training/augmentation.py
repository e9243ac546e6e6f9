"""Applies the user's `augment` function to a training batch, and checks its result."""

import dataclasses
from collections.abc import Callable

import jax

from jaxnn._core import checks, padded
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array, Inputs
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import masking

_WEIGHTS_RULE = (
    "It takes and returns the weights if, and only if, they have more than one axis, so that it "
    "can move them as it moves y."
)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A wrapper of `augment(key, x, y) -> (x, y)` that hides padding and masked rows from it.

    Sample weights with more than one axis belong to positions, such as pixels, that a flip or a
    crop moves. The function then takes and returns the weights too.

    A masked row is an example of sample weight 0, which may hold any values, including NaN. It is
    replaced by a placeholder: the first row of nonzero weight. The padding of sequences is zeroed.
    """

    function: Callable[..., tuple[Inputs, ...]]
    # Whether to replace only a masked row's non-finite values, since the model may read the rest.
    keeps_masked_rows: bool = False

    def __call__(self, batch: Rows, key: Array) -> Rows:
        x, y = padded.zero_padding((batch.x, batch.y))
        # `augment` may mix rows, as mixup does, which would spread a NaN from a masked row.
        if placeholder := masking.get_placeholder_row(batch):
            x, y = masking.replace_masked_rows(
                (x, y),
                batch.weights,
                (placeholder.x, placeholder.y),
                entire_rows=not self.keeps_masked_rows,
            )
        weights = batch.term_weights or batch.weights
        moves_weights = any(array.ndim > 1 for array in jax.tree.leaves(weights))
        result = self._call_checked(key, (x, y, weights) if moves_weights else (x, y))
        with error_prefix("after augment"):
            augmented = as_rows(*result, ragged=batch.is_ragged)
            checks.shape("the rows", (augmented.size,), (batch.size,))  # The same number of rows.
        batch = batch._replace(x=augmented.x, y=augmented.y)
        if not moves_weights:
            return batch
        same_terms = set(augmented.term_weights or ()) == set(batch.term_weights or ())
        if augmented.weights is None or not same_terms:
            form = f"a dict with the keys {list(weights)}" if batch.term_weights else "one array"
            raise TypeError(f"augment must return the weights as it got them, as {form}.")
        if batch.term_weights:
            return batch._replace(term_weights=augmented.term_weights)
        return batch._replace(weights=augmented.weights)

    def _call_checked(self, key: Array, arguments: tuple[Inputs, ...]) -> tuple[Inputs, ...]:
        """Calls the function on `(x, y)` or `(x, y, weights)`, and checks that it returns those."""
        names = ", ".join(("x", "y", "weights")[: len(arguments)])
        try:
            result = self.function(key, *arguments)
        except TypeError as error:
            if "positional argument" not in str(error):
                raise
            raise TypeError(
                f"augment was called as augment(key, {names}), but {error}. {_WEIGHTS_RULE}"
            ) from error
        if not (isinstance(result, tuple) and len(result) == len(arguments)):
            found = (
                f"{len(result)} values"
                if isinstance(result, tuple)
                else f"a {type(result).__name__}"
            )
            raise TypeError(f"augment must return ({names}), but returned {found}. {_WEIGHTS_RULE}")
        return result
