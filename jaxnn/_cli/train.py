"""`jaxnn train`."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterator

import jax

import jaxnn
from jaxnn._cli import figure, files, output, report
from jaxnn._core.types import Json

_MOST_LISTED = 100


def run(options: Namespace) -> None:
    """Train an ensemble on a labelled table, save it, and report its out-of-fold figures."""
    files.check_writable(options.out, options.force, options.file)
    if options.plot:
        files.check_writable(options.plot, options.force, options.file, options.out)
        figure.check_format(options.plot)
    table, key = files.read_labelled(options), jax.random.key(options.seed)
    output.say_early("\n".join(_what_was_read(table)), sys.stderr if options.json else sys.stdout)
    chosen = "seconds", "hidden", "epochs", "learning_rate", "batch_size"
    saved = jaxnn.tabular.train(table, key=key, **{name: vars(options)[name] for name in chosen})
    saved = dataclasses.replace(saved, metadata=saved.metadata | {"seed": options.seed})
    jaxnn.save(options.out, **vars(saved))
    figures = report.of(saved.metadata["out_of_fold"], table.classes)
    if options.plot:
        figure.save(options.plot, saved, table, figures, key)
    facts = {name: saved.metadata[name] for name in ("training_rows", "held_out_rows", "epochs")}
    if options.json:
        size = {"rows": len(table), "features": len(table.feature_names)}
        read = {"label": _name(table.schema["label"]), "missing_cells": table.missing_cells}
        return output.print_json(size | read | facts | figures)
    count = len(saved.metadata["members"])
    print(
        f"\nBlended {count} models of five folds each, trained for up to {facts['epochs']} epochs."
    )
    print(f"\nOn all {len(table):,} rows, each scored out of fold:")
    report.show(figures)
    print(f"\nSaved {output.printable(options.out)}")


def _name(entry: Json) -> str | int:
    return entry["name"] or entry["position"]


def _some(kind: str, values: list[str], most: int) -> str:
    return f"{len(values):,} {kind}: {', '.join(values[:most])}{', ...' * (len(values) > most)}"


def _what_was_read(table: jaxnn.Table) -> Iterator[str]:
    columns, width = table.schema["columns"], len(table.feature_names)
    yield (
        f"Read {len(table):,} rows and {width:,} features, with {table.missing_cells:,} missing "
        "cells."
    )
    kind = _some("classes", table.classes, 20) if table.classes else "a number"
    yield output.printable(f"The label is column {_name(table.schema['label'])!r}, {kind}")
    for entry in columns[:_MOST_LISTED]:
        kind = f"a number in {entry['unit']}" if "unit" in entry else "a number"
        if "date" in entry:
            order = {True: ", day first", False: ", month first", None: ""}[entry.get("day_first")]
            kind = f"a date or time{order}, as {', '.join(entry['date'])}"
        elif entry["categories"] is not None:
            kind = _some("categories", entry["categories"], 5)
        yield output.printable(f"  {_name(entry)}: {kind}")
    if len(columns) > _MOST_LISTED:
        yield f"  and {len(columns) - _MOST_LISTED:,} more columns"
