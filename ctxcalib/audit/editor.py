"""The interface through which corrections change a data set's files."""

from abc import ABC, abstractmethod

from ctxcalib.io.atomic_write import PathLike
from ctxcalib.structures.categories import Id


class Editor(ABC):
    """Row indices are `GroundTruth.file_rows`. Boxes are [x, y, width, height] in pixels.

    Attributes:
        stale_shape_count: moved rows that have a mask or keypoints.
        placeholder_shape_count: added rows that got a rectangular mask or unlabelled keypoints.
    """

    stale_shape_count = 0
    placeholder_shape_count = 0

    @abstractmethod
    def add_row(self, image_id: Id, category_id: Id, box: list[float]) -> None: ...

    @abstractmethod
    def remove_row(self, index: int) -> None: ...

    @abstractmethod
    def set_category(self, index: int, category_id: Id) -> None: ...

    @abstractmethod
    def set_box(self, index: int, box: list[float]) -> None: ...

    @abstractmethod
    def write(self, path: PathLike) -> None:
        """Write the edited copy."""
