"""jaxnn's exception types, and helpers that make an error point at its cause in the user's code."""

import contextlib
import dataclasses
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import jax

# A stack frame in one of these packages is library code. Any other frame is the user's code.
_LIBRARIES = {"jaxnn", "jax", "jaxlib", "numpy", "optax", "chex", "contextlib", "functools"}


class UnknownPaddingError(ValueError):
    """Raised when jaxnn cannot tell which time steps of an array are padding."""


class SequenceLengthError(ValueError):
    """Raised when a sequence is too long or too short for a layer."""


class LossShapeError(ValueError):
    """A loss does not have one value for each row (example) of the batch."""


class NotCausalError(ValueError):
    """Raised when a layer cannot run a few time steps per call, as when it reads later ones."""


class PaddedAsArrayError(TypeError):
    """Raised when code uses a `Padded` (padded sequences with their lengths) as a plain array."""

    @classmethod
    def from_frames(
        cls, frames: Iterable[tuple[FrameType, int]], problem: str
    ) -> "PaddedAsArrayError":
        """Makes an error that quotes the user's innermost line, then `problem`, then the fixes.

        `frames` holds pairs of a frame and a line number, starting with the innermost frame.
        """
        location = ""
        for frame, line in frames:
            if is_user_frame(frame):
                file = frame.f_code.co_filename
                location = f"{file}, line {line}: `{linecache.getline(file, line).strip()}`: "
                break
        return cls(
            f"{location}{problem} If h is your Padded, reduce over time with "
            'jaxnn.global_pool(h, "mean"), apply a function to each time step with h.map(function) '
            "or jaxnn.each_step(function, *inputs), and reverse the sequences with h.reversed(). "
            "h.filled(value) returns an array with that value in the padding. To receive arrays "
            "instead, give a layer without sublayers a traits() method that returns Traits(), or "
            "set loss.traits = Traits(stepwise=True) on a loss whose time steps are independent."
        )

    @classmethod
    def here(cls, problem: str) -> "PaddedAsArrayError":
        """Makes an error that quotes the user's innermost line in the current call stack."""
        return cls.from_frames(traceback.walk_stack(inspect.currentframe()), problem)


def is_user_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


@contextlib.contextmanager
def explain_padded_errors() -> Iterator[None]:
    """Turns JAX's error for a `Padded` argument into one that shows the user's line and the fix."""
    try:
        yield
    except (TypeError, ValueError) as error:
        mentions_padded = "padded.Padded" in str(error) or "Padded(values=" in str(error)
        if isinstance(error, PaddedAsArrayError) or not mentions_padded:
            raise
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        explained = PaddedAsArrayError.from_frames(frames, "this takes an array, but got a Padded.")
        raise explained.with_traceback(error.__traceback__) from None


class error_prefix:
    """Prepends `location`, such as "batch 3", to a `ValueError` or `TypeError` from the block."""

    def __init__(self, location: str) -> None:
        self._location = location

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        if not isinstance(error, ValueError | TypeError):
            return
        # Other subclasses are left unchanged, since their `args` may hold more than a message.
        if kind in (ValueError, TypeError) or kind.__module__ == __name__:
            # The result reads "in batch 3, ..." or "batch 3: ...".
            separator = "," if self._location.startswith("in ") else ":"
            error.args = (f"{self._location}{separator} {error}",)


def describe(value: Any) -> str:
    """Returns a few words for `value` in an error message. It never prints an array's contents."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"the {'class' if inspect.isclass(value) else 'function'} {value.__name__}"
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return f"random keys of shape {value.shape}" if value.shape else "a random key"
    if isinstance(value, jax.core.Tracer) or getattr(value, "shape", None):
        return f"an array of shape {tuple(value.shape)}"
    if len(text := repr(value)) <= 60 and "\n" not in text and " at 0x" not in text:
        return text
    name = type(value).__name__
    return f"{'an' if name[0] in 'AEIOUaeiou' else 'a'} {name}"


def describe_mismatch(name: str, expected: str, value: Any) -> str:
    """Says that the argument `name` is the wrong kind of thing, and gives the likely fix."""
    fix = ""
    if inspect.isclass(value) or inspect.isroutine(value):
        fix = f" Did you mean to call it, as in {value.__name__}(...)?"
    elif dataclasses.is_dataclass(value) and hasattr(value, name):  # Such as the result of `fit`.
        fix = f" Pass its .{name}."
    elif describe(value) == "a random key" or getattr(value, "shape", None):
        fix = " Are the arguments in the right order?"
    return f"{name} must be {expected}, but got {describe(value)}.{fix}"


def fits_signature(
    function: Callable[..., object], arguments: Iterable[object], options: Mapping[str, object]
) -> bool:
    """Returns whether the arguments have the number and the names that `function` takes."""
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    return True


def describe_call(function: Callable[..., object]) -> str:
    """Returns a sentence that shows a call with the positional and the required arguments."""
    name, arguments = function.__name__, []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            name = f"model.{name}"
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            arguments.append(parameter.name)
        elif parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty:
            example = "jax.random.key(0)" if parameter.name == "key" else "..."
            arguments.append(f"{parameter.name}={example}")
    return f"The call is {name}({', '.join(arguments)})."
