"""The error classifiers' input features for each annotation, each unannotated detection and each absent class.

Shapes: A annotations, D detections, I images.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.audit.dataset_statistics import DatasetStatistics, compute_geometry
from ctxcalib.audit.detector_reliability import DETECTION_FEATURE_NAMES, MIN_CANDIDATE_PRECISION, DetectorReliability
from ctxcalib.audit.findings import DUPLICATE_IOU
from ctxcalib.audit.head_predictions import HeadPredictions
from ctxcalib.modeling.cooccurrence import ClassPresence
from ctxcalib.structures import BoxTable, GroundTruth, box_ops
from ctxcalib.structures.matching import Overlaps, compute_image_class_keys, find_overlaps, is_exhaustively_annotated
from ctxcalib.structures.segments import reduce_by_key, scatter_argmax, scatter_max, scatter_sum

FeatureTable = dict[str, Tensor]

_ABSENT_CLASSES_PER_IMAGE = 2
_UNLIKELY_CLASS_LOGIT = -4.0
_OVERLAP_MEASURES = ("iou", "of_left", "of_right")


class MatchedDetections(NamedTuple):
    """(A,) detection rows, or -1: the best alternative box of each annotation's class, and the best other class."""

    box: Tensor
    label: Tensor


class AuditFeatures:
    """The features of one version of the annotations: the original, or a copy with injected noise.

    Attributes:
        annotations: a column of (A,) for each feature.
        unannotated: the same for `detections[candidate_rows]`. Empty without detections.
        absent: the same for the classes `absent_labels` of the images `absent_images`.
        is_unlikely_class: (A,) whether the class rarely occurs with the image's other classes.
        duplicate_pairs: annotations of one object, the earlier row on the left.
        suggested_labels: (A,) the class that the detector, or else the head, prefers to the annotation's, or -1.
        is_detector_label: (A,) whether that class is the detector's.
        detection_rows: (D,) the rows of `detections` in the whole data set's.
        is_unmatched: (D,) whether the detection needs an annotation of its class, and has none.
        max_annotation_iou: (D,) its largest overlap with an annotation of any class.
    """

    def __init__(
        self,
        objects: GroundTruth,
        image_indices: Tensor,
        statistics: DatasetStatistics,
        reliability: DetectorReliability | None,
        head: HeadPredictions | None = None,
        detection_head: HeadPredictions | None = None,
    ) -> None:
        """`objects` has only the dataset's images `image_indices` (I,), which are in ascending order.

        `head` has the rows of `objects`, and `detection_head` those of `reliability.candidate_rows`.
        """
        self.head = head
        self.objects = objects
        self.folds = statistics.folds[image_indices]
        self.statistics = statistics
        self.has_detections = reliability is not None
        self._crowds = statistics.crowds.select_images(image_indices)
        self._log_object_count = objects.count_per_image().float().log1p()
        presence, _ = ClassPresence.from_boxes(objects)
        model = statistics.cooccurrence_model
        self.cooccurrence_logits = None if model is None else model.compute_logits(presence, self.folds)
        self.annotations = (
            self._compute_class_features(objects)
            | self._compute_geometry_features()
            | self._compute_neighbor_features()
        )
        # A rare class has a low logit in every image, so the logit must also be below its prior.
        max_logits = (self.annotations["log_frequency"] - 0.5).clamp(max=_UNLIKELY_CLASS_LOGIT)
        is_low = self.annotations.get("cooccurrence_logit", 0) < max_logits
        self.is_unlikely_class = is_low & statistics.is_frequent_class[objects.labels]
        self.absent_images, self.absent_labels, self.absent = self._find_absent_classes(image_indices)
        self.unannotated: FeatureTable = {}
        self.suggested_labels = torch.full_like(objects.labels, -1)
        self.is_detector_label = torch.zeros_like(objects.crowd)
        if reliability is not None:
            self.detections = reliability.detections.select_images(image_indices)
            self.detection_rows = torch.isin(reliability.detections.image_index, image_indices).nonzero()[:, 0]
            self._add_detection_features(reliability)
            if detection_head is not None:
                rows = torch.searchsorted(reliability.candidate_rows, self.detection_rows[self.candidate_rows])
                self.unannotated |= detection_head.select_rows(rows).get_columns()
        if head is not None:
            self._add_head_features(head)

    def get_row_image_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the image index of each row of `annotations`, `unannotated` and `absent`."""
        unannotated = (
            self.detections.image_index[self.candidate_rows] if self.has_detections else self.absent_images[:0]
        )
        return self.objects.image_index, unannotated, self.absent_images

    def get_row_folds(self) -> list[Tensor]:
        """Return the fold of each row of `annotations`, `unannotated` and `absent`."""
        return [self.folds[image_indices] for image_indices in self.get_row_image_indices()]

    def _compute_class_features(self, boxes: BoxTable) -> FeatureTable:
        """Describe each box's class in the context of its image's annotations."""
        keys = compute_image_class_keys(boxes)
        instance_count = _reduce_by_class(self.objects, torch.ones(len(self.objects)), keys, scatter_sum)
        features = {
            "log_object_count": self._log_object_count[boxes.image_index],
            "log_frequency": self.statistics.log_frequency[boxes.labels],
            "log_instance_count": instance_count.log1p(),
            "has_crowd": torch.isin(keys, compute_image_class_keys(self._crowds)).float(),
            "log_pixel_size": compute_geometry(boxes)[:, 0] + boxes.image_sizes[boxes.image_index].log().mean(1),
        }
        if self.cooccurrence_logits is not None:
            features["cooccurrence_logit"] = self.cooccurrence_logits[boxes.image_index, boxes.labels]
        return features

    def _compute_geometry_features(self) -> FeatureTable:
        objects = self.objects
        deviation, std = self.statistics.compute_deviations(objects, self.folds[objects.image_index])
        z_scores = (deviation / std).clamp(-6, 6)
        features = dict(zip(("size", "aspect", "x_offset", "center_y"), z_scores.unbind(1), strict=True))
        features |= {f"abs_{name}": features[name].abs() for name in ("size", "aspect", "center_y")}
        groupings = {
            "class": compute_image_class_keys(objects).unique(return_inverse=True)[1],
            "image": objects.image_index,
        }
        for name, groups in groupings.items():
            group_count = int(groups.max()) + 1 if len(groups) else 0
            sums = scatter_sum(torch.column_stack([deviation, torch.ones(len(groups))]), groups, group_count)[groups]
            other_count = sums[:, -1:] - 1
            # The distance from the leave-one-out mean of the group.
            distance = (deviation - (sums[:, :-1] - deviation) / other_count.clamp(min=1)).abs() * (other_count > 0)
            features[f"size_in_{name}"] = distance[:, 0]
            features[f"aspect_in_{name}"] = distance[:, 1]
            features[f"center_y_in_{name}"] = distance[:, 3]
        return features

    def _compute_neighbor_features(self) -> FeatureTable:
        pairs = find_overlaps(self.objects, self.objects)
        labels = self.objects.labels
        is_distinct = pairs.left != pairs.right
        is_same_class = labels[pairs.left] == labels[pairs.right]
        self.duplicate_pairs = pairs.filter_pairs(
            is_same_class & (pairs.iou > DUPLICATE_IOU) & (pairs.left < pairs.right)
        )
        return {
            f"{relation}_{measure}": scatter_max(
                getattr(pairs, measure) * (mask & is_distinct), pairs.left, len(labels)
            )
            for relation, mask in (("same_class", is_same_class), ("other_class", ~is_same_class))
            for measure in _OVERLAP_MEASURES
        }

    def _find_absent_classes(self, image_indices: Tensor) -> tuple[Tensor, Tensor, FeatureTable]:
        """Return the image, label and features of each image's most probable classes without an annotation."""
        if self.cooccurrence_logits is None:
            return torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long), {}
        absent_logits = self.cooccurrence_logits.clone()
        for boxes in (self.objects, self._crowds):
            absent_logits[boxes.image_index, boxes.labels] = -torch.inf
        logits, labels = (column.flatten() for column in absent_logits.topk(_ABSENT_CLASSES_PER_IMAGE, 1))
        images = torch.arange(len(image_indices)).repeat_interleave(_ABSENT_CLASSES_PER_IMAGE)
        ground_truth = self.statistics.ground_truth
        absences = BoxTable(
            boxes=torch.zeros(len(labels), 4),
            labels=labels,
            image_index=image_indices[images],
            images=ground_truth.images,
            categories=ground_truth.categories,
        )
        is_candidate = logits.isfinite() & is_exhaustively_annotated(ground_truth, absences)
        images, labels, logits = (column[is_candidate] for column in (images, labels, logits))
        features = {
            "cooccurrence_logit": logits,
            "log_object_count": self._log_object_count[images],
            "log_frequency": self.statistics.log_frequency[labels],
        }
        return images, labels, features

    def _add_detection_features(self, reliability: DetectorReliability) -> None:
        """Extend `annotations` and `absent`, and build `unannotated`."""
        objects = self.objects
        detections = self.detections
        pairs = find_overlaps(objects, detections)
        is_same_class = objects.labels[pairs.left] == detections.labels[pairs.right]
        # (D,) the largest IoU with an annotation of the detection's class.
        annotation_iou = scatter_max(pairs.iou * is_same_class, pairs.right, len(detections))
        self.annotations |= self._compute_match_features(pairs, is_same_class, annotation_iou, reliability)
        self.annotations["max_class_score"] = _reduce_by_class(
            detections, detections.scores, compute_image_class_keys(objects), scatter_max
        )
        if self.absent:
            keys = self.absent_images * self.statistics.class_count + self.absent_labels
            self.absent["max_class_score"] = _reduce_by_class(detections, detections.scores, keys, scatter_max)

        self.is_unmatched: Tensor = (annotation_iou < 0.5) & reliability.needs_annotation[self.detection_rows]
        self.max_annotation_iou: Tensor = scatter_max(pairs.iou, pairs.right, len(detections))
        rows = (self.is_unmatched & (detections.scores > MIN_CANDIDATE_PRECISION)).nonzero()[:, 0]
        self.candidate_rows: Tensor = rows
        candidates = detections[rows]
        features = {"score_logit": candidates.scores.logit(1e-3)} | self._compute_class_features(candidates)
        columns = reliability.features[self.detection_rows[rows]].unbind(1)
        features |= dict(zip(DETECTION_FEATURE_NAMES, columns, strict=True))
        match_score = self.annotations["match_score"][pairs.left]
        for relation, mask in (("same_class", is_same_class), ("other_class", ~is_same_class)):
            overlaps = {measure: getattr(pairs, measure) * mask for measure in _OVERLAP_MEASURES}
            overlaps["unmatched_iou"] = pairs.iou * mask * (1 - match_score)
            for measure, values in overlaps.items():
                features[f"{relation}_{measure}"] = scatter_max(values, pairs.right, len(detections))[rows]
        score_sum = _reduce_by_class(candidates, candidates.scores, compute_image_class_keys(candidates), scatter_sum)
        features["log_other_candidate_scores"] = (score_sum - candidates.scores).clamp(min=0).log1p()
        self.unannotated = features

    def _compute_match_features(
        self, pairs: Overlaps, is_same_class: Tensor, annotation_iou: Tensor, reliability: DetectorReliability
    ) -> FeatureTable:
        """Describe the detections that overlap each annotation, and set `matched_detections`."""
        objects = self.objects
        object_count = len(objects)
        folds = self.folds[objects.image_index]
        scores = self.detections.scores[pairs.right]
        # A detection is assigned to an annotation unless another annotation matches it better.
        is_available = (annotation_iou[pairs.right] <= pairs.iou) | (annotation_iou[pairs.right] < 0.3)
        is_assigned = is_same_class & is_available
        features = {
            "match_score": scatter_max(scores * is_assigned * (pairs.iou > 0.5), pairs.left, object_count),
            "tight_match_score": scatter_max(scores * is_assigned * pairs.iou**4, pairs.left, object_count),
            "same_class_score": scatter_max(scores * is_same_class * pairs.iou, pairs.left, object_count),
            "max_assigned_iou": scatter_max(pairs.iou * is_assigned, pairs.left, object_count),
            "max_detection_iou": scatter_max(pairs.iou, pairs.left, object_count),
            "class_detection_rate": reliability.class_detection_rate(objects.labels, folds)[:, 0],
        }
        features["log_match_score"] = (features["match_score"] + 1e-3).log()
        is_unmatched_other_class = ~is_same_class & (annotation_iou[pairs.right] < 0.5)
        weights = {
            "box": scores * is_assigned * (pairs.iou + 0.2),
            "label": scores * is_unmatched_other_class * (pairs.iou - 0.3).clamp(min=0),
        }
        measures = {"score": scores, "iou": pairs.iou, "of_left": pairs.of_left, "of_right": pairs.of_right}
        matched_rows = {}
        for name, weight in weights.items():
            best_pair = scatter_argmax(weight, pairs.left, object_count)
            features |= {
                f"{name}_{measure}": _gather_rows(values, best_pair, 0) for measure, values in measures.items()
            }
            features[f"{name}_logit"] = features[f"{name}_score"].logit(1e-2)
            matched_rows[name] = _gather_rows(pairs.right, best_pair, -1)
        self.matched_detections = MatchedDetections(**matched_rows)
        other_labels = _gather_rows(self.detections.labels, self.matched_detections.label, 0)
        has_other_label = self.matched_detections.label >= 0
        confusions = reliability.confusions
        features["confusion"] = confusions[folds, other_labels, objects.labels].sqrt() * has_other_label
        features["reverse_confusion"] = confusions[folds, objects.labels, other_labels].sqrt() * has_other_label
        if self.cooccurrence_logits is not None:
            other_logits = self.cooccurrence_logits[objects.image_index, other_labels]
            features["label_logit_margin"] = (other_logits - self.annotations["cooccurrence_logit"]) * has_other_label
        deviation, std = self.statistics.compute_deviations(objects.replace(labels=other_labels), folds)
        features["label_geometry_distance"] = (deviation / std).square().mean(1).sqrt().clamp(max=4) * has_other_label
        features["label_score_margin"] = features["label_score"] * features["label_iou"] - features["match_score"]
        self.is_detector_label = (features["label_iou"] > 0.5) & (features["label_score"] > features["match_score"])
        self.suggested_labels = torch.where(self.is_detector_label, other_labels, -1)
        return features

    def _add_head_features(self, head: HeadPredictions) -> None:
        objects = self.objects
        features = head.get_columns() | {"head_iou": box_ops.compute_iou(head.boxes, objects.boxes)}
        if self.cooccurrence_logits is not None:
            other_logits = self.cooccurrence_logits[objects.image_index, head.other_labels]
            features["head_logit_margin"] = (other_logits - self.annotations["cooccurrence_logit"]) * head.is_known
        if self.has_detections:
            features["head_agrees_on_label"] = (head.is_known & (head.other_labels == self.suggested_labels)).float()
        self.annotations |= features
        is_preferred = head.is_known & (head.probabilities[:, 2] > head.probabilities[:, 0])
        self.suggested_labels = torch.where(
            is_preferred & (self.suggested_labels < 0), head.other_labels, self.suggested_labels
        )


def _gather_rows(values: Tensor, rows: Tensor, fill_value: float) -> Tensor:
    """Return `values[rows]`, with `fill_value` for row -1."""
    return torch.cat([values, values.new_full([1], fill_value)])[rows]


def _reduce_by_class(
    boxes: BoxTable, values: Tensor, keys: Tensor, reduce: Callable[[Tensor, Tensor, int], Tensor]
) -> Tensor:
    """For each (image, class) key in `keys`, reduce the `values` of the `boxes` that have that key."""
    return reduce_by_key(values, compute_image_class_keys(boxes), keys, reduce)
