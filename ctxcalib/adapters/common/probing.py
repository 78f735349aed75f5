"""Probes: forward hooks that capture intermediate outputs which both frameworks discard.

Shapes: B images, A anchors per cell, C cells of all levels, D detections, K classes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ctxcalib.adapters.common.predictions import Fields, Prediction
from ctxcalib.modeling.image_features.pooling import pool_means
from ctxcalib.modeling.rescorers.context.candidates import Candidates
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads

# A dense head has far more candidates than are useful.
_MIN_CANDIDATES = 150
_CANDIDATES_PER_DETECTION = 2
_MAX_CANDIDATES = 4000
_MAP_STRIDE = 16


class Probe(Protocol):
    """Forward hooks on a detector's head, which store the outputs of the latest forward pass."""

    has_background: bool

    def pop(self, outputs: list) -> list[Candidates] | None:
        """Return each image's candidates, or None if the head did not run, and clear the stored outputs."""


def flatten_dense_outputs(levels: Sequence[Tensor], channel_count: int) -> Tensor:
    """Copy (B, A * `channel_count`, H, W) maps, which heads modify in place, to (B, A, `channel_count`, C)."""
    return torch.cat([level.detach().flatten(2) for level in levels], 2).unflatten(1, (-1, channel_count))


def select_dense_candidates(
    logits: Tensor,
    deltas: Tensor,
    objectness: Tensor | None,
    detection_scores: Tensor,
    decode: Callable[[Tensor, Tensor], Tensor],
) -> Candidates:
    """Select one image's top-scoring candidates, down to below the lowest detection score.

    Args:
        logits: (A, K, C).
        deltas: (A, 4, C).
        objectness: (A, 1, C) logits, if the head has them.
        detection_scores: (D,) the scores after NMS.
        decode: maps (R,) anchor indices and their (R, 4) deltas to boxes.

    Returns:
        The R selected candidates.
    """
    top_scores = logits.amax(1).float().sigmoid()
    if objectness is not None:
        objectness = objectness[:, 0].float().sigmoid()
        top_scores = top_scores * objectness
    count_above_threshold = int((top_scores >= 0.99 * detection_scores.min()).sum()) if len(detection_scores) else 0
    count = min(
        max(_MIN_CANDIDATES + _CANDIDATES_PER_DETECTION * len(detection_scores), count_above_threshold),
        _MAX_CANDIDATES,
        top_scores.numel(),
    )
    rows = top_scores.T.flatten().topk(count, sorted=False).indices
    anchor = rows % len(logits)
    cell = rows // len(logits)
    probabilities = logits[anchor, :, cell].float().sigmoid()
    if objectness is not None:
        objectness = objectness[anchor, cell]
        probabilities = probabilities * objectness[:, None]
    return Candidates(probabilities, decode(rows, deltas[anchor, :, cell])[:, None], objectness=objectness)


class MapProbe:
    """Stores the feature map of `last` whose stride is nearest to 16. The input of `first` is the padded batch."""

    def __init__(self, first: nn.Module, last: nn.Module) -> None:
        self._padded_size = (1, 1)
        self._maps: Tensor | None = None
        first.register_forward_pre_hook(self._on_first)
        last.register_forward_hook(self._on_last)

    def _on_first(self, first: nn.Module, args: tuple) -> None:
        if args and torch.is_tensor(args[0]):
            self._padded_size = args[0].shape[-1], args[0].shape[-2]

    def _on_last(self, last: nn.Module, args: tuple, output: Any) -> None:
        levels = output.values() if isinstance(output, Mapping) else [output] if torch.is_tensor(output) else output
        maps = [level.detach() for level in levels if torch.is_tensor(level) and level.ndim == 4 and not last.training]
        self._maps = min(maps, key=lambda level: abs(self._padded_size[0] / level.shape[3] - _MAP_STRIDE), default=None)

    def pop(self, predictions: Sequence[Prediction], scales: Sequence[Sequence[float]]) -> list[Fields]:
        """Pool the stored feature maps over each box, and clear them.

        Args:
            predictions: one for each image.
            scales: each image's x and y factors from the original size to the input size.

        Returns:
            For each image, `roi_features` (D, channels), or no field if no map was stored.
        """
        maps = self._maps
        self._maps = None
        if maps is None or len(maps) != len(predictions):
            return [{} for _ in predictions]
        fields = []
        for feature_map, prediction, (x, y) in zip(maps, predictions, scales, strict=True):
            boxes = prediction.fields["boxes"].float()
            normalized_boxes = (
                boxes * boxes.new_tensor([x / self._padded_size[0], y / self._padded_size[1]] * 2)
            ).clamp(0, 1)
            with disable_autocast_and_dynamic_threads(feature_map.device):
                fields.append(
                    {"roi_features": pool_means(feature_map.float(), normalized_boxes).clamp(-6e4, 6e4).half()}
                )
        return fields
