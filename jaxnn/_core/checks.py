"""Checks of options and shapes. They need no values, so they raise under `jit` too."""

import inspect
import numbers
import warnings
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.arrays import is_traced, nan_where, upcast
from jaxnn._core.types import AnyArray, Array, Scalar, Shape, Unchecked

_RANGES: dict[str, Callable[[AnyArray], AnyArray]] = {
    "from 0 to 1": lambda v: (v >= 0) & (v <= 1),
    "at least 0 and below 1": lambda v: (v >= 0) & (v < 1),
    "above 0 and below 1": lambda v: (v > 0) & (v < 1),
    "above 0 and at most 1": lambda v: (v > 0) & (v <= 1),
    "above 0 and below 0.5": lambda v: (v > 0) & (v < 0.5),
    "finite and above 0": lambda v: (v > 0) & (v < np.inf),
    "finite and at least 0": lambda v: (v >= 0) & (v < np.inf),
    "finite": lambda v: abs(v) < np.inf,
}


def warn(message: str) -> None:
    """Warns at the user's own line, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jaxnn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def number(name: str, value: Unchecked, allowed: str) -> Scalar:
    """Checks a scalar option against a named range. A traced one becomes NaN outside it."""
    if np.ndim(value) != 0 or isinstance(value, str | bool | None):
        raise TypeError(f"{name} must be one number, {allowed}, but got {value!r}.")
    if is_traced(value):
        return nan_where(upcast(value), ~_RANGES[allowed](value))
    if not _RANGES[allowed](float(value)):
        raise ValueError(f"{name} must be {allowed}, but got {value}.")
    return float(value)


def count(name: str, value: Unchecked, *, least: int = 1) -> int:
    if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = " Under jit, make it a static argument." if is_traced(value) else ""
        raise TypeError(f"{name} must be an integer, but got {value!r}.{hint}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return int(value)


def optional_count(name: str, value: Unchecked) -> int | None:
    return None if value is None else count(name, value)


def flag(name: str, value: Unchecked) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False (static under jit), but got {value!r}.")
    return bool(value)


def optional_function(name: str, value: Unchecked) -> None:
    if not (value is None or callable(value)):
        raise TypeError(f"{name} must be a function, but got {value!r}.")


def choice(name: str, value: Unchecked, allowed: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        names = ", ".join(map(repr, allowed))
        raise ValueError(f"{name} must be one of {names}, but got {value!r}.")


def random_key(key: Unchecked) -> Array:
    """Returns one typed key, from a typed key or a `PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        typed = jax.random.wrap_key_data(jnp.asarray(key)) if key.dtype == np.uint32 else key
        if jnp.issubdtype(typed.dtype, jax.dtypes.prng_key) and typed.ndim == 0:
            return jnp.asarray(typed)
    raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), but got {key!r}.")


def optional_key(key: Unchecked) -> Array | None:
    return None if key is None else random_key(key)


def dict_keys(
    name: str, tree: Unchecked, required: list[str], optional: Collection[str] = ()
) -> None:
    if not isinstance(tree, Mapping) or set(tree) - set(optional) != set(required):
        actual = f"keys {list(tree)}" if isinstance(tree, Mapping) else f"a {type(tree).__name__}"
        raise ValueError(f"{name} must be a dict with keys {required}, but got {actual}.")


def divides(name: str, part: int, whole_name: str, whole: int, mend: str = "") -> None:
    if not part or whole % part:
        options = [size for size in range(1, min(whole, 64) + 1) if whole % size == 0]
        raise ValueError(
            f"{name}={part} must divide {whole_name}={whole}. Use one of {options}. {mend}".strip()
        )


def shape(name: str, actual: Shape, expected: Shape) -> None:
    if actual != expected:
        raise ValueError(f"{name} must have shape {expected}, but has shape {actual}.")


def feature_count(actual: Shape, features: int) -> None:
    if actual[-1:] != (features,):
        first = len(actual) > 2 and actual[1] == features
        raise ValueError(
            f"expected inputs with {features} features on the last axis, but got shape {actual}."
            + (" If the channels come first, use moveaxis(x, 1, -1)." if first else "")
        )


def leading_shape(name: str, actual: Shape, rows: Shape) -> None:
    """Weights and masks have one entry for each row, or for each group of rows."""
    if actual != rows[: len(actual)] or (rows and not actual):
        raise ValueError(
            f"{name} must have shape {rows} or a leading part of it, but has shape {actual}. "
            "Give one value for each row. For class weights, pass class_weights[labels]."
        )


def class_labels(outputs: Shape, labels: Shape) -> Shape:
    """Checks labels against class scores, and returns the shape of the rows."""
    if not outputs or outputs[-1] < 2:
        raise ValueError(
            f"the outputs need at least 2 classes on the last axis, but have shape {outputs}. "
            "For one output, use sigmoid_cross_entropy and binary_accuracy, or a regression loss."
        )
    if labels not in (outputs[:-1], outputs):
        hint = " Drop their last axis: labels[..., 0]." if labels == (*outputs[:-1], 1) else ""
        raise ValueError(
            f"outputs of shape {outputs} need labels of shape {outputs[:-1]} (classes) or "
            f"{outputs} (distributions), but the labels have shape {labels}.{hint}"
        )
    return outputs[:-1]


def elementwise_targets(outputs: Shape, targets: Shape) -> Shape:
    """Checks targets against outputs, and returns the shape of the rows."""
    if outputs != targets:
        raise ValueError(
            f"the targets must have the outputs' shape {outputs}, but have shape {targets}. "
            "They are never broadcast: reshape one of them, for example with targets[:, None]."
        )
    if outputs[1:][-1:] == (0,):
        raise ValueError(f"the outputs have shape {outputs}, so a row has nothing to average.")
    return outputs[:-1] if len(outputs) > 1 else outputs
