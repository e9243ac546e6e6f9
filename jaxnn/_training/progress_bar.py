"""Creates a tqdm progress bar, or a silent placeholder if no bar is to be shown."""

import sys
from typing import Any, Self


class _HiddenBar:
    """A placeholder that avoids importing tqdm, which takes a tenth of a second."""

    disable = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, count: int) -> None:
        pass


def make_progress_bar(shown: bool | None, **options: Any) -> Any:
    """Returns `tqdm(**options)` if `shown`, and otherwise a hidden bar.

    If `shown` is None, the bar is shown only in a terminal or a notebook.
    """
    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not shown:
        return _HiddenBar()
    from tqdm.auto import tqdm

    return tqdm(**options)
