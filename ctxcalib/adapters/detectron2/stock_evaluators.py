"""Selecting and copying the evaluators that `ContextEvaluator` wraps."""

import copy
import logging
import os
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.evaluation import (
    CityscapesInstanceEvaluator,
    COCOEvaluator,
    DatasetEvaluator,
    DatasetEvaluators,
    LVISEvaluator,
    PascalVOCDetectionEvaluator,
)

from ctxcalib.adapters.common.evaluator_annotations import ANNOTATION_API_ATTRIBUTES
from ctxcalib.errors import InputError

logger = logging.getLogger("ctxcalib")


def build_dataset_evaluator(
    dataset_name: str, output_dir: str, max_dets_per_image: int | None, **coco_arguments: Any
) -> DatasetEvaluator:
    """Build the evaluator that a dataset's metadata names, as Detectron2's train_net.py does.

    Args:
        dataset_name: its metadata has `evaluator_type`, or a function `build_evaluator(dataset_name)`.
        output_dir: the directory of the result files.
        max_dets_per_image: the detection limit of a COCO or LVIS evaluator; None for its default.
        coco_arguments: further arguments of COCOEvaluator, which is the default.

    Returns:
        The evaluator.
    """
    metadata = MetadataCatalog.get(dataset_name)
    if build_evaluator := metadata.get("build_evaluator"):
        return build_evaluator(dataset_name)
    evaluator_type = metadata.get("evaluator_type", "coco")
    if evaluator_type == "lvis":
        return LVISEvaluator(dataset_name, output_dir=output_dir, max_dets_per_image=max_dets_per_image)
    if evaluator_type == "pascal_voc":
        return PascalVOCDetectionEvaluator(dataset_name)
    if evaluator_type == "cityscapes_instance":
        return CityscapesInstanceEvaluator(dataset_name)
    if evaluator_type != "coco":
        logger.warning(
            "the dataset %s has evaluator_type=%r, and is evaluated with COCOEvaluator only; "
            "for another evaluator, set `build_evaluator` in its metadata",
            dataset_name,
            evaluator_type,
        )
    return COCOEvaluator(dataset_name, output_dir=output_dir, max_dets_per_image=max_dets_per_image, **coco_arguments)


def list_evaluators(evaluator: Any) -> list[Any]:
    """Flatten a list of evaluators, or a DatasetEvaluators."""
    parts = evaluator._evaluators if isinstance(evaluator, DatasetEvaluators) else evaluator
    return [leaf for part in parts for leaf in list_evaluators(part)] if isinstance(parts, list | tuple) else [parts]


def copy_for_context(evaluator: DatasetEvaluator) -> DatasetEvaluator:
    """Return a deep copy that shares the annotations of `evaluator`, and writes to the subdirectory `context`."""
    shared = (
        getattr(part, name, None)
        for part in list_evaluators(evaluator)
        for name in (*ANNOTATION_API_ATTRIBUTES, "_metadata")
    )
    try:
        copied = copy.deepcopy(evaluator, {id(value): value for value in shared if value is not None})
    except TypeError as error:
        raise InputError(
            f"cannot copy {type(evaluator).__name__} for the rescored detections: {error}; "
            "create that attribute in its reset(), or define __deepcopy__"
        ) from error
    for part in list_evaluators(copied):
        for name in ("_output_dir", "output_dir"):
            if directory := vars(part).get(name):
                subdirectory = os.path.join(directory, "context")
                setattr(part, name, type(directory)(subdirectory))
                # A custom evaluator may have created its directory in its constructor.
                if os.path.isdir(directory):
                    os.makedirs(subdirectory, exist_ok=True)
    return copied
