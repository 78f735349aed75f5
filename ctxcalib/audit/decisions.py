"""The review page's decision files, and their binding to the audited annotations."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from ctxcalib.audit.findings import Finding
from ctxcalib.errors import InputError
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.json_file import decode_json, read_utf8
from ctxcalib.structures import GroundTruth


class Decision(msgspec.Struct):
    """A reviewer's decision on one finding.

    Attributes:
        decision: `accept` applies the suggestion, `remove` deletes the annotation whatever was suggested, and
            `undecided` cancels an earlier decision.
        timestamp: when it was made, in milliseconds since the Unix epoch.
    """

    decision: Literal["accept", "reject", "remove", "undecided"]
    finding: Finding
    timestamp: float = 0


class _DecisionFile(msgspec.Struct):
    decisions: list[Decision]
    annotations_hash: str | None = None


def compute_annotations_hash(ground_truth: GroundTruth) -> str:
    """Hash the image names, categories and annotations, independently of the file's formatting and compression."""
    ground_truth = ground_truth.to("cpu")
    images = [(image.id, image.file_name) for image in ground_truth.images]
    categories = (ground_truth.categories.ids, ground_truth.categories.names)
    digest = hashlib.sha256(msgspec.json.encode([images, categories, list(ground_truth.file_ids)]))
    for column in (ground_truth.boxes.double().nan_to_num(), ground_truth.labels, ground_truth.image_index):
        digest.update(column.numpy().tobytes())
    return digest.hexdigest()


def compute_finding_key(finding: Finding) -> str:
    """Identify a finding across audits of one file, in which its score and reason may differ."""
    identity = msgspec.structs.replace(finding, score=0, reason="")
    return hashlib.sha256(msgspec.json.encode(identity)).hexdigest()[:16]


def compute_proposal_key(finding: Finding) -> str:
    """Identify a finding across versions of a data set, in which annotations may be renumbered."""
    suggestion = msgspec.structs.replace(finding.suggestion, bbox=None)
    return compute_finding_key(
        msgspec.structs.replace(finding, annotation_id=None, annotation_index=None, suggestion=suggestion)
    )


def read_decisions(paths: Sequence[PathLike], ground_truth: GroundTruth) -> list[Decision]:
    """Merge decision files.

    Args:
        paths: files downloaded from review pages. Their order only breaks ties between timestamps.
        ground_truth: the annotations to correct. A file made for other annotations raises `InputError`.

    Returns:
        The newest decision on each finding unless it is `undecided`, the oldest first.
    """
    return _merge_files(paths, compute_annotations_hash(ground_truth), compute_finding_key)


def read_rejected_findings(paths: Sequence[PathLike]) -> list[Finding]:
    """Return the findings whose newest decision is `reject`. The files may be for any version of the annotations."""
    decisions = _merge_files(paths, None, compute_proposal_key)
    return [decision.finding for decision in decisions if decision.decision == "reject"]


def _merge_files(
    paths: Sequence[PathLike], annotations_hash: str | None, compute_key: Callable[[Finding], str]
) -> list[Decision]:
    decisions = []
    for path in paths:
        content = decode_json(
            read_utf8(path), _DecisionFile, path, "the decisions that the audit's review page downloads"
        )
        if annotations_hash and content.annotations_hash not in (None, annotations_hash):
            raise InputError(
                f"{path} was made for other annotations (annotations_hash differs); give the file that was audited, "
                "with all of its decision files in one command"
            )
        decisions += content.decisions
    decisions.sort(key=lambda decision: decision.timestamp)
    newest = {compute_key(decision.finding): decision for decision in decisions}
    effective = (decision for decision in newest.values() if decision.decision != "undecided")
    return sorted(effective, key=lambda decision: decision.timestamp)
