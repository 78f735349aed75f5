"""The class lists of data sets whose files store no category ids."""

from collections.abc import Iterable
from pathlib import Path

from ctxcalib.io.text_rows import read_lines

CLASS_FILE_NAME = "classes.txt"
# As LabelImg, Darknet, Roboflow and Label Studio name them.
CLASS_FILE_NAMES = (CLASS_FILE_NAME, "obj.names", "_darknet.labels", "_classes.txt")


def find_class_file(directories: Iterable[Path]) -> Path | None:
    """Return the first file in `directories` that lists one class name on each line."""
    return next(
        (path for parent in directories for name in CLASS_FILE_NAMES if (path := parent / name).is_file()), None
    )


def read_class_names(path: Path) -> list[str]:
    return [line.strip() for line in read_lines(path) if line.strip()]
