"""Editing the label files of a YOLO data set. Files that are not edited keep their exact bytes."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from ctxcalib.audit.editor import Editor
from ctxcalib.io.atomic_write import PathLike, check_output_directory, write_directory
from ctxcalib.io.class_names import CLASS_FILE_NAME
from ctxcalib.io.text_rows import encode_lines, read_lines
from ctxcalib.io.yolo_annotations import YoloDataset
from ctxcalib.io.yolo_lines import format_box
from ctxcalib.structures.box_ops import safe_divide, xywh_to_xyxy
from ctxcalib.structures.categories import Id


class YoloEditor(Editor):
    """The output is a directory of labels, with their class list."""

    def __init__(self, dataset: YoloDataset) -> None:
        self._dataset = dataset
        self._ground_truth = dataset.ground_truth
        self._image_indices = {image.id: index for index, image in enumerate(self._ground_truth.images)}
        self._edited_lines: dict[int, list[list[str] | None]] = defaultdict(list)

    def add_row(self, image_id: Id, category_id: Id, box: list[float]) -> None:
        image_index = self._image_indices[image_id]
        corners = self._normalize_box(image_index, box)
        fields = format_box(corners.tolist()) + ["0"] * self._dataset.layout.keypoint_length
        # Ultralytics drops all polygons of a data set that also has boxes.
        if self._dataset.is_polygon.any():
            fields = _format_values(corners[[0, 1, 2, 1, 2, 3, 0, 3]])
        self.placeholder_shape_count += len(fields) > 4
        self._get_lines(image_index).append([str(category_id), *fields])

    def remove_row(self, index: int) -> None:
        self._get_lines(int(self._ground_truth.image_index[index]))[self._ground_truth.file_ids[index] - 1] = None

    def set_category(self, index: int, category_id: Id) -> None:
        self._get_fields(index)[0] = str(category_id)

    def set_box(self, index: int, box: list[float]) -> None:
        fields = self._get_fields(index)
        corners = self._normalize_box(int(self._ground_truth.image_index[index]), box)
        self.stale_shape_count += len(fields) > 5
        if not self._dataset.is_polygon[index]:
            fields[1:5] = format_box(corners.tolist())
            return
        # A polygon's bounds are its box, so it is stretched to the new one.
        points = corners.new_tensor(list(map(float, fields[1:]))).reshape(-1, 2)
        fractions = safe_divide(points - points.amin(0), points.amax(0) - points.amin(0))
        fields[1:] = _format_values(corners[:2].lerp(corners[2:], fractions).flatten())

    def write(self, path: PathLike) -> None:
        files = dict(self._encode_files())
        check_output_directory(path, files, [])
        write_directory(path, files.items())

    def _encode_files(self) -> Iterator[tuple[str, bytes]]:
        yield CLASS_FILE_NAME, encode_lines(self._ground_truth.categories.names)
        paths = self._dataset.layout.labels
        directory = os.path.commonpath([path.parent for path in paths])
        for index, path in enumerate(paths):
            name = path.relative_to(directory).as_posix()
            if index in self._edited_lines:
                yield name, encode_lines([" ".join(fields) for fields in self._edited_lines[index] if fields])
            elif path.is_file():
                yield name, path.read_bytes()

    def _get_lines(self, image_index: int) -> list[list[str] | None]:
        path: Path = self._dataset.layout.labels[image_index]
        if image_index not in self._edited_lines and path.is_file():
            self._edited_lines[image_index] += [line.split() for line in read_lines(path)]
        return self._edited_lines[image_index]

    def _get_fields(self, index: int) -> list[str]:
        """An annotation's id is its line number."""
        fields = self._get_lines(int(self._ground_truth.image_index[index]))[self._ground_truth.file_ids[index] - 1]
        assert fields is not None
        return fields

    def _normalize_box(self, image_index: int, box: list[float]) -> torch.Tensor:
        corners = xywh_to_xyxy(torch.tensor(box, dtype=torch.float64))
        return corners / self._ground_truth.image_sizes[image_index].repeat(2)


def _format_values(values: torch.Tensor) -> list[str]:
    return [f"{value:.6f}" for value in values.tolist()]
