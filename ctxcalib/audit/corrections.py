"""Applying a reviewer's decisions to a copy of the annotations.

Shapes: A annotations of one image.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ctxcalib.audit.coco_editor import CocoEditor
from ctxcalib.audit.decisions import Decision, read_decisions
from ctxcalib.audit.editor import Editor
from ctxcalib.audit.findings import DUPLICATE_IOU, SAME_OBJECT_IOU, Finding, format_bbox
from ctxcalib.audit.voc_editor import VocEditor
from ctxcalib.audit.yolo_editor import YoloEditor
from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike, require_not_input
from ctxcalib.io.coco_annotations import CocoDataset
from ctxcalib.io.datasets import open_dataset
from ctxcalib.io.yolo_annotations import YoloDataset
from ctxcalib.structures import Categories, GroundTruth
from ctxcalib.structures.box_ops import compute_area, compute_iou, xywh_to_xyxy
from ctxcalib.structures.categories import Id
from ctxcalib.structures.segments import split_rows_by_key

logger = logging.getLogger("ctxcalib")

# Findings give boxes to two decimals.
_BOX_TOLERANCE_PIXELS = 0.02
# The audit computes IoU in float32.
_IOU_TOLERANCE = 1e-3

# The findings by what was done with them: an action, `rejected` or `skipped`.
Outcomes = defaultdict[str, list[Finding]]


def correct_annotations(
    annotations: PathLike, decisions: Sequence[PathLike], output: PathLike, images: PathLike | None = None
) -> dict[str, int]:
    """Write a corrected copy of the annotations, in their format.

    Args:
        annotations: the data set that was audited.
        decisions: files downloaded from its review pages, in any order.
        output: the path of the copy, which for YOLO and VOC is a directory.
        images: the image directory, if the audit was given one for the images' sizes.

    Returns:
        The nonzero counts of `add`, `move`, `relabel` and `remove` that were applied, and of decisions that changed
        nothing: `rejected`, `check` and `skipped`.
    """
    dataset = open_dataset(annotations, images)
    ground_truth = dataset.ground_truth
    require_not_input(Path(output), [*ground_truth.origin.paths, *decisions])
    image_indices = {image.id: index for index, image in enumerate(ground_truth.images)}
    decisions_by_image = defaultdict(list)
    for decision in read_decisions(decisions, ground_truth):
        finding = decision.finding
        index = image_indices.get(finding.image_id)
        if index is None or ground_truth.images[index].file_name != finding.file_name:
            raise _build_mismatch_error(f"image {finding.image_id!r} with file_name={finding.file_name!r}")
        decisions_by_image[index].append(decision)

    editor: Editor
    if isinstance(dataset, CocoDataset):
        editor = CocoEditor(dataset.path)
    else:
        editor = YoloEditor(dataset) if isinstance(dataset, YoloDataset) else VocEditor(dataset)
    selected = ground_truth.select_images(list(decisions_by_image))
    row_groups = split_rows_by_key(selected.image_index, len(selected.images))
    outcomes: Outcomes = defaultdict(list)
    for image, rows, image_decisions in zip(selected.images, row_groups, decisions_by_image.values(), strict=True):
        corrector = _ImageCorrector(selected[rows], (image.width, image.height), editor, outcomes)
        corrector.apply_decisions(image_decisions)
    editor.write(output)
    _log_required_manual_edits(outcomes, ground_truth.categories, editor)
    return {outcome: len(findings) for outcome, findings in outcomes.items() if findings}


def _log_required_manual_edits(outcomes: Outcomes, categories: Categories, editor: Editor) -> None:
    messages = {
        "check": "these accepted findings need manual correction:",
        "skipped": "these decisions were skipped, since they would duplicate a box, delete both of two duplicates, or "
        "put a box outside its image:",
    }
    class_names = dict(zip(categories.ids, categories.names, strict=True))
    for outcome, message in messages.items():
        lines = [
            f"  {finding.file_name or finding.image_id!r}: {class_names.get(finding.category_id)!r}, "
            f"{f'bbox {finding.bbox}' if finding.bbox else 'no box'}, {finding.reason!r}"
            for finding in outcomes.get(outcome, ())
        ]
        if lines:
            logger.warning("\n".join([message, *lines]))
    if editor.stale_shape_count:
        logger.warning("%d moved boxes keep their masks or keypoints; check those", editor.stale_shape_count)
    if editor.placeholder_shape_count:
        logger.warning(
            "%d added boxes have a rectangular mask or unlabelled keypoints; annotate those",
            editor.placeholder_shape_count,
        )


def _build_mismatch_error(subject: str) -> InputError:
    return InputError(f"the annotations have no {subject}; give the file that was audited")


def _parse_box(bbox: list[float] | None, finding: Finding) -> Tensor:
    if bbox is None or len(bbox) != 4:
        raise InputError(f"a finding in image {finding.image_id!r} has bbox={bbox}; download the decisions again")
    return xywh_to_xyxy(torch.tensor(bbox, dtype=torch.float64))


class _ImageCorrector:
    """Applies one image's decisions, checking each against the result of those before it."""

    def __init__(
        self, annotations: GroundTruth, image_size: tuple[float, float], editor: Editor, outcomes: Outcomes
    ) -> None:
        assert annotations.file_rows is not None
        self._outcomes = outcomes
        self._original = annotations
        self._editor = editor
        self._file_rows = annotations.file_rows.tolist()
        self._clip_bounds = torch.tensor(image_size * 2, dtype=torch.float64).nan_to_num(torch.inf)
        self._boxes = annotations.boxes.double().clone()
        self._labels = annotations.labels.clone()
        # False for crowd regions and removed rows.
        self._is_object = ~annotations.crowd

    def apply_decisions(self, decisions: list[Decision]) -> None:
        """Apply removals, then edits, then additions. `decisions` are sorted by timestamp."""
        removals: dict[int, Finding] = {}
        edits: dict[tuple[int, str], Finding] = {}
        additions = []
        for decision in decisions:
            finding = decision.finding
            action = {"remove": "remove", "reject": "rejected"}.get(decision.decision, finding.suggestion.action)
            if action == "add":
                additions.append(finding)
            elif action == "remove":
                removals[self._find_row(finding)] = finding
            elif action in ("move", "relabel"):
                row = self._find_row(finding)
                edits[row, action] = finding
                removals.pop(row, None)
            else:
                self._outcomes[action].append(finding)
        # Of duplicates that are all marked for removal, the one with the lowest score is processed last and kept.
        for row, finding in sorted(removals.items(), key=lambda item: (item[1].is_duplicate, -item[1].score)):
            self._outcomes["remove" if self._remove_row(row, finding) else "skipped"].append(finding)
        self._apply_edits([(row, finding) for (row, _), finding in edits.items() if row not in removals])
        for finding in sorted(additions, key=lambda finding: -finding.score):
            self._outcomes["add" if self._add_row(finding) else "skipped"].append(finding)

    def _find_row(self, finding: Finding) -> int:
        original = self._original
        is_same_box = ~original.boxes.isfinite().all(1)
        if finding.bbox is not None or finding.kind != "invalid_box":
            is_same_box = (original.boxes - _parse_box(finding.bbox, finding)).abs().amax(1) < _BOX_TOLERANCE_PIXELS
        for row in (is_same_box & (original.labels == self._get_label(finding.category_id))).nonzero()[:, 0].tolist():
            file_row = self._file_rows[row]
            if original.file_ids[file_row] == finding.annotation_id and finding.annotation_index in (None, file_row):
                return row
        raise _build_mismatch_error(
            f"annotation {finding.annotation_id!r} at {finding.bbox} in image {finding.image_id!r}"
        )

    def _get_label(self, category_id: Id | None) -> int:
        if category_id not in self._original.categories.ids:
            raise _build_mismatch_error(f"category_id={category_id!r}")
        return self._original.categories.ids.index(category_id)

    def _clip_suggested_box(self, finding: Finding) -> Tensor:
        return _parse_box(finding.suggestion.bbox, finding).clamp(min=0).minimum(self._clip_bounds)

    def _find_overlaps(self, box: Tensor, label: int, min_iou: float, excluded_row: int = -1) -> Tensor:
        """(A,) whether each other row, removed or not, has `label` and overlaps `box` by `min_iou`."""
        is_other = torch.arange(len(self._labels)) != excluded_row
        return is_other & (self._labels == label) & (compute_iou(self._boxes, box) >= min_iou)

    def _is_valid_box(self, box: Tensor, label: int, duplicate_iou: float, excluded_row: int = -1) -> bool:
        duplicates = self._find_overlaps(box, label, duplicate_iou, excluded_row) & self._is_object
        return bool(compute_area(box) > 0 and not duplicates.any())

    def _remove_row(self, row: int, finding: Finding) -> bool:
        duplicates = self._find_overlaps(self._boxes[row], int(self._labels[row]), DUPLICATE_IOU - _IOU_TOLERANCE, row)
        if finding.is_duplicate and duplicates.any() and not (duplicates & self._is_object).any():
            return False
        self._is_object[row] = False
        self._editor.remove_row(self._file_rows[row])
        return True

    def _apply_edits(self, edits: list[tuple[int, Finding]]) -> None:
        # An edit is retried, since a later one may move the box that it would duplicate.
        while edits:
            remaining = [(row, finding) for row, finding in edits if not self._edit_row(row, finding)]
            if len(remaining) == len(edits):
                self._outcomes["skipped"] += [finding for _, finding in remaining]
                return
            edits = remaining

    def _edit_row(self, row: int, finding: Finding) -> bool:
        is_move = finding.suggestion.action == "move"
        box = self._clip_suggested_box(finding) if is_move else self._boxes[row]
        label = int(self._labels[row]) if is_move else self._get_label(finding.suggestion.category_id)
        if not self._is_valid_box(box, label, DUPLICATE_IOU, row):
            return False
        self._boxes[row] = box
        self._labels[row] = label
        if is_move:
            self._editor.set_box(self._file_rows[row], format_bbox(box))
        else:
            self._editor.set_category(self._file_rows[row], self._original.categories.ids[label])
        self._outcomes[finding.suggestion.action].append(finding)
        return True

    def _add_row(self, finding: Finding) -> bool:
        box = self._clip_suggested_box(finding)
        label = self._get_label(finding.suggestion.category_id)
        if not self._is_valid_box(box, label, SAME_OBJECT_IOU):
            return False
        self._boxes = torch.cat([self._boxes, box[None]])
        self._labels = torch.cat([self._labels, torch.tensor([label])])
        self._is_object = torch.cat([self._is_object, torch.tensor([True])])
        self._editor.add_row(finding.image_id, self._original.categories.ids[label], format_bbox(box))
        return True
