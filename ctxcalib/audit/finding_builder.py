"""Conversion of a `Ranking`'s rows to findings, each with a reason and a suggested correction."""

from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from ctxcalib.audit.features import AuditFeatures
from ctxcalib.audit.findings import Finding, Kind, Suggestion, format_bbox, identify_annotation
from ctxcalib.audit.ranking import Ranking

_OUTLIER_Z_SCORE = 2.0
_MAX_BAD_BOX_IOU = 0.8


class _Diagnosis(NamedTuple):
    odds: float
    kind: Kind
    suggestion: Suggestion
    reason: str


class FindingBuilder:
    """Builds the findings of one chunk of images. Each `row` indexes the matching table of the `Ranking`."""

    def __init__(self, features: AuditFeatures, ranking: Ranking) -> None:
        self._features = features
        self._ranking = ranking
        self._objects = features.objects
        self._class_names = features.objects.categories.names
        self._category_ids = features.objects.categories.ids
        self._image_end_rows = features.objects.count_per_image().cumsum(0).tolist()
        self._duplicate_rows = set(features.duplicate_pairs.right.tolist())
        self._original_rows = set(features.duplicate_pairs.left.tolist())

    def build_annotation_finding(self, row: int, score: float) -> Finding | None:
        """Return None if no reason can be given for the annotation's score."""
        objects = self._objects
        values = {name: float(column[row]) for name, column in self._annotation_columns.items()}
        image_index = int(objects.image_index[row])
        label = int(objects.labels[row])
        class_name = self._class_names[label]
        context = self._format_context_classes(image_index, label)
        class_reason = ""
        if self._features.is_unlikely_class[row] and context:
            class_reason = f"{class_name} is unlikely beside {context}"
        geometry_reason = _describe_geometry_outlier(values, class_name)
        diagnosis = max(self._list_diagnoses(row, values, class_name), key=attrgetter("odds"), default=None)
        if diagnosis is None:
            if not class_reason and not geometry_reason:
                return None
            diagnosis = _Diagnosis(0, "unlikely_class" if class_reason else "implausible_box", Suggestion("check"), "")
        reason = "; ".join(filter(None, (diagnosis.reason, class_reason, geometry_reason)))
        fields = identify_annotation(objects, row)
        return Finding(kind=diagnosis.kind, score=score, reason=reason, suggestion=diagnosis.suggestion, **fields)

    def build_detection_finding(self, row: int, score: float) -> Finding:
        detections = self._features.detections
        image_index = int(detections.image_index[row])
        label = int(detections.labels[row])
        bbox = format_bbox(detections.boxes[row])
        reason = f"the detector predicts {self._class_names[label]} here, and none is annotated"
        logits = self._features.cooccurrence_logits
        is_likely = logits is not None and logits[image_index, label] > 0
        if is_likely and (context := self._format_context_classes(image_index, label)):
            reason += f"; {self._class_names[label]} is likely beside {context}"
        suggestion = Suggestion("add", self._category_ids[label], bbox)
        return self._build_finding(
            image_index, label, kind="missing", score=score, reason=reason, bbox=bbox, suggestion=suggestion
        )

    def build_absence_finding(self, row: int, score: float) -> Finding:
        image_index = int(self._features.absent_images[row])
        label = int(self._features.absent_labels[row])
        context = self._format_context_classes(image_index, label)
        condition = f"beside {context}" if context else "in an image without annotations"
        return self._build_finding(
            image_index,
            label,
            kind="missing_class",
            score=score,
            reason=f"{self._class_names[label]} is likely {condition}, and none is annotated",
            suggestion=Suggestion("check", self._category_ids[label]),
        )

    @cached_property
    def _annotation_columns(self) -> dict[str, Any]:
        """The features as arrays, whose elements are much faster to read."""
        return {name: column.numpy() for name, column in self._features.annotations.items()}

    def _build_finding(self, image_index: int, label: int, **fields: Any) -> Finding:
        image = self._objects.images[image_index]
        return Finding(image_id=image.id, file_name=image.file_name, category_id=self._category_ids[label], **fields)

    def _format_context_classes(self, image_index: int, label: int) -> str:
        """Name the image's two rarest classes other than `label`, which are the most informative."""
        rows = slice(self._image_end_rows[image_index - 1] if image_index else 0, self._image_end_rows[image_index])
        order = self._features.annotations["log_frequency"][rows].argsort(stable=True)
        labels = self._objects.labels[rows][order].tolist()
        return " and ".join([self._class_names[other] for other in dict.fromkeys(labels) if other != label][:2])

    def _list_diagnoses(self, row: int, values: dict[str, float], class_name: str) -> list[_Diagnosis]:
        """Return the errors that the detector, the head or a duplicate supports. The detector's come first."""
        features = self._features
        wrong_class_odds, bad_box_odds, spurious_odds = self._ranking.annotations[row].tolist()
        if row in self._duplicate_rows:
            reason = f"another {class_name} box has almost the same coordinates"
            return [_Diagnosis(spurious_odds, "spurious", Suggestion("remove"), reason)]
        head = features.head if features.head is not None and features.head.is_known[row] else None
        diagnoses = []
        if (other_label := int(features.suggested_labels[row])) >= 0:
            source = "the detector predicts" if features.is_detector_label[row] else "the image head predicts"
            reason = f"{source} {self._class_names[other_label]} here, not {class_name}"
            suggestion = Suggestion("relabel", self._category_ids[other_label])
            diagnoses.append(_Diagnosis(wrong_class_odds, "wrong_class", suggestion, reason))

        box_row = int(features.matched_detections.box[row]) if features.has_detections else -1
        if box_row >= 0 and values["box_iou"] < _MAX_BAD_BOX_IOU:
            reason = f"the detector's {class_name} box overlaps this one by only {values['box_iou']:.0%}"
            suggestion = Suggestion("move", bbox=format_bbox(features.detections.boxes[box_row]))
            diagnoses.append(_Diagnosis(bad_box_odds, "bad_box", suggestion, reason))
        if head and 0 < values["head_iou"] < _MAX_BAD_BOX_IOU:
            reason = f"the image head's {class_name} box overlaps this one by only {values['head_iou']:.0%}"
            suggestion = Suggestion("move", bbox=format_bbox(head.boxes[row]))
            diagnoses.append(_Diagnosis(bad_box_odds, "bad_box", suggestion, reason))

        sources = ["the detector"] * (values.get("match_score") == 0)
        sources += ["the image head"] * bool(head and head.probabilities[row, 1] > head.probabilities[row, 0])
        if sources and not values.get("match_score") and row not in self._original_rows:
            reason = f"{' and '.join(sources)} predict{'s' * (len(sources) == 1)} no {class_name} here"
            diagnoses.append(_Diagnosis(spurious_odds, "spurious", Suggestion("remove"), reason))
        return diagnoses


def _describe_geometry_outlier(values: dict[str, float], class_name: str) -> str:
    adjectives = {"size": ("small", "large"), "aspect": ("tall", "wide"), "center_y": ("high up", "low down")}
    outliers = [pair[values[name] > 0] for name, pair in adjectives.items() if abs(values[name]) > _OUTLIER_Z_SCORE]
    if outliers:
        return f"the box is unusually {' and '.join(outliers)} for {class_name}"
    if values["size_in_class"] > 1.5:
        return f"the box's size is far from that of the image's other {class_name} boxes"
    return ""
