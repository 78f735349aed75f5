"""Memory-mapped tables of embeddings, so that a fit's memory does not grow with its images."""

import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import platformdirs
import torch
from torch import Tensor

from ctxcalib.errors import InputError


@contextmanager
def map_table(key: str | None, shape: tuple[int, int]) -> Iterator[Tensor]:
    """Yield a float16 table, which is zero where it has not been written.

    Its file is in the user's cache until the block succeeds. Without a key or a cache, it is a temporary file.
    """
    size = 2 * math.prod(shape)
    directory = platformdirs.user_cache_path("ctxcalib") / "vectors"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    path = directory / key if key and os.access(directory, os.W_OK) else None
    # Writing to a mapped file on a full disk kills the process with SIGBUS.
    location = directory if path else tempfile.gettempdir()
    if not (path and path.exists()) and shutil.disk_usage(location).free < size:
        raise InputError(f"the image features need {size:,} bytes in {location}; free some space")
    with path.open("a+b") if path else tempfile.TemporaryFile() as file:
        file.truncate(size)
        yield torch.from_numpy(np.memmap(file, np.float16, "r+", shape=shape))
    if path:
        # Windows cannot delete a file while it is mapped.
        with suppress(OSError):
            path.unlink()
