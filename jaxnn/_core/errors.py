"""jaxnn's exception types, and helpers that make an error point at its cause in the user's code."""

import contextlib
import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

import jax

from jaxnn._core import caching

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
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
            if _is_user_frame(frame):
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


def _is_user_frame(frame: FrameType) -> bool:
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


@contextlib.contextmanager
def error_prefix(location: str) -> Iterator[None]:
    """Prepends `location`, such as "batch 3", to a `ValueError` or `TypeError` from the block."""
    try:
        yield
    except (ValueError, TypeError) as error:
        is_jaxnn_error = type(error).__module__ == __name__
        # Other subclasses are left unchanged, since their `args` may hold more than a message.
        if is_jaxnn_error or type(error) in (ValueError, TypeError):
            # The result reads "in batch 3, ..." or "batch 3: ...".
            separator = "," if location.startswith("in ") else ":"
            error.args = (f"{location}{separator} {error}",)
        raise


def api_boundary(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a public function that runs the user's code, such as `fit`.

    Traces of the user's code are cached only until the call returns, since a global variable may
    change before the next call. If the user's code raises, the traceback shows only the user's
    frames. `JAX_TRACEBACK_FILTERING=off` keeps every frame, as it does for JAX's own frames.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            with caching.scope():  # Caches traces of the user's code for this call only.
                return function(*arguments, **options)
        except Exception as error:
            if jax.config.values["jax_traceback_filtering"] != "off":
                error.__traceback__ = _keep_user_frames(error.__traceback__) or error.__traceback__
            raise

    return call


def _keep_user_frames(head: TracebackType | None) -> TracebackType | None:
    """Copies a traceback without the library frames. Returns None if no frame remains."""
    if head is None:
        return None
    rest = _keep_user_frames(head.tb_next)
    if not _is_user_frame(head.tb_frame):
        return rest
    return TracebackType(rest, head.tb_frame, head.tb_lasti, head.tb_lineno)
