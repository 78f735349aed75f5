"""Detection of input that is well formed but almost certainly follows the wrong convention."""

import numpy as np
import torch
from torch import Tensor

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.ids import list_category_id_hypotheses
from ctxcalib.runtime.devices import to_numpy
from ctxcalib.structures import BoxTable
from ctxcalib.structures.box_ops import compute_box_size, xyxy_to_xywh
from ctxcalib.structures.box_table import Detections, GroundTruth
from ctxcalib.structures.matching import find_overlaps, is_exhaustively_annotated
from ctxcalib.structures.segments import compute_fractional_ranks

_CORNERS_MESSAGE = "the boxes look like corners [x1, y1, x2, y2] instead of COCO's [x, y, width, height]; convert them"
_CENTERS_MESSAGE = (
    "the boxes look like [centre x, centre y, width, height] instead of COCO's top left corner; convert them"
)
_SAMPLE_SIZE = 5000
# Detectors that do not clip their boxes to the image overshoot it by about this much.
_OVERSHOOT = 1.1
_FAR_OVERSHOOT = 1.5
_ROUNDING_OVERSHOOT = 1.02
# Detections with lower scores also occur in the padding around an image.
_MIN_SCORE = 0.3
_MIN_COUNT = 3
# Fractions of the images: with a specific sign of a wrong size, and with any box far outside.
_MIN_CONTRADICTED_FRACTION = 0.01
_MIN_OUTSIDE_FRACTION = 0.2
# For the highest-scoring detections: the minimum sample size, and the lowest plausible match rate.
_MIN_SAMPLE_SIZE = 20
_MIN_MATCH_RATE = 0.03


def check_annotations(ground_truth: GroundTruth) -> None:
    """Raise an `InputError` for invalid boxes, and for boxes that follow another convention."""
    if len(rows := (~ground_truth.boxes.isfinite().all(1)).nonzero()[:, 0]):
        image = ground_truth.images[int(ground_truth.image_index[rows[0]])]
        raise InputError(
            f"{len(rows)} annotations have an empty, NaN or infinite box, the first in image "
            f"{image.file_name or image.id!r}; `ctxcalib audit` lists them, and `ctxcalib correct` removes them"
        )
    ground_truth.check()
    check_coco_boxes(ground_truth)


def check_results(detections: Detections, info: GroundTruth, any_scale: bool) -> Detections:
    """Validate a results file's rows, and return them. `any_scale` replaces the scores by their fractional ranks."""
    if any_scale:
        detections = detections.replace(scores=compute_fractional_ranks(detections.scores), background=None)
    detections.check()
    check_coco_boxes(detections)
    check_box_sizes(detections)
    check_conventions(info, detections)
    return detections


def select_top_detections(ground_truth: GroundTruth, detections: Detections) -> Detections:
    """Return a sample of the highest scores, with at most as many rows as there are annotations."""
    return detections[detections.scores.topk(min(len(detections), len(ground_truth), _SAMPLE_SIZE)).indices]


def check_pixel_coordinates(boxes: BoxTable) -> None:
    """Raise an `InputError` if `boxes` appear to be normalized to [0, 1]."""
    sample = boxes.boxes[:: 1 + len(boxes) // _SAMPLE_SIZE]
    if len(sample) >= 3 and 0 < sample.abs().max() <= 2.5 < boxes.image_sizes.nan_to_num(1e3).min() / 4:
        raise InputError("the boxes look normalised to 0..1 instead of pixels; multiply them by the image size")


def check_coco_boxes(boxes: BoxTable) -> None:
    """Raise an `InputError` if `boxes` were not [x, y, width, height] in pixels of their images' listed sizes."""
    check_pixel_coordinates(boxes)
    sample = boxes[:: 1 + len(boxes) // _SAMPLE_SIZE]
    max_coordinates = _OVERSHOOT * boxes.image_sizes[sample.image_index]
    top_left, sizes = xyxy_to_xywh(sample.boxes).split(2, 1)
    overshoot_count = int((sample.boxes[:, 2:] > max_coordinates).any(1).sum())
    if (
        overshoot_count >= max(3, 0.1 * len(sample))
        and ((sizes >= top_left) & (sizes <= max_coordinates)).all(1).float().mean() > 0.99
    ):
        raise InputError(_CORNERS_MESSAGE)
    check_image_sizes(boxes)


def check_image_sizes(boxes: BoxTable) -> None:
    """Raise an `InputError` that names the images whose listed size their boxes contradict.

    Boxes that cross an edge, and isolated boxes outside their image, are accepted. The time is linear in the rows.
    """
    row_sizes = to_numpy(boxes.image_sizes)[to_numpy(boxes.image_index)]
    if np.count_nonzero(to_numpy(boxes.boxes)[:, 2:] > _OVERSHOOT * row_sizes) < _MIN_COUNT:
        return
    sizes = boxes.image_sizes[boxes.image_index]
    is_reliable = boxes.scores >= _MIN_SCORE if isinstance(boxes, Detections) else torch.ones_like(sizes[:, 0]).bool()
    overshoots = is_reliable & (boxes.boxes[:, 2:] > _OVERSHOOT * sizes).any(1)

    def count_by_image(rows: Tensor) -> Tensor:
        return boxes.image_index[rows].bincount(minlength=len(boxes.images))

    starts, ends = boxes.boxes.split(2, 1)
    box_counts = count_by_image(is_reliable)
    overshoot_counts = count_by_image(overshoots)
    far_counts = count_by_image(overshoots & ((starts >= sizes) | (ends > _FAR_OVERSHOOT * sizes)).any(1))
    # Unclipped boxes cross all four edges, whereas a wrong size shows only at the right and the bottom.
    crosses_origin = count_by_image((starts < (1 - _OVERSHOOT) * sizes).any(1)) > 0
    fits_transposed = count_by_image((ends > _ROUNDING_OVERSHOOT * sizes.flip(1)).any(1)) == 0
    is_swapped = (overshoot_counts > 0) & fits_transposed & ~crosses_origin
    is_far_outside = (far_counts > 0) & (3 * overshoot_counts >= box_counts)
    is_too_small = is_far_outside & (far_counts >= _MIN_COUNT)
    image_count = int((box_counts > 0).sum())
    min_count = _MIN_CONTRADICTED_FRACTION * image_count
    if int(is_swapped.sum()) >= max(_MIN_COUNT, min_count, int(crosses_origin.sum())):
        is_contradicted = is_swapped | is_too_small
    elif int(is_far_outside.sum()) >= max(_MIN_COUNT, _MIN_OUTSIDE_FRACTION * image_count):
        is_contradicted = is_far_outside
    elif int(is_too_small.sum()) >= min_count:
        is_contradicted = is_too_small
    else:
        return
    indices = is_contradicted.nonzero()[:, 0].tolist()
    first = boxes.images[indices[0]]
    right, bottom = ends[boxes.image_index == indices[0]].amax(0).tolist()
    cause = "swapped" if 2 * int(is_swapped.sum()) > len(indices) else "too small"
    names = format_examples(boxes.images[index].file_name or boxes.images[index].id for index in indices)
    raise InputError(
        f"the boxes contradict the listed size of {len(indices)} of the {len(boxes.images)} images "
        f"({names}): width and height "
        f"look {cause}. The first is listed as {first.width:g} x {first.height:g}, and its boxes reach x={right:g} and "
        f"y={bottom:g}; give the sizes of the images that the boxes refer to"
    )


def check_box_sizes(detections: Detections) -> None:
    """Raise an `InputError` for a negative width or height, unless it comes from rounding or from clipping."""
    starts, ends = detections.boxes.split(2, 1)
    is_inside = (ends >= 0) & (starts <= detections.image_sizes[detections.image_index])
    if len(negative := ((ends - starts < -1) & is_inside).nonzero()):
        row, axis = negative[0].tolist()
        bbox = ", ".join(f"{value:g}" for value in xyxy_to_xywh(detections.boxes[row]).tolist())
        raise InputError(
            f"row {row} has a negative {('width', 'height')[axis]}: bbox=[{bbox}] ({len(negative[:, 0].unique())} rows "
            "in all); write each box as [x, y, width, height] from its top left corner"
        )


def check_conventions(ground_truth: GroundTruth, detections: Detections) -> None:
    """Raise an `InputError` if another box format or category numbering would give far more matches.

    Args:
        ground_truth: the annotations.
        detections: with the same images and categories. Only the highest scores are compared.
    """
    top_detections = select_top_detections(ground_truth, detections)
    match_count = count_matches(ground_truth, top_detections)
    if 2 * match_count >= len(top_detections):
        return
    hypotheses = {
        _CORNERS_MESSAGE: top_detections.replace(boxes=xyxy_to_xywh(top_detections.boxes)),
        _CENTERS_MESSAGE: top_detections.replace(
            boxes=top_detections.boxes - compute_box_size(top_detections.boxes).repeat(1, 2) / 2
        ),
    }
    for message, label_by_id in list_category_id_hypotheses(ground_truth.categories).items():
        labels: Tensor = top_detections.labels.new_tensor(
            [label_by_id.get(id_, -1) for id_ in ground_truth.categories.ids]
        )[top_detections.labels]
        hypotheses[message] = top_detections.replace(labels=labels)[labels >= 0]
    counts = {message: count_matches(ground_truth, converted) for message, converted in hypotheses.items()}
    best_hypothesis = max(counts, key=counts.__getitem__)
    if counts[best_hypothesis] >= 2 * match_count + 10:
        raise InputError(
            f"{match_count} of the {len(top_detections)} highest-scoring detections match an annotation, but "
            f"{counts[best_hypothesis]} would under another convention: {best_hypothesis}"
        )


def describe_disagreement(ground_truth: GroundTruth, detections: Detections) -> str | None:
    """Test whether the highest-scoring detections match almost nothing, or no more than in other images.

    Args:
        ground_truth: the annotations.
        detections: with the same images and categories.

    Returns:
        A message if so, and otherwise None.
    """
    is_comparable = (ground_truth.count_per_image() > 0)[detections.image_index]
    is_comparable &= torch.isin(detections.labels, ground_truth.labels)
    rows = (is_comparable & is_exhaustively_annotated(ground_truth, detections)).nonzero()[:, 0]
    top_detections = select_top_detections(ground_truth, detections[rows])
    match_count = count_matches(ground_truth, top_detections)
    if len(top_detections) < _MIN_SAMPLE_SIZE or 2 * match_count >= len(top_detections):
        return None
    chance_count = count_matches(ground_truth, _shift_images(top_detections))
    is_chance = match_count <= chance_count + 3 * (2 * chance_count + 1) ** 0.5
    is_chance &= len(top_detections.image_index.unique()) >= _MIN_COUNT
    if not is_chance and match_count >= _MIN_MATCH_RATE * len(top_detections):
        return None
    # Detections that find the objects but rank them badly do belong to these annotations.
    step = 1 + len(rows) // (20 * _SAMPLE_SIZE)
    sample = detections[rows[::step]]
    all_count, all_chance_count = (count_matches(ground_truth, side) for side in (sample, _shift_images(sample)))
    if all_count >= 3 * all_chance_count and 4 * step * all_count >= len(ground_truth):
        return None
    return (
        f"only {match_count} of the {len(top_detections)} highest-scoring detections match an annotation, and "
        f"{chance_count} do when moved to other images, so the image ids are suspect; check that both files use the "
        "same image ids, class ids and box scale, and that the detector is trained"
    )


def _shift_images(detections: Detections) -> Detections:
    """Move each detection by half of the images, so that it is not compared with an adjacent frame of its video."""
    indices, rank = detections.image_index.unique(return_inverse=True)
    return detections.replace(image_index=indices.roll(len(indices) // 2)[rank])


def require_agreement(ground_truth: GroundTruth, detections: Detections) -> None:
    """Raise an `InputError` unless the detections plausibly belong to the annotations.

    Args:
        ground_truth: the annotations.
        detections: with the same images and categories. `check_conventions` is run when they are loaded, not here.
    """
    chunks = (detections[start : start + 20 * _SAMPLE_SIZE] for start in range(0, len(detections), 20 * _SAMPLE_SIZE))
    if not any(count_matches(ground_truth, chunk) for chunk in chunks):
        raise InputError(
            f"none of the {len(detections)} detections matches one of the {len(ground_truth)} annotations; "
            "check that both use the same image ids, class ids and [x, y, width, height] boxes in pixels"
        )
    if message := describe_disagreement(ground_truth, detections):
        raise InputError(message)


def count_matches(ground_truth: GroundTruth, detections: Detections) -> int:
    """Return the number of detections with an IoU of at least 0.5 with an annotation of their class."""
    pairs = find_overlaps(detections, ground_truth, same_class=True)
    return len(torch.unique(pairs.left[pairs.iou >= 0.5]))
