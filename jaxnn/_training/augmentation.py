"""Applies the user's `augment` function to a training batch, and checks its result."""

import dataclasses

from jaxnn._core import checks, padded
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import masking
from jaxnn._training.options import Augment


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A wrapper of `augment(key, x, y) -> (x, y)` that hides padding and masked rows from it.

    A masked row is an example of sample weight 0, which may hold any values, including NaN. It is
    replaced by a placeholder: the first row of nonzero weight. The padding of sequences is zeroed.
    """

    function: Augment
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
        result = self.function(key, x, y)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"augment must return (x, y), but returned a {type(result).__name__}.")
        with error_prefix("after augment"):
            augmented = as_rows(*result, ragged=batch.is_ragged)
            checks.shape("the rows", (augmented.size,), (batch.size,))  # The same number of rows.
        return batch._replace(x=augmented.x, y=augmented.y)
