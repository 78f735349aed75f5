"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track_progress(steps: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `steps` with a progress bar that appears after 3 seconds. Off a terminal it updates rarely."""
    interval = 0.2 if sys.stderr.isatty() else 15
    return tqdm(steps, description, total, leave=False, delay=3, mininterval=interval, maxinterval=60)
