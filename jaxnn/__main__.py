"""Runs the `jaxnn` command line tool as `python -m jaxnn`."""

import sys

from jaxnn._cli import main

if __name__ == "__main__":
    sys.exit(main())
