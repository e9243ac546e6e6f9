"""Declares the keyword options of `fit`, `fit_batches` and `sweep`, for editors and for `help`.

Each entry point takes `**options`, typed by one of the TypedDicts here, so that a type checker
flags a wrong name or type. The same TypedDict decides which names are accepted at run time. The
defaults, descriptions and validation are in `options.Options`.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Required, SupportsFloat, TypedDict, TypeVar

import numpy as np
from jax.sharding import Mesh

from jaxnn._core.types import Array, FilePath, Inputs, Loss, Penalty, State
from jaxnn._engine.task import MetricsOption
from jaxnn._files.folders import CheckpointFolder
from jaxnn._training.batch_source import Batches
from jaxnn._training.options import AfterStep, Augment, Options, Track
from jaxnn._training.results import FitResult
from jaxnn._training.sweep_result import SweepResult

Function = TypeVar("Function", bound=Callable[..., object])


class _CommonOptions(TypedDict, total=False):
    """The options that all three entry points take, with the same types."""

    key: Required[Array]
    epochs: int | np.integer | None
    state: State
    loss: Loss | None
    penalty: Penalty | None
    metrics: MetricsOption
    patience: int | np.integer | None
    monitor: str | None
    min_delta: SupportsFloat
    checkpoint: FilePath | CheckpointFolder | None
    checkpoint_every: int | np.integer | None
    mesh: Mesh | None
    progress: bool | None
    track: Track | None
    after_step: AfterStep | None
    augment: Augment | None
    ema: SupportsFloat | None
    micro_batch_size: int | np.integer | None
    drop_last: bool


class _SingleRunOptions(_CommonOptions, total=False):
    """The options that `fit` and `fit_batches` share."""

    steps: int | np.integer | None
    report_every: int | np.integer | None
    validate_every: int | np.integer | None
    # A metric is a Python number if it is a scalar, and otherwise a NumPy array.
    on_report: Callable[[int, dict[str, Any]], object] | None
    on_epoch: Callable[[FitResult], object] | None


class FitOptions(_SingleRunOptions, total=False):
    """The keyword options of `fit`."""

    batch_size: int | np.integer | None
    validation: Sequence[Inputs] | None


class FitBatchesOptions(_SingleRunOptions, total=False):
    """The keyword options of `fit_batches`."""

    steps_per_epoch: int | np.integer | None
    prefetch: bool
    per_process: bool
    validation: Sequence[Inputs] | Batches | None


class SweepOptions(_CommonOptions, total=False):
    """The keyword options of `sweep`."""

    batch_size: int | np.integer | None
    validation: Sequence[Inputs] | None
    on_report: Callable[[int, dict[str, np.ndarray]], object] | None
    on_epoch: Callable[[SweepResult], object] | None


def parse_options(function_name: str, keywords: type, options: Mapping[str, Any]) -> Options:
    """Checks an entry point's `**options` against its TypedDict `keywords`, and validates them."""
    try:
        inspect.Signature(_get_parameters(keywords)).bind(**options)
    except TypeError as error:
        raise TypeError(f"{function_name}() {error}") from None
    # Exactly one of the two must be given.
    if (options.get("epochs") is None) == (options.get("steps") is None):
        needed = "either epochs= or steps=" if "steps" in keywords.__annotations__ else "epochs="
        raise TypeError(f"{function_name}() needs {needed}.")
    return Options(**options)


def takes_options(keywords: type) -> Callable[[Function], Function]:
    """Returns a decorator that expands `**options` in a function's signature and docstring.

    The signature lists each key of the TypedDict `keywords` with its default. It has no
    annotations, which would make the first line of `help(fit)` too long to read.
    """
    options = _get_parameters(keywords)

    def decorate(function: Function) -> Function:
        declared = inspect.signature(function).parameters.values()
        named = [parameter for parameter in declared if parameter.kind is not parameter.VAR_KEYWORD]
        vars(function)["__signature__"] = inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in [*named, *options]]
        )
        descriptions, docstring = _get_descriptions(keywords), inspect.getdoc(function) or ""
        # Replaces the `**options:` line of the docstring by one item per option.
        function.__doc__ = re.sub(r"    \*\*options: .*", lambda _: descriptions, docstring)
        return function

    return decorate


def _get_parameters(keywords: type) -> list[inspect.Parameter]:
    """Returns the parameters of `Options` that the TypedDict `keywords` declares, in order."""
    parameters = inspect.signature(Options).parameters.values()
    return [parameter for parameter in parameters if parameter.name in keywords.__annotations__]


def _get_descriptions(keywords: type) -> str:
    """Returns the lines of the `Options` docstring that describe the keys of `keywords`."""
    items = re.findall(r"(?m)^    (\w+): (.*(?:\n        .*)*)", inspect.getdoc(Options) or "")
    return "\n".join(
        f"    {name}: {text}" for name, text in items if name in keywords.__annotations__
    )
