"""Type aliases for annotating code that uses jaxnn.

Python's types cannot describe a pytree, so several aliases equal `Any`. Their names still tell the
reader what a value holds.

| Alias | Meaning |
|---|---|
| `ArrayLike` | A JAX array, a NumPy array, a number, or nested lists of numbers. |
| `PyTree` | Nested dicts, lists, tuples or other containers that JAX can flatten. |
| `Params` | A pytree of a model's trainable arrays. |
| `State` | A pytree of the arrays that are updated without gradients, such as running statistics. |
| `ParamDict` | The params or the state of one built-in layer, such as `{"weight": ...}`. |
| `Inputs` | A model's inputs, outputs or targets: an array, a `Padded`, or a pytree of them. |
| `OutputsAndState` | What a layer's `forward` returns: the outputs and the new state. |
| `Loss` | A function `(outputs, targets)` that returns one loss per example, or a dict of them. |
| `ActivationName` | The name of an activation, such as `"relu"`, as in `Activation`. |
| `WeightInit` | A weight's initializer, such as `"he_normal"`, as in `init_dense`. |

>>> from jaxnn import dense, relu
>>> def hidden_layer(params: ParamDict, x: ArrayLike) -> jax.Array:
...     return relu(dense(params, x))
>>> hidden_layer({"weight": [[1.0, -1.0]]}, [[2.0]]).tolist()
[[2.0, 0.0]]
"""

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
