"""The commands' flags."""

import argparse
from collections.abc import Callable

from jaxnn._cli import baseline, recipe, scoring, train


def _widths(text: str) -> list[int]:
    return [int(part) for part in text.split(",") if part]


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
        own = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        own.set_defaults(command=run)
        return own

    first = command("baseline", baseline.run)
    first.add_argument("file", nargs="?", help="a labelled table (default: a spiral of 300 points)")
    first.add_argument("--float64", action="store_true", help="compute in double precision")
    _network_flags(first, hidden="4 4")

    fit = command("train", train.run)
    fit.add_argument("file", help="a labelled table")
    fit.add_argument("--out", required=True, metavar="MODEL", help="the model file to write")
    fit.add_argument("--plot", metavar="FILE", help="also save plots, as .png, .svg or .pdf")
    fit.add_argument(
        "--target", choices=["class", "number"], default="class", help="the label's kind"
    )
    fit.add_argument("--epochs", type=int, default=1000, help="the most epochs (default: 1000)")
    fit.add_argument(
        "--learning-rate", type=float, default=recipe.RATE, help="(default: %(default)s)"
    )
    fit.add_argument("--batch-size", type=int, help="(default: 32 to 512, by the number of rows)")
    _network_flags(fit, hidden="128 128")

    score, apply = command("evaluate", scoring.evaluate), command("predict", scoring.predict)
    for own in (score, apply):
        own.add_argument("model", help="a file from jaxnn train")
        own.add_argument("file", help="a table with the model's columns")
    apply.add_argument("--out", metavar="FILE", help="where to write (default: standard output)")
    for own in (fit, apply):
        own.add_argument("--force", action="store_true", help="overwrite existing output files")
    for own in (first, fit, score):
        own.add_argument("--json", action="store_true", help="print one JSON object")
    for own in (first, fit, score, apply):
        _table_flags(own, has_schema=own in (score, apply))
    return top


def _network_flags(own: argparse.ArgumentParser, *, hidden: str) -> None:
    about = f"the hidden layers' widths (default: {hidden})"
    default = [_widths(width) for width in hidden.split()]
    own.add_argument("--hidden", nargs="*", type=_widths, default=default, metavar="N", help=about)
    own.add_argument("--seed", type=_seed, default=0, help="(default: 0)")


def _table_flags(own: argparse.ArgumentParser, *, has_schema: bool) -> None:
    add = own.add_argument_group(
        "reading the table (COLUMN is a name, or a position from 0)"
    ).add_argument
    lists = {"--ignore": "columns to leave out"}
    if not has_schema:
        add("--label", type=_column, default=-1, metavar="COLUMN", help="(default: the last)")
        lists["--categorical"] = "columns to read as text even though they hold numbers"
    for flag, about in lists.items():
        add(
            flag, type=_column, nargs="+", action="extend", default=[], metavar="COLUMN", help=about
        )
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="one character, or \\t")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--encoding", default="utf-8-sig", help="(default: UTF-8)")
