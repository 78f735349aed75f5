"""The parts of a fit that are particular to several sources. Shapes: S sources."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.io.json_file import prefix_errors_with_path
from ctxcalib.io.results import DetectionSource, load_detections
from ctxcalib.io.validation import require_agreement
from ctxcalib.modeling.metadata import FitSummary, ModelMetadata, SourceInfo
from ctxcalib.modeling.rescorers import FitContext, ModelSpec
from ctxcalib.modeling.rescorers.context.fusion import SourceFusion
from ctxcalib.modeling.source_checks import count_scores, require_distinct
from ctxcalib.structures import Detections, GroundTruth
from ctxcalib.structures.sources import extract_source, merge_sources, select_sources

logger = logging.getLogger("ctxcalib")

Sources = DetectionSource | Sequence[DetectionSource]


def list_sources(sources: Sources) -> list[DetectionSource]:
    if not isinstance(sources, list | tuple):
        return [sources]  # type: ignore[list-item]
    if not sources:
        raise InputError("detections is an empty list; give at least one detector's results")
    return list(sources)


def load_sources(sources: Sources, ground_truth: GroundTruth) -> tuple[DetectionSource, list[SourceInfo]]:
    """Return several sources merged, with each one's description; or a single source as it is."""
    sources = list_sources(sources)
    if len(sources) == 1:
        return sources[0], []
    tables = [load_detections(source, ground_truth, check_in_memory=True) for source in sources]
    infos = []
    for number, (source, table) in enumerate(zip(sources, tables, strict=True), 1):
        name = f"source {number}" if isinstance(source, Detections) else Path(source).name
        with prefix_errors_with_path(name):
            require_agreement(ground_truth, table)
        infos.append(SourceInfo(name, count_scores(table)))
    require_distinct(tables)
    return merge_sources(tables)[0], infos


def compute_source_ap(context: FitContext, source_count: int) -> Tensor:
    """Return `Guard.compute_jackknife_ap` of each source alone, stacked."""
    guard = context.guard
    return torch.stack([guard.compute_jackknife_ap(extract_source(guard.raw, index)) for index in range(source_count)])


def describe_contributions(
    context: FitContext, spec: ModelSpec, infos: Sequence[SourceInfo], source_ap: Tensor
) -> list[str]:
    """Return a note on each source: its own AP, and the AP that a `SourceFusion` loses without it."""

    def compute_fused_ap(indices: list[int]) -> Tensor:
        if len(indices) == 1:
            return source_ap[indices[0]]
        fusion = SourceFusion(len(indices), spec.fold_count, spec.settings.keep_boxes).to(context.guard.raw.device)
        train, validation = (
            data.batch._replace(detections=select_sources(data.batch.detections, indices), cache=None)
            for data in (context.train, context.validation)
        )
        fusion.fit(context.train._replace(batch=train))
        return context.guard.compute_jackknife_ap(fusion(validation).detections)

    indices = list(range(len(infos)))
    full_ap = compute_fused_ap(indices)
    notes = []
    for index, info in enumerate(infos):
        gain = context.guard.compute_gains(compute_fused_ap(indices[:index] + indices[index + 1 :]), full_ap).coco
        lower, upper = gain.compute_interval()
        notes.append(
            f"{info.name} alone has AP {source_ap[index, 0, 0]:.2f}, and adds {gain.value:+.2f} ({lower:+.2f} to "
            f"{upper:+.2f}) to the other sources.{' It could be dropped.' * (lower <= 0)}"
        )
    return notes


def record_unused_sources(
    metadata: ModelMetadata, infos: Sequence[SourceInfo], used_index: int, fusion_summary: FitSummary
) -> ModelMetadata:
    """Return the `metadata` of a fit on one source, for a model that takes all of them. It gets the fusion's notes."""
    assert metadata.verdict is not None
    notes = fusion_summary.notes[: len(infos)]
    notes.append(f"Fusion showed no significant gain, so the model rescores {infos[used_index].name} alone.")
    logger.info("\n".join(notes))
    return replace(
        metadata,
        sources=[replace(info, is_used=index == used_index) for index, info in enumerate(infos)],
        verdict=replace(metadata.verdict, notes=notes + metadata.verdict.notes),
    )
