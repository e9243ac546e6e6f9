"""`jaxnn evaluate` and `jaxnn predict`."""

import contextlib
import csv
import sys
from argparse import Namespace
from typing import Any

import numpy as np

import jaxnn
from jaxnn._cli import files, output

_PER_CLASS = ["precision", "recall", "f1"]


def figures(saved: jaxnn.SavedModel, x: Any, y: Any, classes: list[str] | None) -> dict[str, Any]:
    """The report on rows that are already standardized."""
    options: dict[str, Any] = {"loss": jaxnn.squared_error}
    if classes is not None:
        options = {"metrics": ["accuracy", "confusion_matrix", *(f"class_{n}" for n in _PER_CLASS)]}
    found = jaxnn.evaluate(saved.model, saved.params, x, y, state=saved.state, **options)
    report: dict[str, Any] = {name: value.tolist() for name, value in found.items()}
    if classes is None:
        return report | {"root_mean_squared_error": report["loss"] ** 0.5}
    columns = {name: report.pop(f"class_{name}") for name in _PER_CLASS}
    columns["rows"] = [sum(row) for row in report["confusion_matrix"]]
    per_class = {name: {k: v[i] for k, v in columns.items()} for i, name in enumerate(classes)}
    return report | {"classes": classes, "per_class": per_class}


def print_figures(report: dict[str, Any]) -> None:
    for name in ("loss", "accuracy", "root_mean_squared_error"):
        if name in report:
            print(f"{name.replace('_', ' ')}: {report[name]:.6g}")
    if "per_class" in report:
        print()
        rows = ([name, *own.values()] for name, own in report["per_class"].items())
        output.print_table([["class", *_PER_CLASS, "rows"], *rows])
        print("\nConfusion matrix (true class by row, predicted by column):")
        counts = zip(report["classes"], report["confusion_matrix"], strict=True)
        output.print_table([["", *report["classes"]], *([name, *row] for name, row in counts)])


def _load(options: Namespace, **fixed: Any) -> tuple[jaxnn.SavedModel, jaxnn.Table, Any]:
    saved = jaxnn.load(options.model)
    if not (saved.schema and saved.schema["label"]):
        raise ValueError(f"{options.model} has no schema with a label. Save it with schema=.")
    table = files.read(options, schema=saved.schema, **fixed)
    if saved.scaler is None and table.missing_cells:
        raise ValueError(f"{options.file} has missing cells, and the model no scaler to fill them.")
    return (
        saved,
        table,
        table.x if saved.scaler is None else jaxnn.standardize(saved.scaler, table.x),
    )


def evaluate(options: Namespace) -> None:
    """Score a trained model on a labelled table."""
    saved, table, x = _load(options)
    if table.y is None:
        label = table.schema["label"]
        raise ValueError(
            f"{options.file} lacks the label column {label['name'] or label['position']!r}. "
            "For rows without labels, use jaxnn predict."
        )
    report = {"rows": len(x), **figures(saved, x, table.y, table.classes)}
    if options.json:
        return output.print_json(report)
    print(f"rows: {len(x):,}")
    print_figures(report)


def probabilities(saved: jaxnn.SavedModel, x: Any) -> np.ndarray:
    outputs = jaxnn.predict(saved.model, saved.params, x, state=saved.state)
    last = saved.model
    while isinstance(last, jaxnn.Sequential) and last.layers:
        last = last.layers[-1]
    ends_in = last.name if isinstance(last, jaxnn.Activation) else None
    return np.asarray(outputs if ends_in in ("softmax", "sigmoid") else jaxnn.softmax(outputs))


def predict(options: Namespace) -> None:
    """Write a CSV with a prediction for each row of a table."""
    if options.out:
        files.check_writable(options.out, options.force, options.model, options.file)
    saved, table, x = _load(options, label=None)
    names = [output.spreadsheet_text(name) for name in table.classes or ()]
    if names:
        values = probabilities(saved, x)
    else:
        values = np.asarray(jaxnn.predict(saved.model, saved.params, x, state=saved.state))
    if values.shape[1:] != (len(names) or 1,):
        raise ValueError(f"the model's outputs, of shape {values.shape}, do not fit its schema.")
    if (broken := ~np.isfinite(values).all(axis=1)).any():
        raise ValueError(
            f"data row {broken.argmax() + 1} gives no finite output. Check its values."
        )
    with contextlib.ExitStack() as stack:
        file = sys.stdout
        if options.out:
            file = stack.enter_context(open(options.out, "w", newline="", encoding="utf-8"))
        if file.isatty():
            names = [output.printable(name) for name in names]
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["class", *(f"p({name})" for name in names)] if names else ["prediction"])
        for row in values:
            writer.writerow([*([names[row.argmax()]] if names else []), *map(str, row)])
