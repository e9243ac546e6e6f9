"""The settings that a sweep tries."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Unchecked
from jaxnn._model.fields import set_fields
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._training import optimizers


@dataclasses.dataclass(frozen=True, eq=False)
class ModelGrid:
    """Several architectures, in the place of `sweep`'s model. They are its slowest axis.

    Args:
        make_model: Takes one setting by name, and returns a `Layer`.
        grid: The values to try for each name. They may be of any type.

    >>> from jaxnn import mlp
    >>> widths = ModelGrid(lambda width: mlp([2, width, 3]), {"width": [32, 64]})
    """

    make_model: Callable[..., Layer]
    grid: Mapping[str, Iterable[Unchecked]]

    def __post_init__(self) -> None:
        if not callable(self.make_model) or not isinstance(self.grid, Mapping):
            raise TypeError("a ModelGrid takes a function that makes a model, and a dict of lists.")
        set_fields(self, grid=_axes(self.grid))
        _bind(self.make_model, self.grid, "make_model")


def _axes(
    grid: Mapping[str, Iterable[Unchecked]], kind: str = "values"
) -> dict[str, list[Unchecked]]:
    axes = {}
    for name, values in grid.items():
        axes[name] = list(values) if np.iterable(values) and not isinstance(values, str) else []
        if not axes[name]:
            raise ValueError(f"grid[{name!r}] must be a list of {kind}, but got {values!r}.")
    return axes


def _bind(function: Callable[..., object], axes: Mapping[str, object], name: str) -> None:
    try:
        inspect.signature(function).bind(**axes)
    except TypeError as error:
        raise TypeError(f"the grid's names do not fit {name}: {error}.") from error


def _product(axes: Mapping[str, Iterable[Unchecked]]) -> list[dict[str, Unchecked]]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def model_settings(model: Model | ModelGrid) -> list[tuple[dict[str, Unchecked], Layer]]:
    if not isinstance(model, ModelGrid):
        return [({}, as_layer(model))]
    return [(setting, as_layer(model.make_model(**setting))) for setting in _product(model.grid)]


def optimizer_settings(
    make_optimizer: Unchecked, grid: Mapping[str, Iterable[float]]
) -> list[dict[str, float]]:
    if not callable(make_optimizer):
        raise TypeError("make_optimizer must be a function such as optax.adam, not an optimizer.")
    axes = {
        name: [checks.number(f"each of grid[{name!r}]", value, "finite") for value in values]
        for name, values in _axes(grid, "numbers").items()
    }
    rate = inspect.signature(make_optimizer).parameters.get("learning_rate")
    if rate is not None and rate.default is rate.empty:
        axes.setdefault("learning_rate", [optimizers.DEFAULT_RATE])
    _bind(make_optimizer, axes, "make_optimizer")
    return _product(axes)


def table(settings: Sequence[dict[str, Unchecked]], times: int) -> dict[str, np.ndarray]:
    """Each name's value in each run, where a setting has `times` runs in a row."""
    columns = {}
    for name in settings[0]:
        values = [setting[name] for setting in settings]
        plain = {type(value) for value in values} in ({int}, {float}, {int, float}, {str}, {bool})
        columns[name] = (np.array(values) if plain else np.fromiter(values, object)).repeat(times)
    return columns
