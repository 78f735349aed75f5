"""Forwarding ctxcalib's log records to a framework's logger."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# A detector may run on several threads, and only one of them may save and restore the logger's state.
_LOCK = threading.Lock()


class _ForwardingHandler(logging.Handler):
    def __init__(self, get_target: Callable[[], logging.Logger]) -> None:
        super().__init__()
        self._get_target = get_target

    def emit(self, record: logging.LogRecord) -> None:
        self._get_target().log(record.levelno, f"ctxcalib: {record.getMessage()}")


@contextmanager
def forward_logs(get_target: Callable[[], logging.Logger]) -> Iterator[None]:
    """Within the block or decorated function, send the `ctxcalib` logger's records to `get_target()`.

    Does nothing if the application has given that logger a stream or file handler, or within another such block.
    """
    logger = logging.getLogger("ctxcalib")
    output_types = (logging.StreamHandler, logging.FileHandler, _ForwardingHandler)
    with ExitStack() as stack:
        with _LOCK:
            if not any(type(handler) in output_types for handler in logger.handlers):
                handler = _ForwardingHandler(get_target)
                stack.callback(_restore_logger, logger, handler, logger.level, logger.propagate)
                logger.addHandler(handler)
                logger.setLevel(logging.INFO)
                logger.propagate = False
        yield


def _restore_logger(logger: logging.Logger, handler: logging.Handler, level: int, propagate: bool) -> None:
    with _LOCK:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
