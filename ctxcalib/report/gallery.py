"""The detections whose scores and boxes improved and degraded most. Shapes: D detections of the first results."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.report.comparison import MatchedResults
from ctxcalib.report.explanation import Explanation, Influence, explain_image
from ctxcalib.report.page import encode_thumbnail, read_page_image
from ctxcalib.structures import GroundTruth
from ctxcalib.structures.box_ops import xyxy_to_xywh
from ctxcalib.structures.matching import compute_best_iou
from ctxcalib.structures.segments import scatter_argmax

_CARD_COUNTS = {"improvements": 10, "regressions": 6}
_MIN_IMPROVEMENT = 0.01
_MIN_VISIBLE_SCORE = 0.3
_MAX_ROWS_PER_CARD = 100
_MAX_CAUSES = 3
# The smallest influences that are not displayed as zero. The second is in pixels.
_MIN_SCORE_INFLUENCE = 0.0005
_MIN_BOX_INFLUENCE = 0.05


@dataclass(frozen=True)
class Gallery:
    """Builds the template values of the cards.

    Attributes:
        before, after: the results to compare.
        after_rows: (D,) the result of `pair_rows`.
        calibrator: the model that produced `after` from `before`, for explanations.
        images: the image source, for thumbnails.
    """

    ground_truth: GroundTruth
    before: MatchedResults
    after: MatchedResults
    after_rows: Tensor
    calibrator: Calibrator | None
    images: ImageSource | None

    def build_cards(self) -> dict[str, list[dict[str, Any]]]:
        """Return one card for each of the images with the largest changes, under `improvements` and `regressions`."""
        improvement = self._compute_improvement()
        image_index = self.before.detections.image_index
        cards = {}
        for (section, card_count), sign in zip(_CARD_COUNTS.items(), (1, -1), strict=True):
            rows = scatter_argmax(sign * improvement - _MIN_IMPROVEMENT, image_index, len(self.ground_truth.images))
            rows = rows[rows >= 0]
            rows = rows[(sign * improvement[rows]).topk(min(card_count, len(rows))).indices]
            cards[section] = [self._build_card(row) for row in rows.tolist()]
        return cards

    @cached_property
    def _reader(self) -> ImageReader | None:
        return None if self.images is None else ImageReader(self.ground_truth.images, self.images)

    @cached_property
    def _before_iou(self) -> Tensor:
        return compute_best_iou(self.ground_truth, self.before.detections)

    @cached_property
    def _after_iou(self) -> Tensor:
        return compute_best_iou(self.ground_truth, self.after.detections)

    def _compute_improvement(self) -> Tensor:
        """Return (D,) the score that a true positive gains or a false positive loses, plus a true positive's IoU gain.

        The IoU gain is weighted by the score. A box that crosses IoU 0.5 adds a small term.
        """

        def gather_after(values: Tensor, dropped_values: Tensor) -> Tensor:
            return torch.where(self.after_rows < 0, dropped_values, F.pad(values, (0, 1))[self.after_rows])

        sign_before, sign_after = (
            (2 * matches.is_true_positive[:, 0] - 1) * ~matches.is_ignored[:, 0]
            for matches in (self.before.matches, self.after.matches)
        )
        sign_after = gather_after(sign_after, sign_before)
        scores = self.before.detections.scores
        score_change = gather_after(self.after.detections.scores, torch.zeros_like(scores)) - scores
        iou_change = gather_after(self._after_iou, self._before_iou) - self._before_iou
        iou_change = iou_change * (sign_before.maximum(sign_after) > 0)
        status_change = sign_after - sign_before
        improvement = score_change * sign_after + scores * (iou_change + 0.05 * status_change)
        # A true positive that became a duplicate is no improvement, although a false positive's score fell.
        return improvement * (improvement * status_change >= 0)

    def _build_card(self, focus_row: int) -> dict[str, Any]:
        raw = self.before.detections
        image_index = int(raw.image_index[focus_row])
        image_rows = (raw.image_index == image_index).nonzero()[:, 0]
        sorted_rows = image_rows[raw.scores[image_rows].argsort(descending=True, stable=True)].tolist()
        explanations: dict[int, Explanation] = {}
        explanation_error = None
        if self.calibrator is not None:
            max_neighbors = self.calibrator.pipeline.rescorer.max_explained_neighbors
            try:
                explanations = explain_image(self.calibrator, raw, focus_row, self.images, max_neighbors)
            except InputError as error:
                explanation_error = str(error)

        focus = self._build_entry(focus_row, explanations)
        others = [self._build_entry(row, explanations) for row in sorted_rows[:_MAX_ROWS_PER_CARD] if row != focus_row]
        entries = {entry["row"]: entry for entry in (focus, *others)}
        # A later assignment overrides an earlier one.
        roles = dict.fromkeys(_list_cause_rows(others), "secondary")
        roles |= {entry["row"]: "" for entry in others if entry["max_score"] > _MIN_VISIBLE_SCORE}
        roles |= dict.fromkeys(_list_cause_rows([focus]), "cause")
        roles.pop(focus_row, None)
        roles[focus_row] = "focus"
        pixels = read_page_image(self._reader, image_index)
        thumbnail = None if pixels is None else encode_thumbnail(pixels)
        return {
            "image": self.ground_truth.images[image_index],
            "thumbnail": thumbnail,
            "is_unreadable": thumbnail is None and self.images is not None,
            "objects": xyxy_to_xywh(self.ground_truth.boxes[self.ground_truth.image_index == image_index]).tolist(),
            "focus": focus,
            "others": others,
            "drawn": [(entries.get(row) or self._build_entry(row, {}), role) for row, role in roles.items()],
            "ranks": {row: rank for rank, row in enumerate(sorted_rows, 1)},
            "attribution": self._attribute_changes(focus_row, explanations[focus_row]) if explanations else None,
            "explanation_error": explanation_error,
        }

    def _build_entry(self, row: int, explanations: dict[int, Explanation]) -> dict[str, Any]:
        states = [
            _describe_detection(self.before, self._before_iou, row),
            _describe_detection(self.after, self._after_iou, int(self.after_rows[row])),
        ]
        explanation = explanations.get(row)
        return {
            "row": row,
            "states": states,
            "max_score": max(state["score"] for state in states if state),
            "score_causes": _select_causes(explanation.influences, _MIN_SCORE_INFLUENCE) if explanation else [],
            "box_causes": _select_causes(explanation.box_influences, _MIN_BOX_INFLUENCE) if explanation else [],
        }

    def _attribute_changes(self, row: int, explanation: Explanation) -> dict[str, Any]:
        """Return the score and the IoU of `row`: raw, from the model on that row alone, and from it on the image."""
        boxes = torch.tensor([explanation.raw_box, explanation.isolated_box, explanation.box])
        return {
            "scores": (explanation.raw_score, explanation.isolated_score, explanation.score),
            "ious": compute_best_iou(
                self.ground_truth, self.before.detections[torch.full((3,), row)].replace(boxes=boxes)
            ).tolist(),
            "is_box_moved": bool((boxes[2] - boxes[0]).abs().max() >= _MIN_BOX_INFLUENCE),
            "supported": explanation.supported,
        }


def _select_causes(influences: Iterable[Influence], min_change: float) -> list[Influence]:
    return [influence for influence in influences if abs(influence.change) >= min_change][:_MAX_CAUSES]


def _list_cause_rows(entries: Iterable[dict[str, Any]]) -> list[int]:
    return [cause.row for entry in entries for cause in entry["score_causes"] + entry["box_causes"]]


def _describe_detection(results: MatchedResults, iou: Tensor, row: int) -> dict[str, Any] | None:
    if row < 0:
        return None
    detections, matches = results
    if matches.is_true_positive[row, 0]:
        status = "true positive"
    else:
        status = "ignored" if matches.is_ignored[row, 0] else "false positive"
    return {
        "name": detections.categories.names[int(detections.labels[row])],
        "box": xyxy_to_xywh(detections.boxes[row]).tolist(),
        "score": float(detections.scores[row]),
        "iou": float(iou[row]),
        "status": status,
    }
