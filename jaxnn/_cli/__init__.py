"""The `jaxnn` command line tool, which trains and applies models on tables.

Each subcommand is a thin wrapper around the public API. `arguments.py` defines the flags, and
`main` turns warnings and expected errors into short messages.
"""

import io
import sys
import warnings
from collections.abc import Sequence

from jaxnn._cli import cache, output
from jaxnn._cli.arguments import make_parser

# These are printed as a message. Any other exception is a bug, and keeps its traceback.
_USER_ERRORS = ValueError, OSError, LookupError, FloatingPointError, ImportError, MemoryError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = make_parser().parse_args(argv)
    if not args.no_cache:
        cache.enable()  # JAX's persistent compilation cache.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        # A full disk or a damaged cache file only costs time, because JAX then compiles again.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
        warnings.showwarning = lambda message, *_, **__: _print_to_stderr(f"warning: {message}")
        try:
            args.command(args)
            sys.stdout.flush()
        except BrokenPipeError:  # The next program in the pipe, such as `head`, has read enough.
            output.redirect_to_devnull(sys.stdout)
        except _USER_ERRORS as error:
            _print_to_stderr(f"error: {error}")
            return 1
        except KeyboardInterrupt:
            _print_to_stderr("interrupted")
            return 130  # The shell's convention for Ctrl-C.
    return 0


def _print_to_stderr(message: str) -> None:
    """Prints a message, with Python options renamed to flags and control characters escaped."""
    lines = map(output.escape, output.options_to_flags(message).split("\n"))
    output.print_status("jaxnn: " + "\n  ".join(lines), sys.stderr)
