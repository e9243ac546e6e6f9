"""The arithmetic, argument checks and base class that the normalization layers share."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnn._core import checks, value_checks
from jaxnn._core.arrays import accumulation_dtype, as_array, common_float_dtype, nan_where
from jaxnn._core.types import AnyArray, Array, ParamDict, Scalar
from jaxnn._model.fields import check_integer_fields, set_fields
from jaxnn._model.layer import Layer


def normalize(
    centered: Array, variance: Array, scale: Array | None, bias: Array | None, eps: Scalar
) -> Array:
    """Computes `centered / sqrt(variance + eps) * scale + bias`, in float32 or wider."""
    eps = jnp.asarray(checks.number("eps", eps, "finite and at least 0"), variance.dtype)
    # If the variance overflowed, `rsqrt` gives 0 and the outputs look plausible. Make them NaN.
    inverse_std = nan_where(jax.lax.rsqrt(variance + eps), jnp.isinf(variance))
    dtype = accumulation_dtype(centered, *jax.tree.leaves((scale, bias)))

    def broadcast(array: Array) -> Array:
        return jnp.broadcast_to(array.astype(dtype), centered.shape)

    y = centered.astype(dtype) * broadcast(inverse_std)
    y = y if scale is None else y * broadcast(scale)
    return y if bias is None else y + broadcast(bias)


def compute_moments(x: Array, mean_fn: Callable[[Array], Array]) -> tuple[Array, Array, Array]:
    """Returns `(x - mean, mean, variance)`, where `mean_fn` averages over the normalized axes.

    This is the corrected two-pass algorithm (Chan et al.), so a large common offset in `x` costs
    no precision. The formulas hold for any first estimate of the mean. That estimate therefore
    needs no gradient, so the backward pass reads `x` one time fewer.
    """
    estimate = jax.lax.stop_gradient(mean_fn(x))
    # Without the `maximum`, XLA may fuse the division into some of the subtractions but not
    # others. They then subtract differently rounded estimates, which the correction does not undo.
    estimate = jnp.maximum(estimate, jnp.finfo(estimate.dtype).min)
    correction = mean_fn(x - estimate)
    variance = mean_fn(jnp.square(x - estimate)) - jnp.square(correction)
    return x - estimate - correction, estimate + correction, jnp.where(variance < 0, 0, variance)


def get_feature_vectors(
    argument_name: str, arrays: ParamDict, keys: list[str], x: Array
) -> list[Array]:
    """Returns `arrays[key]` for each key, as floats, after checking their shapes against `x`.

    `arrays` must have exactly these keys, and each array must have one value per feature of `x`.
    `argument_name` is `"params"` or `"state"`, for error messages.
    """
    checks.dict_keys(argument_name, arrays, keys)
    vectors = [as_array(key, arrays[key]) for key in keys]
    if vectors:
        checks.feature_count(x.shape, vectors[0].size)
    for key, vector in zip(keys, vectors, strict=True):
        checks.shape(key, vector.shape, x.shape[-1:])
    return [vector.astype(common_float_dtype(vector)) for vector in vectors]


class Norm(Layer):
    """Base class of the normalization layers. Each subclass declares `features` and `eps`."""

    def __post_init__(self) -> None:
        check_integer_fields(self, "features")
        set_fields(self, eps=checks.number("eps", vars(self)["eps"], "finite and at least 0"))

    def _input_rule(self, x: AnyArray) -> value_checks.ValueRule | None:
        """Returns the check that rejects integer inputs too large for float32 to hold exactly."""
        return value_checks.feature_rule(x)
