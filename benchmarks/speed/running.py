"""Timing whole commands."""

import subprocess
import sys
from typing import NamedTuple

# A small intermediate process, because a child inherits its parent's peak memory.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def measure_python(*argv: object) -> Cost:
    """Return the wall time and peak memory of `python *argv`."""
    command_line = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, *map(str, argv)]
    result = subprocess.run(command_line, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return Cost(*map(float, result.stdout.split()))


def measure_command(*argv: object) -> Cost:
    """Return the wall time and peak memory of `ctxcalib *argv`."""
    return measure_python("-m", "ctxcalib", *argv)
