"""Statistics of a fit's detections, against which later input is compared. Shapes: I images."""

import math

import msgspec
import torch
from torch import Tensor

from ctxcalib.errors import InputError
from ctxcalib.structures import Detections
from ctxcalib.structures.segments import scatter_max

_CONFIDENT_SCORE = 0.5
_MIN_IMAGE_COUNT = 20
# Subsets of one detector's output, down to the images of a single class, stay within this distance in logits.
_LOGIT_MARGIN = 1.0


class TopScores(msgspec.Struct, frozen=True):
    """The distribution of each image's highest score, which no usual score cut or top-k limit changes.

    Attributes:
        confident_fraction: the fraction of the images whose highest score is at least 0.5.
        lower_quartile, median, ceiling: the 25th, 50th and 99th percentile among those images, as logits.
    """

    confident_fraction: float
    lower_quartile: float
    median: float
    ceiling: float


class ImageScales(msgspec.Struct, frozen=True):
    """The 1st, 50th and 99th percentile of the square root of the images' area, in pixels."""

    lower: float
    median: float
    upper: float

    def compute_factors(self, image_sizes: Tensor) -> Tensor:
        """Return (I,) the factor that brings each of (I, 2) `image_sizes` to the median, or 1 if it is in range."""
        scales = _compute_scales(image_sizes)
        in_range = (scales > 0.99 * self.lower) & (scales < 1.01 * self.upper)
        return torch.where(in_range, torch.ones_like(scales), self.median / scales)


def measure_image_scales(detections: Detections) -> ImageScales:
    return ImageScales(*_compute_quantiles(_compute_scales(detections.image_sizes), (0.01, 0.5, 0.99)))


def measure_top_scores(detections: Detections) -> TopScores | None:
    """Return None if fewer than 20 images have a confident detection."""
    if len(detections.images) < _MIN_IMAGE_COUNT:
        return None
    top_scores = scatter_max(detections.scores, detections.image_index, len(detections.images))
    # Files round their scores, so the logit is bounded.
    logits = top_scores[top_scores >= _CONFIDENT_SCORE].logit(1e-3)
    if len(logits) < _MIN_IMAGE_COUNT:
        return None
    return TopScores(len(logits) / len(top_scores), *_compute_quantiles(logits, (0.25, 0.5, 0.99)))


def check_same_detector(fitted: TopScores | None, detections: Detections) -> None:
    """Raise `InputError` if the images' highest scores lie wholly above or below those of the fit."""
    actual = fitted and measure_top_scores(detections)
    if fitted is None or actual is None:
        return
    is_higher = actual.median > fitted.ceiling + _LOGIT_MARGIN
    # On images without objects any detector's scores are low.
    has_objects = actual.confident_fraction > fitted.confident_fraction / 2
    if is_higher or (has_objects and actual.ceiling < fitted.lower_quartile - _LOGIT_MARGIN):
        actual_score, fitted_score = (1 / (1 + math.exp(-scores.median)) for scores in (actual, fitted))
        raise InputError(
            f"these detections look like another detector's: the median of each image's highest score is "
            f"{actual_score:.3f}, and was {fitted_score:.3f} in the fit. Fit a model for this detector, or set "
            "allow_other_detector (--allow-other-detector)"
        )


def _compute_scales(image_sizes: Tensor) -> Tensor:
    return (image_sizes[:, 0] * image_sizes[:, 1]).sqrt()


def _compute_quantiles(values: Tensor, levels: tuple[float, ...]) -> list[float]:
    return values.double().quantile(values.new_tensor(levels, dtype=torch.float64)).tolist()
