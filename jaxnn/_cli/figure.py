"""The picture that `jaxnn train --plot` saves."""

from pathlib import Path
from typing import Any

import numpy as np

import jaxnn
from jaxnn._cli import scoring


def check_format(path: str) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ImportError("--plot needs matplotlib. Install jaxnn with its plot extra.") from error
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot tell the picture's format from {path}. End it in .png or .svg.")


def save(
    path: str,
    saved: jaxnn.SavedModel,
    search: jaxnn.FitResult,
    table: jaxnn.Table,
    held_out: tuple[Any, Any],
    report: dict[str, Any],
) -> None:
    from matplotlib.figure import Figure

    classes, (x, y) = table.classes, held_out
    panels = 1 if classes is None else 4 if x.shape[1] == 2 else 3
    figure = Figure(figsize=(4.6 * panels, 4.2), layout="constrained")
    axes = figure.subplots(1, panels, squeeze=False)[0]
    jaxnn.plot.training_curves(search, ax=axes[0])
    if classes is not None:
        jaxnn.plot.confusion_matrix(
            np.array(report["confusion_matrix"]), classes=classes, ax=axes[1]
        )
        jaxnn.plot.reliability_diagram(scoring.probabilities(saved, x), y, ax=axes[2])
    if panels == 4:
        jaxnn.plot.decision_boundary(saved.model, saved.params, x, y, classes=classes, ax=axes[3])
        axes[3].set_title("Decision boundary (standardized features)")
    figure.savefig(path, dpi=110)
