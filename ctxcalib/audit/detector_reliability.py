"""Out-of-fold estimates of how well a detector agrees with the annotations.

Shapes: D detections, K classes, F folds.
"""

import torch
from torch import Tensor

from ctxcalib.audit.dataset_statistics import DatasetStatistics, OutOfFoldMeans
from ctxcalib.structures import Detections, box_ops
from ctxcalib.structures.matching import (
    Overlaps,
    concat_overlaps,
    find_overlaps,
    is_exhaustively_annotated,
    iterate_overlaps,
)
from ctxcalib.structures.segments import iterate_equal_key_pairs, scatter_max, scatter_sum

MIN_CANDIDATE_PRECISION = 0.1
DETECTION_FEATURE_NAMES = ("log_rank", "class_residual", "same_class_suppressor_iou", "other_class_suppressor_iou")
_CONFUSION_IOU = 0.6
_RANK_BIN_COUNT = 40


class DetectorReliability:
    """The detector's precision by rank, and its detection rate and confusions by class.

    Attributes:
        detections: with each score replaced by the precision at its rank.
        features: (D, 4) `DETECTION_FEATURE_NAMES`, none of which depends on the annotations of the detection's image.
        needs_annotation: (D,) false inside a crowd region of its class, and where the class is not exhaustively
            annotated.
        is_matched, is_duplicate: (D,) whether an annotation of its class covers it, and a better detection.
        candidate_rows: the detections that the error classifiers consider.
        is_verifiable: (D,) whether the annotations can tell if it is correct.
        log_ranks: (D,) the log of the fraction of detections with a higher score.
        class_detection_rate: for each class, the mean over its annotations of the best precision times IoU.
        confusions: (F, K, K) how often a detection of one class overlaps an annotation of another.
    """

    def __init__(self, detections: Detections, statistics: DatasetStatistics) -> None:
        """`detections` are in `argsort_by_score` order, and their scores are fractional ranks."""
        objects = statistics.objects
        folds = statistics.folds[detections.image_index]
        rank = detections.scores.float()
        pairs = concat_overlaps(
            chunk.filter_pairs(
                (objects.labels[chunk.left] == detections.labels[chunk.right]) | (chunk.iou > _CONFUSION_IOU)
            )
            for chunk in iterate_overlaps(objects, detections)
        )
        is_same_class = objects.labels[pairs.left] == detections.labels[pairs.right]
        matched = scatter_max(((pairs.iou >= 0.5) & is_same_class).float(), pairs.right, len(detections))
        # Bins are narrowest at the highest ranks, where precision changes fastest.
        bin_coordinate = (1 - rank).sqrt() * (_RANK_BIN_COUNT - 1)
        crowd_pairs = find_overlaps(detections, statistics.crowds, same_class=True)
        is_outside_crowd = scatter_max(crowd_pairs.of_left, crowd_pairs.left, len(detections)) < 0.5
        is_exhaustive = is_exhaustively_annotated(statistics.ground_truth, detections)
        self.needs_annotation = is_outside_crowd & is_exhaustive
        is_labeled = torch.isin(detections.image_index, statistics.labeled_images)
        is_verifiable = (is_outside_crowd | (matched > 0)) & is_exhaustive & is_labeled
        bin_precision = OutOfFoldMeans(
            matched[is_verifiable],
            bin_coordinate.round().long()[is_verifiable],
            _RANK_BIN_COUNT + 1,
            folds[is_verifiable],
            statistics.fold_count,
            prior_weight=1e-3,
        )
        bin_precision.means = _make_non_increasing(bin_precision.means)
        start, end = (bin_precision(bin_coordinate.long() + offset, folds)[:, 0] for offset in (0, 1))
        precision = torch.lerp(start, end, bin_coordinate.frac())
        self.detections = detections.replace(scores=precision)

        is_confident = (precision > 0.3) & is_verifiable
        residuals = (matched - precision)[is_confident]
        class_residual = statistics.compute_class_means(detections[is_confident], residuals, prior_weight=10)
        self.candidate_rows = (precision > MIN_CANDIDATE_PRECISION).nonzero()[:, 0]
        self.is_matched = matched > 0
        self.is_verifiable = is_verifiable
        self.log_ranks = (1.001 - rank).log()
        suppressor_iou = _compute_suppressor_iou(self.detections, self.candidate_rows)
        self.is_duplicate = suppressor_iou[:, 0] >= 0.5
        self.features = torch.column_stack([self.log_ranks, class_residual(detections.labels, folds), suppressor_iou])
        match_quality = scatter_max(precision[pairs.right] * pairs.iou * is_same_class, pairs.left, len(objects))
        self.class_detection_rate = statistics.compute_class_means(objects, match_quality, prior_weight=5)
        self.confusions = _compute_confusions(self.detections, pairs, statistics)


def _make_non_increasing(means: Tensor) -> Tensor:
    """Average the two monotone envelopes: precision never rises as the score falls. This also smooths small bins."""
    return (means.cummin(1).values + means.flip(1).cummax(1).values.flip(1)) / 2


def _compute_suppressor_iou(detections: Detections, rows: Tensor) -> Tensor:
    """Return (D, 2) for each of `rows` its largest IoU with a better one of the same class, and of another class."""
    candidates = detections[rows]
    max_iou = candidates.boxes.new_zeros(len(detections), 2)
    # Rows are sorted by score, so the earlier row of a pair has the higher score.
    for left, right in iterate_equal_key_pairs(candidates.image_index, candidates.image_index, earlier_only=True):
        iou = box_ops.compute_iou(candidates.boxes.index_select(0, left), candidates.boxes.index_select(0, right))
        is_other_class = candidates.labels.index_select(0, left) != candidates.labels.index_select(0, right)
        max_iou.view(-1).scatter_reduce_(0, 2 * rows.index_select(0, left) + is_other_class, iou, "amax")
    return max_iou


def _compute_confusions(detections: Detections, pairs: Overlaps, statistics: DatasetStatistics) -> Tensor:
    """Return the (F, K, K) out-of-fold confusion matrices, indexed by detected class and then annotated class."""
    objects = statistics.objects
    class_count = statistics.class_count
    is_match = (pairs.iou > _CONFUSION_IOU) & (detections.scores[pairs.right] > MIN_CANDIDATE_PRECISION)
    object_rows = pairs.left[is_match]
    detection_rows = pairs.right[is_match]
    folds = statistics.folds[objects.image_index[object_rows]]
    cells = (folds * class_count + detections.labels[detection_rows]) * class_count + objects.labels[object_rows]
    fold_counts = scatter_sum(detections.scores[detection_rows], cells, statistics.fold_count * class_count**2)
    fold_counts = fold_counts.reshape(-1, class_count, class_count)
    counts = fold_counts.sum(0) - fold_counts
    return counts / (counts.sum(2, keepdim=True) + 2)
