"""Small synthetic data sets. Each function returns `(x, y)`, sorted by class or by `x`."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jaxnn._core import checks
from jaxnn._core.types import Array, Scalar

__all__ = ["sine", "spiral", "vertical"]


def spiral(
    key: Array, samples: int = 100, classes: int = 3, *, noise: Scalar = 0.2
) -> tuple[Array, Array]:
    """Generates spiral arms to classify, as in Stanford's CS231n and Neural Networks from Scratch.

    Args:
        key: A random key.
        samples: The number of points in each class.
        classes: The number of arms.
        noise: The standard deviation of the noise in a point's angle, in units of 2.5 radians. An
            arm turns by 4 such units from the center to its tip.

    Returns:
        Points of shape `(samples * classes, 2)` in the unit disc, and int32 labels.
    """
    return _spiral(*_checked_arguments(key, noise, samples), checks.integer("classes", classes))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _spiral(key: Array, noise: Array, samples: int, classes: int) -> tuple[Array, Array]:
    labels = jnp.repeat(jnp.arange(classes, dtype=jnp.int32), samples)
    radius = jnp.tile(jnp.linspace(0, 1, samples), classes)
    position = 4 * (labels.astype(float) + radius) + noise * jax.random.normal(key, labels.shape)
    angle = 2.5 * position
    return jnp.stack([radius * jnp.sin(angle), radius * jnp.cos(angle)], axis=1), labels


def vertical(
    key: Array, samples: int = 100, classes: int = 3, *, noise: Scalar = 0.1
) -> tuple[Array, Array]:
    """Generates Gaussian blobs to classify. Class `k` is centered on `(k / 3, 0.5)`.

    `samples` counts the points in each class, and `noise` is their standard deviation.
    """
    key, noise, samples = _checked_arguments(key, noise, samples)
    labels = jnp.repeat(jnp.arange(checks.integer("classes", classes), dtype=jnp.int32), samples)
    centers = jnp.stack([labels.astype(float) / 3, jnp.full(labels.shape, 0.5)], axis=1)
    return centers + noise * jax.random.normal(key, centers.shape), labels


def sine(key: Array, samples: int = 1000, *, noise: Scalar = 0.0) -> tuple[Array, Array]:
    """Generates one period of a sine for regression: `y = sin(2 pi x)`.

    `x` is evenly spaced on [0, 1), and both arrays have shape `(samples, 1)`. `noise` is the
    standard deviation of the noise that is added to `y`.
    """
    key, noise, samples = _checked_arguments(key, noise, samples)
    x = jnp.arange(samples, dtype=float)[:, None] / samples
    return x, jnp.sin(2 * jnp.pi * x) + noise * jax.random.normal(key, x.shape)


def _checked_arguments(key: Array, noise: Scalar, samples: int) -> tuple[Array, Scalar, int]:
    noise = checks.number("noise", noise, "finite and at least 0")
    return checks.random_key(key), noise, checks.integer("samples", samples)
