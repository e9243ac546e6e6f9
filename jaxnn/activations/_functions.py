"""The activation functions. The package's docstring says what they add to those of `jax.nn`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import padded
from jaxnn._core.arrays import append_axes, as_array, is_inexact, is_low_precision
from jaxnn._core.padded import Padded
from jaxnn._core.plain_mode import in_plain_mode
from jaxnn._core.types import Array, ArrayLike
from jaxnn._core.value_checks import as_floats

Axis: TypeAlias = int | Sequence[int] | None


@overload
def relu(x: ArrayLike) -> Array: ...
@overload
def relu(x: Padded) -> Padded: ...
def relu(x: ArrayLike | Padded) -> Array | Padded:
    """Computes the rectified linear unit, `max(x, 0)`, elementwise.

    The gradient at 0 is 0.

    Args:
        x: An array or a `Padded` of any shape.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> relu([-1.0, 0.0, 2.0]).tolist()
    [0.0, 0.0, 2.0]
    """
    return apply_in_float32(jax.nn.relu, x)


@overload
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array: ...
@overload
def leaky_relu(x: Padded, negative_slope: ArrayLike = 0.01) -> Padded: ...
def leaky_relu(x: ArrayLike | Padded, negative_slope: ArrayLike = 0.01) -> Array | Padded:
    """Computes the leaky ReLU, `x if x >= 0 else negative_slope * x`, elementwise.

    Args:
        x: An array or a `Padded` of any shape.
        negative_slope: The slope for negative inputs.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> leaky_relu([-2.0, 2.0], negative_slope=0.5).tolist()
    [-1.0, 2.0]
    """
    if _is_default(negative_slope, 0.01):
        return apply_in_float32(jax.nn.leaky_relu, x)
    return apply_in_float32(jax.nn.leaky_relu, x, _as_option(negative_slope))


@overload
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array: ...
@overload
def elu(x: Padded, alpha: ArrayLike = 1.0) -> Padded: ...
def elu(x: ArrayLike | Padded, alpha: ArrayLike = 1.0) -> Array | Padded:
    """Computes the exponential linear unit, `x if x > 0 else alpha * (exp(x) - 1)`, elementwise.

    Args:
        x: An array or a `Padded` of any shape.
        alpha: The output tends to `-alpha` for very negative inputs.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> print(f"{elu(-1.0):.4f} {elu(2.0):.4f}")
    -0.6321 2.0000
    """
    if _is_default(alpha, 1.0):
        return apply_in_float32(jax.nn.elu, x)
    return apply_in_float32(jax.nn.elu, x, _as_option(alpha))


@overload
def gelu(x: ArrayLike, approximate: bool = True) -> Array: ...
@overload
def gelu(x: Padded, approximate: bool = True) -> Padded: ...
def gelu(x: ArrayLike | Padded, approximate: bool = True) -> Array | Padded:
    """Computes the Gaussian error linear unit, `x * normal_cdf(x)`, elementwise.

    Args:
        x: An array or a `Padded` of any shape.
        approximate: Whether to use the tanh approximation,
            `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`. PyTorch's default is the
            exact form, which is `approximate=False`.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> print(f"{gelu(1.0):.4f} {gelu(1.0, approximate=False):.4f}")
    0.8412 0.8413
    """
    return apply_in_float32(functools.partial(jax.nn.gelu, approximate=approximate), x)


@overload
def silu(x: ArrayLike) -> Array: ...
@overload
def silu(x: Padded) -> Padded: ...
def silu(x: ArrayLike | Padded) -> Array | Padded:
    """Computes the sigmoid linear unit (swish), `x * sigmoid(x)`, elementwise.

    Args:
        x: An array or a `Padded` of any shape.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> print(f"{silu(1.0):.4f}")
    0.7311
    """
    return apply_in_float32(jax.nn.silu, x)


@overload
def tanh(x: ArrayLike) -> Array: ...
@overload
def tanh(x: Padded) -> Padded: ...
def tanh(x: ArrayLike | Padded) -> Array | Padded:
    """Computes the hyperbolic tangent, `(exp(x) - exp(-x)) / (exp(x) + exp(-x))`, elementwise.

    Args:
        x: An array or a `Padded` of any shape.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> print(f"{tanh(1.0):.4f}")
    0.7616
    """
    return apply_in_float32(jax.nn.tanh, x)


@overload
def sigmoid(x: ArrayLike) -> Array: ...
@overload
def sigmoid(x: Padded) -> Padded: ...
def sigmoid(x: ArrayLike | Padded) -> Array | Padded:
    """Computes the logistic sigmoid, `1 / (1 + exp(-x))`, elementwise.

    Args:
        x: An array or a `Padded` of any shape.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> print(f"{sigmoid(0.0):.4f} {sigmoid(2.0):.4f}")
    0.5000 0.8808
    """
    return apply_in_float32(jax.nn.sigmoid, x)


@overload
def softplus(x: ArrayLike) -> Array: ...
@overload
def softplus(x: Padded) -> Padded: ...
def softplus(x: ArrayLike | Padded) -> Array | Padded:
    """Computes `log(1 + exp(x))`, a smooth version of ReLU, elementwise.

    Args:
        x: An array or a `Padded` of any shape.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> print(f"{softplus(0.0):.4f}")
    0.6931
    """
    return apply_in_float32(jax.nn.softplus, x)


@overload
def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array: ...
@overload
def softmax(x: Padded, axis: Axis = -1, where: ArrayLike | Padded | None = None) -> Padded: ...
def softmax(
    x: ArrayLike | Padded, axis: Axis = -1, where: ArrayLike | Padded | None = None
) -> Array | Padded:
    """Computes `exp(x) / sum(exp(x))` along an axis, which turns logits into probabilities.

    Args:
        x: Logits (unnormalized scores), as an array or a `Padded`, usually of shape
            `(..., classes)`. Padding is left out of the sum, so `axis` may be the time axis.
        axis: The axis or axes over which the outputs sum to 1.
        where: Booleans that broadcast to `x`, and are True at the elements to include. The other
            outputs are 0.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> y = softmax([1.0, 2.0])
    >>> print(np.asarray(y).round(2))
    [0.27 0.73]
    >>> from jaxnn import pad
    >>> sequences = pad([[3.0, 3.0], [5.0]])
    >>> softmax(sequences, axis=1).values.tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    return _apply_along_axis(jax.nn.softmax, x, axis, where)


@overload
def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array: ...
@overload
def log_softmax(x: Padded, axis: Axis = -1, where: ArrayLike | Padded | None = None) -> Padded: ...
def log_softmax(
    x: ArrayLike | Padded, axis: Axis = -1, where: ArrayLike | Padded | None = None
) -> Array | Padded:
    """Computes `x - log(sum(exp(x)))` along an axis, which turns logits into log-probabilities.

    Args:
        x: Logits (unnormalized scores), as an array or a `Padded`, usually of shape
            `(..., classes)`. Padding is left out of the sum, so `axis` may be the time axis.
        axis: The axis or axes over which the probabilities sum to 1.
        where: Booleans that broadcast to `x`, and are True at the elements to include. The other
            outputs are `-inf`.

    Returns:
        Outputs with the shape of `x`, as a `Padded` if `x` is a `Padded`.

    >>> y = log_softmax([1.0, 2.0])
    >>> print(np.asarray(y).round(2))
    [-1.31 -0.31]
    """
    return _apply_along_axis(jax.nn.log_softmax, x, axis, where)


def apply_in_float32(
    function: Callable[..., Array], x: ArrayLike | Padded, *options: Array | float
) -> Array | Padded:
    """Calls `function(x, *options)` on an array, or on the values of a `Padded`."""

    def apply(values: Any) -> Array:
        is_jax_float = isinstance(values, jax.Array) and is_inexact(values)
        if not is_jax_float and _is_python_float_or_complex(values):
            return function(values, *options)  # A Python number stays weakly typed, as in JAX.
        array = values if is_jax_float else as_floats(values)
        if not is_low_precision(array) or function is jax.nn.relu:  # ReLU never rounds.
            return function(array, *options)

        def widened(array: Array) -> Array:
            # In float16, gelu's `x**3` overflows at 41, and softmax's sum at 65,520 classes.
            y = function(array.astype(np.float32), *options)
            return y.astype(jnp.result_type(array, *options))

        # Otherwise the backward pass would save float32 values, a third more memory for a ViT.
        return (widened if in_plain_mode(array) else jax.checkpoint(widened))(array)

    return padded.map_values(apply, x) if isinstance(x, Padded) else apply(x)


def _apply_along_axis(
    function: Callable[..., Array],
    x: ArrayLike | Padded,
    axis: Axis,
    where: ArrayLike | Padded | None,
) -> Array | Padded:
    """Calls `jax.nn.softmax` or `log_softmax`, with the padding of a `Padded` masked out."""
    mask = None if where is None else as_array("where", padded.strip_lengths(where))
    if isinstance(x, Padded):
        is_real = append_axes(x.real_steps, x.ndim)  # True at the time steps that are not padding.
        mask = jnp.broadcast_to(is_real if mask is None else is_real & mask, x.shape)
    return apply_in_float32(functools.partial(function, axis=axis, where=mask), x)


def _is_python_float_or_complex(x: object) -> bool:
    return isinstance(x, float | complex) or (isinstance(x, np.ndarray) and x.dtype.kind == "c")


def _as_option(option: ArrayLike) -> Array | float:
    """Converts a list to an array. A Python number stays one, so that it does not promote `x`."""
    return option if isinstance(option, int | float) else jnp.asarray(option)


def _is_default(option: ArrayLike, default: float) -> bool:
    """Returns whether an option equals its default in `jax.nn`, so that it need not be passed.

    The functions of `jax.nn` are jitted. A default that is left out is compiled in as a
    constant, whereas a number that is passed becomes a traced argument.
    """
    return type(option) is float and option == default
