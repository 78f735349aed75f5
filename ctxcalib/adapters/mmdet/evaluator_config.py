"""Adapting a config's evaluator to the dataset that a command runs on."""

import os
from collections.abc import Iterator
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import PackDetInputs
from mmdet.evaluation import CocoMetric, VOCMetric
from mmdet.registry import DATASETS, EVALUATOR, METRICS
from mmengine.evaluator import Evaluator
from mmengine.registry import Registry

from ctxcalib.adapters.common.experiment import ExperimentOptions, warn_about_unused_evaluator
from ctxcalib.adapters.mmdet.evaluator import ContextCocoMetric, ContextMetric, find_max_detections, redirect_outputs


def resolve_type(config: Any, registry: Registry) -> Any:
    """Return the class that `config` names, or None if it is not registered."""
    return registry.get(config["type"]) if isinstance(config["type"], str) else config["type"]


def _has_type(config: Any, registry: Registry, base: type) -> bool:
    resolved = resolve_type(config, registry)
    return isinstance(resolved, type) and issubclass(resolved, base)


class EvaluatorConfig:
    """The evaluator of a config's split, without ctxcalib's wrappers.

    Attributes:
        hook_options: the `model` and `options` of the config's wrapper, as options of the hook.
    """

    def __init__(self, configured: Any, options: ExperimentOptions, datasets: list[Any]) -> None:
        """Adapt the `configured` evaluator to `datasets`, the configs of the parts, whose pipelines may change."""
        configured = configured or []
        if isinstance(configured, list | tuple):
            configured = {"metrics": configured}
        self._arguments = dict(configured) if "metrics" in configured else {"metrics": configured}
        metrics = self._arguments.pop("metrics")
        if "type" in self._arguments and resolve_type(self._arguments, EVALUATOR) is Evaluator:
            self._arguments = {}
        self.hook_options: dict[str, Any] = {}
        self._metrics = [self._unwrap_metric(row) for row in ([metrics] if isinstance(metrics, dict) else metrics)]
        self._unused_types: list[Any] = []
        if options.annotations is not None or options.split == "train":
            self._remove_dataset_specific_parts()
        self._metrics = self._metrics or [{"type": CocoMetric}]
        if not self._arguments:
            for metric in self._metrics:
                if resolve_type(metric, METRICS) is CocoMetric:
                    metric["ann_file"] = _provide_annotations(datasets)

    def _unwrap_metric(self, config: Any) -> dict[str, Any]:
        metric = dict(config)
        if resolve_type(metric, METRICS) in (ContextMetric, ContextCocoMetric):
            metric["type"] = metric.pop("metric_type", CocoMetric)
            options = metric.pop("options", None) or {}
            if model := metric.pop("model", None):
                self.hook_options = {"model": model, **options}
        return metric

    def _remove_dataset_specific_parts(self) -> None:
        """Keep the metrics that are valid on another dataset: VOCMetric reads the samples, CocoMetric a given file."""
        if self._arguments:
            self._unused_types = [self._arguments.get("type", Evaluator)]
            self._arguments = {}
            self._metrics = self._metrics[:1]
        metrics = self._metrics
        self._metrics = [row for row in metrics if resolve_type(row, METRICS) in (CocoMetric, VOCMetric)]
        self._unused_types += [row["type"] for row in metrics if row not in self._metrics]

    def find_max_detections(self) -> int | None:
        """Return the limit of the first COCO metric, without loading its annotations."""
        names = ("proposal_nums", "use_mp_eval")
        configs = [row for row in self._metrics if _has_type(row, METRICS, CocoMetric)]
        return find_max_detections(
            [CocoMetric(**{name: row[name] for name in names if name in row}) for row in configs]
        )

    def build_evaluators(self) -> tuple[Evaluator, Evaluator]:
        """Return one evaluator for the raw detections, and one for the rescored detections."""
        for unused_type in self._unused_types:
            warn_about_unused_evaluator(unused_type)
        raw, context = (
            EVALUATOR.build({"type": Evaluator, **self._arguments, "metrics": list(map(METRICS.build, metrics))})
            for metrics in (self._metrics, map(redirect_outputs, self._metrics))
        )
        return raw, context


def _provide_annotations(datasets: list[Any]) -> str | None:
    """Return CocoMetric's `ann_file`. If there is no single COCO file, make the samples carry their annotations."""
    if len(datasets) == 1 and _has_type(datasets[0], DATASETS, CocoDataset):
        return os.path.join(datasets[0].get("data_root") or "", datasets[0]["ann_file"])
    for dataset in datasets:
        for step in _find_packing_steps(dataset["pipeline"]):
            step["meta_keys"] = tuple(dict.fromkeys((*step.get("meta_keys", PackDetInputs().meta_keys), "instances")))
    return None


def _find_packing_steps(steps: Any) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, list):
            yield from _find_packing_steps(step)
        elif "PackDetInputs" in str(step["type"]):
            yield step
        else:
            yield from _find_packing_steps(step.get("transforms", []))
