"""Implements `jaxnn train`, which trains as `tabular.train` does, saves and prints a report."""

import dataclasses
import sys
from argparse import Namespace

import jax

import jaxnn
from jaxnn._cli import files, inspect, output, plots, report
from jaxnn._core.types import Json
from jaxnn.tabular._inspect import describe_columns
from jaxnn.tabular._recipe.families import TrainOptions
from jaxnn.tabular._recipe.leakage import warn_of_ids_and_leaks
from jaxnn.tabular._recipe.rows import prepare_rows
from jaxnn.tabular._recipe.training import screen_rows, train_ensemble


def run(args: Namespace) -> None:
    """Train an ensemble on a labelled table, save it, and report its out-of-fold metrics."""
    files.check_writable(args.out, args.force, args.file)
    if args.plot:
        files.check_writable(args.plot, args.force, args.file, args.out)
        plots.check_format(args.plot)
    table, fold_options = files.read_for_training(args)
    key = jax.random.key(args.seed)
    options = TrainOptions(
        args.seconds, args.hidden, args.epochs, args.learning_rate, args.batch_size
    )
    # The listing comes between the checks and the training, since a check may leave a column out.
    rows = screen_rows(prepare_rows(table, **fold_options), args.random_folds)
    warn_of_ids_and_leaks(rows)
    columns = describe_columns(table, rows)
    description = "\n".join(inspect.describe_table(table, columns))
    output.print_status(description, sys.stderr if args.json else sys.stdout)
    saved = train_ensemble(table, rows, key, options, progress=None)
    saved = dataclasses.replace(saved, metadata=saved.metadata | {"seed": args.seed})
    jaxnn.save(args.out, **vars(saved))
    metadata = saved.metadata  # "out_of_time" says whether `--seconds` ended the training.
    metrics = report.make_report(metadata["out_of_fold"], table.classes)
    if args.plot:
        plots.save(args.plot, saved, table, metrics, key)

    # Name the columns that determined the folds, whether they were given or detected. Each finding
    # is a detected drift over time, or groups of related rows. Near copies have no column (None).
    folds = metadata["folds"] | {"group": args.group, "time": args.time}
    for finding in folds["found"]:
        folds["time" if finding["kind"] == "drift" else "group"] = finding["column"]
    if args.json:
        summary = {
            "rows": len(table),
            "features": sum(column["features"] for column in columns),
            "label": columns[-1]["name"],
            "missing_cells": table.missing_cells,
            "training_rows": metadata["training_rows"],
            "held_out_rows": metadata["held_out_rows"],
            "epochs": metadata["epochs"],
            "out_of_time": metadata["out_of_time"],
            "folds": folds,
        }
        output.print_json(summary | metrics)
        return
    print(f"\n{_describe_training(metadata, args.seconds)}")
    for finding in folds["found"]:
        print(output.escape(finding["text"]))
    print(f"\n{output.escape(_describe_folds(folds))}")
    report.print_report(metrics)
    print(f"\nSaved {output.escape(args.out)}")


def _describe_training(metadata: Json, seconds: float | None) -> str:
    models = output.pluralize(len(metadata["members"]), "model")
    epochs = output.pluralize(metadata["epochs"], "epoch")
    text = f"Blended {models}, trained for up to {epochs}."
    if metadata["out_of_time"]:
        text += f" The limit of --seconds {seconds:g} ended training early, so more time may help."
    return text


def _describe_folds(folds: Json) -> str:
    """Returns the heading of the report, which says on which rows the metrics were measured."""
    rows = f"{folds['scored_rows']:,} rows"
    # The unit that no fold may split: nearly identical rows, or rows with one value in a column.
    group = "near copies" if folds["group"] is None else f"group of {folds['group']!r}"
    if folds["time"] is not None:
        text = f"On {rows} late in {folds['time']!r}, in {folds['count']} folds, "
        text += "each scored by models of earlier rows"
        return text + ("" if folds["group"] is None else f" with no {group} in common") + ":"
    kind = "random folds" if folds["kind"] == "random" else f"folds that split no {group}"
    return f"On all {rows}, each scored out of fold, in {folds['count']} {kind}:"
