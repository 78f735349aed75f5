"""The calibration CNN as published: padded tensors, Conv1d layers, three passes, an image at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ctxcalib import Detections, support_tensor
from ctxcalib.modeling.rescorers.cnn import CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.network import MlpNetwork


@torch.no_grad()
def compute_plain_probabilities(model: CalibrationCnn, detections: Detections, raw: Detections) -> Tensor:
    """Return (D, K + 1) class probabilities from one pass over the D `detections`, with background last."""
    network = model.network
    tensor = support_tensor(detections)
    if isinstance(network, MlpNetwork):
        hidden = tensor.flatten(1)
        for layer in network.layers:
            hidden = layer(hidden).relu()
    else:
        hidden = tensor.transpose(1, 2)
        for layer in network.layers:
            hidden = F.conv1d(hidden, layer.weight[:, :, None], layer.bias).relu()
        hidden = hidden.amax(2)
    return (network.classifier(hidden) + model.compute_prior_logits(raw.scores, raw.labels)).softmax(1)


def run_plain_algorithm(rescorer: CalibrationCnn, detections: Detections) -> Detections:
    """Return `detections` after the paper's Algorithm 1, ordered by image."""
    results = []
    for image_index in range(len(detections.images)):
        original = detections.select_images([image_index])
        current = original
        foreground = original.scores if original.background is None else 1 - original.background
        for step in range(3 if len(original) > 1 else 0):
            probabilities = compute_plain_probabilities(rescorer, current, original)
            if step == 1:
                score, label = probabilities.max(1)
                is_confident = (score > 0.98) & (label < rescorer.class_count)
                current = current.replace(labels=torch.where(is_confident, label, original.labels))
            else:
                current = current.replace(
                    scores=probabilities[torch.arange(len(current), device=current.device), current.labels] * foreground
                )
        results.append(current)
    return Detections.concat(results)
