"""The command line's entry point, error handling and logging."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import click

from ctxcalib.cli.commands import root
from ctxcalib.errors import InputError


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command, and return if it succeeds.

    Args:
        argv: the arguments after the program name. The default is `sys.argv[1:]`.

    Raises:
        SystemExit: with 2 for a usage error, 130 for an interrupt, 141 for a closed pipe, and the message (exit
            status 1) for invalid input.
    """
    try:
        # sys.stdout is None under pythonw, and in a process that was started with descriptor 1 closed.
        with _log_to_stderr(), redirect_stdout(sys.stdout or io.StringIO()):
            with root.make_context("ctxcalib", list(sys.argv[1:] if argv is None else argv)) as context:
                root.invoke(context)
            sys.stdout.flush()
    except click.exceptions.Exit:
        # --help and --version have printed their output.
        return
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "ctxcalib"
        print(_format_error(f"{error.format_message()} (see `{command_path} --help`)"), file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # Python flushes stdout again at exit. The status is that of a process ended by SIGPIPE.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (InputError, OSError) as error:
        sys.exit(_format_error(str(error)))
    except KeyboardInterrupt:
        sys.exit(130)


def _format_error(message: str) -> str:
    return f"ctxcalib: error: {' '.join(message.split())}"


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logger = logging.getLogger("ctxcalib")
    saved_handlers = logger.handlers
    saved_level = logger.level
    saved_propagate = logger.propagate
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = saved_handlers
        logger.propagate = saved_propagate
        logger.setLevel(saved_level)
