"""Input and output in threads, so that they overlap with computation."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_THREAD_COUNT = 8
_PREFETCH_BATCH_COUNT = 2
_MAX_PENDING_JOB_COUNT = 64


def prefetch(load: Callable[[int], T], batches: Iterable[Sequence[int]]) -> Iterator[list[T]]:
    """Yield `load(index)` for each index of each batch. Threads load a bounded number of batches ahead."""
    pending: deque[list[Future[T]]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        for batch in batches:
            pending.append([executor.submit(load, index) for index in batch])
            if len(pending) > _PREFETCH_BATCH_COUNT:
                yield [future.result() for future in pending.popleft()]
        for futures in pending:
            yield [future.result() for future in futures]


@contextmanager
def run_in_background() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Yield a function that starts a job. The block waits for all jobs, and raises their errors."""
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:

        def submit(job: Callable[[], None]) -> None:
            pending.append(executor.submit(job))
            if len(pending) > _MAX_PENDING_JOB_COUNT:
                pending.popleft().result()

        yield submit
        for future in pending:
            future.result()
