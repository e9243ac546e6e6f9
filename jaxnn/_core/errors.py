"""The errors that the engine tells apart, and how an error says where it arose."""

import contextlib
from collections.abc import Iterator


class UnknownSteps(ValueError):
    """It cannot be told which steps of some array are padding."""


class BadLength(ValueError):
    """A sequence is too long or too short for a layer."""


class NotCausal(ValueError):
    """A layer cannot take a sequence piece by piece."""


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts `place` in front of the message of a `ValueError` or `TypeError`."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError, UnknownSteps, BadLength, NotCausal):
            raise
        raise type(error)(f"{place}{',' if place.startswith('in ') else ':'} {error}") from error
