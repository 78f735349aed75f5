"""Running RoI heads on detections. Shapes: N boxes; maps are (B, h, w, P)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.modeling.image_features.roi_head.network import RoiHead, compute_signed_sizes, mirror_boxes

ITERATION_COUNT = 2
_FIELD_WIDTHS = (4, 4, 2, 3)
REFINEMENT_WIDTH = ITERATION_COUNT * sum(_FIELD_WIDTHS)
_MIN_SIZE = 2e-3
_MIN_LOG_PROBABILITY = -20


class Refinement(NamedTuple):
    """An embedding's fields. Iteration 0 describes the detected box, and iteration 1 the box after the first deltas.

    Attributes:
        deltas: (N, 2, 4) cumulative, as fractions of the detected box's size.
        log_scales: (N, 2, 4) and quality_logits: (N, 2, 2), as in `HeadOutput`.
        log_probabilities: (N, 2, 3) of the detected class, of background, and of the most probable other class.
    """

    deltas: Tensor
    log_scales: Tensor
    quality_logits: Tensor
    log_probabilities: Tensor

    @classmethod
    def from_embeddings(cls, embeddings: Tensor) -> "Refinement":
        """Read the last `REFINEMENT_WIDTH` columns."""
        return cls(
            *embeddings[:, -REFINEMENT_WIDTH:].float().unflatten(1, (ITERATION_COUNT, -1)).split(list(_FIELD_WIDTHS), 2)
        )


def refine_boxes(head: RoiHead, maps: Tensor, boxes: Tensor, map_index: Tensor, labels: Tensor) -> Tensor:
    """Return (N, REFINEMENT_WIDTH) for `Refinement.from_embeddings`. The arguments are as in `RoiHead.forward`."""
    input_boxes = boxes
    columns = []
    for _ in range(ITERATION_COUNT):
        # Each box is also read as its mirror image, and the two outputs are averaged.
        both = torch.cat([boxes, mirror_boxes(boxes)])
        output = head(maps, both, map_index.repeat(2), labels.repeat(2))
        shifts, mirrored_shifts = (output.deltas * compute_signed_sizes(both)).unflatten(0, (2, -1))
        log_scales, mirrored_log_scales = output.log_scales.unflatten(0, (2, -1))
        boxes = enforce_min_size(boxes + (shifts + mirror_boxes(mirrored_shifts)) / 2)
        log_probabilities = (
            output.class_logits.unflatten(0, (2, -1)).mean(0).log_softmax(1).clamp(min=_MIN_LOG_PROBABILITY)
        )
        columns += [
            (boxes - input_boxes) / compute_signed_sizes(input_boxes),
            (log_scales + mirror_boxes(mirrored_log_scales)) / 2,
            output.quality_logits.unflatten(0, (2, -1)).mean(0),
            log_probabilities.gather(1, labels[:, None]),
            log_probabilities[:, -1],
            log_probabilities[:, :-1].scatter(1, labels[:, None], _MIN_LOG_PROBABILITY).amax(1),
        ]
    # Zeros propose no shift, and rank all boxes of the class equally.
    return torch.column_stack(columns) * head.is_trained[labels, None]


def enforce_min_size(boxes: Tensor) -> Tensor:
    """Clip (N, 4) normalized `boxes` to the image, with the nonzero sizes that a head requires."""
    boxes = boxes.clamp(0, 1)
    return torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2] + _MIN_SIZE)], 1)


def rebase_refinements(embeddings: Tensor, boxes: Tensor, new_boxes: Tensor) -> Tensor:
    """Return `embeddings`, which describe (N, 4) `boxes`, with deltas that lead from `new_boxes` to the same boxes."""
    refinement = Refinement.from_embeddings(embeddings)
    boxes, new_boxes = (side.to(refinement.deltas) for side in (boxes, new_boxes))
    sizes, new_sizes = (compute_signed_sizes(side).clamp(min=1)[:, None] for side in (boxes, new_boxes))
    deltas = ((boxes - new_boxes)[:, None] + refinement.deltas * sizes) / new_sizes
    columns = torch.cat([deltas, *refinement[1:]], 2).flatten(1)
    return torch.cat([embeddings[:, :-REFINEMENT_WIDTH], columns.to(embeddings.dtype)], 1)
