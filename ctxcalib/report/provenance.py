"""Whether a model produced the results that a report attributes to it."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.io.image_sizes import require_image_sizes
from ctxcalib.report.pairing import find_similar_boxes
from ctxcalib.structures import Detections
from ctxcalib.structures.box_ops import compute_box_size

_IMAGE_COUNT = 8
_MAX_ATTEMPTED_IMAGES = 64
_ROWS_PER_IMAGE = 10
_MIN_REPRODUCED_FRACTION = 0.95
# Absolute for scores and probabilities, and relative to the box's size for coordinates.
_TOLERANCE = 2e-3
# The output of a convolutional network depends on the device, the floating-point type and the image decoder.
_NETWORK_TOLERANCE = 3e-2
_ROUNDING_PIXELS = 0.06


class Provenance(NamedTuple):
    """The result of `verify_model`.

    Attributes:
        calibrator: the model with the options under which it reproduces the results, or None if it does not.
        is_refuted: whether it had all of its inputs and gave other results.
        reason: why `calibrator` is None.
    """

    calibrator: Calibrator | None
    is_refuted: bool = False
    reason: str = ""


def verify_model(
    calibrator: Calibrator, before: Detections, after: Detections, images: ImageSource | None
) -> Provenance:
    """Run a model on a few images, and compare its output with the highest-scoring rows of `after`.

    Args:
        calibrator: the model, which is not modified.
        before: its alleged input. Images of unknown size, or that the model cannot read, are skipped.
        after: its alleged output, in any order and possibly thresholded.
        images: as for `Calibrator.forward`.
    """
    if calibrator.embedder is not None and images is None:
        return Provenance(None, reason="the model uses image features, and --images was not given")
    has_inputs = calibrator.pipeline.has_required_features(before) and (
        before.background is not None or not calibrator.header.uses_background
    )
    reader = None if images is None else ImageReader(before.images, images)
    error = "the last results are empty"
    for variant in _list_variants(calibrator):
        outcomes = []
        for index in _sample_images(after):
            inputs = before.select_images([index])
            try:
                require_image_sizes(inputs)
                output, _ = variant.run(inputs, reader and reader.select([index]))
            except InputError as input_error:
                error = str(input_error)
                continue
            outcomes.append(_find_reproduced_rows(after.select_images([index]), output, _get_tolerance(calibrator)))
            if len(outcomes) == _IMAGE_COUNT:
                break
        if not outcomes:
            break
        if torch.cat(outcomes).double().mean() >= _MIN_REPRODUCED_FRACTION:
            return Provenance(variant)
    if not has_inputs:
        return Provenance(None, reason="the model reads detector features that the first results lack")
    if not outcomes:
        return Provenance(None, reason=error)
    return Provenance(None, True, "the model does not reproduce the last results from the first")


def _list_variants(calibrator: Calibrator) -> list[Calibrator]:
    """Return shallow copies of `calibrator`, one for each setting of the options that change the score."""
    variants = []
    for option in ("", "probability_as_score", "boost_scores")[: 2 if calibrator.pipeline.booster is None else 3]:
        variant = copy.copy(calibrator).configure(
            probability_as_score=option == "probability_as_score",
            boost_scores=option == "boost_scores",
            allow_other_detector=True,
        )
        # The warnings would describe the report's own inputs, not those that produced the results.
        variant.warn_once = lambda message: None  # type: ignore[method-assign]
        variants.append(variant)
    return variants


def _get_tolerance(calibrator: Calibrator) -> float:
    return _NETWORK_TOLERANCE if calibrator.is_compute_bound else _TOLERANCE


def _sample_images(detections: Detections) -> list[int]:
    """Return the indices of some images that have detections, in a fixed pseudorandom order."""
    indices = detections.image_index.unique()
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
    return indices[order[:_MAX_ATTEMPTED_IMAGES]].tolist()


def _find_reproduced_rows(expected: Detections, output: Detections, tolerance: float) -> Tensor:
    """Return for each of the highest-scoring rows of `expected` whether `output` has an equal one."""
    expected = expected[expected.argsort_by_score()[:_ROWS_PER_IMAGE]]
    pairs = find_similar_boxes(expected, output, min_iou=0.5, same_class=True)
    left = expected[pairs.left]
    right = output[pairs.right]
    box_tolerance = _ROUNDING_PIXELS + tolerance * compute_box_size(left.boxes).repeat(1, 2)
    is_equal = ((left.boxes - right.boxes).abs() <= box_tolerance).all(1)
    for left_values, right_values in ((left.scores, right.scores), (left.probability, right.probability)):
        if left_values is not None and right_values is not None:
            is_equal &= (left_values - right_values).abs() <= tolerance
    return torch.isin(torch.arange(len(expected)), pairs.left[is_equal])
