"""Where a data set came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DatasetOrigin:
    """What a data set's files tell about it, apart from its boxes.

    Attributes:
        paths: its files and directories, which no output may replace.
        image_directory: the directory that its file names are relative to, if its format defines one.
        has_ids: whether its files store image and category ids. Otherwise the reader has numbered them.
        has_class_order: whether its files define the order of the classes.
        keypoint_length: the number of values after the box on a line of a YOLO file.
        train_source: the path of its training split, if it names one.
    """

    paths: Sequence[str | PathLike[str]] = ()
    image_directory: Path | None = None
    has_ids: bool = True
    has_class_order: bool = True
    keypoint_length: int = 0
    train_source: str | None = None
