"""Converting Detectron2's inputs, outputs and datasets to ctxcalib's structures."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, BoxMode

from ctxcalib.adapters.common.box_format import reject_rotated_boxes
from ctxcalib.adapters.common.ground_truth import Annotation, ImageRecord, build_ground_truth
from ctxcalib.adapters.common.predictions import EXTRA_FIELDS, Prediction
from ctxcalib.adapters.detectron2.voc import is_voc_dataset, mark_difficult_objects
from ctxcalib.errors import InputError
from ctxcalib.evaluation.masks_and_keypoints import encode_masks_and_keypoints
from ctxcalib.io.ids import normalize_id
from ctxcalib.structures import Categories, GroundTruth, Image
from ctxcalib.structures.categories import Id

Record = dict[str, Any]

# Present once the hook has processed an image. Its value is whether the model was fitted on that image.
FITTED_KEY = "context_fitted"
# Holds the unfiltered instances if an option sets a threshold.
ALL_INSTANCES_KEY = "all_instances"


def get_batched_inputs(args: tuple, kwargs: dict[str, Any]) -> list[Record]:
    """Return `batched_inputs` from the arguments of a detector call."""
    return args[0] if args else kwargs["batched_inputs"]


def _parse_image_id(raw_id: Any) -> Id:
    # The VOC loader's ids are numpy strings, which cannot be encoded as JSON.
    return normalize_id(raw_id.item() if isinstance(raw_id, np.generic) else raw_id)


def _get_all_instances(output: Record) -> Any:
    return output[ALL_INSTANCES_KEY if ALL_INSTANCES_KEY in output else "instances"]


def read_predictions(inputs: Sequence[Record], outputs: Iterable[Record], with_masks: bool = False) -> list[Prediction]:
    """Return one prediction for each image. `with_masks` also encodes its masks and keypoints."""
    predictions = []
    for record, output in zip(inputs, outputs, strict=True):
        instances = _get_all_instances(output)
        reject_rotated_boxes(instances.pred_boxes.tensor)
        fields = {"boxes": instances.pred_boxes.tensor, "scores": instances.scores, "labels": instances.pred_classes}
        fields |= {name: instances.get(name) for name in EXTRA_FIELDS if instances.has(name)}
        height, width = map(int, instances.image_size)
        image = Image(_parse_image_id(record.get("image_id", 0)), width, height, str(record.get("file_name", "")))
        masks_and_keypoints = (
            encode_masks_and_keypoints(*map(instances.get_fields().get, ("pred_masks", "pred_keypoints")))
            if with_masks
            else ()
        )
        predictions.append(Prediction(image, fields, output.get(FITTED_KEY, False), masks_and_keypoints))
    return predictions


def write_prediction(output: Record, prediction: Prediction) -> None:
    """Replace `output`'s instances, row for row, with new ones that share their masks and keypoints."""
    fields = dict(prediction.fields)
    fields["pred_boxes"] = Boxes(fields.pop("boxes"))
    fields["pred_classes"] = fields.pop("labels")
    old_instances = _get_all_instances(output)
    output["instances"] = new_instances = type(old_instances)(
        old_instances.image_size, **(old_instances.get_fields() | fields)
    )
    if "kept" in fields:
        output[ALL_INSTANCES_KEY] = new_instances
        output["instances"] = new_instances[fields["kept"]]
    output[FITTED_KEY] = prediction.is_fitted


def copy_with_prediction(output: Record, prediction: Prediction) -> Record:
    """Return a shallow copy of `output` that holds `prediction`."""
    copied = copy.copy(output)
    write_prediction(copied, prediction)
    return copied


def _get_metadata_categories(name: str) -> Categories | None:
    """Return the categories by ascending id, or None. A dataset registered from JSON has none until it is loaded."""
    metadata = MetadataCatalog.get(name)
    if metadata.get("thing_classes") is None:
        return None
    labels = metadata.get("thing_dataset_id_to_contiguous_id")
    if labels is None:
        return Categories.from_names(metadata.thing_classes)
    return Categories(tuple(map(normalize_id, sorted(labels, key=labels.get))), tuple(metadata.thing_classes))


def load_categories(name: str) -> Categories:
    """Return the categories of dataset `name`, loading it if necessary."""
    if _get_metadata_categories(name) is None:
        DatasetCatalog.get(name)
    categories = _get_metadata_categories(name)
    if categories is None:
        raise InputError(f"the dataset {name} names no classes; set its `thing_classes` in the MetadataCatalog")
    return categories


def load_dataset_ground_truth(name: str) -> GroundTruth:
    """Read the annotations from the catalog, since the test mapper drops them."""
    records = [
        ImageRecord(
            Image(
                _parse_image_id(record["image_id"]), record["width"], record["height"], str(record.get("file_name", ""))
            ),
            list(map(_parse_annotation, record.get("annotations", []))),
            record,
        )
        for record in DatasetCatalog.get(name)
    ]
    categories = load_categories(name)
    if is_voc_dataset(name):
        records = mark_difficult_objects(name, records, categories.names)
    return build_ground_truth(records, categories, MetadataCatalog.get(name).get("json_file"))


def load_train_annotations(names: str | Iterable[str]) -> list[GroundTruth]:
    """Read the datasets of `names`, which is `DATASETS.TRAIN` or a lazy config's `dataset.names`."""
    return [load_dataset_ground_truth(name) for name in ([names] if isinstance(names, str) else names)]


def _parse_annotation(row: Record) -> Annotation:
    box = BoxMode.convert([float(value) for value in row["bbox"]], row["bbox_mode"], BoxMode.XYXY_ABS)
    masks_and_keypoints = {name: row.get(name) for name in ("segmentation", "keypoints")}
    return Annotation(
        box, int(row["category_id"]), bool(row.get("iscrowd")), masks_and_keypoints, bool(row.get("ignore"))
    )
