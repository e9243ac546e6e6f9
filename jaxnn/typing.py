"""Type aliases for annotating code that uses jaxnn."""

from jaxnn._core.types import (
    ArrayLike,
    Inputs,
    Loss,
    OutputsAndState,
    ParamDict,
    Params,
    PyTree,
    State,
)
from jaxnn.layers._activation import ActivationName
from jaxnn.layers._initializers import WeightInit

__all__ = [
    "ActivationName",
    "ArrayLike",
    "Inputs",
    "Loss",
    "OutputsAndState",
    "ParamDict",
    "Params",
    "PyTree",
    "State",
    "WeightInit",
]
