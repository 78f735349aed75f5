"""Reading YOLO data sets. Shapes: N annotations."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.ids import build_stem_ids
from ctxcalib.io.image_reader import read_image_size
from ctxcalib.io.text_rows import TextRows, read_text_rows
from ctxcalib.io.yolo_layout import YoloLayout, list_text_files
from ctxcalib.io.yolo_lines import LINE_FORMAT, parse_boxes, parse_class_indices
from ctxcalib.runtime import limits
from ctxcalib.runtime.progress import track_progress
from ctxcalib.structures import Categories, GroundTruth, Image
from ctxcalib.structures.box_ops import compute_area
from ctxcalib.structures.dataset_origin import DatasetOrigin
from ctxcalib.structures.segments import compute_offsets

logger = logging.getLogger("ctxcalib")


class YoloDataset:
    """Attributes:
    rows: the label files' lines, in the order of `ground_truth`.
    is_polygon: (N,).
    ground_truth: not yet validated.
    """

    def __init__(self, layout: YoloLayout, default_categories: Categories | None) -> None:
        """`default_categories` names the classes if the data set does not."""
        self.layout = layout
        image_directory = Path(os.path.commonpath([path.parent for path in layout.images]))
        names = [path.relative_to(image_directory).as_posix() for path in layout.images]
        sizes = map(read_image_size, track_progress(layout.images, "reading image sizes"))
        images = [Image(id_, *size, name) for id_, size, name in zip(build_stem_ids(names), sizes, names, strict=True)]

        labeled_images = [index for index, path in enumerate(layout.labels) if path.is_file()]
        self.rows = read_text_rows([layout.labels[index] for index in labeled_images], LINE_FORMAT)
        _check_orphan_labels(layout)
        labels = parse_class_indices(self.rows)
        class_names = layout.class_names or (default_categories.names if default_categories else ())
        if not class_names:
            class_count = int(labels.max()) + 1 if len(labels) else 1
            limits.require_at_most(class_count, limits.MAX_CLASSES, "classes", "check the labels' first column")
            class_names = list(map(str, range(class_count)))
        self.rows.require(
            labels < len(class_names), f"its class index is past the {len(class_names)} classes; add it to `names`"
        )
        self.rows.require(self.rows.lengths != 5, f"it has a sixth value, as predictions do; expected {LINE_FORMAT}")
        boxes, self.is_polygon = parse_boxes(self.rows, self.rows.lengths, layout.keypoint_length)
        ground_truth = GroundTruth(
            boxes=boxes,
            labels=labels,
            image_index=torch.tensor(labeled_images, dtype=torch.long)[self.rows.file_index],
            areas=compute_area(boxes),
            crowd=torch.zeros_like(self.is_polygon),
            file_rows=torch.arange(len(boxes)),
            file_ids=self.rows.line_numbers.tolist(),
            images=images,
            categories=Categories.from_names(class_names),
            origin=DatasetOrigin(
                paths=layout.source_paths,
                image_directory=image_directory,
                has_ids=False,
                has_class_order=True,
                keypoint_length=layout.keypoint_length,
                train_source=layout.train_source,
            ),
        )
        bounds = ground_truth.get_clip_bounds()
        boxes = boxes * bounds
        records = _LazyPolygonRecords(self.rows, self.is_polygon, boxes, bounds) if self.is_polygon.any() else ()
        self.ground_truth = ground_truth.replace(boxes=boxes, areas=compute_area(boxes), source_records=records)


def _check_orphan_labels(layout: YoloLayout) -> None:
    """Raise an `InputError` if no label file belongs to an image."""
    expected = set(layout.labels)
    paths = [path for directory in sorted({path.parent for path in expected}) for path in list_text_files(directory)]
    stems = {path.stem for path in layout.images}
    orphans = [path.name for path in paths if path not in expected and path.stem not in stems]
    if orphans and not expected.intersection(paths):
        raise InputError(
            f"none of the label files in {paths[0].parent} ({format_examples(orphans, 3)}) has the name of an image "
            f"({format_examples((path.name for path in layout.images), 3)}); give the images that they belong to"
        )
    if orphans:
        logger.warning("skipped %d label files without a listed image: %s", len(orphans), format_examples(orphans))


class _LazyPolygonRecords(Sequence):
    """Each annotation's COCO `segmentation`, encoded on access. A box is a rectangle."""

    def __init__(self, rows: TextRows, is_polygon: Tensor, boxes: Tensor, bounds: Tensor) -> None:
        self._rows = rows
        self._offsets = compute_offsets(rows.lengths)
        self._is_polygon = is_polygon
        self._boxes = boxes
        self._bounds = bounds

    def __getitem__(self, row: Any) -> Any:
        polygon = self._boxes[row, [0, 1, 2, 1, 2, 3, 0, 3]]
        if self._is_polygon[row]:
            values = self._rows.values.narrow(0, int(self._offsets[row]), int(self._rows.lengths[row]))
            polygon = (values.reshape(-1, 2) * self._bounds[row, :2]).flatten()
        return msgspec.json.encode({"segmentation": [polygon.tolist()]})

    def __len__(self) -> int:
        return len(self._boxes)
