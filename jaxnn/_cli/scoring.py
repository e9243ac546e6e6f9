"""Implements `jaxnn evaluate` and `jaxnn predict`, which apply a saved model to a table."""

import csv
from argparse import Namespace

import numpy as np

import jaxnn
from jaxnn._cli import files, output, report


def _load_model_and_table(
    args: Namespace, **overrides: object
) -> tuple[jaxnn.SavedModel, jaxnn.Table]:
    """Loads the model, and reads the table with the schema (column descriptions) saved with it.

    `overrides` are further options for `jaxnn.read_table`.
    """
    saved = jaxnn.load(args.model)
    if not (saved.schema and saved.schema["label"]):
        raise ValueError(f"{args.model} has no schema with a label. Save it with schema=.")
    return saved, files.read_table(args, schema=saved.schema, **overrides)


def evaluate(args: Namespace) -> None:
    """Score a trained model on a labelled table."""
    saved, table = _load_model_and_table(args)
    if table.y is None:
        label = table.schema["label"]
        raise ValueError(
            f"{args.file} lacks the label column {label['name'] or label['position']!r}. "
            "For rows without labels, use jaxnn predict."
        )
    metrics = report.make_report(jaxnn.tabular.evaluate(saved, table), table.classes)
    if args.json:
        output.print_json({"rows": len(table)} | metrics)
        return
    print(f"rows: {len(table):,}")
    report.print_report(metrics)


def predict(args: Namespace) -> None:
    """Write a CSV with a prediction for each row of a table."""
    if args.out:
        # `--out` must not be one of the two input files, and may exist only with `--force`.
        files.check_writable(args.out, args.force, args.model, args.file)
    saved, table = _load_model_and_table(args, label=None)  # The table needs no label column.
    predictions = jaxnn.tabular.predict(saved, table)
    if args.interval is not None:
        bounds = jaxnn.tabular.interval(saved, table, coverage=args.interval)
        predictions = np.column_stack([predictions, bounds])
    with files.open_output(args.out) as file:

        def escape(cell: str) -> str:
            """Keeps a cell from acting as a spreadsheet formula or a terminal control code."""
            cell = output.escape_formula(cell)
            return output.escape(cell) if file.isatty() else cell

        classes = list(map(escape, table.classes or ()))
        header = ["class", *(f"p({name})" for name in classes)] if classes else ["prediction"]
        if args.interval is not None:
            header += ["lower", "upper"]
        writer = csv.writer(file, lineterminator="\n")
        # `table.kept` has the columns that `--keep` copies to the output, by name.
        writer.writerow([*map(escape, table.kept), *header])
        for row, *kept_cells in zip(predictions, *table.kept.values(), strict=True):
            if classes:
                cells = [classes[row.argmax()], *row.astype(np.float32)]
            else:
                cells = list(np.atleast_1d(row))
            writer.writerow([*map(escape, kept_cells), *map(str, cells)])
