"""Type aliases and protocols that the whole package uses.

Several aliases equal `Any`, because Python's types cannot describe a pytree. Their names tell the
reader what a value holds.
"""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import jax
import numpy as np

# Arrays.


class SupportsArray(Protocol):
    """An object that `np.asarray` can convert, such as a pandas DataFrame or a PyTorch tensor."""

    def __array__(self) -> np.ndarray: ...


class HasShapeAndDtype(Protocol):
    """An array of any library, or a description of an array such as a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> Any: ...


Array: TypeAlias = jax.Array
ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
"""A JAX array, a NumPy array, a number, or nested lists of numbers."""
# A data set as users may pass it: an `ArrayLike`, or an array or table of another library.
DataLike: TypeAlias = ArrayLike | SupportsArray
# An array that was left where the user had it: on the host (NumPy) or on a device (JAX).
NumpyOrJaxArray: TypeAlias = jax.Array | np.ndarray
# Any object with a shape and a dtype, or None if the value is optional. This alias is for
# internal code that treats NumPy arrays, JAX arrays and `ShapeDtypeStruct`s alike.
AnyArray: TypeAlias = Any

if TYPE_CHECKING:

    class EitherArray(jax.Array, Any):
        """A public result that is a NumPy array for NumPy inputs, and a JAX array otherwise.

        With the union of the two types, a type checker would reject correct code such as
        `result.at[0]`. This class gives editors the methods of a JAX array, and its base `Any`
        lets the result be used as a NumPy array too.
        """

else:
    EitherArray = NumpyOrJaxArray

Shape: TypeAlias = tuple[int, ...]
# A Python number, or a JAX array with no axes, which may be traced.
Scalar: TypeAlias = float | jax.Array

# Models.

PyTree: TypeAlias = Any
"""Nested dicts, lists, tuples or other containers that JAX can flatten."""
Params: TypeAlias = Any
"""A pytree of a model's trainable arrays, as `model.init(key)` returns."""
State: TypeAlias = Any
"""A pytree of arrays that a model updates without gradients, such as batch norm's statistics."""
ParamDict: TypeAlias = Mapping[str, Any]
"""The params or the state of one built-in layer, such as `{"weight": ..., "bias": ...}`."""
Inputs: TypeAlias = Any
"""A model's inputs, outputs or targets: an array, a `Padded`, or a pytree of them."""
OutputsAndState: TypeAlias = tuple[Inputs, State]
"""What a layer's `forward` returns: the outputs and the new state."""
# The key or index of a part (a sublayer) in its container's params. None means that the part
# uses the container's params directly, with no extra level of nesting.
PartName: TypeAlias = str | int | None

# Training.

Loss: TypeAlias = Callable[[Inputs, Inputs], Inputs]
"""A function `(outputs, targets)` that returns one loss per example, or a dict of named terms."""
# `penalty(params)` returns a scalar that is added to the loss, such as an L2 penalty.
Penalty: TypeAlias = Callable[[Params], Scalar]
# The value of each metric by name, such as `{"loss": ..., "accuracy": ...}`.
MetricValues: TypeAlias = dict[str, Array]
# One weight per row or per time step. A dict gives each named loss term its own weights.
SampleWeights: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | None


class Optimizer(Protocol):
    """An optimizer with the `init` and `update` functions of an `optax.GradientTransformation`."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


# As in typeshed, `X | MaybeNone` is for a value that is only rarely None. Type checkers treat it as
# an `X`, and do not make every user test for None first.
MaybeNone: TypeAlias = Any

# Files.

FilePath: TypeAlias = str | PathLike[str]
# A value that `json.dumps` can write: nested dicts and lists of strings, numbers, bools and None.
Json: TypeAlias = Any
