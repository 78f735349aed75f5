"""The audit on errors that people verified, in Rechecked KITTI: python -m benchmarks.real_errors."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

import ctxcalib
from benchmarks.protocol import get_data_directory
from ctxcalib import Detections, GroundTruth
from ctxcalib.audit.findings import Finding, Suggestion, format_bbox
from ctxcalib.io.json_file import read_utf8
from ctxcalib.structures import BoxTable
from ctxcalib.structures.box_ops import compute_iou, xywh_to_xyxy
from ctxcalib.structures.matching import find_overlaps
from ctxcalib.structures.segments import scatter_max

DEPTHS = (10, 25, 50, 100, 200, 400)


def is_unmatched(boxes: BoxTable, ground_truth: GroundTruth) -> torch.Tensor:
    pairs = find_overlaps(boxes, ground_truth)
    return scatter_max(pairs.iou, pairs.left, len(boxes)) < 0.5


def load_kitti(data: Path) -> tuple[GroundTruth, Detections, GroundTruth]:
    """Return the labels, the detections, and the errors: validated boxes that no label overlaps by IoU 0.5."""
    directory = data / "kitti-rechecked"
    ground_truth = ctxcalib.read_annotations(directory / "annotations.json.gz")
    detections = ctxcalib.read_detections(directory / "detections" / "cascade_rcnn.json.gz", ground_truth)
    validated = ctxcalib.read_annotations(directory / "validated.json.gz").with_images(ground_truth.images)
    rows = json.loads(read_utf8(directory / "validated.json.gz"))["annotations"]
    is_object = torch.tensor([row["probability"] >= 0.5 for row in rows])[validated.file_rows]
    return ground_truth, detections, validated[is_object & is_unmatched(validated, ground_truth)]


def list_unmatched_detections(ground_truth: GroundTruth, detections: Detections) -> list[Finding]:
    """Return the baseline's findings: the detections without a label, by falling score."""
    unmatched = detections[is_unmatched(detections, ground_truth)]
    return [
        Finding(
            image_id=unmatched.images[unmatched.image_index[row]].id,
            file_name="",
            kind="missing",
            score=float(unmatched.scores[row]),
            reason="",
            category_id=unmatched.categories.ids[unmatched.labels[row]],
            suggestion=Suggestion("add", bbox=format_bbox(unmatched.boxes[row])),
        )
        for row in unmatched.scores.argsort(descending=True, stable=True).tolist()
    ]


def count_verified_errors(findings: Sequence[Finding], errors: GroundTruth) -> list[int]:
    """Return at each depth the number of distinct `errors` that a suggested box overlaps by IoU 0.5."""
    rows_by_image = defaultdict(list)
    for row, index in enumerate(errors.image_index.tolist()):
        rows_by_image[errors.images[index].id].append(row)
    found = set()
    counts = []
    for finding in findings:
        if (rows := rows_by_image[finding.image_id]) and finding.suggestion.bbox:
            iou = compute_iou(errors.boxes[rows], xywh_to_xyxy(torch.tensor(finding.suggestion.bbox)))
            found |= {rows[iou.argmax()]} if iou.max() >= 0.5 else set()
        counts.append(len(found))
    return counts


def main() -> None:
    from sklearn.metrics import average_precision_score
    from tabulate import tabulate

    from benchmarks.objectlab import compute_objectlab_scores

    ground_truth, detections, errors = load_kitti(get_data_directory())
    directory = get_data_directory() / "kitti-rechecked"
    audit = ctxcalib.audit_annotations(ground_truth, detections)
    baseline = list_unmatched_detections(ground_truth, detections)
    files = directory / "annotations.json.gz", directory / "detections" / "cascade_rcnn.json.gz"
    results = {
        "ctxcalib": ({image.image_id: image.score for image in audit.images}, audit.findings),
        "unmatched detections": ({finding.image_id: finding.score for finding in baseline[::-1]}, baseline),
        "ObjectLab": (compute_objectlab_scores(*files), []),
    }
    has_error = errors.count_per_image() > 0
    table = []
    for name, (scores, findings) in results.items():
        counts = count_verified_errors(findings, errors)
        precision = average_precision_score(has_error, [scores.get(image.id, 0) for image in ground_truth.images])
        table.append([name, precision, *(counts[depth - 1] for depth in DEPTHS if counts)])
        if name == "ctxcalib":
            margins = zip(counts, count_verified_errors(baseline, errors), strict=False)
            print("depths with fewer than the baseline:", [n for n, (a, b) in enumerate(margins, 1) if a < b])
    print(f"{len(errors)} errors in {int(has_error.sum())} of {len(has_error)} images")
    print(tabulate(table, ["", "images' average precision", *DEPTHS], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
