"""From the classifiers' output to the scores of images and of findings.

Shapes: I images, A annotations, D detections, U unannotated detections, M absent classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.audit.error_classifier import GCE_EXPONENT
from ctxcalib.audit.features import AuditFeatures
from ctxcalib.audit.findings import SAME_OBJECT_IOU
from ctxcalib.audit.omissions import MIN_PRECISION, OmissionModel
from ctxcalib.structures.matching import compute_image_class_keys
from ctxcalib.structures.segments import reduce_by_key, scatter_argmax, scatter_sum

# The weights of wrong_class, bad_box and spurious in an image's score, relative to a missing object, if the detector
# is the only opinion. Where it and an annotation have different classes, it has usually confused two similar ones.
_IMAGE_TYPE_WEIGHTS = torch.tensor([0.1, 1.0, 0.5])
# A finding's odds are this times its type's error rate times the classifier's odds.
_ODDS_PER_ERROR_RATE = 25
# By whether there are detections, whose omissions are usually the most frequent error by far.
_MIN_ERROR_RATES = {True: 0.0001, False: 0.005}
# Other spurious boxes are discounted where they are rare, since a detector's miss looks the same. A duplicate is not.
_DUPLICATE_ERROR_RATE = 0.02
# Two boxes of one class have even odds of being duplicates at this IoU, and ten times higher ones with each step.
_EVEN_DUPLICATE_IOU = 0.85
_DUPLICATE_IOU_PER_DECADE = 0.02
# The weight of `OmissionModel.odds`, and of the classifier's odds as an exponent on them.
_OMISSION_WEIGHT = 0.2
_CLASSIFIER_EXPONENT = 0.2
_MIN_CLASSIFIER_ODDS = 0.01
_OMISSION_IMAGE_WEIGHT = 50
_MIN_MOVE_ODDS_RATIO = 10
# For a box that is nested in the other, and for any box.
_MIN_MOVE_IOUS = (0.1, 0.3)
_MIN_NESTED_COVERAGE = 0.85


class ErrorOdds(NamedTuple):
    """The odds of each annotation's error types (A, 3), of unannotated detections (U, 1), and of absences (M, 1)."""

    annotations: Tensor
    unannotated: Tensor
    absent: Tensor


class Ranking(NamedTuple):
    """Odds that are comparable between the kinds of finding. Each error's odds are on one row, that with its fix.

    Attributes:
        images: (I,) of any error in the image.
        annotations: (A, 3) by error type.
        detections: (D,) of a missing object.
        absent: (M,).
    """

    images: Tensor
    annotations: Tensor
    detections: Tensor
    absent: Tensor


def rank_errors(
    features: AuditFeatures, odds: ErrorOdds, error_rates: ErrorOdds, omission_model: OmissionModel | None
) -> Ranking:
    """Combine one chunk's `odds` with the data set's `error_rates`, which have one value for each of their columns."""
    odds = odds._replace(annotations=_merge_duplicates(features, odds.annotations))
    annotation_odds, unannotated_odds, absent_odds = (
        _ODDS_PER_ERROR_RATE * (rates + _MIN_ERROR_RATES[features.has_detections]) * _deflate(table)
        for table, rates in zip(odds, error_rates, strict=True)
    )
    duplicate_rows = features.duplicate_pairs.right
    duplicate_odds = _deflate(odds.annotations[duplicate_rows, 2])
    annotation_odds[duplicate_rows, 2] = _ODDS_PER_ERROR_RATE * _DUPLICATE_ERROR_RATE * duplicate_odds
    weights = _IMAGE_TYPE_WEIGHTS if features.has_detections and features.head is None else 1
    totals = [table.double().sum(1) for table in (odds.annotations * weights, odds.unannotated, odds.absent)]
    image_annotation_odds, image_missing_odds, image_absent_odds = (
        scatter_sum(row_odds, image_indices, len(features.folds))
        for row_odds, image_indices in zip(totals, features.get_row_image_indices(), strict=True)
    )
    detection_odds = torch.zeros(0, dtype=torch.float64)
    if omission_model is not None:
        detection_odds = _compute_omission_odds(features, odds, omission_model)
        image_omission_odds = scatter_sum(detection_odds, features.detections.image_index, len(features.folds))
        image_missing_odds += _OMISSION_IMAGE_WEIGHT * omission_model.size_slope**2 * image_omission_odds
        detection_odds[features.candidate_rows] += unannotated_odds[:, 0]
    # A missing object can appear both as an unannotated detection and as an absent class.
    image_odds = image_annotation_odds + torch.maximum(image_missing_odds, image_absent_odds)
    ranking = Ranking(image_odds, annotation_odds, detection_odds, absent_odds[:, 0])
    if features.has_detections:
        _merge_moves(features, odds, ranking)
    _merge_absences(features, ranking)
    return ranking


def _deflate(odds: Tensor) -> Tensor:
    """Generalized cross-entropy inflates high odds."""
    return odds.double() / (1 + odds.double()) ** GCE_EXPONENT


def _compute_omission_odds(features: AuditFeatures, odds: ErrorOdds, model: OmissionModel) -> Tensor:
    """Return (D,), with 0 for a detection that overlaps an annotation of any class."""
    detections = features.detections
    classifier_odds = torch.zeros(len(detections), dtype=torch.float64)
    classifier_odds[features.candidate_rows] = _deflate(odds.unannotated[:, 0])
    is_possible = features.is_unmatched & (features.max_annotation_iou < SAME_OBJECT_IOU)
    is_possible &= detections.scores > MIN_PRECISION
    factors = is_possible * (_MIN_CLASSIFIER_ODDS + classifier_odds) ** _CLASSIFIER_EXPONENT
    return _OMISSION_WEIGHT * factors * model.odds[features.detection_rows]


def _merge_duplicates(features: AuditFeatures, odds: Tensor) -> Tensor:
    """Return the annotations' (A, 3) `odds`, with those of a duplicate on the later of its two boxes."""
    pairs = features.duplicate_pairs
    # The detector supports both of two identical boxes, so the classifier cannot tell.
    overlap_odds = 10 ** ((pairs.iou - _EVEN_DUPLICATE_IOU) / _DUPLICATE_IOU_PER_DECADE)
    pair_odds = torch.stack([odds[pairs.left, 2], odds[pairs.right, 2], overlap_odds]).amax(0)
    spurious_odds = odds[:, 2].index_fill(0, pairs.left, 0).scatter_reduce(0, pairs.right, pair_odds, "amax")
    return torch.column_stack([odds[:, :2], spurious_odds])


def _merge_moves(features: AuditFeatures, odds: ErrorOdds, ranking: Ranking) -> None:
    """Move a detection's odds, in place, to an annotation that is a badly placed box of the same object."""
    missing_odds = torch.zeros(len(features.detections))
    missing_odds[features.candidate_rows] = odds.unannotated[:, 0]
    rows = (features.matched_detections.box >= 0).nonzero()[:, 0]
    detection_rows = features.matched_detections.box[rows]
    columns = features.annotations
    is_nested = columns["box_of_left"].maximum(columns["box_of_right"]) > _MIN_NESTED_COVERAGE
    is_close = columns["box_iou"] > torch.where(is_nested, *_MIN_MOVE_IOUS)
    # An annotation with a good detection of its own is a neighbour of the omitted object.
    is_move = (is_close & (2 * columns["match_score"] < columns["box_score"]))[rows]
    is_move |= odds.annotations[rows, 1] > _MIN_MOVE_ODDS_RATIO * missing_odds[detection_rows].clamp(min=1)
    ranking.annotations[rows[is_move], 1] += ranking.detections[detection_rows[is_move]]
    ranking.detections[detection_rows[is_move]] = 0


def _merge_absences(features: AuditFeatures, ranking: Ranking) -> None:
    """Move an absent class's odds, in place, to a fix that supplies that class, or else to an unlikely annotation."""
    objects = features.objects
    wrong_class_odds = ranking.annotations[:, 0]
    relabel_keys = compute_image_class_keys(objects.replace(labels=features.suggested_labels))
    fixes = [(wrong_class_odds, relabel_keys.masked_fill(features.suggested_labels < 0, -1))]
    if features.has_detections:
        fixes.append((ranking.detections, compute_image_class_keys(features.detections)))
    absent_keys = features.absent_images * features.statistics.class_count + features.absent_labels
    _transfer_odds(ranking.absent, absent_keys, fixes)
    unlikely_images = objects.image_index.masked_fill(~features.is_unlikely_class, -1)
    _transfer_odds(ranking.absent, features.absent_images, [(wrong_class_odds, unlikely_images)])


def _transfer_odds(odds: Tensor, keys: Tensor, targets: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Move each of `odds`, in place, to the highest odds with its key in any of the (odds, keys) `targets`."""
    target_odds, target_keys = map(torch.cat, zip(*targets, strict=True))
    best_rows = reduce_by_key(target_odds, target_keys, keys, scatter_argmax)
    has_target = best_rows >= 0
    additions = scatter_sum(odds[has_target], best_rows[has_target], len(target_odds))
    for (table, _), values in zip(targets, additions.split([len(table) for table, _ in targets]), strict=True):
        table += values
    odds[has_target] = 0
