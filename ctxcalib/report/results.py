"""The page that compares results without and with context."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ctxcalib.calibrator import Calibrator
from ctxcalib.evaluation import evaluate
from ctxcalib.evaluation.detection_limit import describe_max_detections
from ctxcalib.evaluation.error_types import compute_error_costs
from ctxcalib.evaluation.resampled_ap import ResampledAP
from ctxcalib.evaluation.thresholds import Sample
from ctxcalib.grouping.folds import find_groups
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.datasets import GroundTruthSource, load_ground_truth
from ctxcalib.io.image_reader import ImageSource
from ctxcalib.io.image_sizes import estimate_image_sizes
from ctxcalib.io.results import DetectionSource, load_detections
from ctxcalib.modeling.summary import describe_fit
from ctxcalib.report.comparison import (
    MatchedResults,
    compare_ap,
    compute_precision_and_recall,
    is_thresholded,
    is_unchanged,
    match_results,
    select_top_rows,
)
from ctxcalib.report.curves import Curves, compute_curves
from ctxcalib.report.gallery import Gallery
from ctxcalib.report.page import write_page
from ctxcalib.report.pairing import pair_rows
from ctxcalib.report.provenance import Provenance, verify_model
from ctxcalib.settings import ApplySettings
from ctxcalib.structures import Detections, GroundTruth

logger = logging.getLogger("ctxcalib")

_MAX_NAME_LENGTH = 16


def write_report(
    path: PathLike,
    annotations: GroundTruthSource,
    results: Mapping[str, DetectionSource],
    calibrator: Calibrator | None = None,
    images: ImageSource | None = None,
    metrics: Mapping[str, Mapping[str, float]] | None = None,
    *,
    max_detections: int | None = None,
    trust_model: bool = False,
) -> None:
    """Write an HTML page that compares the last of `results` with the first.

    Args:
        path: the output file.
        annotations: the ground truth.
        results: detections by display name.
        calibrator: the model that produced the last results from the first, for its summary and for explanations.
        images: the image directory, or one image for each in `annotations`, for the gallery.
        metrics: the output of `evaluate` for each of `results`, if it has already been computed.
        max_detections: the limit of every AP on the page, as in `evaluate`; `metrics` must have been computed with it.
            Without `metrics`, the default is the calibrator's.
        trust_model: whether the results are known to come from `calibrator`. Otherwise its summary is omitted if it
            does not reproduce them. Explanations always require that it does.
    """
    if max_detections is None and calibrator and not metrics:
        max_detections = calibrator.header.settings.max_detections
    listed_ground_truth = load_ground_truth(annotations, images).to("cpu")
    ground_truth = estimate_image_sizes(listed_ground_truth)
    loaded = {name: load_detections(source, ground_truth) for name, source in results.items()}
    full_names = list(loaded)
    names = _shorten_names(full_names)
    matched = {name: match_results(ground_truth, rows) for name, rows in zip(names, loaded.values(), strict=True)}
    before, after = matched[names[0]], matched[names[-1]]

    provenance = Provenance(None)
    if calibrator and len(names) > 1:
        provenance = verify_model(
            calibrator, before.detections.replace(images=listed_ground_truth.images), after.detections, images
        )
        if provenance.is_refuted and not trust_model:
            logger.warning("%s, so the report omits its summary and explanations", provenance.reason)
            calibrator = None
    groups = _find_image_groups(ground_truth, before.detections, calibrator)
    confidence = (calibrator.options if calibrator else ApplySettings()).confidence

    columns = {name: results.detections for name, results in matched.items()}
    known_metrics = {name: (metrics or {}).get(full_name) for name, full_name in zip(names, full_names, strict=True)}
    baseline_name = names[0]
    comparison = thresholding = None
    unchanged = False
    gallery = {}
    if len(names) > 1:
        after_rows = pair_rows(before.detections, after.detections)
        unchanged = is_unchanged(before.detections, after.detections, after_rows)
        if is_thresholded(before.detections, after.detections, after_rows):
            # AP rewards low-scoring detections, so the baseline is truncated to the same number of rows.
            baseline_name = f"{names[0]}, top {len(after.detections):,}"
            baseline = select_top_rows(before.detections, len(after.detections))
            columns = {names[0]: before.detections, baseline_name: baseline} | columns
            thresholding = {
                "kept_count": len(after.detections),
                "total_count": len(before.detections),
                "before": compute_precision_and_recall(ground_truth, baseline),
                "after": compute_precision_and_recall(ground_truth, after.detections),
            }
        comparison = compare_ap(ground_truth, columns[baseline_name], after.detections, groups, max_detections)
        gallery = Gallery(ground_truth, before, after, after_rows, provenance.calibrator, images).build_cards()
    write_page(
        path,
        "results.html",
        names=list(columns),
        full_names=dict(zip(names, full_names, strict=True)),
        baseline_name=baseline_name,
        image_count=len(ground_truth.images),
        comparison=comparison,
        thresholding=thresholding,
        is_unchanged=unchanged,
        detection_limit=describe_max_detections(ground_truth, max_detections),
        model=calibrator.header if calibrator else None,
        fit_summary=describe_fit(calibrator.header) if calibrator else [],
        provenance=provenance,
        fitted_image_count=sum(calibrator.find_fitted_images(before.detections)) if calibrator else 0,
        metrics={
            name: known_metrics.get(name)
            or evaluate(ground_truth, detections, before.detections, max_detections=max_detections)
            for name, detections in columns.items()
        },
        classes=_list_class_rows(ground_truth, list(columns.values()), max_detections),
        error_costs=[compute_error_costs(ground_truth, rows, max_detections) for rows in columns.values()],
        curves=_compute_all_curves(ground_truth, matched, groups, confidence),
        confidence=confidence,
        gallery=gallery,
        has_images=images is not None,
    )


def _shorten_names(names: list[str]) -> list[str]:
    """Return column headings: `names` without their common directory or, if one is still long, their roles."""
    directories = [match.group() for match in re.finditer(r"[^/\\]*[/\\]+(?=[^/\\])", names[0])]
    for directory in directories:
        if not all(name.startswith(directory) and name != directory for name in names):
            break
        names = [name.removeprefix(directory) for name in names]
    if max(map(len, names)) <= _MAX_NAME_LENGTH:
        return names
    if len(names) == 1:
        return ["results"]
    return ["before", *(f"results {number}" for number in range(2, len(names))), "after"]


def _list_class_rows(
    ground_truth: GroundTruth, columns: Sequence[Detections], max_detections: int | None
) -> list[tuple[Any, ...]]:
    """Return for each annotated class its name, its number of objects, and its AP in each of `columns`."""
    image_mask = torch.ones(len(ground_truth.images), dtype=torch.bool)
    results = [ResampledAP(ground_truth, rows, max_detections=max_detections)(image_mask) for rows in columns]
    class_aps = [aps.tolist() for aps, _ in results]
    return [
        row for row in zip(ground_truth.categories.names, results[0][1].tolist(), *class_aps, strict=True) if row[1]
    ]


def _compute_all_curves(
    ground_truth: GroundTruth, matched: Mapping[str, MatchedResults], groups: Tensor, confidence: float
) -> dict[str, Curves]:
    """Return the curves of each result's scores and, if it has them, its probabilities."""
    object_groups = groups[ground_truth.image_index[~ground_truth.crowd]]
    curves = {}
    for name, (detections, matches) in matched.items():
        is_evaluated = ~matches.is_ignored[:, 0]
        row_groups = groups[detections.image_index[is_evaluated]]
        for label, values in ((name, detections.scores), (f"{name}, probability", detections.probability)):
            if values is not None:
                sample = Sample(values[is_evaluated], matches.is_true_positive[is_evaluated, 0], row_groups)
                curves[label] = compute_curves(sample, object_groups, confidence)
    return curves


def _find_image_groups(ground_truth: GroundTruth, detections: Detections, calibrator: Calibrator | None) -> Tensor:
    # The fit's `group_by` pattern is valid only for the file names of the fit.
    group_by = None
    if calibrator and all(calibrator.find_fitted_images(detections)):
        group_by = calibrator.header.settings.group_by
    return find_groups(ground_truth, detections, group_by)
