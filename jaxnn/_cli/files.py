"""Reads the commands' input tables, and opens their output files safely."""

import contextlib
import inspect
import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

import jaxnn
from jaxnn._files.disk import atomic_write

_READ_TABLE_OPTIONS = inspect.signature(jaxnn.read_table).parameters


def read_table(args: Namespace, **overrides: Any) -> jaxnn.Table:
    """Reads `args.file`, passing each flag to the `jaxnn.read_table` option of the same name."""
    options = {name: value for name, value in vars(args).items() if name in _READ_TABLE_OPTIONS}
    return jaxnn.read_table(args.file, **options | overrides)


def read_for_training(args: Namespace) -> tuple[jaxnn.Table, dict[str, Any]]:
    """Returns the table, and the `groups` and `times` for `tabular.train`."""
    flags = {"groups": args.group, "times": args.time}
    columns = {option: column for option, column in flags.items() if column is not None}
    ignore = args.ignore if args.group is None else [*args.ignore, args.group]
    # `keep` makes the raw text of these columns available in `table.kept`.
    table = read_table(args, ignore=ignore, keep=list(columns.values()))
    if len(table.kept) < len(columns):
        raise ValueError("--group and --time name the same column. Give one of them.")
    fold_options: dict[str, Any] = dict(zip(columns, table.kept.values(), strict=True))
    if args.time is not None:
        fold_options["times"] = _parse_times(table, list(table.kept)[-1], args.day_first)
    return table, fold_options


def _parse_times(table: jaxnn.Table, name: str, day_first: bool | None) -> np.ndarray:
    """Parses the text of the time column with the same conventions as the rest of the table."""
    import pyarrow

    # The schema records how each feature was parsed. It has no entry for an ignored column.
    entry: dict[str, Any] = next((e for e in table.schema["columns"] if e["name"] == name), {})
    times = jaxnn.read_table(
        pyarrow.table({name: table.kept[name]}),
        label=None,
        decimal=table.schema.get("decimal"),
        day_first=entry.get("day_first", day_first),
        missing=entry.get("missing"),
    )
    if times.schema["columns"][0]["categories"] is not None:
        raise ValueError(f"--time needs a column of dates or numbers, but {name!r} holds text.")
    return times.x[:, 0]


def check_writable(path: str, force: bool, *other_paths: str) -> None:
    """Raises if `path` cannot be written, exists without `force`, or is one of `other_paths`.

    Commands call this first, so that they fail before doing any slow work.
    """
    target = os.path.realpath(path)
    if target in map(os.path.realpath, other_paths):
        raise ValueError(f"{path} is given twice. Choose another name for the output.")
    if os.path.isdir(target) or not os.access(os.path.dirname(target), os.W_OK):
        raise ValueError(
            f"cannot write {path}. Name a file in a folder that exists and is writable."
        )
    if os.path.lexists(path) and not force:
        raise ValueError(f"{path} already exists. Pass --force to overwrite it.")


@contextlib.contextmanager
def open_output(path: str | None) -> Iterator[TextIO]:
    """Opens standard output if `path` is None, or else a pipe or an atomically replaced file."""
    if not path:
        yield sys.stdout
        return
    is_pipe = os.path.exists(path) and not os.path.isfile(path)
    with open(path, "wb") if is_pipe else atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        yield text
        text.detach()  # Flushes `text`, and keeps it from closing `file`.
