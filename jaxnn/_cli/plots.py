"""The picture that `jaxnn train --plot` saves."""

from pathlib import Path

import jax
import numpy as np

import jaxnn
from jaxnn._cli import output, report
from jaxnn._core.types import Json


def check_format(path: str) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ImportError("--plot needs matplotlib. Install jaxnn with its plot extra.") from error
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell the picture's format from {path}. End it in .png or .svg.")


def save(
    path: str, saved: jaxnn.SavedModel, table: jaxnn.Table, figures: Json, key: jax.Array
) -> None:
    from matplotlib.figure import Figure

    classes = table.classes or []
    is_small = 0 < len(classes) <= report.MOST_SHOWN
    is_flat = is_small and len(table.feature_names) == 2
    panels = 3 + is_small + is_flat
    figure = Figure(figsize=(4.6 * panels, 4.2), layout="constrained")
    axes = (figure.add_subplot(1, panels, i + 1) for i in range(panels))

    ax = next(axes)
    ax.plot(saved.metadata["history"]["loss"], ".--", label="training")
    ax.plot(saved.metadata["history"]["val_loss"], ".-", label="out of fold")
    ax.set(xlabel="Epoch", ylabel="Loss", title="Training of the weightiest member")
    ax.legend()

    ax, rises = next(axes), list(jaxnn.tabular.importance(saved, table, key=key).items())[:15][::-1]
    ax.barh(range(len(rises)), [rise for _, rise in rises])
    names = [output.printable(name)[:30] for name, _ in rises]
    ax.set_yticks(range(len(rises)), names, parse_math=False)
    ax.set(xlabel="Rise in training loss when shuffled", title="Importance")

    if classes:
        ax, bins = next(axes), np.array(saved.metadata["out_of_fold"]["reliability"])
        ax.plot([0, 1], [0, 1], ":", color="gray")
        ax.plot(bins[:, 1], bins[:, 2], color="C0", linewidth=1)
        ax.scatter(bins[:, 1], bins[:, 2], s=10 + 200 * bins[:, 0], color="C0")
        ax.set(xlabel="Confidence", ylabel="Accuracy", title="Reliability, out of fold")
    else:
        ax = next(axes)
        predicted, low, median, high = np.array(saved.metadata["predicted_against_true"]).T
        ax.plot(predicted, predicted, ":", color="gray")
        ax.vlines(predicted, low, high, alpha=0.4, label="90% of the rows")
        ax.scatter(predicted, median, s=12, label="median")
        ax.set(xlabel="Predicted", ylabel="True", title="Predicted against true, out of fold")
        ax.legend()
    if is_small:
        jaxnn.plot.confusion_matrix(figures["confusion_matrix"], classes=classes, ax=next(axes))
    if is_flat and table.y is not None:
        ax, x = next(axes), jaxnn.standardize(saved.scaler, table.x)
        x[np.isnan(table.x)] = np.nan
        jaxnn.plot.decision_boundary(
            saved.model, saved.params, x, table.y, state=saved.state, classes=classes, ax=ax
        )
        ax.set_title("Decision boundary (standardized features)")
    figure.savefig(path, dpi=110)
