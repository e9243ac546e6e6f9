"""`jaxnn evaluate` and `jaxnn predict`."""

import csv
from argparse import Namespace

import numpy as np

import jaxnn
from jaxnn._cli import files, output, report


def _load(options: Namespace, **fixed: None) -> tuple[jaxnn.SavedModel, jaxnn.Table]:
    saved = jaxnn.load(options.model)
    if not (saved.schema and saved.schema["label"]):
        raise ValueError(f"{options.model} has no schema with a label. Save it with schema=.")
    return saved, files.read(options, schema=saved.schema, **fixed)


def evaluate(options: Namespace) -> None:
    """Score a trained model on a labelled table."""
    saved, table = _load(options)
    if table.y is None:
        label = table.schema["label"]
        raise ValueError(
            f"{options.file} lacks the label column {label['name'] or label['position']!r}. "
            "For rows without labels, use jaxnn predict."
        )
    figures = report.of(jaxnn.tabular.evaluate(saved, table), table.classes)
    if options.json:
        return output.print_json({"rows": len(table)} | figures)
    print(f"rows: {len(table):,}")
    report.show(figures)


def predict(options: Namespace) -> None:
    """Write a CSV with a prediction for each row of a table."""
    if options.out:
        files.check_writable(options.out, options.force, options.model, options.file)
    saved, table = _load(options, label=None)
    values = jaxnn.tabular.predict(saved, table)
    if options.interval is not None:
        bounds = jaxnn.tabular.interval(saved, table, coverage=options.interval)
        values = np.column_stack([values, bounds])
    with files.writing(options.out) as file:

        def text(cell: str) -> str:
            cell = output.spreadsheet_text(cell)
            return output.printable(cell) if file.isatty() else cell

        names, writer = list(map(text, table.classes or ())), csv.writer(file, lineterminator="\n")
        titles = ["class", *(f"p({name})" for name in names)] if names else ["prediction"]
        titles += [] if options.interval is None else ["lower", "upper"]
        writer.writerow([*map(text, table.kept), *titles])
        for row, *kept in zip(values, *table.kept.values(), strict=True):
            cells = [names[row.argmax()], *row.astype(np.float32)] if names else np.atleast_1d(row)
            writer.writerow([*map(text, kept), *map(str, cells)])
