"""Training the error classifiers on noisy copies of the annotations, and applying them. Shapes: D detections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.audit.dataset_statistics import DatasetStatistics
from ctxcalib.audit.detector_reliability import DetectorReliability
from ctxcalib.audit.error_classifier import Examples, predict_error_odds
from ctxcalib.audit.features import AuditFeatures
from ctxcalib.audit.label_noise import ERROR_TYPE_COUNT, NoisyAnnotations, inject_label_noise
from ctxcalib.audit.ranking import ErrorOdds
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.matching import compute_image_class_keys, find_overlaps
from ctxcalib.structures.segments import scatter_max

_TRAINING_BOX_COUNT = 80_000
_MAX_NOISY_COPY_COUNT = 12
# For each feature table of `AuditFeatures`, the number of target values.
_OUTPUT_COUNTS = {"annotations": ERROR_TYPE_COUNT, "unannotated": 2, "absent": 2}


class NoisyCopy(NamedTuple):
    """Noisy annotations of the data set's images `image_indices`."""

    image_indices: Tensor
    annotations: NoisyAnnotations


def sample_noisy_copies(statistics: DatasetStatistics, reliability: DetectorReliability | None) -> list[NoisyCopy]:
    sample_ratio = _TRAINING_BOX_COUNT / len(statistics.objects)
    image_count = len(statistics.labeled_images)
    confusions = reliability.confusions.mean(0).T if reliability else None
    copies = []
    for _ in range(min(math.ceil(sample_ratio), _MAX_NOISY_COPY_COUNT)):
        sample = torch.randperm(image_count)[: math.ceil(sample_ratio * image_count)]
        image_indices = statistics.labeled_images[sample.sort().values]
        objects = statistics.objects.select_images(image_indices)
        copies.append(NoisyCopy(image_indices, inject_label_noise(objects, confusions)))
    return copies


def list_examples(features: AuditFeatures, noisy: NoisyAnnotations) -> dict[str, Examples]:
    """Return the examples of each feature table, from the `features` of one noisy copy."""
    annotation_folds, unannotated_folds, absent_folds = features.get_row_folds()
    absent_keys = features.absent_images * features.statistics.class_count + features.absent_labels
    is_removed = torch.isin(absent_keys, compute_image_class_keys(noisy.removed))
    is_missing = is_removed[:0]
    if features.has_detections:
        is_missing = _match_removed_objects(features.detections[features.candidate_rows], noisy.removed)
    return {
        "annotations": Examples(features.annotations, noisy.error_types, annotation_folds),
        "unannotated": Examples(features.unannotated, is_missing, unannotated_folds),
        "absent": Examples(features.absent, is_removed, absent_folds),
    }


def classify_errors(
    chunks: Sequence[AuditFeatures], examples: Sequence[dict[str, Examples]]
) -> tuple[list[ErrorOdds], ErrorOdds]:
    """Train one classifier for each feature table.

    Args:
        chunks: the features of the original annotations.
        examples: `list_examples` of each noisy copy.

    Returns:
        Each chunk's out-of-fold odds, and for each of their columns the estimated number of errors per annotation.
    """
    statistics = chunks[0].statistics
    odds_by_table = []
    error_rates = []
    for table_index, (table_name, output_count) in enumerate(_OUTPUT_COUNTS.items()):
        tables = [getattr(chunk, table_name) for chunk in chunks]
        chunk_folds = [chunk.get_row_folds()[table_index] for chunk in chunks]
        columns = {name: torch.cat([table[name] for table in tables]) for name in tables[0]}
        table_examples = [copy[table_name] for copy in examples]
        odds, error_counts = predict_error_odds(
            table_examples, columns, torch.cat(chunk_folds), statistics.fold_count, output_count
        )
        odds_by_table.append(odds.split([len(folds) for folds in chunk_folds]))
        error_rates.append(error_counts / len(statistics.objects))
    return [ErrorOdds(*chunk_odds) for chunk_odds in zip(*odds_by_table, strict=True)], ErrorOdds(*error_rates)


def _match_removed_objects(detections: Detections, removed: GroundTruth) -> Tensor:
    """Return (D,) whether each detection matches a removed annotation of its class."""
    pairs = find_overlaps(detections, removed, same_class=True)
    return scatter_max(pairs.iou, pairs.left, len(detections)) >= 0.5
