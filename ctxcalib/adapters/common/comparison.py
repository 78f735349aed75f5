"""Raw and rescored results from one pass of the detector."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tabulate import tabulate

from ctxcalib.adapters.common.distributed import gather
from ctxcalib.adapters.common.model_selection import find_model_file, log_active_model
from ctxcalib.adapters.common.predictions import Prediction, rescore, to_detections
from ctxcalib.calibrator import Calibrator
from ctxcalib.evaluation import evaluate
from ctxcalib.evaluation.coco_ap import COCO_METRIC_NAMES
from ctxcalib.evaluation.summary import format_table
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.settings import ApplySettings, parse_settings
from ctxcalib.structures import Categories, Detections, GroundTruth

logger = logging.getLogger("ctxcalib")

# In `EvaluationResult.metrics`, this precedes the keys of the framework's evaluator, whose values keep its units.
_EVALUATOR_PREFIX = "evaluator/"


@dataclass
class EvaluationResult:
    """A test run's detections and metrics (unrounded points), keyed by `raw` and, if a model was applied, `context`."""

    detections: dict[str, Detections]
    metrics: dict[str, dict[str, float]]
    fitted_image_count: int
    ground_truth: GroundTruth | None
    max_detections: int | None

    def compute_metrics(self) -> None:
        for variant, detections in self.detections.items():
            if self.ground_truth is not None:
                variant_metrics = evaluate(
                    self.ground_truth, detections, self.detections["raw"], max_detections=self.max_detections
                )
                self.metrics.setdefault(variant, {}).update(variant_metrics)

    def restrict_to_categories(self, categories: Categories) -> None:
        """Keep only the annotated `categories`, under their ids. AP never included the other classes."""
        is_subset = len(categories) < len(self.detections["raw"].categories)
        self.detections = {
            variant: detections.filter_by_categories(categories) for variant, detections in self.detections.items()
        }
        self.ground_truth = self.ground_truth and self.ground_truth.filter_by_categories(categories)
        if is_subset:
            self.compute_metrics()

    def update_ap_metrics(self, variant: str, metrics: Mapping[str, float], prefix: str = "") -> None:
        """Overwrite the AP metrics of `variant` with the framework's, which follow its evaluator's settings."""
        if variant in self.metrics:
            self.metrics[variant] |= {prefix + name: metrics[name] for name in COCO_METRIC_NAMES if name in metrics}

    def add_evaluator_metrics(self, variant: str, results: Mapping[str, Any]) -> None:
        """Add the numbers among the possibly nested `results` of the framework's evaluator, if `variant` exists."""
        if variant in self.detections and (values := _flatten_results(results, _EVALUATOR_PREFIX)):
            self.metrics.setdefault(variant, {}).update(values)

    def get_box_metrics(self) -> dict[str, dict[str, float]]:
        """Return `metrics` without those of `add_evaluator_metrics`."""
        return {
            variant: values
            for variant, metrics in self.metrics.items()
            if (values := {name: value for name, value in metrics.items() if not name.startswith(_EVALUATOR_PREFIX)})
        }

    def get_scalars(self) -> dict[str, float]:
        """Return the values for the framework's logs. The AP keys are present even if no model was applied."""
        scalars = {"fitted_images": float(self.fitted_image_count)}
        if box_metrics := self.get_box_metrics():
            raw = box_metrics["raw"]
            context = box_metrics.get("context", raw)
            scalars |= {"raw_AP": raw["AP"], "context_AP": context["AP"], "gain": context["AP"] - raw["AP"]}
            for variant, metrics in box_metrics.items():
                scalars |= {
                    f"{variant}_{name}": value
                    for name, value in metrics.items()
                    if name not in COCO_METRIC_NAMES and "_AP" not in name
                }
        return scalars

    def _format_evaluator_table(self) -> str:
        names = dict.fromkeys(name for metrics in self.metrics.values() for name in metrics)
        rows = [
            [name.removeprefix(_EVALUATOR_PREFIX), *(metrics.get(name) for metrics in self.metrics.values())]
            for name in names
            if name.startswith(_EVALUATOR_PREFIX)
        ]
        return tabulate(rows, ["the config's evaluator", *self.metrics], floatfmt=".3f") if rows else ""

    def _format_overlap_note(self) -> str:
        if not self.fitted_image_count:
            return ""
        return (
            f"{self.fitted_image_count} of these {len(self.detections['raw'].images)} images were used to fit the "
            "context model. Their metrics are out of fold: each was rescored by a fold model not trained on it."
        )

    def __str__(self) -> str:
        box_metrics = self.get_box_metrics()
        tables = [format_table(box_metrics) if box_metrics else "", self._format_evaluator_table()]
        text = "\n\n".join(filter(None, tables)) or "The dataset has no annotations to evaluate against."
        return f"{text}\n{self._format_overlap_note()}".rstrip()


def _flatten_results(results: Mapping[str, Any], prefix: str) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            values |= _flatten_results(value, f"{prefix}{name}/")
        elif isinstance(value, Real) or getattr(value, "shape", None) == ():
            values[f"{prefix}{name}"] = float(value)
    return values


class Comparison:
    """Accumulates an evaluation's predictions, and rescores with `model` those that no hook has processed."""

    def __init__(
        self, model: PathLike | Calibrator | None, options: Mapping[str, Any], distributed: bool = True
    ) -> None:
        self._distributed = distributed
        self._model = model.configure(**options) if isinstance(model, Calibrator) else model
        parse_settings(ApplySettings, options)
        self._options = options
        self._predictions: list[Prediction] = []

    def reset(self) -> None:
        self._predictions = []

    def add(self, predictions: Sequence[Prediction], categories: Categories, is_hooked: bool) -> Sequence[Prediction]:
        """Record one batch.

        Args:
            predictions: one for each image.
            categories: what the labels index.
            is_hooked: whether a postprocessing hook has already processed them.

        Returns:
            The predictions, rescored if there is a model.
        """
        if self._model and not is_hooked:
            if not isinstance(self._model, Calibrator):
                path = find_model_file(str(self._model), None)
                self._model = Calibrator.load(path, **self._options)
                log_active_model(path)
            predictions = rescore(predictions, self._model, categories)
        elif not is_hooked and not self._predictions:
            logger.warning("the evaluator has no `model` and the detector no context hook, so no context is applied")
        self._predictions += map(Prediction.copy_to_cpu, predictions)
        return predictions

    def finish(
        self, categories: Categories, ground_truth: GroundTruth | None, max_detections: int | None
    ) -> EvaluationResult:
        """Gather the predictions of all ranks and evaluate them. Every rank must call this."""
        by_rank = gather(self._predictions) if self._distributed else [self._predictions]
        # Samplers pad with repeated images, which count once.
        predictions = list({prediction.image.id: prediction for part in by_rank for prediction in part}.values())
        self.reset()
        detections = {"raw": to_detections([prediction.get_raw() for prediction in predictions], categories)}
        if any(prediction.is_rescored for prediction in predictions):
            detections["context"] = to_detections(
                [prediction.apply_threshold() for prediction in predictions], categories
            )
        evaluation_result = EvaluationResult(
            detections, {}, sum(prediction.is_fitted for prediction in predictions), ground_truth, max_detections
        )
        evaluation_result.compute_metrics()
        return evaluation_result
