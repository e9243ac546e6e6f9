"""`api_boundary`, a decorator that makes the errors of a public function point at their cause."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import jax

from jaxnn._core import caching
from jaxnn._core.errors import describe_call, describe_mismatch, fits_signature, is_user_frame
from jaxnn._model.static_dataclass import StaticDataclass
from jaxnn._model.structure import abstract_params

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def api_boundary(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a public function. Each one that runs the user's code, such as `fit`, needs it.

    Traces of the user's code are cached only until the call returns, since a global variable may
    change before the next call. If the user's code raises, the traceback shows only the user's
    frames. `JAX_TRACEBACK_FILTERING=off` keeps every frame, as it does for JAX's own frames.

    An argument that is missing or out of place shifts the others, so the first check to fail often
    blames the wrong one. If such a call fails, the error names the real mistake instead.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            with caching.scope():  # Caches traces of the user's code for this call only.
                return function(*arguments, **options)
        except Exception as error:
            if mistake := _find_mistake(call, arguments, options, error):
                raise TypeError(f"{mistake} {describe_call(call)}") from None
            if jax.config.values["jax_traceback_filtering"] != "off":
                error.__traceback__ = _keep_user_frames(error.__traceback__) or error.__traceback__
            raise

    return call


def _find_mistake(
    function: Callable[..., object],
    arguments: tuple[object, ...],
    options: Mapping[str, object],
    error: Exception,
) -> str | None:
    """Says why the arguments of a failed call cannot be right, or returns None if they may be."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    given = {**dict(zip(names, arguments, strict=False)), **options}
    if _cannot_be_params(given.get("params"), given.get("model", given.get("self"))):
        expected = "the model's parameters, as from model.init(key)"
        return describe_mismatch("params", expected, given["params"])
    return None if fits_signature(function, arguments, options) else f"{str(error).rstrip('.')}."


def _cannot_be_params(params: Any, model: Any) -> bool:
    """Whether `params` is certainly something else, such as data or the result of `fit`."""
    is_optimizer = hasattr(params, "init") and hasattr(params, "update")
    if is_optimizer or isinstance(params, StaticDataclass) or inspect.isroutine(params):
        return True
    if not hasattr(params, "shape"):
        return hasattr(params, "params") and jax.tree_util.all_leaves([params])
    is_layer = isinstance(model, StaticDataclass)
    try:  # A function may take one array as its params, and a custom layer's `init` may return one.
        return is_layer and not hasattr(abstract_params(model), "shape")
    except Exception:  # The model itself is at fault, so the call's own error stands.
        return False


def _keep_user_frames(head: TracebackType | None) -> TracebackType | None:
    """Copies a traceback without the library frames. Returns None if no frame remains."""
    if head is None:
        return None
    rest = _keep_user_frames(head.tb_next)
    if not is_user_frame(head.tb_frame):
        return rest
    return TracebackType(rest, head.tb_frame, head.tb_lasti, head.tb_lineno)
