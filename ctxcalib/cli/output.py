"""Printing to a stdout whose reader may have exited."""

import sys
from contextlib import suppress


def print_line(text: object) -> None:
    """Print `text`. A closed pipe must not stop a command from writing its files."""
    encoding = sys.stdout.encoding or "utf-8"
    with suppress(BrokenPipeError):
        print(str(text).encode(encoding, "replace").decode(encoding))
