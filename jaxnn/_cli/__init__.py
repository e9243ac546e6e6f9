"""The command line. Each command is a few public calls."""

import io
import sys
import warnings
from collections.abc import Sequence

from jaxnn._cli import cache, output
from jaxnn._cli.arguments import parser

_EXPECTED = ValueError, OSError, LookupError, FloatingPointError, ImportError, MemoryError


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    if not options.no_cache:
        cache.turn_on()
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        # A full disk or a damaged entry costs only time, since JAX then compiles.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            options.command(options)
            sys.stdout.flush()
        except BrokenPipeError:  # The reader, such as head, has all it wants.
            output.discard(sys.stdout)
        except _EXPECTED as error:
            _say(f"error: {error}")
            return 1
        except KeyboardInterrupt:
            _say("interrupted")
            return 130
    return 0


def _say(message: str) -> None:
    lines = map(output.printable, output.with_flags(message).split("\n"))
    output.say_early("jaxnn: " + "\n  ".join(lines), sys.stderr)
