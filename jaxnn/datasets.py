"""Small synthetic data sets, and a reader of MNIST's files.

The synthetic data is sorted by class or by `x`. To hold out a test set, use `jaxnn.split` rather
than slicing.
"""

from __future__ import annotations

import functools
import gzip
import math
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.types import Array, FilePath, Scalar

__all__ = ["mnist", "sine", "spiral", "vertical"]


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
        Points of shape `(samples * classes, 2)` in the unit disc, and their int32 labels, of shape
        `(samples * classes,)`.

    >>> x, y = spiral(jax.random.key(0), samples=2, classes=3)
    >>> x.shape, y.tolist()
    ((6, 2), [0, 0, 1, 1, 2, 2])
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

    Args:
        key: A random key.
        samples: The number of points in each class.
        classes: The number of blobs.
        noise: The standard deviation of each coordinate.

    Returns:
        Points of shape `(samples * classes, 2)`, and their int32 labels, of shape
        `(samples * classes,)`.

    >>> x, y = vertical(jax.random.key(0), samples=2, classes=3)
    >>> x.shape, y.tolist()
    ((6, 2), [0, 0, 1, 1, 2, 2])
    """
    key, noise, samples = _checked_arguments(key, noise, samples)
    labels = jnp.repeat(jnp.arange(checks.integer("classes", classes), dtype=jnp.int32), samples)
    centers = jnp.stack([labels.astype(float) / 3, jnp.full(labels.shape, 0.5)], axis=1)
    return centers + noise * jax.random.normal(key, centers.shape), labels


def sine(key: Array, samples: int = 1000, *, noise: Scalar = 0.0) -> tuple[Array, Array]:
    """Generates one period of a sine for regression: `y = sin(2 pi x)`.

    Args:
        key: A random key for the noise.
        samples: The number of points.
        noise: The standard deviation of the Gaussian noise that is added to `y`.

    Returns:
        `x`, which is evenly spaced on [0, 1), and `y`. Both have shape `(samples, 1)`.

    >>> x, y = sine(jax.random.key(0), samples=4)
    >>> x.ravel().tolist(), y.shape
    ([0.0, 0.25, 0.5, 0.75], (4, 1))
    """
    key, noise, samples = _checked_arguments(key, noise, samples)
    x = jnp.arange(samples, dtype=float)[:, None] / samples
    return x, jnp.sin(2 * jnp.pi * x) + noise * jax.random.normal(key, x.shape)


def _checked_arguments(key: Array, noise: Scalar, samples: int) -> tuple[Array, Scalar, int]:
    noise = checks.number("noise", noise, "finite and at least 0")
    return checks.random_key(key), noise, checks.integer("samples", samples)


def mnist(folder: FilePath) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Reads MNIST, or a data set in its format such as Fashion-MNIST. Nothing is downloaded.

    Args:
        folder: The folder with `train-images-idx3-ubyte`, `train-labels-idx1-ubyte`,
            `t10k-images-idx3-ubyte` and `t10k-labels-idx1-ubyte`. Each may be gzipped, with `.gz`
            after its name, and may have `.idx` in place of `-idx`.

    Returns:
        `(x, y), (x_test, y_test)` as NumPy arrays. The images are float32 from 0 to 1, of shape
        `(rows, 28, 28, 1)`. The labels are int32, of shape `(rows,)`.

    Raises:
        FileNotFoundError: If a file is missing.
        ValueError: If a file is damaged, or holds something other than its name says.

    >>> (x, y), (x_test, y_test) = mnist("~/data/mnist")  # doctest: +SKIP
    >>> x.shape, y_test.shape  # doctest: +SKIP
    ((60000, 28, 28, 1), (10000,))
    """
    path = Path(folder).expanduser()
    return _read_images_and_labels(path, "train"), _read_images_and_labels(path, "t10k")


def _read_images_and_labels(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = _read_idx(folder, f"{part}-images", ndim=3)
    labels = _read_idx(folder, f"{part}-labels", ndim=1)
    if len(images) != len(labels):
        raise ValueError(
            f"{folder} has {len(images)} {part} images, but {len(labels)} {part} labels. Check "
            "that the training and test files are not swapped."
        )
    return images[..., None] / np.float32(255), labels.astype(np.int32)


def _read_idx(folder: Path, name: str, ndim: int) -> np.ndarray:
    """Reads an IDX file: a code for the dtype and axes, the size of each axis, then the bytes."""
    paths = [folder / f"{name}{mark}idx{ndim}-ubyte{end}" for end in ("", ".gz") for mark in "-."]
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        raise FileNotFoundError(
            f"there is no file {paths[0]}, with or without .gz. Download the data set's four IDX "
            "files, and pass the folder that holds them."
        )
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):  # Browsers may unzip a download and leave its name.
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged. Download it again.") from error
    start = 4 + 4 * ndim
    if not bytes([0, 0, 8, ndim]).startswith(data[:4]):  # 8 is the code for unsigned bytes.
        raise ValueError(
            f"{path} is not an IDX file of {name.partition('-')[2]}. Check that the images and "
            "labels are not swapped, or download it again."
        )
    shape = [int.from_bytes(data[i : i + 4], "big") for i in range(4, start, 4)]
    if len(data) != start + math.prod(shape):
        raise ValueError(
            f"{path} is truncated or damaged: it holds {len(data)} bytes instead of "
            f"{start + math.prod(shape)}. Download it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
