"""The state of a loader that can store and restore it, as JSON data."""

import base64
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxnn._core.types import Json, Unchecked


class Accessors(NamedTuple):
    get: Callable[[], Unchecked]
    set: Callable[[Unchecked], object]


def accessors(holder: object) -> Accessors | None:
    """Grain's iterators have the first pair, and PyTorch's and Hugging Face's loaders the other."""
    for names in (("get_state", "set_state"), ("state_dict", "load_state_dict")):
        methods: Unchecked = [getattr(holder, name, None) for name in names]
        if all(map(callable, methods)):
            return Accessors(*methods)
    return None


def encoded(state: Unchecked) -> Json:
    """Raises `TypeError` for an object that only pickle could store."""
    if type(state) in (type(None), bool, int, float, str):
        return state
    if type(state) is dict:
        return {"dict": [[encoded(key), encoded(value)] for key, value in state.items()]}
    if type(state) in (list, tuple):
        return {type(state).__name__: list(map(encoded, state))}
    if type(state) is bytes:
        return {"bytes": base64.b64encode(state).decode()}
    if isinstance(state, np.ndarray | np.generic) and state.dtype.kind in "biuf":
        kind = "array" if isinstance(state, np.ndarray) else "scalar"
        return {kind: [state.dtype.str, list(state.shape), encoded(state.tobytes())]}
    if type(state) is getattr(sys.modules.get("torch"), "Tensor", None):
        return {"tensor": encoded(state.numpy())}
    raise TypeError(f"a {type(state).__name__} cannot be stored.")


def decoded(data: Json) -> Unchecked:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "dict":
        return {decoded(key): decoded(value) for key, value in content}
    if kind == "bytes":
        return base64.b64decode(content)
    if kind in ("array", "scalar"):
        array = np.frombuffer(decoded(content[2]), content[0]).reshape(content[1]).copy()
        return array if kind == "array" else array[()]
    if kind == "tensor":  # The loader that takes it has imported PyTorch.
        return sys.modules["torch"].from_numpy(decoded(content))
    return {"list": list, "tuple": tuple}[kind](map(decoded, content))
