"""Expands the grids of a sweep into lists of settings.

A sweep trains a model once or more for each setting, and each such training is a run. A grid maps
each hyperparameter name to the values to try, and a setting is one combination of those values.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from jaxnn._core import checks
from jaxnn._model.fields import set_fields
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._training import optimizers


@dataclasses.dataclass(frozen=True, eq=False)
class ModelGrid:
    """A grid of architectures, such as several widths, to pass to `sweep` in place of a model.

    In the sweep's results, all the runs of one model come before those of the next.

    Args:
        make_model: Takes one value per name in `grid` as keyword arguments, and returns a `Layer`.
        grid: The values to try for each name. They may be of any type.

    >>> import jaxnn
    >>> x, y = np.array([[1.0, 0.0], [0.0, 1.0], [2.0, 0.0], [0.0, 2.0]]), np.array([0, 1, 0, 1])
    >>> def make_model(bias):
    ...     return jaxnn.Dense(2, 2, use_bias=bias)
    >>> models = jaxnn.ModelGrid(make_model, {"bias": [True, False]})
    >>> key, grid = jax.random.key(0), {"learning_rate": [0.1, 1.0]}
    >>> result = jaxnn.sweep(models, x, y, make_optimizer=optax.sgd, grid=grid, key=key, epochs=3)
    >>> print(result.settings["bias"], result.settings["learning_rate"])
    [ True  True False False] [0.1 1.  0.1 1. ]
    """

    make_model: Callable[..., Layer]
    grid: Mapping[str, Iterable[Any]]

    def __post_init__(self) -> None:
        if not checks.is_function(self.make_model) or not isinstance(self.grid, Mapping):
            raise TypeError("a ModelGrid takes a function that makes a model, and a dict of lists.")
        set_fields(self, grid=_check_grid(self.grid))
        _check_names(self.make_model, self.grid, "make_model")


def _check_grid(grid: Mapping[str, Iterable[Any]], kind: str = "values") -> dict[str, list[Any]]:
    """Returns the grid's axes: a non-empty list per name. Errors call a list's items `kind`."""
    axes = {}
    for name, values in grid.items():
        axes[name] = list(values) if np.iterable(values) and not isinstance(values, str) else []
        if not axes[name]:
            raise ValueError(f"grid[{name!r}] must be a list of {kind}, but got {values!r}.")
    return axes


def _check_names(function: Callable[..., object], axes: Mapping[str, object], name: str) -> None:
    """Raises unless `function` accepts the grid's names as keyword arguments."""
    try:
        inspect.signature(function).bind(**axes)
    except TypeError as error:
        raise TypeError(f"the grid's names do not fit {name}: {error}.") from error


def _all_combinations(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def model_settings(model: Model | ModelGrid) -> list[tuple[dict[str, Any], Layer]]:
    """Returns each setting with its model. A single model has one empty setting."""
    if not isinstance(model, ModelGrid):
        return [({}, as_layer(model))]
    return [
        (setting, as_layer(model.make_model(**setting)))
        for setting in _all_combinations(model.grid)
    ]


def optimizer_settings(
    make_optimizer: object, grid: Mapping[str, Iterable[SupportsFloat]]
) -> list[dict[str, float]]:
    """Returns each setting of `grid`, with a default learning rate if one is required."""
    if not callable(make_optimizer):
        raise TypeError("make_optimizer must be a function such as optax.adam, not an optimizer.")
    axes = {
        name: [checks.number(f"each of grid[{name!r}]", value, "finite") for value in values]
        for name, values in _check_grid(grid, "numbers").items()
    }
    rate = inspect.signature(make_optimizer).parameters.get("learning_rate")
    if rate is not None and rate.default is rate.empty:
        axes.setdefault("learning_rate", [optimizers.DEFAULT_LEARNING_RATE])
    _check_names(make_optimizer, axes, "make_optimizer")
    return _all_combinations(axes)


def settings_per_run(
    settings: Sequence[dict[str, Any]], runs_per_setting: int
) -> dict[str, np.ndarray]:
    """Returns an array per name, with each setting's value repeated `runs_per_setting` times."""
    columns = {}
    for name in settings[0]:
        values = [setting[name] for setting in settings]
        is_scalar_column = {type(value) for value in values} in (
            {int},
            {float},
            {int, float},
            {str},
            {bool},
        )
        column = np.array(values) if is_scalar_column else np.fromiter(values, object)
        columns[name] = column.repeat(runs_per_setting)
    return columns
