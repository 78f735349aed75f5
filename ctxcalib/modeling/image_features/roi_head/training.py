"""Training an RoI head on jittered annotations. Shapes: N boxes."""

from collections.abc import Iterator
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib.modeling.image_features.jitter import sample_training_boxes
from ctxcalib.modeling.image_features.roi_head.feature_maps import FeatureMapLoader
from ctxcalib.modeling.image_features.roi_head.network import HeadOutput, RoiHead, compute_signed_sizes, mirror_boxes
from ctxcalib.modeling.metadata import RoiHeadConfig
from ctxcalib.modeling.optimizers import Muon
from ctxcalib.modeling.train_loop import minimize
from ctxcalib.structures import GroundTruth

LEARNING_RATE = 0.003
WEIGHT_DECAY = 0.15
MATRIX_STEP_SIZE = 0.6
BOXES_PER_IMAGE = 8
_MIN_REGRESSION_IOU = 0.35
_CHANNEL_DROPOUT = 0.1
# Dropout masks are drawn in advance by the CPU's generator, which alone is seeded.
_MASK_COUNT = 4096


def train_roi_head(
    head: RoiHead, config: RoiHeadConfig, ground_truth: GroundTruth, loader: FeatureMapLoader, step_count: int
) -> None:
    """Train `head` on the images of `ground_truth` that have an object, and leave it in evaluation mode."""
    object_counts = ground_truth[~ground_truth.crowd].count_per_image().cpu()
    images_per_step = config.batch_size // BOXES_PER_IMAGE
    # Between uniform over the images and uniform over the objects.
    image_indices = torch.multinomial(object_counts.double().pow(0.75), step_count * images_per_step, replacement=True)
    proposals, target_boxes, iou, class_targets = sample_training_boxes(ground_truth, image_indices, BOXES_PER_IMAGE)
    bounds = proposals.get_clip_bounds()
    is_mirrored = (torch.rand(len(proposals), 1) < 0.5).to(bounds.device)
    boxes, target_boxes = (
        torch.where(is_mirrored, mirror_boxes(side / bounds), side / bounds) for side in (proposals.boxes, target_boxes)
    )
    delta_targets = ((target_boxes - boxes) / compute_signed_sizes(boxes)).clamp(-2, 2)
    map_index = torch.arange(config.batch_size, device=boxes.device) // BOXES_PER_IMAGE
    stored_batches = loader.iterate(image_indices.reshape(step_count, -1).tolist())
    batches: Iterator[Tensor] = (batch[..., : config.feature_channels] for batch in stored_batches)
    channel_masks = F.dropout(torch.ones(_MASK_COUNT, config.feature_channels), _CHANNEL_DROPOUT).to(boxes.device)
    maps = next(batches).float()
    batches = chain([maps], batches)

    def compute_loss(rows: Tensor) -> Tensor:
        output = head(maps, boxes[rows], map_index, proposals.labels[rows], channel_masks[rows % _MASK_COUNT])
        return _compute_loss(output, delta_targets[rows], iou[rows], class_targets[rows])

    head.is_trained[ground_truth.labels[~ground_truth.crowd]] = True
    head.train()
    minimize(
        compute_loss,
        Muon(head.parameters(), LEARNING_RATE, WEIGHT_DECAY, MATRIX_STEP_SIZE),
        lambda: torch.arange(len(boxes), device=boxes.device),
        epochs=1,
        batch_size=config.batch_size,
        description="training the RoI head",
        max_gradient_norm=5.0,
        shuffle=False,
        # On a CPU the time goes to arithmetic, which a replay does not shorten.
        is_static=not boxes.is_cpu,
        load_batch=lambda: maps.copy_(next(batches)),
    )
    head.eval()


def _compute_loss(output: HeadOutput, delta_targets: Tensor, iou: Tensor, class_targets: Tensor) -> Tensor:
    """Sum the Laplace likelihood of the (N, 4) deltas, and the cross-entropies of the quality and of the class."""
    is_known = class_targets >= 0
    edge_losses = (output.deltas - delta_targets).abs() * (-output.log_scales).exp() + output.log_scales
    box_losses = edge_losses.mean(1) * (iou > _MIN_REGRESSION_IOU)
    quality_targets = torch.stack([iou, (2 * iou - 0.95).clamp(0, 1)], 1)
    quality_losses = F.binary_cross_entropy_with_logits(output.quality_logits, quality_targets, reduction="none")
    class_losses = F.cross_entropy(
        output.class_logits, class_targets.clamp(min=0), reduction="none", label_smoothing=0.01
    )
    return (box_losses + (quality_losses.sum(1) + 0.5 * class_losses) * is_known).mean()
