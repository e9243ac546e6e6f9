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
from jaxnn._files.disk import atomic_write

_TABLE_OPTIONS = inspect.signature(jaxnn.read_table).parameters


def read(options: Namespace, **fixed: Json) -> jaxnn.Table:
    given = {name: value for name, value in vars(options).items() if name in _TABLE_OPTIONS}
    return jaxnn.read_table(options.file, **given | fixed)


def read_for_training(options: Namespace) -> tuple[jaxnn.Table, dict[str, Json]]:
    """The table, and the `groups`, `times` and `random_folds` of the flags."""
    named = {"groups": options.group, "times": options.time}
    named = {name: column for name, column in named.items() if column is not None}
    ignore = options.ignore + ([options.group] if "groups" in named else [])
    table = read(options, ignore=ignore, keep=list(named.values()))
    if len(table.kept) < len(named):
        raise ValueError("--group and --time name the same column. Give one of them.")
    columns: dict[str, Json] = dict(zip(named, table.kept.values(), strict=True))
    if "times" in named:  # Its dates or numbers are read as the flags say that the file's are.
        import pyarrow

        alone = pyarrow.table({(name := list(table.kept)[-1]): columns["times"]})
        time_entry: Json = next(
            (entry for entry in table.schema["columns"] if entry["name"] == name), {}
        )
        written = {
            "day_first": time_entry.get("day_first", options.day_first),
            "missing": time_entry.get("missing"),
        }
        times = jaxnn.read_table(alone, label=None, decimal=table.schema.get("decimal"), **written)
        if times.schema["columns"][0]["categories"] is not None:
            raise ValueError(f"--time needs a column of dates or numbers, but {name!r} holds text.")
        columns["times"] = times.x[:, 0]
    return table, columns | {"random_folds": options.random_folds}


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
    with open(path, "wb") if is_pipe else atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        yield text
        text.detach()
