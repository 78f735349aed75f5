"""From annotations and detections to a `Calibrator`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.evaluation.detection_limit import describe_max_detections
from ctxcalib.evaluation.guard import Guard
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.image_reader import ImageSource
from ctxcalib.io.validation import require_agreement
from ctxcalib.modeling.cooccurrence.anomalies import get_default_width
from ctxcalib.modeling.detection_statistics import measure_image_scales, measure_top_scores
from ctxcalib.modeling.drift import measure_input_statistics
from ctxcalib.modeling.image_features import Backbone, Embedder
from ctxcalib.modeling.image_features.base import CROSS_FIT_FOLD_COUNT
from ctxcalib.modeling.metadata import DetectorFeatureInfo, DetectorInfo, ModelMetadata
from ctxcalib.modeling.rescorers import Batch, FitContext, FitData, ModelSpec, Rescorer
from ctxcalib.modeling.train_loop import use_seed
from ctxcalib.registry import RESCORERS
from ctxcalib.runtime.devices import select_float64_device
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads, use_deterministic_algorithms
from ctxcalib.settings import FitSettings, parse_fit_settings
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.sources import SOURCE_WIDTH
from ctxcalib.training.candidates import fit_candidates, fit_fusion
from ctxcalib.training.exclusions import exclude_incomplete_data
from ctxcalib.training.head_data import (
    TrainSet,
    build_cross_fit_data,
    build_train_set,
    find_train_set,
    load_train_set,
)
from ctxcalib.training.sources import Sources, list_sources, load_sources, record_unused_sources
from ctxcalib.training.splits import FoldedSplit, Split, assign_split_folds, load_split

logger = logging.getLogger("ctxcalib")

Holdout = tuple[GroundTruthSource, Sources]


class FitResult(NamedTuple):
    """A model, with its validation split's annotations, raw detections and out-of-fold result."""

    calibrator: Calibrator
    ground_truth: GroundTruth
    raw: Detections
    result: Detections


def fit(
    annotations: GroundTruthSource,
    detections: Sources,
    *,
    images: ImageSource | None = None,
    holdout: Holdout | None = None,
    holdout_images: ImageSource | None = None,
    train_annotations: GroundTruthSource | None = None,
    train_images: ImageSource | None = None,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Calibrator:
    """Fit a model on annotations and a detector's output for the same images.

    Args:
        annotations, detections: each a path in a supported format, or already in memory. A list of detections, from
            several detectors, gives a model that fuses them.
        images: to use image features too: the images' directory, or an RGB array or PIL image for each.
        holdout: if the detector was trained on these images, annotations and detections of images that it never saw.
            The guard, the probabilities and the thresholds are then fitted on those.
        holdout_images: the holdout's images, if they are not in the directory `images`.
        train_annotations: with `images`, the detector's training annotations, on which the image head is trained. No
            detections are needed for them.
        train_images: their images, if they are not in the directory `images`.
        device: where to compute.
        options: fields of `ctxcalib.settings.FitSettings`.

    Returns:
        The fitted model.
    """
    ground_truth = load_ground_truth(annotations, images)
    fit_images = ground_truth.origin.image_directory if images is None else images
    train_set = build_train_set(train_annotations, train_images, fit_images)
    return fit_and_validate(
        ground_truth, detections, images, holdout, holdout_images, device, options, train_set
    ).calibrator


def fit_and_validate(
    ground_truth: GroundTruth,
    detections: Sources,
    images: ImageSource | None,
    holdout: Holdout | None,
    holdout_images: ImageSource | None,
    device: torch.device | str,
    options: dict[str, Any],
    train_set: TrainSet | None = None,
    detector: DetectorInfo | None = None,
) -> FitResult:
    """As `fit`, but also return the out-of-fold result. `detector` is stored in the model's metadata."""
    settings = parse_fit_settings({"use_images": images is not None or train_set is not None} | options)
    images = ground_truth.origin.image_directory if images is None else images
    if settings.use_images and images is None:
        raise InputError("use_images is set, but there are no images; give their directory with --images")
    if train_set and not settings.use_images:
        raise InputError("train_annotations is set, but use_images is false; omit one of them")
    if settings.use_images and train_set is None and holdout is None:
        train_set = find_train_set(ground_truth)
    rescorer_type: type[Rescorer] = RESCORERS.get(settings.method)
    _check_source_counts(detections, holdout, settings, rescorer_type)

    device = select_float64_device(torch.device(device))
    # Image features are in a memory-mapped table, so the small networks that read them are trained on the CPU.
    data_device = torch.device("cpu") if settings.use_images and not rescorer_type.is_compute_bound else device

    with use_seed(settings.seed), ExitStack() as resources:
        resources.enter_context(use_deterministic_algorithms(device))
        for active_device in {device, data_device}:
            resources.enter_context(disable_autocast_and_dynamic_threads(active_device))
        merged, sources = load_sources(detections, ground_truth)
        splits = [load_split(ground_truth, merged, images, data_device, use_images=settings.use_images)]
        categories = splits[0].ground_truth.categories
        rescorer_type.check_settings(settings, len(categories))
        if holdout is not None:
            holdout_annotations = load_ground_truth(holdout[0], holdout_images)
            if holdout_images is None:
                holdout_images = holdout_annotations.origin.image_directory or images
            merged, _ = load_sources(holdout[1], holdout_annotations)
            splits.append(
                load_split(holdout_annotations, merged, holdout_images, data_device, categories, settings.use_images)
            )
        splits, unannotated_labels, notes = exclude_incomplete_data(splits)
        _check_splits(splits)
        detector_features = _find_detector_features(splits, settings, rescorer_type, len(sources))
        folded, embedder, embedder_notes = _assign_folds_and_fit_embedder(
            splits, train_set, settings, rescorer_type, device, resources
        )
        backbone = embedder.info if embedder else None
        train = folded[0].split
        validation = folded[-1].split
        context = _build_context(folded, embedder, device, settings.max_detections)
        logger.info(
            "fitting %s on %d detections in %d images", settings.method, len(train.detections), len(folded[0].folds)
        )
        spec = ModelSpec(
            settings=_resolve_settings(settings, rescorer_type, len(folded[0].folds)),
            class_count=len(categories),
            fold_count=max(split.fold_count for split in folded),
            backbone=backbone,
            detector_features=detector_features,
            image_scales=measure_image_scales(train.detections),
        )
        notes.insert(0, f"AP counts up to {describe_max_detections(validation.ground_truth, settings.max_detections)}.")
        notes += embedder_notes
        if sources:
            selected, best_index = fit_fusion(spec, context, notes, sources)
            fallback = None
        else:
            selected, fallback = fit_candidates(spec, context, notes)

    if sources and best_index is not None:
        holdout = holdout and (holdout[0], list_sources(holdout[1])[best_index])
        arguments = images, holdout, holdout_images, device, options, train_set
        single = fit_and_validate(ground_truth, list_sources(detections)[best_index], *arguments)
        single.calibrator.header = record_unused_sources(
            single.calibrator.header, sources, best_index, selected.summary
        )
        return single

    detector_features = selected.pipeline.spec.detector_features
    metadata = ModelMetadata(
        categories=categories,
        settings=spec.settings,
        uses_background=train.detections.background is not None,
        lowest_score=float(train.detections.scores.min()),
        folds=spec.fold_count,
        fitted_images=folded[0].fold_index,
        holdout_images=folded[1].fold_index if holdout else {},
        unannotated_labels=unannotated_labels,
        image_scales=spec.image_scales,
        top_scores=measure_top_scores(validation.detections),
        input_statistics=measure_input_statistics(validation.detections),
        backbone=backbone,
        evidence=detector_features and replace(detector_features, fallback_summary=fallback and fallback.summary),
        sources=sources,
        detector=detector,
        verdict=selected.summary,
    )
    calibrator = Calibrator(metadata, selected.pipeline, fallback and fallback.pipeline, embedder).to(device)
    logger.info(calibrator.summary())
    return FitResult(
        calibrator, validation.ground_truth.to("cpu"), validation.detections.to("cpu"), selected.result.to("cpu")
    )


def _check_source_counts(
    detections: Sources, holdout: Holdout | None, settings: FitSettings, rescorer_type: type[Rescorer]
) -> None:
    count = len(list_sources(detections))
    if count > 1 and not rescorer_type.reads_detector_features:
        raise InputError(f"method={settings.method!r} cannot fuse {count} sources; use the default method")
    if holdout and (holdout_count := len(list_sources(holdout[1]))) != count:
        raise InputError(f"the fit has {count} sources and the holdout {holdout_count}; give the holdout one for each")


def _check_splits(splits: Sequence[Split]) -> None:
    for split in splits:
        require_agreement(split.ground_truth, split.detections)
    if len({split.detections.background is None for split in splits}) > 1:
        raise InputError("only one of the two sets of detections has background_score; give it in both or neither")


def _find_detector_features(
    splits: Sequence[Split], settings: FitSettings, rescorer_type: type[Rescorer], file_source_count: int
) -> DetectorFeatureInfo | None:
    """Return the detector features that `settings.evidence` requests, as far as all splits have them."""
    if file_source_count:
        return DetectorFeatureInfo(False, 0, source_count=file_source_count)
    if settings.evidence == "none" or not rescorer_type.reads_detector_features:
        return None
    views = [split.detections.source_features for split in splits]
    if settings.evidence == "auto" and (width := min(0 if table is None else table.shape[1] for table in views)):
        return DetectorFeatureInfo(False, 0, source_count=width // SOURCE_WIDTH)
    has_candidates = all(split.detections.candidate_features is not None for split in splits)
    roi_features = [split.detections.roi_features for split in splits]
    map_width = min(0 if features is None else features.shape[1] for features in roi_features)
    if settings.evidence != "maps":
        map_width = 0
    if settings.evidence != "auto" and not (map_width if settings.evidence == "maps" else has_candidates):
        raise InputError(
            f"evidence={settings.evidence!r} is set, but the detections lack those features, which only a framework's "
            "hook captures, and only for supported architectures; fit with `ctxcalib train`, or use evidence='auto'"
        )
    return DetectorFeatureInfo(has_candidates, map_width) if has_candidates or map_width else None


def _assign_folds_and_fit_embedder(
    splits: Sequence[Split],
    train_set: TrainSet | None,
    settings: FitSettings,
    rescorer_type: type[Rescorer],
    device: torch.device,
    resources: ExitStack,
) -> tuple[list[FoldedSplit], Embedder | None, list[str]]:
    """Return the folded splits, the embedder and notes. The embedder's files remain as long as `resources`."""
    embedder_type = rescorer_type.embedder_type if settings.use_images else None
    backbone = Backbone(settings.backbone or embedder_type.default_backbone) if embedder_type else None
    data = None
    notes = []
    if train_set:
        data, note = load_train_set(train_set, splits)
        notes.append(note)
    is_cross_fitted = embedder_type is not None and embedder_type.needs_head and data is None
    fold_count = CROSS_FIT_FOLD_COUNT if is_cross_fitted else rescorer_type.max_fold_count
    folded = [
        assign_split_folds(split, settings.group_by, fold_count, rescorer_type.max_fit_detections) for split in splits
    ]
    if embedder_type is None or backbone is None:
        return folded, None, notes

    head_count = int(data is not None)
    if is_cross_fitted:
        data = build_cross_fit_data(folded)
        head_count = folded[0].fold_count
        notes.append("The image head is cross-fitted on these images. A larger train_annotations would gain more.")
    ground_truth = folded[0].split.ground_truth
    class_count = len(ground_truth.categories)
    info = embedder_type.describe(backbone, settings, class_count, head_count)
    if data is not None and not is_cross_fitted:
        info = replace(info, train_files=tuple(sorted(data.reader.compute_file_hashes())))
    embedder = embedder_type(info, settings, class_count).to(device).attach(backbone, settings.feature_cache)
    resources.enter_context(embedder.keep_features())
    if data is not None:
        embedder.fit(data.to(device))
    return folded, embedder, notes


def _build_context(
    folded: Sequence[FoldedSplit], embedder: Embedder | None, device: torch.device, max_detections: int | None
) -> FitContext:
    data = []
    for number, (split, groups, folds, *_) in enumerate(folded):
        embeddings = embedder(split.detections.to(device), split.reader, folds.to(device)) if embedder else None
        batch = Batch(
            split.detections, folds, torch.full_like(folds, number > 0, dtype=torch.bool), embeddings, cache={}
        )
        # Training targets honour `ignore`. COCO's AP, and therefore the guard, does not.
        data.append(FitData(split.ground_truth.with_ignored_as_crowd(), batch, groups))
    validation = folded[-1]
    guard = Guard(validation.split.ground_truth, validation.split.detections, validation.groups, max_detections)
    return FitContext(data[0], data[-1], guard, {})


def _resolve_settings(settings: FitSettings, rescorer_type: type[Rescorer], image_count: int) -> FitSettings:
    """Return the settings that the model stores: without local paths, and with the booster's width."""
    settings = replace(settings, feature_cache=None)
    shares_support = rescorer_type.provides_support and settings.booster == "masked"
    if settings.booster == "none" or settings.booster_hidden is not None or shares_support:
        return settings
    return replace(settings, booster_hidden=get_default_width(settings.booster, image_count))
