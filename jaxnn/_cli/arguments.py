"""The commands' flags."""

import argparse
from collections.abc import Callable

from jaxnn._cli import baseline, inspect, scoring, train
from jaxnn._core.types import Unchecked


def _widths(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]


class _Joined(argparse.Action):
    def __call__(self, _: object, options: object, values: Unchecked, flag: object = None) -> None:
        setattr(options, self.dest, [width for part in values for width in part])


class _Missing(argparse.Action):
    """Collects cells into a list, and `COLUMN=CELL` pairs into a dict of lists."""

    def __call__(self, _: object, options: object, values: Unchecked, flag: object = None) -> None:
        found = getattr(options, self.dest) or ({} if "=" in values[0] else [])
        for column, sign, cell in (value.rpartition("=") for value in values):
            if bool(sign) != isinstance(found, dict):
                raise argparse.ArgumentError(self, "name a column for every cell, or for none")
            (found.setdefault(_column(column), []) if isinstance(found, dict) else found).append(
                cell
            )
        setattr(options, self.dest, found)


def _seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError("a seed is from 0 to 4294967295")
    return int(text)


def _column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="jaxnn", description="Neural networks on tables.")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        # An abbreviation would stop working when a later release adds a flag.
        subparser = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        subparser.set_defaults(command=run)
        about = "keep no compiled programs in your cache folder (or set JAXNN_NO_CACHE=1)"
        subparser.add_argument("--no-cache", action="store_true", help=about)
        return subparser

    first = command("baseline", baseline.run)
    first.add_argument("file", nargs="?", help="a labelled table (default: a spiral of 300 points)")
    first.add_argument("--float64", action="store_true", help="compute in double precision")
    _network_flags(first, hidden=[4, 4])

    fit = command("train", train.run)
    fit.add_argument("file", help="a labelled table")
    fit.add_argument("--out", required=True, metavar="MODEL", help="the model file to write")
    fit.add_argument("--plot", metavar="FILE", help="also save plots, as .png, .svg or .pdf")
    fit.add_argument("--seconds", type=float, help="a limit on the time")
    fit.add_argument("--epochs", type=int, help="the most epochs (default: by the table's size)")
    fit.add_argument("--learning-rate", type=float, help="the peak rate (default: 0.01 to 0.02)")
    fit.add_argument("--batch-size", type=int, help="(default: 32 to 1024, by the number of rows)")
    _network_flags(fit, hidden=None)

    look = command("inspect", inspect.run)
    look.add_argument("file", help="a labelled table")
    for subparser in (fit, look):
        subparser.add_argument(
            "--target", choices=["class", "number"], default="class", help="the label's kind"
        )
        about = "a column such as the patient, whose groups are never split between folds"
        subparser.add_argument("--group", type=_column, metavar="COLUMN", help=about)
        about = "a column of dates or numbers, so that only later rows are scored"
        subparser.add_argument("--time", type=_column, metavar="COLUMN", help=about)
        about = "look for no groups or drift, as new rows will be of the same subjects and period"
        subparser.add_argument("--random-folds", action="store_true", help=about)

    score, apply = command("evaluate", scoring.evaluate), command("predict", scoring.predict)
    for subparser in (score, apply):
        subparser.add_argument("model", help="a file from jaxnn train")
        subparser.add_argument("file", help="a table with the model's columns")
    apply.add_argument("--out", metavar="FILE", help="where to write (default: standard output)")
    about = "also write bounds that hold this share of the numbers, such as 0.9"
    apply.add_argument("--interval", type=float, metavar="COVERAGE", help=about)
    _columns_flag(apply.add_argument, "--keep", "columns to copy into the output, such as an id")
    for subparser in (fit, apply):
        subparser.add_argument(
            "--force", action="store_true", help="overwrite existing output files"
        )
    for subparser in (first, fit, score, look):
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
    for subparser in (first, fit, score, apply, look):
        _table_flags(subparser, has_schema=subparser in (score, apply))
    return top


def _network_flags(subparser: argparse.ArgumentParser, *, hidden: list[int] | None) -> None:
    about = f"the hidden layers' widths (default: {hidden or 'several models'})"
    subparser.add_argument(
        "--hidden", nargs="*", type=_widths, action=_Joined, default=hidden, metavar="N", help=about
    )
    subparser.add_argument("--seed", type=_seed, default=0, help="(default: 0)")


def _columns_flag(add: Callable[..., object], flag: str, about: str) -> None:
    add(flag, type=_column, nargs="+", action="extend", default=[], metavar="COLUMN", help=about)


def _table_flags(subparser: argparse.ArgumentParser, *, has_schema: bool) -> None:
    title = "reading the table (COLUMN is a name, or a position from 0)"
    add, either = subparser.add_argument_group(title).add_argument, argparse.BooleanOptionalAction
    if not has_schema:
        add("--label", type=_column, default=-1, metavar="COLUMN", help="(default: the last)")
        _columns_flag(add, "--categorical", "columns to read as text, whatever they hold")
    _columns_flag(add, "--ignore", "columns to leave out")
    add("--header", action=either, help="whether the first row holds names")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="one character, or \\t")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--encoding", default="utf-8-sig", help="(default: UTF-8 or UTF-16)")
    about = "the cells that mean missing, in place of the usual ones"
    add("--missing", nargs="+", action=_Missing, metavar="[COLUMN=]CELL", help=about)
    add("--skip-rows", type=int, default=0, metavar="N", help="lines to leave out at the top")
    add("--skip-footer", type=int, default=0, metavar="N", help="lines to leave out at the end")
    add("--drop-unlabelled", action="store_true", help="leave out the rows that have no label")
    add("--day-first", action=either, help="whether 01/02/2021 is in February")
    add("--sheet", type=_column, help="a workbook's sheet, by name or position")
