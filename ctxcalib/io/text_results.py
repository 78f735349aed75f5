"""Results as a directory of text or XML files: YOLO's, the VOC development kit's, and VOC XML with scores."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike, check_output_directory, write_directory
from ctxcalib.io.class_numbering import Numbering, list_index_numberings, select_numbering
from ctxcalib.io.ids import IdColumn
from ctxcalib.io.image_ids import find_images_by_stem
from ctxcalib.io.image_sizes import require_image_sizes
from ctxcalib.io.json_file import prefix_errors_with_path
from ctxcalib.io.text_rows import encode_lines, read_text_rows, rewrite_lines
from ctxcalib.io.validation import check_results
from ctxcalib.io.voc_annotations import parse_voc_boxes
from ctxcalib.io.voc_xml import VocFile, get_score_tag, set_box, set_child_text
from ctxcalib.io.yolo_lines import LINE_FORMAT, format_box, parse_boxes, parse_class_indices
from ctxcalib.structures import Categories, Detections, GroundTruth

logger = logging.getLogger("ctxcalib")

_DEVKIT_LINE_FORMAT = "`image score xmin ymin xmax ymax`"


class ResultsDirectory(ABC):
    """Has the interface of `CocoResults`. Rows are in the order of `files`, and of their content."""

    def __init__(self, directory: Path, files: Sequence[Path]) -> None:
        self.paths = [directory, *files]
        self._directory = directory
        self._files = files

    def read(self, info: GroundTruth, any_scale: bool = False, uses_pixels: bool = False) -> Detections:
        with prefix_errors_with_path(self._directory):
            return check_results(self._parse_files(info), info, any_scale)

    def check_output(self, path: PathLike, inputs: Sequence[PathLike | None]) -> None:
        check_output_directory(path, [file.name for file in self._files], [*self.paths, *inputs])

    def rewrite(self, path: PathLike, original: Detections, result: Detections, kept: Tensor | None = None) -> None:
        is_kept = [True] * len(result) if kept is None else kept.tolist()
        is_moved = (original.boxes != result.boxes).any(1).tolist()
        contents = self._encode_files(result, is_moved, is_kept)
        write_directory(path, zip((file.name for file in self._files), contents, strict=True))

    @abstractmethod
    def _parse_files(self, info: GroundTruth) -> Detections: ...

    @abstractmethod
    def _encode_files(self, result: Detections, is_moved: list[bool], is_kept: list[bool]) -> Iterator[bytes]: ...


class YoloResults(ResultsDirectory):
    """One file for each image, as `save_txt=True save_conf=True` writes. A tracker adds its id after the score."""

    _numbering: Numbering

    def _parse_files(self, info: GroundTruth) -> Detections:
        rows = read_text_rows(self._files, f"{LINE_FORMAT}, and the confidence")
        numbers = parse_class_indices(rows)
        keypoint_length = info.origin.keypoint_length
        has_score = (rows.lengths == 5 + keypoint_length) if keypoint_length else (rows.lengths % 2 == 1)
        last = rows.get_column(rows.lengths - 1) if (rows.lengths > 0).all() else rows.lengths * 0.0
        has_track_id = ~has_score & (rows.lengths > 5) & (last >= 1) & (last == last.round())
        rows.require(
            (has_score | has_track_id) & (rows.lengths >= 5),
            "it has no confidence; predict again with save_txt=True save_conf=True, and a low `conf`",
        )
        self._score_indices = rows.lengths - 1 - has_track_id.long()
        boxes, self._is_polygon = parse_boxes(rows, self._score_indices, keypoint_length)
        require_image_sizes(info)
        image_index = find_images_by_stem([file.stem for file in self._files], info)[rows.file_index]
        detections = _build_detections(info, boxes, rows.get_column(self._score_indices), numbers, image_index)
        detections = detections.replace(boxes=boxes * detections.get_clip_bounds())
        numberings = list_index_numberings(info.categories, info.origin.has_ids)
        labels, self._numbering = select_numbering(
            detections, IdColumn().add(numbers.tolist()), info, numberings, False
        )
        return detections.replace(labels=labels)

    def _encode_files(self, result: Detections, is_moved: list[bool], is_kept: list[bool]) -> Iterator[bytes]:
        boxes = (result.boxes.double() / result.get_clip_bounds()).tolist()
        labels, scores, score_indices, is_polygon = (
            column.tolist() for column in (result.labels, result.scores, self._score_indices, self._is_polygon)
        )
        if any(moved and polygon for moved, polygon in zip(is_moved, is_polygon, strict=True)):
            logger.warning("polygons keep their outlines, so only their scores change; -o FILE.json has the new boxes")

        def edit_line(row: int, fields: list[str]) -> list[str] | None:
            fields[0] = str(self._numbering[labels[row]])
            if is_moved[row] and not is_polygon[row]:
                fields[1:5] = format_box(boxes[row])
            fields[1 + score_indices[row]] = _format_score(scores[row])
            return fields if is_kept[row] else None

        return map(encode_lines, rewrite_lines(self._files, edit_line))


class DevkitResults(ResultsDirectory):
    """One file for each class, such as comp4_det_test_cat.txt or cat.txt. The top left pixel is (1, 1)."""

    def _parse_files(self, info: GroundTruth) -> Detections:
        rows = read_text_rows(self._files, _DEVKIT_LINE_FORMAT)
        rows.require(rows.lengths == 5, f"it has the wrong number of values; expected {_DEVKIT_LINE_FORMAT}")
        scores, boxes = rows.values.reshape(-1, 5).split([1, 4], 1)
        stems = IdColumn().add(rows.keys)
        image_index = stems.expand(find_images_by_stem(stems.get_keys(), info).tolist())
        self._file_labels = [find_class_of_file(file, info.categories) for file in self._files]
        labels = torch.tensor(self._file_labels)[rows.file_index]
        rows.require(labels >= 0, "the file is not named after a class of the data set; add that class, or rename it")
        self._stems = rows.keys
        return _build_detections(info, boxes - boxes.new_tensor([1, 1, 0, 0]), scores[:, 0], labels, image_index)

    def _encode_files(self, result: Detections, is_moved: list[bool], is_kept: list[bool]) -> Iterator[bytes]:
        lines: dict[int, list[str]] = {label: [] for label in self._file_labels}
        boxes = (result.boxes + result.boxes.new_tensor([1, 1, 0, 0])).tolist()
        rows = zip(self._stems, result.labels.tolist(), result.scores.tolist(), boxes, is_kept, strict=True)
        for stem, label, score, box, keep in rows:
            if label not in lines:
                raise InputError(
                    f"a row is relabelled as {result.categories.names[label]!r}; add a file for that class"
                )
            lines[label] += [" ".join([stem, _format_score(score), *(f"{value:.10g}" for value in box)])] * keep
        return (encode_lines(lines.pop(label, [])) for label in self._file_labels)


class VocXmlResults(ResultsDirectory):
    """One XML file for each image, whose objects have a <score> or a <confidence>."""

    def _parse_files(self, info: GroundTruth) -> Detections:
        by_file = [VocFile(file).parse_objects() for file in self._files]
        objects = [item for file_objects in by_file for item in file_objects]
        boxes, self._first_pixel = parse_voc_boxes(objects)
        file_index = torch.repeat_interleave(torch.tensor(list(map(len, by_file))))
        scores = torch.tensor([item.score for item in objects], dtype=torch.float64)
        if scores.isnan().any():
            file = self._files[int(file_index[scores.isnan()][0])]
            raise InputError(f"{file.name} has an object without <score> or <confidence>; give a detector's results")
        names = IdColumn().add([item.name for item in objects])
        image_index = find_images_by_stem([file.stem for file in self._files], info)[file_index]
        detections = _build_detections(
            info, boxes, scores, names.expand(list(range(len(names.get_keys())))), image_index
        )
        named = detections.replace(categories=Categories.from_names(names.get_keys()))
        return named.with_categories(info.categories, "the data set", info.find_unused_labels())

    def _encode_files(self, result: Detections, is_moved: list[bool], is_kept: list[bool]) -> Iterator[bytes]:
        assert result.probability is not None
        columns = (result.boxes, result.labels, result.scores, result.probability)
        rows = zip(*(column.tolist() for column in columns), is_moved, is_kept, strict=True)
        for file in map(VocFile, self._files):
            for element, (box, label, score, probability, moved, keep) in zip(file.objects, rows, strict=False):
                set_child_text(element, "name", result.categories.names[label])
                set_child_text(element, get_score_tag(element), _format_score(score))
                set_child_text(element, "ctxcalib_probability", _format_score(probability))
                if moved:
                    set_box(element, box, self._first_pixel, decimals=2)
                if not keep:
                    file.root.remove(element)
            yield file.encode()


def find_class_of_file(path: Path, categories: Categories) -> int:
    """Return the label of the longest class name that follows an underscore in the stem, or is the stem; else -1."""
    parts = path.stem.split("_")
    suffixes = Categories.from_names("_".join(parts[start:]) for start in range(len(parts)))
    return next((label for label in suffixes.map_labels_to(categories) if label >= 0), -1)


def _build_detections(info: GroundTruth, boxes: Tensor, scores: Tensor, labels: Tensor, images: Tensor) -> Detections:
    return Detections(
        boxes=boxes, scores=scores, labels=labels, image_index=images, images=info.images, categories=info.categories
    )


def _format_score(score: float) -> str:
    # Fewer digits would create ties, which cost AP.
    return f"{score:.9g}"
