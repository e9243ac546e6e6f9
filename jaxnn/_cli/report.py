"""Builds and prints the report of metrics for `jaxnn train` and `jaxnn evaluate`."""

import numpy as np

from jaxnn._cli import output
from jaxnn._core.types import Json

MAX_SHOWN_CLASSES = 40
_MAX_CONFUSION_MATRIX_CLASSES = 2000


def make_report(metrics: Json, classes: list[str] | None) -> Json:
    """Converts the result of `tabular.evaluate` to the report that `--json` prints.

    For classification, "confusions" lists `[true class, predicted class, count]`. The report
    replaces it with a confusion matrix and each class's precision, recall and F1 score. It omits
    "reliability", the data for a calibration plot.
    """
    report = {
        name: value for name, value in metrics.items() if name not in ("confusions", "reliability")
    }
    if classes is None:
        return report
    size = len(classes)
    true, predicted, counts = np.array(metrics["confusions"]).T
    matrix = None
    if size <= _MAX_CONFUSION_MATRIX_CLASSES:
        flat_matrix = np.bincount(true * size + predicted, counts, size**2).astype(int)
        matrix = flat_matrix.reshape(size, size).tolist()
    num_correct = np.bincount(true, counts * (true == predicted), size)
    num_true = np.bincount(true, counts, size).astype(int)
    num_predicted = np.bincount(predicted, counts, size).astype(int)
    # A nonzero denominator is at least 0.5, so the maximum only turns 0 / 0 into 0.
    columns = {
        "precision": num_correct / np.maximum(num_predicted, 0.5),
        "recall": num_correct / np.maximum(num_true, 0.5),
        "f1": num_correct / np.maximum((num_true + num_predicted) / 2, 0.5),
        "rows": num_true,
    }
    per_class = {
        name: {title: values[i].item() for title, values in columns.items()}
        for i, name in enumerate(classes)
    }
    return report | {"confusion_matrix": matrix, "classes": classes, "per_class": per_class}


def print_report(report: Json) -> None:
    """Prints the result of `make_report` as text."""
    for name, baseline in report["baseline"].items():
        title = "ROC AUC" if name == "roc_auc" else name.replace("_", " ")
        print(f"{title}: {report[name]:.6g} (a constant guess: {baseline:.6g})")
    if "per_class" not in report:
        return
    header = ["class", "precision", "recall", "f1", "rows"]
    rows = [[name, *scores.values()] for name, scores in report["per_class"].items()]
    if len(rows) > MAX_SHOWN_CLASSES:
        largest = sorted(rows, key=lambda row: -row[-1])[:MAX_SHOWN_CLASSES]
        print(f"\nThe {MAX_SHOWN_CLASSES} largest of {len(report['classes']):,} classes:")
        output.print_table([header, *largest])
        return
    print()
    output.print_table([header, *rows])
    print("\nConfusion matrix (true class by row, predicted by column):")
    matrix_rows = zip(report["classes"], report["confusion_matrix"], strict=True)
    output.print_table([["", *report["classes"]], *([name, *row] for name, row in matrix_rows)])
