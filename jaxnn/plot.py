"""Plots of models and of training, which need matplotlib (the `plot` extra).

Each function draws on the axes `ax`, or on a new figure if that is None, and returns the axes. Save
the plot with `ax.figure.savefig("plot.png")`, or display it with `matplotlib.pyplot.show()`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import as_numpy_or_jax
from jaxnn._core.types import ArrayLike, Params, State
from jaxnn._evaluation.predict import predict
from jaxnn._model.function import Model, as_layer
from jaxnn._training.results import FitResult
from jaxnn._training.sweep_result import SweepResult, mean_and_margin
from jaxnn.metrics._functions import calibration_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["confusion_matrix", "decision_boundary", "reliability_diagram", "training_curves"]

_GRID = 300  # The number of pixels along each side of the image in `decision_boundary`.


def _get_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib. Install jaxnn with its plot extra.") from error
    return pyplot.subplots(layout="constrained")[1]


def _escape(value: object) -> str:
    """Escapes dollar signs in the user's text, which matplotlib would render as maths."""
    return str(value).replace("$", r"\$")


def _class_names(classes: Sequence[str] | None, count: int) -> list[str]:
    if classes is not None and len(classes) != count:
        raise ValueError(f"there are {count} classes, but {len(classes)} names.")
    return [_escape(name) for name in (range(count) if classes is None else classes)]


def decision_boundary(
    model: Model,
    params: Params,
    x: ArrayLike,
    y: ArrayLike,
    *,
    state: State = None,
    classes: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colors the plane of two features by the predicted class, and scatters the data over it.

    Args:
        model: A layer or a function `(params, x)`, from `(rows, 2)` to `(rows, classes)`. A model
            with one output is treated as a binary classifier, with its boundary at logit 0.
        params: The model's params.
        x: The points, of shape `(rows, 2)`.
        y: Class indices of shape `(rows,)`, or one-hot labels of shape `(rows, classes)`.
        state: The running statistics, if the model has any.
        classes: A name for each class, for the legend. By default the classes are numbered.
        ax: The matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes.

    >>> from jaxnn import dense
    >>> params = {"weight": np.eye(2)}  # Predicts the class with the larger feature.
    >>> ax = decision_boundary(dense, params, [[1, 0], [0, 1]], [0, 1], classes=["cat", "dog"])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['cat', 'dog']
    """
    points, labels = np.asarray(as_numpy_or_jax("x", x), float), np.asarray(as_numpy_or_jax("y", y))
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"a decision boundary needs x of shape (rows, 2), but got {points.shape}.")
    labels = labels.argmax(axis=1) if labels.ndim == 2 and labels.shape[1] > 1 else labels.ravel()
    checks.shape("y", labels.shape, points.shape[:1])
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = np.where(high > low, 0.08 * (high - low), 1)
    edges = np.linspace(low - margin, high + margin, _GRID + 1)
    grid = np.meshgrid(*((edges[:-1] + edges[1:]) / 2).T)
    logits_model = as_layer(model)._split_final_activation()[0]  # Without a softmax or sigmoid.
    scores = np.asarray(
        predict(logits_model, params, np.stack(grid, -1).reshape(-1, 2), state=state), float
    )
    scores = scores.reshape(_GRID, _GRID, -1)
    if scores.shape[-1] == 1:
        scores = np.concatenate([np.zeros_like(scores), scores], axis=-1)
    ax, names = _get_axes(ax), _class_names(classes, scores.shape[-1])
    from matplotlib import colormaps, colors

    palette = colormaps["tab10"] if len(names) <= 10 else colormaps["turbo"].resampled(len(names))
    shades = colors.ListedColormap(palette(np.arange(len(names))))
    regions: np.ndarray = np.ma.masked_array(scores.argmax(axis=-1), np.isnan(scores).any(axis=-1))
    # With `pcolormesh`, placing the legend would be slow, since it tests each cell for overlap.
    ax.imshow(
        regions,
        cmap=shades,
        vmin=-0.5,
        vmax=len(names) - 0.5,
        alpha=0.25,
        origin="lower",
        extent=(edges[0, 0], edges[-1, 0], edges[0, 1], edges[-1, 1]),
        aspect=ax.get_aspect(),
        interpolation="nearest",
    )
    style: dict[str, Any] = {"s": 16, "edgecolors": "white", "linewidths": 0.4}
    dots = [ax.scatter(*points[labels == k].T, color=shades(k), **style) for k in range(len(names))]
    _legend(ax, dots, names)
    ax.set_title("Decision boundary")
    return ax


def _legend(ax: Axes, handles: list[Any], names: list[str]) -> None:
    # Unless "best" is passed explicitly, matplotlib warns when many points make its search slow.
    legend = ax.legend(handles, "x" * len(names), loc="best", fontsize="small")
    # The names replace each "x" only now, as `legend` drops a name that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def training_curves(
    result: FitResult | SweepResult, *, metric: str = "loss", ax: Axes | None = None
) -> Axes:
    """Draws a metric by epoch, for the training data (dashed) and the validation data (solid).

    If there is only one curve, it is solid. For a sweep, each hyperparameter setting gets a mean
    and a 95% confidence band, over those of its runs that are still training at that epoch.

    Args:
        result: What `fit`, `fit_batches` or `sweep` returned.
        metric: A key of `result.history`. The key with `val_` in front is drawn too.
        ax: The matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes.

    >>> from jaxnn import dense, fit, squared_error
    >>> params, x = {"weight": np.zeros((1, 1))}, np.ones((4, 1))
    >>> options = {"loss": squared_error, "optimizer": optax.sgd(0.25), "epochs": 3}
    >>> result = fit(dense, params, x, x, key=jax.random.key(0), **options)
    >>> ax = training_curves(result)
    >>> ax.lines[0].get_ydata().tolist()  # The loss in each epoch.
    [1.0, 0.25, 0.0625]
    """
    curves = {k: v for k, v in result.history.items() if k in (metric, f"val_{metric}")}
    if not curves:
        raise ValueError(f"the history has no {metric!r}. It has {list(result.history)}.")
    ax = _get_axes(ax)
    for i, (name, values) in enumerate(curves.items()):
        style = "--" if len(curves) > 1 and name == metric else "-"
        if isinstance(result, FitResult):
            ax.plot(values, style, color=f"C{i}", label=name)
            continue
        for j, (title, runs) in enumerate(result._runs_by_setting()):
            mean, margin = mean_and_margin(values[runs])
            ax.plot(mean, style, color=f"C{j}", label=_escape(f"{name} {title}"))
            band = mean - margin, mean + margin
            ax.fill_between(np.arange(len(mean)), *band, color=f"C{j}", alpha=0.2, linewidth=0)
    ax.set(xlabel="Epoch", ylabel=_escape(metric), title="Training")
    _legend(ax, *ax.get_legend_handles_labels())
    return ax


def confusion_matrix(
    matrix: ArrayLike, *, classes: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draws a confusion matrix as a heat map, with the true classes as rows.

    Args:
        matrix: The result of `jaxnn.confusion_matrix`, of shape `(classes, classes)`. With up to 20
            classes, each cell shows its value.
        classes: A name for each class, for the axes. By default the classes are numbered.
        ax: The matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes.

    >>> ax = confusion_matrix([[8, 2], [1, 9]], classes=["cat", "dog"])
    >>> [text.get_text() for text in ax.texts]
    ['8', '2', '1', '9']
    """
    cells = np.asarray(as_numpy_or_jax("matrix", matrix))
    if cells.ndim != 2 or len(cells) != cells.shape[1] or not (cells >= 0).all():
        raise ValueError(f"matrix must be square with no negative or NaN entry, but got {cells}.")
    ax, names = _get_axes(ax), _class_names(classes, len(cells))
    ax.imshow(cells, cmap="Blues", vmin=0)
    if len(cells) <= 20:
        ax.set_xticks(range(len(cells)), names, rotation=30, ha="right")
        ax.set_yticks(range(len(cells)), names)
        for (row, column), value in np.ndenumerate(cells):
            color = "white" if value > cells.max() / 2 else "black"
            text = str(value) if cells.dtype.kind in "iu" else f"{value:.3g}"
            ax.text(column, row, text, ha="center", va="center", color=color)
    ax.set(xlabel="Predicted", ylabel="True", title="Confusion matrix")
    return ax


def reliability_diagram(
    probs: ArrayLike, labels: ArrayLike, *, bins: int = 15, ax: Axes | None = None
) -> Axes:
    """Draws a classifier's accuracy against its confidence, which is its largest probability.

    The examples are binned by confidence, and each bin is one point. A point's area shows the
    fraction of the examples in its bin. A well-calibrated classifier lies on the diagonal.

    Args:
        probs: Probabilities of shape `(..., classes)`, which must sum to 1 over the last axis.
        labels: Class indices of shape `(...)`, or distributions of shape `(..., classes)`.
        bins: The number of bins of equal width, as in `calibration_error`.
        ax: The matplotlib axes to draw on. None makes a new figure.

    Returns:
        The axes.

    >>> ax = reliability_diagram([[0.75, 0.25], [0.75, 0.25]], [0, 1])
    >>> ax.get_title()
    'Reliability (error 0.250)'
    """
    error = float(calibration_error(probs, labels, bins=bins))
    if np.isnan(error):
        raise ValueError("probs is empty or holds NaN.")
    scores, truth = np.asarray(probs, np.float32), np.asarray(labels)
    truth = truth.argmax(axis=-1) if truth.ndim == scores.ndim else truth
    confidence, is_correct = scores.max(axis=-1).ravel(), (scores.argmax(axis=-1) == truth).ravel()
    index = np.searchsorted((np.arange(1, bins) / bins).astype(np.float32), confidence)
    counts = np.bincount(index)
    means = [
        np.bincount(index, values)[counts > 0] / counts[counts > 0]
        for values in (confidence, is_correct)
    ]
    ax = _get_axes(ax)
    ax.plot([0, 1], [0, 1], ":", color="gray")
    ax.plot(*means, color="C0", linewidth=1)
    ax.scatter(means[0], means[1], s=10 + 200 * counts[counts > 0] / counts.sum(), color="C0")
    ax.set(xlabel="Confidence", ylabel="Accuracy", title=f"Reliability (error {error:.3f})")
    return ax
