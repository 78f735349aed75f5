"""Detecting that a detector's output has drifted from that of the fit. Shapes: I images, K classes."""

import math

import msgspec
import torch
from torch import Tensor

from ctxcalib.structures import Categories, Detections, box_ops
from ctxcalib.structures.matching import compute_image_class_keys
from ctxcalib.structures.segments import scatter_max, scatter_sum

WINDOW_IMAGE_COUNT = 500
# The statistics use only these detections, so that a deployment's higher score threshold does not change them.
_CONFIDENT_SCORE = 0.5
_MIN_FIT_IMAGE_COUNT = 30
_STATISTIC_NAMES = (
    "the mean highest score of an image",
    "the number of confident detections in an image",
    "the size of confident boxes, as a fraction of the image",
)
# A shift is reported beyond this many standard deviations between images, plus three standard errors.
_MIN_SHIFT = 0.4
# The same for the total variation distance between the class frequencies.
_MIN_CLASS_DISTANCE = 0.2


class InputStatistics(msgspec.Struct, frozen=True):
    """Attributes:
    means, deviations, counts: over the images, of each of `_STATISTIC_NAMES`; the last two are logarithms.
    class_counts: (K,) the number of images with a confident detection of each class.
    """

    means: list[float]
    deviations: list[float]
    counts: list[int]
    class_counts: list[int]


def measure_input_statistics(detections: Detections) -> InputStatistics | None:
    """Return None if there are too few images."""
    image_count = len(detections.images)
    if image_count < _MIN_FIT_IMAGE_COUNT:
        return None
    confident = detections.to("cpu")
    confident = confident[confident.scores >= _CONFIDENT_SCORE]
    counts = confident.count_per_image()
    boxes = box_ops.normalize_boxes(confident.boxes, confident.image_sizes[confident.image_index])
    log_sizes = scatter_sum(box_ops.compute_area(boxes).clamp(min=1e-8).log() / 2, confident.image_index, image_count)
    columns = (
        scatter_max(confident.scores.float(), confident.image_index, image_count, _CONFIDENT_SCORE),
        counts.float().log1p(),
        (log_sizes / counts)[counts > 0],
    )
    class_count = len(detections.categories)
    present_labels = compute_image_class_keys(confident).unique() % class_count
    return InputStatistics(
        means=[float(column.mean().nan_to_num()) for column in columns],
        deviations=[float(column.std()) if len(column) > 1 else 0.0 for column in columns],
        counts=list(map(len, columns)),
        class_counts=present_labels.bincount(minlength=class_count).tolist(),
    )


def describe_drift(fitted: InputStatistics, actual: InputStatistics, class_names: tuple[str, ...]) -> list[str]:
    """Return a phrase for each statistic that differs by more than sampling explains."""
    phrases = []
    for index, (name, to_value) in enumerate(zip(_STATISTIC_NAMES, (float, math.expm1, math.exp), strict=True)):
        if min(fitted.counts[index], actual.counts[index]) < _MIN_FIT_IMAGE_COUNT:
            continue
        standard_error = math.sqrt(1 / fitted.counts[index] + 1 / actual.counts[index])
        deviation = max(fitted.deviations[index], actual.deviations[index], 0.02)
        if abs(actual.means[index] - fitted.means[index]) > (_MIN_SHIFT + 3 * standard_error) * deviation:
            now, before = (to_value(side.means[index]) for side in (actual, fitted))
            phrases.append(f"{name} is {now:.2f}, and was {before:.2f}")

    counts = torch.tensor([fitted.class_counts, actual.class_counts]).double()
    totals = counts.sum(1, keepdim=True)
    if totals.min() >= _MIN_FIT_IMAGE_COUNT:
        frequencies = counts / totals
        differences: Tensor = frequencies[1] - frequencies[0]
        noise = (counts.sum(0) / totals.sum() * (1 / totals).sum()).sqrt().sum()
        if differences.abs().sum() / 2 > _MIN_CLASS_DISTANCE + noise / 2:
            label = int(differences.abs().argmax())
            before, now = frequencies[:, label].tolist()
            phrases.append(f"the classes differ: {class_names[label]!r} is {now:.0%} of them, and was {before:.0%}")
    return phrases


class DriftMonitor:
    """Compares each window of `WINDOW_IMAGE_COUNT` images with the fit. Only then does it wait for the device."""

    def __init__(self, fitted: InputStatistics | None) -> None:
        self._fitted = fitted
        self._window: list[Detections] = []
        self._image_count = 0
        self._has_drifted = False

    def observe(self, raw: Detections, categories: Categories) -> str | None:
        """Add a batch, and return a message if a drift has begun or ended. `categories` are the model's."""
        if self._fitted is None:
            return None
        # Copies, since a caller may change the raw outputs in place.
        columns = {name: getattr(raw, name).clone() for name in ("boxes", "scores", "labels", "image_index")}
        self._window.append(Detections(images=raw.images, categories=raw.categories, **columns))
        self._image_count += len(raw.images)
        if self._image_count < WINDOW_IMAGE_COUNT:
            return None
        parts, self._window, self._image_count = self._window, [], 0
        window = Detections.concat([part for part in parts if part.categories == raw.categories])
        actual = measure_input_statistics(window.filter_by_categories(categories))
        phrases = describe_drift(self._fitted, actual, categories.names) if actual else []
        had_drifted, self._has_drifted = self._has_drifted, bool(phrases)
        if had_drifted == self._has_drifted:
            return None
        if had_drifted:
            return f"the last {len(window.images)} images resemble those of the fit again"
        return (
            f"the last {len(window.images)} images have drifted from those of the fit: {'; '.join(phrases)}. "
            "Probabilities and thresholds may not hold; refit on images like these"
        )
