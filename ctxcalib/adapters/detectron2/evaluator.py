"""The evaluator wrapper."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, DatasetEvaluators, LVISEvaluator

from ctxcalib.adapters.common.comparison import Comparison, EvaluationResult
from ctxcalib.adapters.common.evaluator_annotations import (
    fill_optional_fields,
    find_annotation_api,
    parse_api_annotations,
)
from ctxcalib.adapters.common.logs import forward_logs
from ctxcalib.adapters.detectron2.convert import (
    FITTED_KEY,
    Record,
    copy_with_prediction,
    load_categories,
    load_dataset_ground_truth,
    read_predictions,
)
from ctxcalib.adapters.detectron2.model_hook import get_framework_logger
from ctxcalib.adapters.detectron2.stock_evaluators import copy_for_context, list_evaluators
from ctxcalib.adapters.detectron2.voc import is_voc_dataset
from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.evaluation.detection_limit import COCO_MAX_DETECTIONS
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.structures import GroundTruth


class ContextEvaluator(DatasetEvaluator):
    """Two copies of an evaluator on one pass of the detector.

    Raw results keep their usual keys (`bbox`, `segm`); those with context are `context_bbox` and so on.

    Args:
        dataset_name: the evaluated dataset.
        evaluator: the evaluator to wrap, or a list of them. By default a COCOEvaluator with the other arguments.
        model: rescores detections that no hook has processed.
        options: how to apply it: the fields of `ApplySettings`.
        tasks, distributed, output_dir, arguments: as for COCOEvaluator. Rescored files go to `output_dir/context`.

    Attributes:
        max_detections: the limit of the `ctxcalib` results, which is the evaluator's; None for the default.
    """

    def __init__(
        self,
        dataset_name: str,
        tasks: Any = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        evaluator: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
        model: PathLike | Calibrator | None = None,
        options: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        self._dataset_name = dataset_name
        self._categories = load_categories(dataset_name)
        if evaluator is None:
            evaluator = COCOEvaluator(dataset_name, tasks, distributed, output_dir, **arguments)
        elif tasks or output_dir or arguments:
            raise InputError("with `evaluator`, COCOEvaluator's arguments have no effect; pass them to that evaluator")
        self._raw = DatasetEvaluators(list(evaluator)) if isinstance(evaluator, Sequence) else evaluator
        parts = list_evaluators(self._raw)
        for part in parts:
            fill_optional_fields(part)
        # COCOEvaluator's conversion of a VOC dataset lacks the `difficult` flags.
        self._api = None if is_voc_dataset(dataset_name) else next(filter(None, map(find_annotation_api, parts)), None)
        self._context = copy_for_context(self._raw)
        distributed = distributed and all(getattr(part, "_distributed", True) for part in parts)
        self._comparison = Comparison(model, options or {}, distributed)
        self.max_detections = find_max_detections(self._raw)
        self.evaluation_result: EvaluationResult | None = None

    def reset(self) -> None:
        for part in (self._raw, self._context, self._comparison):
            part.reset()

    @forward_logs(get_framework_logger)
    def process(self, inputs: list[Record], outputs: list[Record]) -> None:
        predictions = self._comparison.add(
            read_predictions(inputs, outputs), self._categories, FITTED_KEY in outputs[0]
        )
        pairs = list(zip(outputs, predictions, strict=True))
        self._raw.process(inputs, [copy_with_prediction(output, prediction.get_raw()) for output, prediction in pairs])
        self._context.process(inputs, [copy_with_prediction(output, prediction) for output, prediction in pairs])

    @cached_property
    def _ground_truth(self) -> GroundTruth | None:
        return (
            parse_api_annotations(self._api) if self._api else load_dataset_ground_truth(self._dataset_name)
        ) or None

    @forward_logs(get_framework_logger)
    def evaluate(self) -> dict[str, Any]:
        result = self._comparison.finish(self._categories, self._ground_truth, self.max_detections)
        self.evaluation_result = result
        raw = self._raw.evaluate()
        context = self._context.evaluate() if "context" in result.detections else raw
        if not raw:
            return {}
        self._add_results(result, "raw", raw)
        self._add_results(result, "context", context or {})
        get_framework_logger().info(f"Results without and with context:\n{result}")
        renamed = {f"context_{task}": metrics for task, metrics in (context or {}).items()}
        return OrderedDict({**raw, **renamed, "ctxcalib": result.get_scalars()})

    def _add_results(self, result: EvaluationResult, variant: str, values: Mapping[str, Any]) -> None:
        """Add the evaluator's `values` to `result`. COCOEvaluator's replace the box AP that they are equal to."""
        ground_truth = self._ground_truth
        # COCOEvaluator reads neither LVIS's class lists nor a limit below 10.
        is_same_ap = (
            type(self._raw) is COCOEvaluator
            and self._api is not None
            and not (ground_truth and ground_truth.federated)
            and self.max_detections == find_max_detections(self._raw)
        )
        if is_same_ap:
            result.update_ap_metrics(variant, values.get("bbox", {}))
        else:
            result.add_evaluator_metrics(variant, values)
        if any(isinstance(part, COCOEvaluator | LVISEvaluator) for part in list_evaluators(self._raw)):
            for task in ("segm", "keypoints"):
                result.update_ap_metrics(variant, values.get(task, {}), f"{task}_")


def find_max_detections(evaluator: Any) -> int | None:
    """Return the `max_dets_per_image` of a COCO or LVIS evaluator, or of one among several; None for the default.

    COCOEvaluator applies it per image and class, and does not read TEST.DETECTIONS_PER_IMAGE.
    """
    for part in list_evaluators(evaluator):
        if isinstance(part, ContextEvaluator) and part.max_detections:
            return part.max_detections
        if isinstance(part, COCOEvaluator) and max(part._max_dets_per_image) != COCO_MAX_DETECTIONS:
            return max(part._max_dets_per_image)
        if isinstance(part, LVISEvaluator) and part._max_dets_per_image:
            return part._max_dets_per_image
    return None
