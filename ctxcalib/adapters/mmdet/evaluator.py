"""The evaluator wrapper."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric, Evaluator
from mmengine.logging import MMLogger

from ctxcalib.adapters.common.comparison import Comparison, EvaluationResult
from ctxcalib.adapters.common.concatenation import JoinedDataset
from ctxcalib.adapters.common.distributed import gather
from ctxcalib.adapters.common.evaluator_annotations import (
    fill_optional_fields,
    find_annotation_api,
    parse_api_annotations,
)
from ctxcalib.adapters.common.ground_truth import ImageRecord, build_ground_truth
from ctxcalib.adapters.common.logs import forward_logs
from ctxcalib.adapters.common.predictions import Prediction
from ctxcalib.adapters.mmdet.convert import (
    FITTED_KEY,
    get_all_instances,
    get_instance_fields,
    order_categories,
    read_predictions,
    read_sample_annotations,
)
from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.evaluation.detection_limit import COCO_MAX_DETECTIONS
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.structures import Categories, GroundTruth

_METRIC_KEYS = {"AP": "mAP", "AP50": "mAP_50", "AP75": "mAP_75", "APs": "mAP_s", "APm": "mAP_m", "APl": "mAP_l"}
# The arguments by which MMDetection's metrics name their output files.
_OUTPUT_ARGUMENTS = ("outfile_prefix", "out_file_path", "outfile_path")


class EvaluatorPair(BaseMetric):
    """Runs one evaluator on the raw detections, and an equal one on the rescored detections.

    ctxcalib's own metrics take their ground truth from the evaluator's annotation file. Without one, they take it
    from `dataset`, or else from the samples.

    Attributes:
        max_detections: the limit of ctxcalib's own metrics, which is that of CocoMetric's mAP; None for the default.
    """

    default_prefix = "ctxcalib"

    def __init__(
        self, raw: Evaluator, context: Evaluator, comparison: Comparison, dataset: JoinedDataset | None = None
    ) -> None:
        super().__init__()
        self._raw = raw
        self._context = context
        self._comparison = comparison
        self._dataset = dataset
        for metric in (*raw.metrics, *context.metrics):
            fill_optional_fields(metric)
        # A subclass such as MultiDatasetsEvaluator gives each metric, and so each file, a part of the images.
        self._is_single_dataset = type(raw) is Evaluator
        apis = map(find_annotation_api, raw.metrics if self._is_single_dataset else [])
        self._api = None if dataset and dataset.unique_ids else next(filter(None, apis), None)
        # Without a file, CocoMetric joins annotations and detections on the samples' ids.
        self._needs_unique_ids = self._is_single_dataset and any(
            type(metric) is CocoMetric and not find_annotation_api(metric) for metric in raw.metrics
        )
        self._sample_records: list[ImageRecord] = []
        self.max_detections = find_max_detections(raw.metrics)
        self.evaluation_result: EvaluationResult | None = None

    @BaseMetric.dataset_meta.setter
    def dataset_meta(self, meta: Any) -> None:
        # A ConcatDataset whose parts differ in their metainfo has a list.
        self._dataset_meta = meta[0] if isinstance(meta, list) else meta
        for evaluator in (self._raw, self._context):
            evaluator.dataset_meta = self._dataset_meta if self._is_single_dataset else meta

    @cached_property
    def _ground_truth(self) -> GroundTruth | None:
        if self._api:
            return parse_api_annotations(self._api)
        return self._dataset.ground_truth if self._dataset else None

    @cached_property
    def _categories(self) -> Categories:
        classes = self.dataset_meta["classes"]
        if self._ground_truth is None:
            return Categories.from_names(classes)
        return order_categories(self._ground_truth.categories, classes if self._api else None)

    @forward_logs(MMLogger.get_current_instance)
    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        predictions: Sequence[Prediction] = read_predictions(data_samples)
        if self._dataset and self._dataset.unique_ids:
            predictions = self._dataset.assign_unique_ids(predictions)
            if self._needs_unique_ids:
                pairs = zip(data_samples, predictions, strict=True)
                data_samples = [sample | {"img_id": prediction.image.id} for sample, prediction in pairs]
        elif self._ground_truth is None:
            predictions = list(map(self._record_annotations, data_samples, predictions))
        predictions = self._comparison.add(predictions, self._categories, FITTED_KEY in data_samples[0])
        raw_predictions = [prediction.get_raw() for prediction in predictions]
        for evaluator, rows in ((self._raw, raw_predictions), (self._context, predictions)):
            evaluator.process(data_samples=list(map(_copy_with_prediction, data_samples, rows)), data_batch=data_batch)

    def _record_annotations(self, sample: dict[str, Any], prediction: Prediction) -> Prediction:
        # The parts of a ConcatDataset may share ids.
        image = prediction.image._replace(id=f"{prediction.image.id} {prediction.image.file_name}")
        self._sample_records.append(ImageRecord(image, read_sample_annotations(sample), {}))
        return prediction._replace(image=image)

    def _collect_ground_truth(self) -> GroundTruth | None:
        records = [record for rank_records in gather(self._sample_records) for record in rank_records]
        self._sample_records = []
        if any(getattr(metric, "format_only", False) for metric in self._raw.metrics):
            return None
        return (build_ground_truth(records, self._categories) if records else self._ground_truth) or None

    @forward_logs(MMLogger.get_current_instance)
    def evaluate(self, size: int) -> dict[str, Any]:
        result = self._comparison.finish(self._categories, self._collect_ground_truth(), self.max_detections)
        self.evaluation_result = result
        raw = context = self._raw.evaluate(size)
        if "context" in result.detections:
            # CocoMetric omits its keys if a threshold leaves no detection, and `save_best` may name one of them.
            context = dict.fromkeys(raw, 0.0) | self._context.evaluate(size)
        else:
            for metric in self._context.metrics:
                metric.results.clear()
        if not raw:
            # No detections, or `format_only`. CheckpointHook skips `save_best` only if there is no key at all.
            return {}
        for variant, values in (("raw", raw), ("context", context)):
            result.update_ap_metrics(variant, self._get_mask_ap(values), "segm_")
            result.add_evaluator_metrics(variant, values)
        MMLogger.get_current_instance().info(f"Results without and with context:\n{result}")
        renamed = {self._get_context_key(key): value for key, value in context.items()}
        return raw | renamed | {f"{self.prefix}/{name}": value for name, value in result.get_scalars().items()}

    def _get_mask_ap(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Return the mask AP among an evaluator's `values`, in points."""
        return {
            name: 100 * value
            for metric in self._raw.metrics
            for name, key in _METRIC_KEYS.items()
            if (value := values.get(f"{metric.prefix}/segm_{key}", -1)) >= 0
        }

    def _get_context_key(self, key: str) -> str:
        return f"context/{key}"

    def compute_metrics(self, results: list) -> dict[str, float]:
        raise InputError(
            f"{type(self).__name__} cannot be a metric of an evaluator that bypasses its evaluate(), such as "
            "MultiDatasetsEvaluator; use the plain metrics there, and compare with `ctxcalib test --with-context`"
        )


@METRICS.register_module()
class ContextMetric(EvaluatorPair):
    """Two copies of a metric on one pass of the detector.

    Raw results keep their usual keys (`pascal_voc/mAP`); those with context are `context/mAP` and so on.
    `ctxcalib/` has COCO's box AP, in points and unrounded.

    Args:
        metric_type: the wrapped metric's `type`.
        model: rescores detections that no hook has processed.
        options: how to apply it: the fields of `ApplySettings`.
        arguments: those of the wrapped metric. Rescored result files go to `outfile_prefix.context.*`.
    """

    def __init__(
        self,
        metric_type: Any,
        model: PathLike | Calibrator | None = None,
        options: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        config = {"type": metric_type, **arguments}
        raw, context = (Evaluator(METRICS.build(row)) for row in (copy.deepcopy(config), redirect_outputs(config)))
        super().__init__(raw, context, Comparison(model, options or {}))
        self._key_prefix = f"{arguments['prefix']}_" if arguments.get("prefix") else ""
        self.prefix = f"{self._key_prefix}{self.default_prefix}"

    def _get_context_key(self, key: str) -> str:
        return f"{self._key_prefix}context/" + key.removeprefix(f"{self._raw.metrics[0].prefix}/")


@METRICS.register_module()
class ContextCocoMetric(ContextMetric):
    """`ContextMetric` for CocoMetric."""

    def __init__(
        self, model: PathLike | Calibrator | None = None, options: dict[str, Any] | None = None, **arguments: Any
    ) -> None:
        super().__init__(CocoMetric, model, options, **arguments)


def redirect_outputs(metric_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a metric's config that writes to other files, for the rescored detections."""
    config = copy.deepcopy(dict(metric_config))
    for name in filter(config.get, _OUTPUT_ARGUMENTS):
        path = str(config[name])
        stem, dot, suffix = path.rpartition(".")
        config[name] = f"{stem}.context.{suffix}" if dot and name != "outfile_prefix" else f"{path}.context"
    return config


def find_max_detections(metrics: Sequence[BaseMetric]) -> int | None:
    """Return the limit per image and class of the first COCO metric's mAP, or None for the default of 100."""
    for metric in metrics:
        if isinstance(metric, EvaluatorPair):
            return metric.max_detections
        if isinstance(metric, CocoMetric):
            # pycocotools takes mAP at 100 whatever the other limits are. Without 100 it has only mAP_50 and the
            # like, at the largest limit, which is also where COCOevalMP takes mAP.
            has_default = COCO_MAX_DETECTIONS in metric.proposal_nums and not metric.use_mp_eval
            return None if has_default else max(metric.proposal_nums)
    return None


def _copy_with_prediction(sample: dict[str, Any], prediction: Prediction) -> dict[str, Any]:
    instances = get_all_instances(sample) | get_instance_fields(prediction)
    if (kept := prediction.fields.get("kept")) is not None:
        instances = {name: field[kept] for name, field in instances.items() if torch.is_tensor(field)}
    return sample | {"pred_instances": instances}
