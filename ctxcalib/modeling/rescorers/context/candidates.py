"""Features from a detector's candidates before NMS: each kept box's class distribution, and the suppressed boxes.

Shapes: D kept detections and R candidates of one image, K classes. Boxes are in the original image's pixels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.modeling.rescorers.context.overlap_features import VOTE_COUNT, compute_box_votes
from ctxcalib.structures import box_ops

CANDIDATE_SCALAR_COUNT = 6 + 5 * VOTE_COUNT
CANDIDATE_FEATURE_COUNT = CANDIDATE_SCALAR_COUNT + 4 * VOTE_COUNT
# In pixels.
_SAME_BOX_TOLERANCE = 0.05
_CHUNK_SIZE = 128


class Candidates(NamedTuple):
    """Attributes:
    probabilities: (R, K) on the scale of the detector's scores.
    boxes: (R, K, 4), or (R, 1, 4) for class-agnostic regression.
    background: (R,) for a softmax head.
    objectness: (R,) for a head that multiplies its class scores by one.
    """

    probabilities: Tensor
    boxes: Tensor
    background: Tensor | None = None
    objectness: Tensor | None = None

    def select_boxes(self, labels: Tensor) -> Tensor:
        """Return (D, R, 4) the candidates' boxes for each of (D,) `labels`, or (1, R, 4) if they are class-agnostic."""
        boxes = self.boxes[:, labels] if self.boxes.shape[1] > 1 else self.boxes
        # With each coordinate contiguous, the elementwise operations are vectorized.
        return boxes.permute(2, 1, 0).float().contiguous().permute(1, 2, 0)

    def select_scores(self, labels: Tensor) -> Tensor:
        """Return (D, R) the candidates' probabilities of each of (D,) `labels`."""
        return self.probabilities.T.index_select(0, labels).float()


def find_source_rows(boxes: Tensor, scores: Tensor, labels: Tensor, candidates: Candidates) -> Tensor:
    """Return (D,) the candidate that each detection came from.

    The box decides, since scores tie in half precision and soft-NMS changes them. The score breaks ties between boxes.
    """
    source_rows = [labels[:0]]
    for chunk in _split_into_chunks(len(labels)):
        coordinates = candidates.select_boxes(labels[chunk]).permute(2, 0, 1)
        distances = (coordinates - boxes[chunk].T[:, :, None]).abs_().amax(0)
        score_gaps = (candidates.select_scores(labels[chunk]) - scores[chunk, None]).abs_()
        costs = score_gaps.add_(distances > _SAME_BOX_TOLERANCE, alpha=2).add_(distances, alpha=1e-6)
        source_rows.append(costs.nan_to_num_(torch.inf).min(1).indices)
    return torch.cat(source_rows)


def compute_candidate_features(
    boxes: Tensor, scores: Tensor, labels: Tensor, image_size: Tensor, candidates: Candidates, source_rows: Tensor
) -> Tensor:
    """Compute `Detections.candidate_features` for one image.

    Args:
        boxes, scores, labels: (D, 4), (D,) and (D,) of the kept detections.
        image_size: (2,) width and height.
        candidates: the image's R candidates.
        source_rows: (D,) from `find_source_rows`.

    Returns:
        (D, CANDIDATE_FEATURE_COUNT): scalar features, and then the flattened box votes.
    """
    finite: list = [None if field is None else field.float().nan_to_num(0) for field in candidates]
    candidates = Candidates(*finite)
    features = [image_size.new_zeros(0, CANDIDATE_FEATURE_COUNT)]
    for chunk in _split_into_chunks(len(labels)):
        class_features = _compute_class_features(labels[chunk], source_rows[chunk], candidates)
        vote_features = _compute_vote_features(
            box_ops.normalize_boxes(boxes[chunk], image_size),
            scores[chunk].float(),
            labels[chunk],
            source_rows[chunk],
            box_ops.normalize_boxes(candidates.select_boxes(labels[chunk]), image_size),
            candidates,
        )
        features.append(torch.cat([class_features, vote_features], 1))
    return torch.cat(features)


def split_candidate_features(features: Tensor) -> tuple[Tensor, Tensor]:
    """Split (D, CANDIDATE_FEATURE_COUNT) into (D, CANDIDATE_SCALAR_COUNT) scalars and (D, VOTE_COUNT, 4) votes."""
    return features[:, :CANDIDATE_SCALAR_COUNT], features[:, CANDIDATE_SCALAR_COUNT:].unflatten(1, (VOTE_COUNT, 4))


def _split_into_chunks(row_count: int) -> list[slice]:
    return [slice(start, start + _CHUNK_SIZE) for start in range(0, row_count, _CHUNK_SIZE)]


def _compute_class_features(labels: Tensor, source_rows: Tensor, candidates: Candidates) -> Tensor:
    """Return (D, 6), which separate objectness from class confidence. The score is their product."""
    probabilities = candidates.probabilities[source_rows]
    if candidates.objectness is not None:
        objectness = candidates.objectness[source_rows]
    else:
        objectness = probabilities.sum(1).clamp(max=1)
    class_scores = probabilities.gather(1, labels[:, None])[:, 0]
    other_class_scores = probabilities.scatter(1, labels[:, None], 0)
    best_other = other_class_scores.amax(1)
    sum_other = other_class_scores.sum(1)
    conditionals = [box_ops.safe_divide(values, objectness) for values in (class_scores, best_other, sum_other)]
    logits = torch.stack([objectness, best_other, *conditionals[:2]], 1).logit(1e-5)
    return torch.column_stack([logits, (sum_other + 1e-5).log(), (conditionals[2] + 1e-4).log()])


def _compute_vote_features(
    boxes: Tensor, scores: Tensor, labels: Tensor, source_rows: Tensor, candidate_boxes: Tensor, candidates: Candidates
) -> Tensor:
    """Return (D, 9 * VOTE_COUNT) from box voting among the suppressed candidates. All boxes are normalized."""
    iou = box_ops.compute_iou(boxes[:, None], candidate_boxes).scatter_(1, source_rows[:, None], 0)
    class_scores = candidates.select_scores(labels)
    scores = scores[:, None] + 1e-6
    iou2 = iou * iou
    iou4 = iou2 * iou2
    iou8 = iou4 * iou4
    weighted_iou4 = iou4 * class_scores
    weighted_iou8 = iou8 * class_scores
    kernels = [
        F.threshold(iou, 0.3, 0) * iou * class_scores,
        weighted_iou4,
        weighted_iou8,
        weighted_iou8 * iou8,
        weighted_iou4 * (class_scores / scores).clamp(max=1),
        iou4 * (class_scores * scores).sqrt(),
        iou4 * (candidates.probabilities.amax(1) - class_scores),
    ]
    weights = torch.stack(kernels)
    # With class-specific boxes, each detection is a batch of its own.
    axis = int(len(candidate_boxes) > 1)
    votes, agreement, total_weights = compute_box_votes(
        weights.unsqueeze(1 + axis), candidate_boxes, boxes.unsqueeze(axis), scores[:, 0].unsqueeze(axis)
    )
    log_weights = (torch.cat([total_weights.flatten(1), weights.amax(2)]).T / scores + 0.01).log()
    return torch.cat([agreement.flatten(0, 1), log_weights, votes.flatten(0, 1).flatten(1)], 1)
