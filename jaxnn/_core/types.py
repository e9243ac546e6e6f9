"""Type names shared by the whole package."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np

Array: TypeAlias = jax.Array
ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
# An array on the host or on a device, which has been neither copied nor converted.
NumpyOrJaxArray: TypeAlias = jax.Array | np.ndarray
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = float | jax.Array
FilePath: TypeAlias = str | PathLike[str]

# What Python's types cannot spell out has a name that says what is meant.
PyTree: TypeAlias = Any
AnyArray: TypeAlias = Any  # Whatever has a shape and a dtype: an array of any kind, or its outline.
Params: TypeAlias = Any
ParamDict: TypeAlias = Mapping[str, Any]  # The params or state of one built-in layer, by name.
State: TypeAlias = Any
Inputs: TypeAlias = Any  # An array, a `Padded`, or a dict of them. Targets and outputs are too.
# A `Layer` and a `Context`, in the files that those two classes are built on.
AnyLayer: TypeAlias = Any
AnyContext: TypeAlias = Any
Json: TypeAlias = Any
Unchecked: TypeAlias = Any  # An argument as the user gave it.

OutputsAndState: TypeAlias = tuple[Inputs, State]
PartName: TypeAlias = (
    str | int | None
)  # A part's key in its container's params. None: the same params.
Loss: TypeAlias = Callable[[Inputs, Inputs], Inputs]
Penalty: TypeAlias = Callable[[Params], Array]
MetricValues: TypeAlias = dict[str, Array]


class Optimizer(Protocol):
    """What jaxnn needs of an optax optimizer."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., tuple[PyTree, PyTree]]: ...


SampleWeights: TypeAlias = (
    ArrayLike | Mapping[str, ArrayLike] | None
)  # A dict has those of each term.
