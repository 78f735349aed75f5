"""Time and peak memory of every feature and interface: python -m benchmarks.speed DIRECTORY [SECTION ...].

DIRECTORY holds the simulated files, about 2 GB. No default was tuned on them.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from tabulate import tabulate

from benchmarks.speed import files, sizes


def measure_frameworks(directory: Path) -> Iterator[dict]:
    """The hooks' time relative to the detector's step, and the commands' time relative to a raw test."""
    # Only this section needs the frameworks to be installed.
    from benchmarks.speed import frameworks

    return frameworks.measure_frameworks(directory)


SECTIONS = {
    "files": files.measure_file_commands,
    "scale": files.measure_scaling,
    "lvis": sizes.measure_many_classes,
    "crowds": sizes.measure_crowds,
    "device": sizes.measure_device,
    "frameworks": measure_frameworks,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("sections", nargs="*", default=list(SECTIONS), help=", ".join(SECTIONS))
arguments = parser.parse_args()
arguments.directory.mkdir(parents=True, exist_ok=True)
for section in arguments.sections:
    measure_section = SECTIONS[section]
    rows = list(measure_section(arguments.directory.absolute()))
    print(f"\n{measure_section.__doc__}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.3g')}", flush=True)
