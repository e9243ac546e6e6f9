"""Validates options and array shapes, with error messages that say how to fix the call.

Each function is named after what it accepts, so that a call reads `checks.count("epochs", epochs)`.
The argument `name` is the name that the error message uses. These checks do not read the contents
of data arrays, so they raise under `jit` too.
"""

import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core.arrays import is_key, is_traced, nan_where, upcast
from jaxnn._core.errors import describe, describe_mismatch
from jaxnn._core.types import Array, Scalar, Shape

# Each key is the wording for error messages. Each test works on floats and on traced scalars.
_RANGES: dict[str, Callable[[Any], Any]] = {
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
    """Issues a warning that points at the user's line, however deep inside jaxnn the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("jaxnn."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def number(name: str, value: Any, allowed: str) -> Scalar:
    """Returns a scalar option as a float, or raises if it is outside the range `allowed`.

    `allowed` is a key of `_RANGES`. Traced code cannot raise, so a traced value is returned as an
    array, which is NaN if the value is outside the range.
    """
    is_number = hasattr(value, "__float__") and not (isinstance(value, str | bool) or is_key(value))
    if not is_number or np.ndim(value) != 0:
        raise TypeError(describe_mismatch(name, f"one number, {allowed}", value))
    if is_traced(value):
        return nan_where(upcast(value), ~_RANGES[allowed](value))
    if not _RANGES[allowed](float(value)):
        raise ValueError(f"{name} must be {allowed}, but got {value}.")
    return float(value)


def integer(name: str, value: Any, *, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises if it is not an integer or is below the minimum."""
    is_scalar = isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 and not is_key(value)
    if is_scalar and not is_traced(value):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = " Under jit, make it a static argument." if is_scalar and is_traced(value) else ""
        raise TypeError(describe_mismatch(name, "an integer", value) + hint)
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return int(value)


def optional_integer(name: str, value: object) -> int | None:
    """Returns `value` if it is None or a positive integer, and raises otherwise."""
    return None if value is None else integer(name, value)


def flag(name: str, value: object) -> bool:
    """Returns `value` if it is True or False, and raises otherwise."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(describe_mismatch(name, "True or False (static under jit)", value))
    return bool(value)


def is_function(value: object) -> bool:
    """Like `callable`, but false for a layer, whose `__call__` only raises an error."""
    return callable(value) and not hasattr(type(value).__call__, "only_raises")


def optional_function(name: str, value: object) -> None:
    """Raises unless `value` is a function or None."""
    if not (value is None or is_function(value)):
        raise TypeError(f"{name} must be a function, but got {describe(value)}.")


def choice(name: str, value: object, allowed: Collection[str | None]) -> None:
    """Raises unless `value` is in `allowed`."""
    if not isinstance(value, str | None) or value not in allowed:
        names = ", ".join(map(repr, allowed))
        raise ValueError(f"{name} must be one of {names}, but got {describe(value)}.")


def random_key(key: object) -> Array:
    """Returns a typed random key. Accepts one `jax.random.key` or one `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        typed = jax.random.wrap_key_data(jnp.asarray(key)) if key.dtype == np.uint32 else key
        if is_key(typed) and typed.ndim == 0:
            return jnp.asarray(typed)
    expected = "one JAX random key, such as jax.random.key(0)"
    if is_key(key):
        raise TypeError(f"key must be {expected}, but got {describe(key)}. Pick one of them.")
    raise TypeError(describe_mismatch("key", expected, key))


def optional_key(key: object) -> Array | None:
    """Returns a typed random key, or None if `key` is None."""
    return None if key is None else random_key(key)


def dict_keys(name: str, tree: object, required: list[str], optional: Collection[str] = ()) -> None:
    """Raises unless `tree` is a dict with all `required` keys, plus at most `optional` keys."""
    if isinstance(tree, Mapping) and set(tree) - set(optional) == set(required):
        return
    keys = f"keys {required}" if required or not optional else f"keys among {list(optional)}"
    if not isinstance(tree, Mapping):
        raise ValueError(describe_mismatch(name, f"a dict with {keys}", tree))
    raise ValueError(f"{name} must be a dict with {keys}, but got keys {list(tree)}.")


def divides(name: str, divisor: int, total_name: str, total: int, hint: str = "") -> None:
    """Raises unless `divisor` divides `total`. The message lists valid divisors, then `hint`."""
    if not divisor or total % divisor:
        options = [size for size in range(1, min(total, 64) + 1) if total % size == 0]
        problem = f"{name}={divisor} must divide {total_name}={total}."
        raise ValueError(f"{problem} Use one of {options}. {hint}".strip())


def shape(name: str, actual: Shape, expected: Shape) -> None:
    """Raises unless the two shapes are equal."""
    if actual != expected:
        raise ValueError(f"{name} must have shape {expected}, but has shape {actual}.")


def feature_count(actual: Shape, features: int) -> None:
    """Raises unless the last axis of the shape `actual` has size `features`."""
    if actual[-1:] == (features,):
        return
    hint = ""
    if len(actual) == 1 and features == 1:
        hint = " For one feature, use x[:, None]."
    elif len(actual) == 1:
        hint = " If these are the labels, x and y are swapped."
    elif len(actual) > 2 and actual[1] == features:
        hint = " If the channels come first, use moveaxis(x, 1, -1)."
    elif len(actual) > 2 and math.prod(actual[1:]) == features:
        hint = " To flatten each row, use Flatten() or x.reshape(len(x), -1)."
    raise ValueError(
        f"expected inputs with {features} features on the last axis, but got shape {actual}.{hint}"
    )


def leading_shape(name: str, actual: Shape, loss_shape: Shape) -> None:
    """Raises unless `actual`, the shape of sample weights or a mask, is a prefix of `loss_shape`.

    For example, losses of shape `(batch, time)` take weights of shape `(batch,)` or
    `(batch, time)`. A scalar weight is only accepted for a scalar loss.
    """
    if actual != loss_shape[: len(actual)] or (loss_shape and not actual):
        raise ValueError(
            f"{name} must have shape {loss_shape} or a leading part of it, but has shape {actual}. "
            "Give one value for each row. For class weights, pass class_weights[labels]."
        )
