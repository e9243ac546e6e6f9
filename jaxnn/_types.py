"""Type names shared by the whole package."""

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array
ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
# An array on the host or on a device, which has been neither copied nor converted.
Data: TypeAlias = jax.Array | np.ndarray
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = float | jax.Array
Path: TypeAlias = str | PathLike[str]

PyTree: TypeAlias = Any
Params: TypeAlias = Any
State: TypeAlias = Any
Loss: TypeAlias = Callable[[Any, Any], Array]
