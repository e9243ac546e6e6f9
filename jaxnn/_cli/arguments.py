"""Defines the subcommands and flags of the `jaxnn` command line tool."""

import argparse
from collections.abc import Callable
from typing import Any

from jaxnn._cli import baseline, inspect, scoring, train


def _parse_widths(text: str) -> list[int]:
    return [int(width) for width in text.split(",") if width]


def _parse_seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError("a seed is from 0 to 4294967295")
    return int(text)


def _parse_name_or_position(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


class _FlattenWidths(argparse.Action):
    """An action that stores both `--hidden 8 4` and `--hidden 8,4` as `[8, 4]`."""

    def __call__(self, parser: object, args: object, values: Any, flag: object = None) -> None:
        setattr(args, self.dest, [width for widths in values for width in widths])


class _CollectMissing(argparse.Action):
    """An action that collects `CELL` values in a list, or `COLUMN=CELL` values in a dict."""

    def __call__(self, parser: object, args: object, values: Any, flag: object = None) -> None:
        missing = getattr(args, self.dest) or ({} if "=" in values[0] else [])
        for value in values:
            column, equals_sign, cell = value.rpartition("=")
            if bool(equals_sign) != isinstance(missing, dict):
                raise argparse.ArgumentError(
                    self, "write all values as COLUMN=CELL, or all as CELL"
                )
            if isinstance(missing, dict):
                missing.setdefault(_parse_name_or_position(column), []).append(cell)
            else:
                missing.append(cell)
        setattr(args, self.dest, missing)


def make_parser() -> argparse.ArgumentParser:
    """Builds the parser. The parsed arguments hold the subcommand's function in `command`."""
    root = argparse.ArgumentParser(prog="jaxnn", description="Neural networks on tables.")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[..., None]) -> argparse.ArgumentParser:
        # An abbreviated flag would stop working when a later release adds a similar flag.
        command = subparsers.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(command=run)
        command.add_argument(
            "--no-cache",
            action="store_true",
            help="do not keep compiled code in your cache folder (or set JAXNN_NO_CACHE=1)",
        )
        return command

    _add_baseline_flags(add_command("baseline", baseline.run))
    _add_train_flags(add_command("train", train.run))
    _add_inspect_flags(add_command("inspect", inspect.run))
    _add_evaluate_flags(add_command("evaluate", scoring.evaluate))
    _add_predict_flags(add_command("predict", scoring.predict))
    return root


def _add_baseline_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", nargs="?", help="a labelled table (default: a spiral of 300 points)")
    add("--float64", action="store_true", help="compute in double precision")
    _add_network_flags(command, default_hidden=[4, 4])
    _add_json_flag(command)
    _add_table_flags(command, has_schema=False)


def _add_train_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", help="a labelled table")
    add("--out", required=True, metavar="MODEL", help="the model file to write")
    add("--plot", metavar="FILE", help="also save plots, as .png, .svg or .pdf")
    add("--seconds", type=float, help="a limit on the training time")
    add("--epochs", type=int, help="the maximum number of epochs (default: by the table's size)")
    add("--learning-rate", type=float, help="the peak learning rate (default: 0.01 to 0.02)")
    add("--batch-size", type=int, help="(default: 32 to 1024, by the number of rows)")
    _add_network_flags(command, default_hidden=None)
    _add_target_and_fold_flags(command)
    _add_force_flag(command)
    _add_json_flag(command)
    _add_table_flags(command, has_schema=False)


def _add_inspect_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("file", help="a labelled table")
    _add_target_and_fold_flags(command)
    _add_json_flag(command)
    _add_table_flags(command, has_schema=False)


def _add_evaluate_flags(command: argparse.ArgumentParser) -> None:
    _add_model_and_file(command)
    _add_json_flag(command)
    _add_table_flags(command, has_schema=True)


def _add_predict_flags(command: argparse.ArgumentParser) -> None:
    _add_model_and_file(command)
    add = command.add_argument
    add("--out", metavar="FILE", help="where to write (default: standard output)")
    add(
        "--interval",
        type=float,
        metavar="COVERAGE",
        help="also write bounds that contain this fraction of the labels, such as 0.9",
    )
    _add_column_list_flag(add, "--keep", "columns to copy into the output, such as an id")
    _add_force_flag(command)
    _add_table_flags(command, has_schema=True)


def _add_model_and_file(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a file from jaxnn train")
    command.add_argument("file", help="a table with the model's columns")


def _add_json_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _add_force_flag(command: argparse.ArgumentParser) -> None:
    command.add_argument("--force", action="store_true", help="overwrite existing output files")


def _add_network_flags(
    command: argparse.ArgumentParser, *, default_hidden: list[int] | None
) -> None:
    command.add_argument(
        "--hidden",
        nargs="*",
        type=_parse_widths,
        action=_FlattenWidths,
        default=default_hidden,
        metavar="N",
        help=f"the hidden layers' widths (default: {default_hidden or 'several models'})",
    )
    command.add_argument("--seed", type=_parse_seed, default=0, help="(default: 0)")


def _add_target_and_fold_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--target", choices=["class", "number"], default="class", help="what the label holds")
    add(
        "--group",
        type=_parse_name_or_position,
        metavar="COLUMN",
        help="a column such as a patient id; rows with the same value stay in the same fold",
    )
    add(
        "--time",
        type=_parse_name_or_position,
        metavar="COLUMN",
        help="a column of dates or numbers; validation then uses rows later than the training rows",
    )
    add(
        "--random-folds",
        action="store_true",
        help="do not look for groups or drift; for new rows with the same subjects and period",
    )


def _add_column_list_flag(add_argument: Callable[..., object], flag: str, help_text: str) -> None:
    add_argument(
        flag,
        type=_parse_name_or_position,
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help=help_text,
    )


def _add_table_flags(command: argparse.ArgumentParser, *, has_schema: bool) -> None:
    """Adds a flag for each option of `read_table`.

    `has_schema` is for commands that load a model, whose file already says which columns are the
    label and the categorical ones.
    """
    title = "reading the table (COLUMN is a name, or a position from 0)"
    add = command.add_argument_group(title).add_argument
    yes_or_no = argparse.BooleanOptionalAction
    if not has_schema:
        add(
            "--label",
            type=_parse_name_or_position,
            default=-1,
            metavar="COLUMN",
            help="(default: the last)",
        )
        _add_column_list_flag(add, "--categorical", "columns to read as text, whatever they hold")
    _add_column_list_flag(add, "--ignore", "columns to leave out")
    add("--header", action=yes_or_no, help="whether the first row holds names")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="one character, or \\t")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--encoding", default="utf-8-sig", help="(default: UTF-8 or UTF-16)")
    add(
        "--missing",
        nargs="+",
        action=_CollectMissing,
        metavar="[COLUMN=]CELL",
        help="the cell texts that stand for a missing value, in place of the usual ones",
    )
    add("--skip-rows", type=int, default=0, metavar="N", help="lines to leave out at the top")
    add("--skip-footer", type=int, default=0, metavar="N", help="lines to leave out at the end")
    add("--drop-unlabelled", action="store_true", help="leave out the rows that have no label")
    add("--day-first", action=yes_or_no, help="whether 01/02/2021 is in February")
    add("--sheet", type=_parse_name_or_position, help="a workbook's sheet, by name or position")
