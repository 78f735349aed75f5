"""Conversion between other libraries' detector outputs and `Detections`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from ctxcalib.errors import InputError, format_examples
from ctxcalib.io.validation import check_pixel_coordinates
from ctxcalib.structures import Categories, Detections, Image, box_ops

# The detector's class names, as a list or by label.
Classes = Sequence[str] | Mapping[int, str]


def from_arrays(
    boxes: Any,
    scores: Any,
    labels: Any,
    image: Image | Sequence[float],
    classes: Classes,
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy",
    normalised: bool = False,
) -> Detections:
    """Convert one image's arrays to `Detections`.

    Args:
        boxes: (D, 4) in `box_format`.
        scores: (D,) in [0, 1].
        labels: (D,) indices or keys of `classes`.
        image: the image's (height, width), or an `Image` to keep its id and file name.
        classes: the detector's class names.
        box_format: the coordinates' meaning.
        normalised: whether the coordinates are fractions of the image size instead of pixels.

    Returns:
        D detections in one image.
    """
    names = dict(classes) if isinstance(classes, Mapping) else dict(enumerate(classes))
    ids = sorted(map(int, names))
    image = image if isinstance(image, Image) else Image(0, float(image[1]), float(image[0]))
    detections = Detections.from_image(
        boxes,
        scores,
        labels,
        width=image.width,
        height=image.height,
        image_id=image.id,
        file_name=image.file_name,
        categories=Categories(tuple(ids), tuple(names[key] for key in sorted(names, key=int))),
    )
    class_ids = detections.labels.new_tensor(ids)
    if len(unknown_labels := detections.labels[~torch.isin(detections.labels, class_ids)]):
        raise InputError(
            f"the labels {format_examples(unknown_labels.unique().tolist())} have no name; "
            "pass the detector's class names as `classes`"
        )
    if box_format not in ("xyxy", "xywh", "cxcywh"):
        raise InputError(f"box_format={box_format!r} is unknown; use xyxy, xywh or cxcywh")
    corners = detections.boxes if box_format == "xyxy" else box_ops.xywh_to_xyxy(detections.boxes)
    if box_format == "cxcywh":
        corners = corners - detections.boxes[:, 2:].repeat(1, 2) / 2
    if normalised:
        corners = corners * detections.image_sizes.repeat(1, 2)
    detections = detections.replace(boxes=corners, labels=torch.searchsorted(class_ids, detections.labels))
    check_pixel_coordinates(detections)
    return detections


def from_dicts(
    outputs: Sequence[Mapping[str, Any]], images: Sequence[Image | Sequence[float]], classes: Classes
) -> Detections:
    """Convert the outputs of torchvision's detectors or of Hugging Face's `post_process_object_detection`.

    Args:
        outputs: for each of I images, a dict with `boxes` (D, 4), `scores` (D,) and `labels` (D,).
        images: each image's (height, width), or its `Image`.
        classes: the detector's class names.

    Returns:
        The detections of all I images.
    """
    if len(outputs) != len(images):
        raise InputError(f"got {len(outputs)} outputs for {len(images)} images; give one (height, width) for each")
    detections = Detections.concat(
        [
            from_arrays(output["boxes"], output["scores"], output["labels"], image, classes)
            for output, image in zip(outputs, images, strict=True)
        ]
    )
    # A calibrator recognises its output by `probability`, and refuses to rescore it.
    if all("probability" in output for output in outputs):
        probabilities = [torch.as_tensor(output["probability"], device=detections.device) for output in outputs]
        detections = detections.replace(probability=torch.cat(probabilities))
    if not all(isinstance(image, Image) for image in images):
        detections = detections.replace(
            images=[image._replace(id=index) for index, image in enumerate(detections.images)]
        )
    return detections


def to_dicts(detections: Detections) -> list[dict[str, torch.Tensor]]:
    """Convert `detections` to the format that `from_dicts` reads.

    Args:
        detections: the rows of I images.

    Returns:
        I dicts of tensors, with the detector's original labels and the fields that a calibrator adds.
    """
    columns = detections.get_columns() | {
        "labels": detections.labels.new_tensor(detections.categories.ids)[detections.labels]
    }
    order = columns.pop("image_index").argsort(stable=True)
    counts = detections.count_per_image().tolist()
    split_columns = [column[order].split(counts) for column in columns.values()]
    return [dict(zip(columns, image, strict=True)) for image in zip(*split_columns, strict=True)]
