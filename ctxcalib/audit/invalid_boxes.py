"""Boxes that are wrong whatever the image shows. Shapes: A annotations."""

import torch

from ctxcalib.audit.findings import Finding, Suggestion, format_bbox, identify_annotation
from ctxcalib.structures import GroundTruth


def extract_invalid_boxes(ground_truth: GroundTruth) -> tuple[GroundTruth, list[Finding]]:
    """Report the boxes that are empty, infinite or of negative size.

    Returns:
        The annotations as they would be after those findings' suggestions, and the findings.
    """
    boxes = ground_truth.boxes
    ordered = boxes.unflatten(1, (2, 2)).sort(1).values.flatten(1)
    is_finite = boxes.isfinite().all(1)
    is_usable = is_finite & (ordered[:, 2:] > ordered[:, :2]).all(1)
    is_invalid = (~is_usable | (ordered != boxes).any(1)) & ~(ground_truth.crowd & is_finite)
    repaired = ground_truth.replace(boxes=ordered)
    findings = []
    for row in is_invalid.nonzero()[:, 0].tolist():
        suggestion = Suggestion("remove")
        reason = "the box has no area" if is_finite[row] else "the box's coordinates are missing, NaN or infinite"
        if is_usable[row]:
            suggestion = Suggestion("move", bbox=format_bbox(ordered[row]))
            reason = "the box has a negative width or height"
        fields = identify_annotation(ground_truth, row)
        findings.append(Finding(kind="invalid_box", score=1.0, reason=reason, suggestion=suggestion, **fields))
    return repaired[torch.where(is_invalid, is_usable, True)], findings
