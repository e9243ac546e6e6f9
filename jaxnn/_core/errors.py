"""The errors that the engine tells apart, and how an error says where it arose."""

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
# Code that runs between the user's own lines.
_LIBRARIES = {"jaxnn", "jax", "jaxlib", "numpy", "optax", "chex", "contextlib", "functools"}


class UnknownPaddingError(ValueError):
    """It cannot be told which steps of some array are padding."""


class SequenceLengthError(ValueError):
    """A sequence is too long or too short for a layer."""


class NotCausalError(ValueError):
    """A layer cannot take a sequence piece by piece."""


class PaddedAsArrayError(TypeError):
    """Code has treated a `Padded` as an array, which would count its padding."""

    @classmethod
    def at(cls, frames: Iterable[tuple[FrameType, int]], problem: str) -> "PaddedAsArrayError":
        """Names the first of the user's lines among `frames`, which begin with the innermost."""
        place = ""
        for frame, line in frames:
            if _is_users(frame):
                file = frame.f_code.co_filename
                place = f"{file}, line {line}: `{linecache.getline(file, line).strip()}`: "
                break
        return cls(
            f"{place}{problem} Pool the steps with jaxnn.global_pool(h, kind), apply a function of "
            "each step with h.map(function) or jaxnn.each_step(function, *inputs), and turn "
            "sequences around with h.reversed(). h.filled(value) is an array with that value in "
            "the padding. A layer with no parts gets arrays if it declares traits, and a loss if "
            "it declares Traits(stepwise=True)."
        )

    @classmethod
    def here(cls, problem: str) -> "PaddedAsArrayError":
        return cls.at(traceback.walk_stack(inspect.currentframe()), problem)


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


@contextlib.contextmanager
def explain_padded_errors() -> Iterator[None]:
    """JAX refuses a `Padded` in the place of an array. This adds the line and what to do."""
    try:
        yield
    except (TypeError, ValueError) as error:
        names_the_type = "padded.Padded" in str(error) or "Padded(values=" in str(error)
        if isinstance(error, PaddedAsArrayError) or not names_the_type:
            raise
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        explained = PaddedAsArrayError.at(frames, "this takes an array, but got a Padded.")
        raise explained.with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def error_prefix(place: str) -> Iterator[None]:
    """Puts `place` in front of the message of a `ValueError` or `TypeError`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        is_ours = isinstance(
            error, UnknownPaddingError | SequenceLengthError | NotCausalError | PaddedAsArrayError
        )
        if is_ours or type(error) in (ValueError, TypeError):  # Others may have further arguments.
            error.args = (f"{place}{',' if place.startswith('in ') else ':'} {error}",)
        raise


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Marks a public function that runs the user's code.

    Each call looks at that code afresh. The traceback of an error in it shows only its own lines.
    `JAX_TRACEBACK_FILTERING=off` keeps every frame, as it does for JAX's own.
    """

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            with caching.scope():
                return function(*arguments, **options)
        except Exception as error:
            if jax.config.values["jax_traceback_filtering"] != "off":
                error.__traceback__ = _users_frames(error.__traceback__) or error.__traceback__
            raise

    return call


def _users_frames(whole: TracebackType | None) -> TracebackType | None:
    if whole is None:
        return None
    rest = _users_frames(whole.tb_next)
    if not _is_users(whole.tb_frame):
        return rest
    return TracebackType(rest, whole.tb_frame, whole.tb_lasti, whole.tb_lineno)
