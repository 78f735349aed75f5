"""Converting MMDetection's data samples and datasets to ctxcalib's structures.

A sample is a DetDataSample in a model's hook, and the dict made from one in a metric. Both have `get`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import ConcatDataset

from ctxcalib.adapters.common.box_format import reject_rotated_boxes
from ctxcalib.adapters.common.concatenation import JoinedDataset, join_datasets
from ctxcalib.adapters.common.ground_truth import Annotation, ImageRecord, build_ground_truth
from ctxcalib.adapters.common.predictions import EXTRA_FIELDS, Fields, Prediction
from ctxcalib.errors import InputError, format_examples
from ctxcalib.evaluation.masks_and_keypoints import encode_masks_and_keypoints
from ctxcalib.io.datasets import read_image_info
from ctxcalib.io.ids import normalize_id
from ctxcalib.structures import Categories, GroundTruth, Image

# Present once the hook has processed an image. Its value is whether the model was fitted on that image.
FITTED_KEY = "context_fitted"
# Holds the unfiltered instances if an option sets a threshold.
ALL_INSTANCES_KEY = "all_instances"


def get_all_instances(sample: Any) -> Any:
    return sample.get(ALL_INSTANCES_KEY, sample.get("pred_instances"))


def read_image(sample: Any) -> Image:
    height, width = sample.get("ori_shape")[:2]
    return Image(normalize_id(sample.get("img_id", 0)), int(width), int(height), str(sample.get("img_path") or ""))


def read_sample_annotations(sample: dict[str, Any]) -> list[Annotation]:
    """Return the boxes that the test pipeline has packed into a metric's `sample`, as VOCMetric reads them."""
    if "instances" in sample:
        return [_parse_instance(row)._replace(masks_and_keypoints={}) for row in sample["instances"]]
    return [
        Annotation(box, label, is_ignored, {}, False)
        for key, is_ignored in (("gt_instances", False), ("ignored_instances", True))
        if {"bboxes", "labels"} <= (instances := sample.get(key, {})).keys()
        for box, label in zip(get_box_tensor(instances["bboxes"]).tolist(), instances["labels"].tolist(), strict=True)
    ]


def read_predictions(samples: Iterable[Any], with_masks: bool = False) -> list[Prediction]:
    """Return one prediction for each image. `with_masks` also encodes its masks and keypoints."""
    predictions = []
    for sample in samples:
        instances = get_all_instances(sample)
        reject_rotated_boxes(instances["bboxes"])
        fields = {"boxes": instances["bboxes"], "scores": instances["scores"], "labels": instances["labels"]}
        fields |= {name: instances[name] for name in EXTRA_FIELDS if name in instances}
        masks = encode_masks_and_keypoints(instances.get("masks")) if with_masks else ()
        predictions.append(Prediction(read_image(sample), fields, sample.get(FITTED_KEY, False), masks))
    return predictions


def get_instance_fields(prediction: Prediction) -> Fields:
    """Return the fields of `prediction` under the names of `pred_instances`."""
    return {"bboxes" if name == "boxes" else name: field for name, field in prediction.fields.items()}


def order_categories(file_categories: Categories, classes: Sequence[str] | None) -> Categories:
    """Return the categories in label order, which is the annotation file's whatever the order of `classes`."""
    kept = [label for label, name in enumerate(file_categories.names) if not classes or name in classes]
    return Categories(
        tuple(file_categories.ids[label] for label in kept), tuple(file_categories.names[label] for label in kept)
    )


def list_dataset_configs(dataset: Any) -> list[Any]:
    """Return the configs of a dataset's parts, without wrappers such as ConcatDataset and RepeatDataset."""
    if "dataset" in dataset:
        return list_dataset_configs(dataset["dataset"])
    if "datasets" in dataset:
        return [config for part in dataset["datasets"] for config in list_dataset_configs(part)]
    return [dataset]


def list_datasets(dataset: Any) -> list[Any]:
    """Return the parts of a built ConcatDataset, or else `dataset` alone."""
    if isinstance(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in list_datasets(part)]
    return [dataset]


def get_dataset_categories(dataset: Any) -> Categories:
    """Return the categories in label order. `dataset` may have been built with `lazy_init`."""
    classes = dataset.metainfo.get("classes")
    if isinstance(dataset, CocoDataset) and "://" not in dataset.ann_file:
        file_categories = read_image_info(dataset.ann_file).categories
        categories = order_categories(file_categories, classes)
        if classes and categories.names != tuple(classes[: len(categories)]) and len(categories) < len(classes):
            missing = format_examples(name for name in classes if name not in file_categories.names)
            raise InputError(
                f"the annotations lack the detector's classes {missing}, "
                "which would shift its labels; list every class among their categories"
            )
        return categories
    return Categories.from_names(classes or ())


def load_joined_dataset(dataset: Any) -> JoinedDataset:
    """Read the annotations of `dataset`, which may be a ConcatDataset."""
    return join_datasets(list(map(load_dataset_ground_truth, list_datasets(dataset))))


def load_dataset_ground_truth(dataset: Any) -> GroundTruth:
    records = [
        ImageRecord(
            Image(normalize_id(record["img_id"]), record["width"], record["height"], str(record["img_path"])),
            list(map(_parse_instance, record.get("instances", []))),
            record,
        )
        for record in map(dataset.get_data_info, range(len(dataset)))
    ]
    annotation_file = dataset.ann_file if isinstance(dataset, CocoDataset) else None
    return build_ground_truth(records, get_dataset_categories(dataset), annotation_file)


def _parse_instance(row: dict[str, Any]) -> Annotation:
    # CocoMetric reads `ignore_flag` as `iscrowd`.
    masks = {"segmentation": row.get("mask")}
    return Annotation(row["bbox"], row["bbox_label"], bool(row.get("ignore_flag")), masks, bool(row.get("ignore")))
