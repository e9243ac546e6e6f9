"""The figures that `train` and `evaluate` print."""

import numpy as np

from jaxnn._cli import output
from jaxnn._core.types import Json

MOST_SHOWN, _MOST_IN_JSON = 40, 2000  # Classes.


def of(figures: Json, classes: list[str] | None) -> Json:
    """Those of `tabular.evaluate`, with the confusions spelled out by class."""
    found = {
        name: value for name, value in figures.items() if name not in ("confusions", "reliability")
    }
    if classes is None:
        return found
    count, matrix = len(classes), None
    true, predicted, rows = np.array(figures["confusions"]).T
    if count <= _MOST_IN_JSON:
        matrix = np.bincount(true * count + predicted, rows, count**2).astype(int)
        matrix = matrix.reshape(count, count).tolist()
    hits = np.bincount(true, rows * (true == predicted), count)
    present, guessed = (
        np.bincount(labels, rows, count).astype(int) for labels in (true, predicted)
    )
    wholes = {"precision": guessed, "recall": present, "f1": (present + guessed) / 2}
    columns = {name: hits / np.maximum(whole, 0.5) for name, whole in wholes.items()} | {
        "rows": present
    }
    per_class = {
        name: {title: values[i].item() for title, values in columns.items()}
        for i, name in enumerate(classes)
    }
    return found | {"confusion_matrix": matrix, "classes": classes, "per_class": per_class}


def show(report: Json) -> None:
    for name, plain in report["baseline"].items():
        title = "ROC AUC" if name == "roc_auc" else name.replace("_", " ")
        print(f"{title}: {report[name]:.6g} (a constant guess: {plain:.6g})")
    if "per_class" not in report:
        return
    rows = [[name, *scores.values()] for name, scores in report["per_class"].items()]
    if many := len(rows) > MOST_SHOWN:
        rows = sorted(rows, key=lambda row: -row[-1])[:MOST_SHOWN]
    print(f"\nThe {MOST_SHOWN} largest of {len(report['classes']):,} classes:" if many else "")
    output.print_table([["class", "precision", "recall", "f1", "rows"], *rows])
    if not many:
        print("\nConfusion matrix (true class by row, predicted by column):")
        counts = zip(report["classes"], report["confusion_matrix"], strict=True)
        output.print_table([["", *report["classes"]], *([name, *row] for name, row in counts)])
