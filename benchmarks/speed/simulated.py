"""Synthetic detections around real annotations. They are for timing only."""

from functools import cache
from pathlib import Path

import msgspec
import torch

import ctxcalib
from benchmarks.protocol import get_data_directory
from ctxcalib import Categories, Detections, GroundTruth
from ctxcalib.structures import box_ops
from ctxcalib.structures.segments import compute_offsets


@cache
def _load_train2017() -> GroundTruth:
    ground_truth = ctxcalib.read_annotations(get_data_directory() / "coco-train" / "annotations.json.gz")
    return ground_truth[ground_truth.image_index.argsort(stable=True)]


def simulate_dataset(
    image_count: int, detections_per_image: int = 100, class_count: int = 80
) -> tuple[GroundTruth, Detections]:
    """Return the first `image_count` images of train2017, with its classes randomly split into `class_count`."""
    torch.manual_seed(0)
    ground_truth = _load_train2017().select_images(range(image_count))
    labels = (ground_truth.labels + 80 * torch.randint_like(ground_truth.labels, -(-class_count // 80))) % class_count
    ground_truth = ground_truth.replace(
        labels=labels, categories=Categories.from_names(f"class {label}" for label in range(class_count))
    )

    counts = ground_truth.count_per_image()
    index = torch.arange(image_count).repeat_interleave(detections_per_image)
    source = compute_offsets(counts)[index] + (torch.rand(len(index)) * counts[index]).long()
    noise_level = torch.rand(len(index), 1)
    sizes = ground_truth.image_sizes[index].repeat(1, 2)
    boxes = ground_truth.boxes[source].float()
    boxes += torch.randn_like(boxes) * (0.03 + 0.6 * noise_level) * box_ops.compute_box_size(boxes).repeat(1, 2)
    boxes = boxes.unflatten(1, (2, 2)).sort(1).values.flatten(1).clamp(min=0).minimum(sizes)
    is_misclassified = torch.rand(len(index)) < noise_level[:, 0]
    return ground_truth, Detections(
        boxes=(boxes.double() * 4).round() / 4,
        scores=(2 - 9 * noise_level[:, 0].sqrt() + torch.randn(len(index))).sigmoid().double().round(decimals=5),
        labels=torch.where(is_misclassified, torch.randint_like(index, class_count), ground_truth.labels[source]),
        image_index=index,
        images=ground_truth.images,
        categories=ground_truth.categories,
    )


def write_simulated_files(directory: Path, image_count: int) -> tuple[Path, Path]:
    """Write the annotations and detections of `image_count` images unless they exist, and return their paths."""
    annotations = directory / f"annotations_{image_count}.json"
    detections = directory / f"detections_{image_count}.json"
    if not detections.exists():
        ground_truth, simulated_detections = simulate_dataset(image_count)
        rows = zip(
            ground_truth.image_index.tolist(),
            ground_truth.labels.tolist(),
            box_ops.xyxy_to_xywh(ground_truth.boxes).tolist(),
            strict=True,
        )
        content = {
            "info": {},
            "images": [image._asdict() for image in ground_truth.images],
            "categories": [{"id": id_, "name": name} for id_, name in enumerate(ground_truth.categories.names)],
            "annotations": [
                {"id": annotation_id, "image_id": ground_truth.images[image].id, "category_id": label, "bbox": box}
                | {"area": box[2] * box[3], "iscrowd": 0}
                for annotation_id, (image, label, box) in enumerate(rows, 1)
            ],
        }
        annotations.write_bytes(msgspec.json.encode(content))
        ctxcalib.write_detections(detections, simulated_detections)
    return annotations, detections
