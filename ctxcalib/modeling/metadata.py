"""The content of a model file other than its tensors. Field names are the stored JSON keys."""

from typing import Any

import msgspec

from ctxcalib.modeling.detection_statistics import ImageScales, TopScores
from ctxcalib.modeling.drift import InputStatistics
from ctxcalib.settings import FitSettings
from ctxcalib.structures import Categories

FORMAT_VERSION = 5


class DetectorInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The detector that a model belongs to: its weights' fingerprint, its test settings and its class names."""

    fingerprint: str
    framework: str
    settings: dict[str, Any]
    classes: list[str] = []


class RoiHeadConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The RoI head's architecture and training schedule."""

    feature_channels: int
    hidden_channels: int
    grid_size: int
    block_count: int = 3
    batch_size: int
    max_steps: int


class BackboneInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How image features are computed.

    Attributes:
        name, fingerprint: the timm model, and a hash of its weights.
        width: the length of a detection's embedding.
        embedder: the name of the `Embedder`.
        channels: the number of backbone channels that its heads read.
        head_count: the number of trained heads: one per fold if they are cross-fitted.
        train_files: `ImageReader.compute_file_hashes` of the images of `train_annotations` that a head was trained on.
    """

    name: str
    fingerprint: str
    width: int
    embedder: str
    channels: int = 0
    head_count: int = 0
    roi_head: RoiHeadConfig | None = None
    train_files: tuple[str, ...] = ()


class FitSummary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the fit measured out of fold: box AP in points, the gain with its 95% interval, and explanatory notes."""

    image_count: int
    raw_ap: float
    gain: float
    gain_ci_lower: float
    gain_ci_upper: float
    notes: list[str]
    group_count: int | None = None


class DetectorFeatureInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which of the detector's internal features the model reads.

    Attributes:
        candidates: whether it reads `Detections.candidate_features`.
        map_width: the width of the `Detections.roi_features` that it reads, or 0.
        fallback_summary: the summary of the fallback pipeline for detections without these features, if it has one.
        source_count: the number of sources in the `Detections.source_features` that it reads, or 0.
    """

    candidates: bool
    map_width: int
    fallback_summary: FitSummary | None = None
    source_count: int = 0


class SourceInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One of several sets of detections that a model was fitted on.

    Attributes:
        name: its file's name, or its position.
        score_counts: the result of `count_scores`.
        is_used: false if the guard fell back to another source alone.
    """

    name: str
    score_counts: list[int]
    is_used: bool = True


class ModelMetadata(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`Calibrator.header`. docs/model-file.md describes each field."""

    format_version: int = FORMAT_VERSION
    categories: Categories
    settings: FitSettings
    uses_background: bool
    lowest_score: float
    folds: int
    fitted_images: dict[str, int]
    holdout_images: dict[str, int] = {}
    unannotated_labels: list[int] = []
    image_scales: ImageScales | None = None
    top_scores: TopScores | None = None
    input_statistics: InputStatistics | None = None
    backbone: BackboneInfo | None = None
    evidence: DetectorFeatureInfo | None = None
    sources: list[SourceInfo] = []
    detector: DetectorInfo | None = None
    verdict: FitSummary | None = None
