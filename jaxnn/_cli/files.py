"""The files that commands read and write."""

import contextlib
import inspect
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import TextIO

import jaxnn
from jaxnn._core.types import Json
from jaxnn._files.disk import replacing

_TABLE_OPTIONS = inspect.signature(jaxnn.read_table).parameters


def read(options: Namespace, **fixed: Json) -> jaxnn.Table:
    given = {name: value for name, value in vars(options).items() if name in _TABLE_OPTIONS}
    return jaxnn.read_table(options.file, **given, **fixed)


def read_labelled(options: Namespace) -> jaxnn.Table:
    table = read(options)
    if table.classes is not None and len(table.classes) < 2:
        raise ValueError(
            f"{options.file}: every row has the class {table.classes[0]!r}, and a classifier "
            "needs two. Set --label to the right column."
        )
    return table


def check_writable(path: str, force: bool, *others: str) -> None:
    """Refuses before the work is done, and never lets an output replace one of `others`."""
    target = os.path.realpath(path)
    if target in map(os.path.realpath, others):
        raise ValueError(f"{path} is given twice. Choose another name for the output.")
    if os.path.isdir(target) or not os.access(os.path.dirname(target), os.W_OK):
        raise ValueError(
            f"cannot write {path}. Name a file in a folder that exists and is writable."
        )
    if os.path.lexists(path) and not force:
        raise ValueError(f"{path} already exists. Pass --force to overwrite it.")


@contextlib.contextmanager
def writing(path: str | None) -> Iterator[TextIO]:
    """Standard output, a pipe, or a file that takes its place only once it is whole."""
    if not path:
        yield sys.stdout
        return
    is_pipe = os.path.exists(path) and not os.path.isfile(path)
    with open(path, "wb") if is_pipe else replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        yield text
        text.detach()
