"""The audit's entry point. Shapes: I images."""

import logging
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ctxcalib.audit.dataset_statistics import MIN_CLASS_COUNT, MIN_MULTICLASS_IMAGE_COUNT, DatasetStatistics
from ctxcalib.audit.decisions import read_rejected_findings
from ctxcalib.audit.detector_reliability import DetectorReliability
from ctxcalib.audit.features import AuditFeatures
from ctxcalib.audit.findings import Audit, ImageScore
from ctxcalib.audit.head_predictions import HeadPredictions, HeadPredictor
from ctxcalib.audit.invalid_boxes import extract_invalid_boxes
from ctxcalib.audit.omissions import OmissionModel
from ctxcalib.audit.ranking import ErrorOdds, rank_errors
from ctxcalib.audit.selection import select_findings
from ctxcalib.audit.training import classify_errors, list_examples, sample_noisy_copies
from ctxcalib.errors import InputError, format_examples
from ctxcalib.evaluation.completeness import find_unannotated_classes, find_unlabeled_images
from ctxcalib.grouping.folds import assign_folds, find_groups
from ctxcalib.grouping.image_hash import compute_image_hashes
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.datasets import GroundTruthSource, load_unchecked_ground_truth
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.io.image_sizes import estimate_image_sizes
from ctxcalib.io.results import DetectionSource, load_detections, read_detections
from ctxcalib.io.validation import check_annotations, require_agreement
from ctxcalib.modeling.image_features.base import CROSS_FIT_FOLD_COUNT
from ctxcalib.modeling.train_loop import use_seed
from ctxcalib.runtime.limits import MAX_AUDIT_CLASSES, require_at_most
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads
from ctxcalib.runtime.progress import track_progress
from ctxcalib.settings import AuditSettings, parse_settings
from ctxcalib.structures import BoxTable, Detections, GroundTruth
from ctxcalib.structures.segments import compute_fractional_ranks

logger = logging.getLogger("ctxcalib")

MIN_IMAGE_COUNT = 10
_IMAGE_CHUNK_SIZE = 8000


def audit_annotations(
    annotations: GroundTruthSource,
    detections: DetectionSource | None = None,
    *,
    images: ImageSource | None = None,
    decisions: Sequence[PathLike] = (),
    device: torch.device | str = "cpu",
    **options: Any,
) -> Audit:
    """Rank a dataset's images by how likely they are to contain an annotation error, and list the errors.

    Args:
        annotations: the ground truth to audit. It is not modified.
        detections: a detector's results on the same images. Only the order of their scores is used.
        images: to use the pixels too: the images' directory, or an RGB array or PIL image for each.
        decisions: files from the review pages of earlier audits. The findings that they reject are left out.
        device: where the image head is trained and run.
        options: fields of `AuditSettings`.

    Returns:
        A score for each of the I images and the findings, both by descending score.
    """
    settings = parse_settings(AuditSettings, options)
    rejected = read_rejected_findings(decisions)
    ground_truth = load_unchecked_ground_truth(annotations, images).to("cpu").with_ignored_as_crowd()
    ground_truth, invalid_boxes = extract_invalid_boxes(ground_truth)
    ground_truth = _check_and_sort(ground_truth)
    notes: list[str] = []
    ranked = None
    is_labeled = torch.ones(len(ground_truth.images), dtype=torch.bool)
    if detections is not None:
        ranked, is_labeled, notes = _exclude_unannotated(
            ground_truth, _load_ranked_detections(detections, ground_truth)
        )
    ground_truth = estimate_image_sizes(ground_truth)
    ranked = None if ranked is None else ranked.replace(images=ground_truth.images)
    with use_seed(settings.seed), disable_autocast_and_dynamic_threads(ground_truth.device):
        groups, predictor = _prepare_images(ground_truth, images, settings, torch.device(device), notes)
        statistics = DatasetStatistics(ground_truth, assign_folds(groups), is_labeled)
        if statistics.cooccurrence_model is None:
            notes.append(
                f"co-occurrence features were not used: they require {MIN_CLASS_COUNT} classes, and "
                f"{MIN_MULTICLASS_IMAGE_COUNT} images with at least two classes"
            )
        for note in notes:
            logger.warning(note)
        reliability = None if ranked is None else DetectorReliability(ranked, statistics)
        chunks, chunk_odds, error_rates = _predict_errors(statistics, reliability, predictor)
        omission_model = None if reliability is None else OmissionModel(reliability, statistics)
    rankings = [rank_errors(*pair, error_rates, omission_model) for pair in zip(chunks, chunk_odds, strict=True)]

    findings, rejected_count = select_findings(invalid_boxes, chunks, rankings, rejected, settings.max_findings)
    if rejected_count:
        notes.append(f"{rejected_count} findings that were rejected earlier are left out")
    image_odds = torch.cat([ranking.images for ranking in rankings])
    invalid_ids = {finding.image_id for finding in invalid_boxes}
    image_scores = [
        ImageScore(image.id, 1.0 if image.id in invalid_ids else score)
        for image, score in zip(ground_truth.images, (image_odds / (1 + image_odds)).tolist(), strict=True)
    ]
    image_scores.sort(key=lambda image: -image.score)
    return Audit(image_scores, findings, notes, omission_model.list_omissions() if omission_model else [])


def _check_and_sort(ground_truth: GroundTruth) -> GroundTruth:
    """Return the rows sorted by image, with float32 boxes."""
    check_annotations(ground_truth)
    require_at_most(
        len(ground_truth.categories), MAX_AUDIT_CLASSES, "classes for the audit", "audit a subset of the classes"
    )
    annotated_count = int((ground_truth[~ground_truth.crowd].count_per_image() > 0).sum())
    if annotated_count < MIN_IMAGE_COUNT:
        raise InputError(
            f"annotations has {annotated_count} annotated images; the audit trains on them and requires at least "
            f"{MIN_IMAGE_COUNT}"
        )
    return ground_truth.replace(boxes=ground_truth.boxes.float())[ground_truth.image_index.argsort(stable=True)]


def _prepare_images(
    ground_truth: GroundTruth,
    images: ImageSource | None,
    settings: AuditSettings,
    device: torch.device,
    notes: list[str],
) -> tuple[Tensor, HeadPredictor | None]:
    """Return the (I,) groups of related images and, if the pixels can be used, their predictor. Append to `notes`."""
    if images is None or not settings.use_images:
        return find_groups(ground_truth), None
    reader = ImageReader(ground_truth.images, images)
    hashes = compute_image_hashes(reader)
    is_readable = hashes.any(1)
    if unreadable := list(compress(ground_truth.images, (~is_readable).tolist())):
        examples = format_examples(image.file_name or image.id for image in unreadable)
        notes.append(f"the pixels of {len(unreadable)} images were not used: they are unreadable or blank ({examples})")
    groups = find_groups(ground_truth, image_hashes=hashes)
    folds = assign_folds(groups, CROSS_FIT_FOLD_COUNT)
    object_images = ground_truth.image_index[~ground_truth.crowd]
    if len(folds[object_images[is_readable[object_images]]].unique()) < 2:
        notes.append("the image head was not used: it requires readable, annotated images of several scenes")
        return groups, None
    try:
        return groups, HeadPredictor(ground_truth, reader, folds, is_readable, settings, device)
    except InputError as error:
        # The images may be meant for the review page alone.
        if settings.backbone:
            raise
        notes.append(f"the image head was not used: {error}")
        return groups, None


def _predict_errors(
    statistics: DatasetStatistics, reliability: DetectorReliability | None, predictor: HeadPredictor | None
) -> tuple[list[AuditFeatures], list[ErrorOdds], ErrorOdds]:
    """Return the features of each chunk of images, and the results of `classify_errors`."""
    copies = sample_noisy_copies(statistics, reliability)
    images = statistics.ground_truth.images
    index_chunks = torch.arange(len(images)).split(_IMAGE_CHUNK_SIZE)
    versions = [(statistics.objects.select_images(image_indices), image_indices) for image_indices in index_chunks]
    versions += [(copy.annotations.objects, copy.image_indices) for copy in copies]
    heads: Sequence[HeadPredictions | None] = [None] * len(versions)
    detection_head = None
    if predictor is not None:
        tables: list[BoxTable] = [
            objects.replace(image_index=image_indices[objects.image_index], images=images)
            for objects, image_indices in versions
        ]
        heads = predictor.predict(
            tables + ([reliability.detections[reliability.candidate_rows]] if reliability else [])
        )
        detection_head = heads[-1] if reliability else None
    all_features = (
        AuditFeatures(*version, statistics, reliability, head, detection_head)
        for version, head in zip(track_progress(versions, "extracting audit features"), heads, strict=False)
    )
    chunks = [next(all_features) for _ in index_chunks]
    examples = [list_examples(features, copy.annotations) for features, copy in zip(all_features, copies, strict=True)]
    return chunks, *classify_errors(chunks, examples)


def _load_ranked_detections(source: DetectionSource, ground_truth: GroundTruth) -> Detections:
    """Return the detections sorted by score, with each score replaced by its fractional rank."""
    if isinstance(source, Detections):
        detections = load_detections(
            source.replace(scores=compute_fractional_ranks(source.scores), background=None),
            ground_truth,
            check_in_memory=True,
        )
    else:
        detections = read_detections(source, ground_truth, any_scale=True)
    require_agreement(ground_truth, detections)
    return detections.replace(boxes=detections.boxes.float())[detections.argsort_by_score()]


def _exclude_unannotated(ground_truth: GroundTruth, detections: Detections) -> tuple[Detections, Tensor, list[str]]:
    """Return the detections of annotated classes, (I,) whether to train on each image, and notes on both."""
    notes = []
    is_unannotated = find_unannotated_classes(ground_truth, detections)
    if class_names := list(compress(ground_truth.categories.names, is_unannotated.tolist())):
        notes.append(
            f"the classes {format_examples(class_names)} are detected but never annotated, so they were not audited"
        )
        detections = detections[~is_unannotated[detections.labels]]
        detections = detections.replace(scores=compute_fractional_ranks(detections.scores))
    is_unlabeled = find_unlabeled_images(ground_truth, detections)
    if images := list(compress(ground_truth.images, is_unlabeled.tolist())):
        examples = format_examples(image.file_name or image.id for image in images)
        notes.append(
            f"{len(images)} images appear to be unlabelled ({examples}); "
            "their missing objects are reported, but the audit was not trained on them"
        )
    return detections, ~is_unlabeled, notes
