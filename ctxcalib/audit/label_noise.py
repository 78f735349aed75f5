"""Injection of synthetic errors into a copy of the annotations, as training data for the error classifiers.

Shapes: A annotations, K classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ctxcalib.structures import GroundTruth, box_ops
from ctxcalib.structures.segments import compute_offsets

ERROR_TYPE_COUNT = 4
# The error type of an annotation, in which 0 means no error.
_WRONG_CLASS = 1
_BAD_BOX = 2
_SPURIOUS = 3
# As a sampled noise type, 0 removes the annotation.
_REMOVED = 0
# Times the square root of an image's box count: dense images have more errors than sparse ones, but fewer per box.
_ERROR_COUNT_SCALE = 0.7
_CONFUSION_SAMPLE_COUNT = 16


class NoisyAnnotations(NamedTuple):
    """The annotations with injected errors, the error type of each, and the annotations that were removed."""

    objects: GroundTruth
    error_types: Tensor
    removed: GroundTruth


def inject_label_noise(objects: GroundTruth, confusions: Tensor | None) -> NoisyAnnotations:
    """Remove, relabel, perturb and add annotations at random.

    Args:
        objects: A annotations, sorted by image.
        confusions: (K, K) for each annotated class, the weight of each class that it can be confused with.

    Returns:
        The noisy copy.
    """
    counts = objects.count_per_image()
    is_selected = torch.rand(len(objects)) < _ERROR_COUNT_SCALE / counts[objects.image_index].sqrt()
    noise_types = torch.randint(ERROR_TYPE_COUNT, (len(objects),)).masked_fill(~is_selected, -1)
    neighbor_rows = (
        compute_offsets(counts)[objects.image_index] + (torch.rand(len(objects)) * counts[objects.image_index]).long()
    )

    noisy_labels = _sample_labels(objects, neighbor_rows, confusions)
    labels = torch.where(noise_types == _WRONG_CLASS, noisy_labels, objects.labels)
    perturbed_boxes = _clip_boxes(_perturb_boxes(objects, neighbor_rows), objects)
    iou = box_ops.compute_iou(perturbed_boxes, objects.boxes)
    is_bad_box = (noise_types == _BAD_BOX) & (iou < 0.7) & (iou > 0.02)
    boxes = torch.where(is_bad_box[:, None], perturbed_boxes, objects.boxes)
    error_types = _WRONG_CLASS * (labels != objects.labels) + _BAD_BOX * is_bad_box

    is_removed = noise_types == _REMOVED
    spurious = _sample_spurious_objects(objects)[noise_types == _SPURIOUS]
    kept = objects.replace(boxes=boxes, labels=labels)[~is_removed]
    columns = {name: torch.cat([column, spurious.get_columns()[name]]) for name, column in kept.get_columns().items()}
    error_types = torch.cat([error_types[~is_removed], torch.full_like(spurious.labels, _SPURIOUS)])
    return NoisyAnnotations(objects.replace(**columns), error_types, objects[is_removed])


def _choose_per_row(*choices: Tensor) -> Tensor:
    row_count = len(choices[0])
    return torch.stack(choices)[torch.randint(len(choices), (row_count,)), torch.arange(row_count)]


def _sample_labels(objects: GroundTruth, neighbor_rows: Tensor, confusions: Tensor | None) -> Tensor:
    """Sample (A,) labels: uniformly, by class frequency, from another box of the image, or by `confusions`."""
    labels = objects.labels
    used_labels = labels.unique()
    choices = [
        used_labels[torch.randint_like(labels, len(used_labels))],
        labels[torch.randperm(len(labels))],
        labels[neighbor_rows],
    ]
    if confusions is not None:
        weights = confusions[:, used_labels] * (torch.arange(len(confusions))[:, None] != used_labels) + 1e-4
        samples = torch.multinomial(weights, _CONFUSION_SAMPLE_COUNT, replacement=True)
        choices.append(used_labels[samples[labels, torch.randint_like(labels, _CONFUSION_SAMPLE_COUNT)]])
    return _choose_per_row(*choices)


def _perturb_boxes(objects: GroundTruth, neighbor_rows: Tensor) -> Tensor:
    """Sample (A, 4) boxes: translated, scaled, with one or all edges jittered, or enclosing two objects."""
    boxes = objects.boxes
    sizes = box_ops.compute_box_size(boxes).repeat(1, 2)
    centers = box_ops.compute_center(boxes).repeat(1, 2)
    noise = torch.randn_like(boxes)
    edge_mask = torch.eye(4)[torch.randint(4, (len(boxes),))]
    return _choose_per_row(
        boxes + 0.35 * sizes * noise[:, :2].repeat(1, 2),
        centers + (boxes - centers) * (0.5 * noise[:, :1] + 0.2 * noise[:, 1:3].repeat(1, 2)).exp(),
        boxes + 0.7 * sizes * noise * edge_mask,
        boxes + 0.25 * sizes * noise,
        torch.cat([boxes[:, :2].minimum(boxes[neighbor_rows, :2]), boxes[:, 2:].maximum(boxes[neighbor_rows, 2:])], 1),
    )


def _sample_spurious_objects(objects: GroundTruth) -> GroundTruth:
    """Sample A objects: copied from another image, random, similar but at a random position, or near-duplicates."""
    bounds = objects.get_clip_bounds()
    source_rows = torch.randperm(len(objects))
    copied_boxes = (objects.boxes / bounds)[source_rows] * bounds
    noise = torch.randn_like(copied_boxes)

    def sample_boxes(box_sizes: Tensor) -> Tensor:
        top_left = torch.rand_like(box_sizes) * (bounds[:, :2] - box_sizes).clamp(min=0)
        return torch.cat([top_left, top_left + box_sizes], 1)

    sizes = box_ops.compute_box_size(objects.boxes)
    variants = torch.stack(
        [
            copied_boxes,
            sample_boxes(box_ops.compute_box_size(copied_boxes) * (0.5 * noise[:, :2]).exp()),
            sample_boxes(sizes * (0.3 * noise[:, :2]).exp()),
            objects.boxes + 0.04 * noise * sizes.repeat(1, 2),
        ]
    )
    variant_index = torch.randint(len(variants), (len(objects),))
    labels = torch.where(variant_index < 2, objects.labels[source_rows], objects.labels)
    boxes = _clip_boxes(variants[variant_index, torch.arange(len(objects))], objects)
    return objects.replace(boxes=boxes, labels=labels)


def _clip_boxes(boxes: Tensor, objects: GroundTruth) -> Tensor:
    """Order the corners of the (A, 4) `boxes`, and clip them to the images of `objects`."""
    return boxes.unflatten(1, (2, 2)).sort(1).values.flatten(1).clamp(min=0).minimum(objects.get_clip_bounds())
