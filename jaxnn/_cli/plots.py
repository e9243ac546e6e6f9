"""Draws the diagnostic plots that `jaxnn train --plot` saves, side by side in one image.

The model is a weighted ensemble, whose members are cross-validated. "Out of fold" means that each
row was predicted by a model that did not train on it.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

import jaxnn
from jaxnn._cli import output, report
from jaxnn._core.types import Json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_IMPORTANCE_BARS = 15


def check_format(path: str) -> None:
    """Raises unless matplotlib is installed and supports the file's extension."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ImportError("--plot needs matplotlib. Install jaxnn with its plot extra.") from error
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell the picture's format from {path}. Use a .png or .svg name.")


def save(
    path: str, saved: jaxnn.SavedModel, table: jaxnn.Table, metrics: Json, key: jax.Array
) -> None:
    """Saves the plots of a model and its training table. `metrics` is from `report.make_report`."""
    from matplotlib.figure import Figure

    classes = table.classes or []
    show_confusions = 0 < len(classes) <= report.MAX_SHOWN_CLASSES
    show_boundary = show_confusions and len(table.feature_names) == 2
    num_panels = 3 + sum([show_confusions, show_boundary])
    figure = Figure(figsize=(4.6 * num_panels, 4.2), layout="constrained")
    axes = (figure.add_subplot(1, num_panels, i + 1) for i in range(num_panels))

    _plot_history(next(axes), saved.metadata["history"])
    _plot_importance(next(axes), jaxnn.tabular.importance(saved, table, key=key))
    if classes:
        _plot_reliability(next(axes), saved.metadata["out_of_fold"]["reliability"])
    else:
        _plot_predicted_against_true(next(axes), saved.metadata["predicted_against_true"])
    if show_confusions:
        jaxnn.plot.confusion_matrix(metrics["confusion_matrix"], classes=classes, ax=next(axes))
    if show_boundary and table.y is not None:
        ax, x = next(axes), jaxnn.standardize(saved.scaler, table.x)
        x[np.isnan(table.x)] = np.nan  # The scaler has replaced these by a placeholder.
        jaxnn.plot.decision_boundary(
            saved.model, saved.params, x, table.y, state=saved.state, classes=classes, ax=ax
        )
        ax.set_title("Decision boundary (standardized features)")
    figure.savefig(path, dpi=110)


def _plot_history(ax: Axes, history: dict[str, list[float]]) -> None:
    ax.plot(history["loss"], ".--", label="training")
    ax.plot(history["val_loss"], ".-", label="out of fold")
    ax.set(xlabel="Epoch", ylabel="Loss", title="Training of the top-weighted member")
    ax.legend()


def _plot_importance(ax: Axes, importance: dict[str, float]) -> None:
    bars = list(importance.items())[:_MAX_IMPORTANCE_BARS][::-1]
    ax.barh(range(len(bars)), [increase for _, increase in bars])
    names = [output.escape(name)[:30] for name, _ in bars]
    ax.set_yticks(range(len(bars)), names, parse_math=False)
    ax.set(xlabel="Rise in training loss when shuffled", title="Importance")


def _plot_reliability(ax: Axes, bins: list[list[float]]) -> None:
    """Plots accuracy against confidence, with one point per bin of similar confidence."""
    fraction_of_rows, confidence, accuracy = np.array(bins).T
    ax.plot([0, 1], [0, 1], ":", color="gray")
    ax.plot(confidence, accuracy, color="C0", linewidth=1)
    ax.scatter(confidence, accuracy, s=10 + 200 * fraction_of_rows, color="C0")
    ax.set(xlabel="Confidence", ylabel="Accuracy", title="Reliability, out of fold")


def _plot_predicted_against_true(ax: Axes, bins: list[list[float]]) -> None:
    predicted, low, median, high = np.array(bins).T
    ax.plot(predicted, predicted, ":", color="gray")
    ax.vlines(predicted, low, high, alpha=0.4, label="90% of the rows")
    ax.scatter(predicted, median, s=12, label="median")
    ax.set(xlabel="Predicted", ylabel="True", title="Predicted against true, out of fold")
    ax.legend()
