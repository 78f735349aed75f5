"""Which findings are listed: by descending score, and one for each error."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import torch

from ctxcalib.audit.features import AuditFeatures
from ctxcalib.audit.finding_builder import FindingBuilder
from ctxcalib.audit.findings import SAME_OBJECT_IOU, Finding
from ctxcalib.audit.ranking import Ranking
from ctxcalib.structures.box_ops import compute_iou, xywh_to_xyxy

# By default all probable findings are listed, and weaker ones fill one review page.
_PROBABLE_SCORE = 0.4
_WEAK_SCORE = 0.0001
_DEFAULT_COUNT = 500
_CHUNK_SIZE = 1024


def select_findings(
    invalid_boxes: Sequence[Finding],
    chunks: Sequence[AuditFeatures],
    rankings: Sequence[Ranking],
    rejected: Sequence[Finding],
    max_count: int | None,
) -> tuple[list[Finding], int]:
    """Return up to `max_count` findings, and the number that were left out since they repeat one of `rejected`."""
    invalid_rows = {finding.annotation_index for finding in invalid_boxes} - {None}
    others = (
        finding for finding in _iterate_findings(chunks, rankings) if finding.annotation_index not in invalid_rows
    )
    rejected_by_image = defaultdict(list)
    for finding in rejected:
        rejected_by_image[finding.image_id, finding.file_name].append(finding)
    seen_by_image: dict[tuple, list[Finding]] = defaultdict(list)
    findings: list[Finding] = []
    rejected_count = 0
    for finding in chain(invalid_boxes, others):
        min_score = _PROBABLE_SCORE if len(findings) >= _DEFAULT_COUNT else _WEAK_SCORE
        if len(findings) == max_count or (max_count is None and finding.score <= min_score):
            break
        key = finding.image_id, finding.file_name
        if any(map(partial(_is_same_error, finding), seen_by_image[key])):
            continue
        if any(map(partial(_is_repeated, finding), rejected_by_image.get(key, ()))):
            rejected_count += 1
        else:
            findings.append(finding)
        seen_by_image[key].append(finding)
    return findings, rejected_count


def _is_repeated(finding: Finding, earlier: Finding) -> bool:
    """Return whether two findings on one image propose the same, although they may be from different audits."""
    proposals = [
        (side.kind, side.category_id, side.suggestion.action, side.suggestion.category_id)
        for side in (finding, earlier)
    ]
    if finding.kind == "missing":
        return proposals[0] == proposals[1] and _is_same_object(finding.bbox, earlier.bbox)
    return proposals[0] == proposals[1] and finding.bbox == earlier.bbox


def _iterate_findings(chunks: Sequence[AuditFeatures], rankings: Sequence[Ranking]) -> Iterator[Finding]:
    """Build the findings on demand, by descending score."""
    builders = []
    tables = []
    for features, ranking in zip(chunks, rankings, strict=True):
        builder = FindingBuilder(features, ranking)
        builders += [builder.build_annotation_finding, builder.build_detection_finding, builder.build_absence_finding]
        tables += [ranking.annotations.sum(1), ranking.detections, ranking.absent]
    table_rows = [table.nonzero()[:, 0] for table in tables]
    odds = torch.cat([table[rows] for table, rows in zip(tables, table_rows, strict=True)])
    table_index = torch.repeat_interleave(torch.tensor([len(rows) for rows in table_rows]))
    columns = table_index, torch.cat(table_rows), odds / (1 + odds)
    for order in odds.argsort(descending=True, stable=True).split(_CHUNK_SIZE):
        for index, row, score in zip(*(column[order].tolist() for column in columns), strict=True):
            if finding := builders[index](row, score):
                yield finding


def _is_same_error(finding: Finding, other: Finding) -> bool:
    """Return whether two findings on one image have the same cause."""
    # An object that is added is not also the result of a move or a relabel.
    boxes = [side.bbox if side.kind == "wrong_class" else side.suggestion.bbox for side in (finding, other)]
    return "missing" in (finding.kind, other.kind) and _is_same_object(*boxes)


def _is_same_object(first: list[float] | None, second: list[float] | None) -> bool:
    # Most pairs do not overlap, and are decided without a tensor.
    if first is None or second is None or abs(first[0] - second[0]) > max(first[2], second[2]):
        return False
    return bool(compute_iou(*xywh_to_xyxy(torch.tensor([first, second]))) >= SAME_OBJECT_IOU)
