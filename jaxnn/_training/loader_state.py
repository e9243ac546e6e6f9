"""Gets and sets the state of a resumable data loader, and converts that state to and from JSON."""

import base64
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxnn._core.types import Json


class Accessors(NamedTuple):
    """A loader's bound methods for saving and restoring its state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def find_accessors(loader: object) -> Accessors | None:
    """Returns the methods that save and restore the state of `loader`, or None if it has none.

    Grain's iterators have `get_state` and `set_state`. PyTorch's and Hugging Face's loaders have
    `state_dict` and `load_state_dict`.
    """
    for names in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        methods: Any = [getattr(loader, name, None) for name in names]
        if all(map(callable, methods)):
            return Accessors(*methods)
    return None


def encode(state: Any) -> Json:
    """Converts a state to JSON data, with each container or array as `{kind: content}`.

    Raises `TypeError` for an object that would need pickle.
    """
    if type(state) in (type(None), bool, int, float, str):
        return state
    if type(state) is dict:
        return {"dict": [[encode(key), encode(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: list(map(encode, state))}
    if type(state) is bytes:
        return {"bytes": base64.b64encode(state).decode()}
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf":
        kind = "array" if isinstance(state, np.ndarray) else "scalar"
        return {kind: [state.dtype.str, list(state.shape), encode(state.tobytes())]}
    if type(state) is getattr(sys.modules.get("torch"), "Tensor", None):
        return {"tensor": encode(state.numpy())}
    raise TypeError(f"a {type(state).__name__} cannot be stored.")


def decode(data: Json) -> Any:
    """Reverses `encode`."""
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "dict":
        return {decode(key): decode(value) for key, value in content}
    if kind == "bytes":
        return base64.b64decode(content)
    if kind in ("array", "scalar"):  # The content is `[dtype, shape, bytes]`.
        array = np.frombuffer(decode(content[2]), content[0]).reshape(content[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "tensor":  # A loader whose state holds tensors has already imported PyTorch.
        return sys.modules["torch"].from_numpy(decode(content))
    return {"list": list, "tuple": tuple}[kind](map(decode, content))
