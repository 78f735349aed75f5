"""The stages of a model, which a fit and `apply` run alike: rescorer, probability model, booster."""

import torch
from torch import nn

from ctxcalib.modeling.cooccurrence import CooccurrenceModel
from ctxcalib.modeling.cooccurrence.booster import build_booster
from ctxcalib.modeling.metadata import DetectorFeatureInfo
from ctxcalib.modeling.probability import ProbabilityModel, list_truncations
from ctxcalib.modeling.rescorers import Batch, FitContext, ModelSpec, Rescored, Rescorer
from ctxcalib.modeling.rescorers.context.candidates import CANDIDATE_FEATURE_COUNT
from ctxcalib.registry import RESCORERS
from ctxcalib.settings import ApplySettings
from ctxcalib.structures import Detections
from ctxcalib.structures.sources import SOURCE_WIDTH


class Pipeline(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.rescorer: Rescorer = RESCORERS.get(spec.settings.method)(spec)
        self.probability = ProbabilityModel(spec.class_count, spec.fold_count)
        self.booster = build_booster(spec.settings, spec.class_count, spec.fold_count)

    @property
    def device(self) -> torch.device:
        return self.probability.curves.score.device

    @property
    def supports_padding(self) -> bool:
        return self.rescorer.supports_padding and (self.booster is None or self.booster.supports_padding)

    @property
    def output_fields(self) -> tuple[str, ...]:
        """The fields that `forward` sets, apart from `labels`."""
        fields = ("boxes", "scores", "probability", *("accepted",) * (self.booster is not None))
        return fields + ("support",) * (self.booster is not None or self.rescorer.provides_support)

    def forward(self, batch: Batch, options: ApplySettings) -> Detections:
        """Return the batch's detections, row for row, with all output fields."""
        return self._add_decisions(self.rescorer(batch, options), batch, options)

    def fit(self, context: FitContext) -> tuple[Detections, list[str]]:
        """Fit each stage on the out-of-fold output of the one before it.

        Returns:
            What `forward` gives for the validation split under the default options, and the rescorer's notes.
        """
        notes = self.rescorer.fit(context)
        options = ApplySettings()
        ground_truth, batch, groups = context.validation
        with torch.no_grad():
            variants = [self.rescorer(batch, options)]
            variants += [self.rescorer(batch.select_rows(rows), options) for rows in list_truncations(batch.detections)]
        self.probability.fit(ground_truth, variants, batch.folds, groups)
        if self.booster is not None:
            self.booster.fit_cooccurrence(context.train.ground_truth, context.train.batch.folds)
            self.booster.fit_decisions(ground_truth, variants[0].result, batch.folds)
        with torch.no_grad():
            return self._add_decisions(variants[0], batch, options), notes

    def get_feature_widths(self) -> dict[str, int]:
        """Return the number of columns of each of the detector features that this pipeline reads."""
        required = self.spec.detector_features or DetectorFeatureInfo(False, 0)
        widths = {
            "candidate_features": required.candidates * CANDIDATE_FEATURE_COUNT,
            "roi_features": required.map_width,
            "source_features": required.source_count * SOURCE_WIDTH,
        }
        return {name: width for name, width in widths.items() if width}

    def has_required_features(self, detections: Detections) -> bool:
        columns = detections.get_columns()
        return all(
            name in columns and columns[name].shape[1] == width for name, width in self.get_feature_widths().items()
        )

    def get_cooccurrence_model(self) -> CooccurrenceModel | None:
        return self.rescorer.get_cooccurrence_model() or (self.booster.cooccurrence_model if self.booster else None)

    def _add_decisions(self, rescored: Rescored, batch: Batch, options: ApplySettings) -> Detections:
        probability = self.probability(rescored, batch.folds)
        result = rescored.result
        if self.booster is not None:
            result = self.booster(result, batch.folds, options.boost_scores)
        scores = probability.to(rescored.raw.scores.dtype) if options.probability_as_score else result.scores
        return result.replace(scores=scores, probability=probability)
