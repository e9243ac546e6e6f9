"""The files that commands read and write."""

import inspect
import os
import re
from argparse import Namespace
from typing import Any

import jaxnn

_TABLE_OPTIONS = inspect.signature(jaxnn.read_table).parameters


def read(options: Namespace, **fixed: Any) -> jaxnn.Table:
    given = {name: value for name, value in vars(options).items() if name in _TABLE_OPTIONS}
    try:
        return jaxnn.read_table(options.file, **given, **fixed)
    except ValueError as error:  # Speak of flags, not of Python's arguments.
        message = str(error).replace("the option header", "--header or --no-header")
        message = message.replace("categorical or ignore", "categorical or --ignore")
        raise ValueError(re.sub(r"the option (?=\w)", "--", message)) from error


def read_labelled(options: Namespace) -> tuple[jaxnn.Table, Any]:
    table = read(options)
    if table.classes is not None and len(table.classes) < 2:
        raise ValueError(
            f"{options.file}: every row has the class {table.classes[0]!r}, and a classifier "
            "needs two. Set --label to the right column."
        )
    return table, table.y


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
