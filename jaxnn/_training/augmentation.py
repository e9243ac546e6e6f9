"""Calls the user's `augment` on a batch, and checks what it gives."""

import dataclasses

from jaxnn._core import checks, padded
from jaxnn._core.errors import error_prefix
from jaxnn._core.types import Array
from jaxnn._data.rows import Rows, as_rows
from jaxnn._engine import masking
from jaxnn._training.options import Augment


@dataclasses.dataclass(frozen=True)
class Augmentation:
    function: Augment
    keeps_masked_rows: bool = False  # Whether the model may read rows of weight 0 on purpose.

    def __call__(self, batch: Rows, key: Array) -> Rows:
        x, y = padded.zero_padding((batch.x, batch.y))
        if stand_in := masking.stand_in_row(batch):  # It may mix rows, and a masked one may be NaN.
            whole, others = not self.keeps_masked_rows, (stand_in.x, stand_in.y)
            x, y = masking.replace_masked_rows((x, y), batch.weights, others, whole=whole)
        result = self.function(key, x, y)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"augment must return (x, y), but gave a {type(result).__name__}.")
        with error_prefix("after augment"):
            new = as_rows(*result, ragged=batch.is_ragged)
            checks.shape("the rows", (new.size,), (batch.size,))
        return batch._replace(x=new.x, y=new.y)
