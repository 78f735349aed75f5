"""Fitting the pipelines that a model could have, and the guard's choice between them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ctxcalib.evaluation.guard import SCORE_MIN_Z_SCORE
from ctxcalib.modeling.metadata import FitSummary, SourceInfo
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers import FitContext, ModelSpec
from ctxcalib.structures import Detections
from ctxcalib.training.sources import compute_source_ap, describe_contributions


class Candidate(NamedTuple):
    """A pipeline with its out-of-fold result, and that result's `Guard.compute_jackknife_ap`."""

    pipeline: Pipeline
    result: Detections
    jackknife_ap: Tensor
    summary: FitSummary


def fit_candidates(spec: ModelSpec, context: FitContext, notes: list[str]) -> tuple[Candidate, Candidate | None]:
    """Return the selected pipeline and its fallback. `evidence="auto"` takes detector features only if they gain."""
    if spec.settings.evidence != "auto" or spec.detector_features is None:
        return _fit_pipeline(spec, context, notes), None
    without_features = _fit_pipeline(spec._replace(detector_features=None), context, notes)
    with_features = _fit_pipeline(spec, context, notes)
    if context.guard.is_significantly_better(with_features.jackknife_ap, without_features.jackknife_ap):
        return with_features, without_features
    return without_features, None


def fit_fusion(
    spec: ModelSpec, context: FitContext, notes: list[str], sources: Sequence[SourceInfo]
) -> tuple[Candidate, int | None]:
    """Return the pipeline, and the best single source if the guard falls back to that."""
    source_ap = compute_source_ap(context, len(sources))
    best_index = int(source_ap[:, 0, 0].argmax())
    baseline_note = f"The raw AP is that of the best single source, {sources[best_index].name}."
    notes = [*describe_contributions(context, spec, sources, source_ap), baseline_note, *notes]
    candidate = _fit_pipeline(spec, context, notes, source_ap[best_index])
    guard = context.guard
    is_better = guard.is_significantly_better(candidate.jackknife_ap, source_ap[best_index], SCORE_MIN_Z_SCORE)
    return candidate, None if is_better or not spec.settings.guard else best_index


def _fit_pipeline(spec: ModelSpec, context: FitContext, notes: list[str], raw_ap: Tensor | None = None) -> Candidate:
    """`raw_ap` is the summary's baseline, if that is not the guard's."""
    guard = context.guard
    raw_ap = guard.raw_ap if raw_ap is None else raw_ap
    pipeline = Pipeline(spec).to(guard.raw.device)
    result, rescorer_notes = pipeline.fit(context)
    jackknife_ap = guard.compute_jackknife_ap(result)
    gain = guard.compute_gains(raw_ap, jackknife_ap).coco
    task_gains = guard.compute_mask_and_keypoint_gains(result)
    task_notes = [f"The {name} AP gains {gains.coco.value:+.2f}." for name, gains in task_gains.items()]
    gain_ci_lower, gain_ci_upper = gain.compute_interval()
    summary = FitSummary(
        image_count=len(result.images),
        raw_ap=float(raw_ap[0, 0]),
        gain=gain.value,
        gain_ci_lower=gain_ci_lower,
        gain_ci_upper=gain_ci_upper,
        notes=[*notes, *rescorer_notes, *task_notes],
        group_count=guard.group_count,
    )
    return Candidate(pipeline, result, jackknife_ap, summary)
