"""`jaxnn train`."""

import sys
from argparse import Namespace
from typing import Any

import jax

import jaxnn
from jaxnn._cli import figure, files, output, recipe, scoring

_FEWEST_ROWS = 5


def run(options: Namespace) -> None:
    """Train a network on a labelled table, report on held-out rows, and save it."""
    files.check_writable(options.out, options.force, options.file)
    if options.plot:
        files.check_writable(options.plot, options.force, options.file, options.out)
        figure.check_format(options.plot)
    if not options.learning_rate > 0:
        raise ValueError(f"--learning-rate must be above 0, but got {options.learning_rate}.")
    table, y = files.read_labelled(options)
    read = _say_what_was_read(table, sys.stderr if options.json else sys.stdout)
    if len(y) < _FEWEST_ROWS:
        raise ValueError(f"training needs at least {_FEWEST_ROWS} rows, but got {len(y)}.")

    key = jax.random.key(options.seed)
    (x, y), (x_test, y_test) = jaxnn.split(key, table.x, y)
    scaler = jaxnn.fit_scaler(x)
    x, x_test = jaxnn.standardize(scaler, x), jaxnn.standardize(scaler, x_test)
    model, params, search = recipe.fit(options, key, x, y, table.classes)

    saved = jaxnn.SavedModel(model, params, None, table.schema, scaler, None)
    held_out = scoring.figures(saved, x_test, y_test, table.classes)
    facts = {"training_rows": len(y), "held_out_rows": len(y_test), "epochs": search.best_epoch + 1}
    metadata = facts | {"seed": options.seed, "held_out_loss": held_out["loss"]}
    jaxnn.save(options.out, model, params, schema=table.schema, scaler=scaler, metadata=metadata)
    if options.plot:
        figure.save(options.plot, saved, search, table, (x_test, y_test), held_out)
    if options.json:
        return output.print_json(read | facts | held_out)
    print(f"Trained on {len(y):,} rows for {facts['epochs']} epochs.")
    print(f"\nOn {len(y_test):,} held-out rows:")
    scoring.print_figures(held_out)
    print(f"\nSaved {output.printable(options.out)}")


def _say_what_was_read(table: jaxnn.Table, file: Any) -> dict[str, Any]:
    entry, (rows, features) = table.schema["label"], table.x.shape
    label, missing = entry["name"] or entry["position"], table.missing_cells
    kind = "a number"
    if table.classes is not None:
        some = ", ".join(table.classes[:20]) + (", ..." if len(table.classes) > 20 else "")
        kind = f"{len(table.classes)} classes: {output.printable(some)}"
    print(
        f"Read {rows:,} rows and {features:,} features, with {missing:,} missing cells.", file=file
    )
    print(f"The label is column {label!r}, {kind}", file=file, flush=True)
    return {"rows": rows, "features": features, "label": label, "missing_cells": missing}
