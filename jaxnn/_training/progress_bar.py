"""The progress bar."""

import sys
from typing import Self

from jaxnn._core.types import Unchecked


class _Hidden:
    """Stands in for tqdm, which takes a tenth of a second to import."""

    disable = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, count: int) -> None:
        pass


def bar(shown: bool | None, **options: Unchecked) -> Unchecked:
    """None shows it on a terminal or in a notebook."""
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not shown:
        return _Hidden()
    from tqdm.auto import tqdm

    return tqdm(**options)
