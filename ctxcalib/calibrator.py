"""`Calibrator`: the fitted model that users hold. Shapes: D detections, I images."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from ctxcalib.errors import InputError, format_examples
from ctxcalib.evaluation.class_thresholds import ClassThreshold
from ctxcalib.evaluation.thresholds import Criterion, Threshold
from ctxcalib.io.atomic_write import PathLike
from ctxcalib.io.image_reader import ImageReader, ImageSource
from ctxcalib.io.image_sizes import complete_image_sizes
from ctxcalib.io.safetensors_file import load_tensors, save_tensors
from ctxcalib.modeling.drift import DriftMonitor
from ctxcalib.modeling.embedder_loader import attach_backbone
from ctxcalib.modeling.image_features import EMBEDDERS, Embedder
from ctxcalib.modeling.inference import Inference, InputCheck, RunnerCache, find_image_folds
from ctxcalib.modeling.input_checks import check_model_input, check_raw_detections
from ctxcalib.modeling.metadata import FORMAT_VERSION, ModelMetadata
from ctxcalib.modeling.migrations import migrate_model
from ctxcalib.modeling.operating_curves import get_criterion
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers import ModelSpec
from ctxcalib.modeling.single_image_runner import is_single_image
from ctxcalib.modeling.source_checks import check_source_order, require_distinct, require_source_count
from ctxcalib.modeling.summary import format_summary
from ctxcalib.modeling.train_loop import use_seed
from ctxcalib.runtime.devices import copy_to_device, select_float64_device
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads
from ctxcalib.settings import ApplySettings, DetectorFeatureMode, parse_settings, update_settings
from ctxcalib.structures import Categories, Detections
from ctxcalib.structures.sources import merge_sources

logger = logging.getLogger("ctxcalib")


class Calibrator(nn.Module):
    """A fitted model. Call it on `Detections` to get rescored ones, row for row, on the same device.

    Attributes:
        header: the model file's metadata.
        options: how the model is applied; see `configure`.
        pipeline: the fitted stages.
        fallback_pipeline: if `pipeline` reads the detector's features, optionally one for detections without them.
        embedder: computes the image features of both, if the model uses images.
    """

    def __init__(
        self,
        header: ModelMetadata,
        pipeline: Pipeline,
        fallback_pipeline: Pipeline | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        super().__init__()
        self.header = header
        self.options = ApplySettings()
        self.pipeline = pipeline
        self.fallback_pipeline = fallback_pipeline
        self.embedder = embedder
        self._warnings: set[str] = set()
        self._thresholds: dict[Pipeline, list[float]] = {}
        self._runners = RunnerCache()
        self._drift_monitor = DriftMonitor(header.input_statistics)

    @property
    def categories(self) -> Categories:
        return self.header.categories

    @property
    def detector_classes(self) -> Categories:
        """What the detector's labels meant in the fit. The model may cover only some of them."""
        names = self.header.detector.classes if self.header.detector else []
        return self.categories if tuple(names) in ((), self.categories.names) else Categories.from_names(names)

    @property
    def detector_feature_mode(self) -> DetectorFeatureMode:
        """Which of the detector's internal features the model reads."""
        features = self.header.evidence
        return "none" if features is None else "maps" if features.map_width else "candidates"

    @property
    def is_compute_bound(self) -> bool:
        """Whether the model has a large network, which gains from a GPU and may run in reduced precision."""
        return self.embedder is not None or self.pipeline.rescorer.is_compute_bound

    def save(self, path: PathLike) -> None:
        """Write the model as one safetensors file."""
        header = msgspec.structs.replace(self.header, format_version=FORMAT_VERSION)
        save_tensors(path, "model", header, self.state_dict(), large_fields=("fitted_images", "holdout_images"))

    @classmethod
    def load(cls, path: PathLike, **options: Any) -> "Calibrator":
        """Read a model file of any format up to the current one.

        Args:
            path: the model file.
            options: as in `configure`.
        """
        header, tensors = load_tensors(path, "model", ModelMetadata, FORMAT_VERSION, migrate_model)
        spec = ModelSpec.from_metadata(header)
        has_fallback = header.evidence is not None and header.evidence.fallback_summary is not None
        with use_seed(0):
            fallback_pipeline = Pipeline(spec._replace(detector_features=None)) if has_fallback else None
            embedder = None
            if header.backbone:
                embedder = EMBEDDERS[header.backbone.embedder](header.backbone, header.settings, spec.class_count)
            calibrator = cls(header, Pipeline(spec), fallback_pipeline, embedder)
        try:
            calibrator.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError(f"{path} is damaged: its weights do not match its settings; refit the model") from error
        return calibrator.configure(**options)

    def configure(self, **options: Any) -> "Calibrator":
        """Change how the model is applied, and return it. `options` are fields of `ApplySettings`."""
        settings = update_settings(self.options, options)
        if settings.boost_scores and self.pipeline.booster is None:
            raise InputError("boost_scores needs a booster, but the model was fitted with booster='none'")
        if settings != self.options:
            # An unsupported minimum is refused here, before any long work.
            self._thresholds = {self.pipeline: self._select_thresholds(self.pipeline, settings)}
        self.options = settings
        return self

    def threshold(
        self, precision: float | None = None, *, recall: float | None = None, on_probability: bool = False
    ) -> Threshold:
        """Return one threshold for all classes, with its out-of-fold precision and recall.

        Args:
            precision, recall: a minimum, which holds at the `confidence` option. Neither selects the best F1.
            on_probability: whether the threshold applies to `probability` instead of the score.
        """
        minimums = {"min_precision": precision, "min_recall": recall, "confidence": self.options.confidence}
        criterion = get_criterion(parse_settings(ApplySettings, minimums)) or Criterion()
        return self.pipeline.probability.curves.find_threshold(criterion, on_probability)

    def get_class_thresholds(self) -> dict[str, ClassThreshold]:
        """Return, by class name, the thresholds on `probability` that `per_class` gives with the current options."""
        thresholds = self.pipeline.probability.curves.find_class_thresholds(get_criterion(self.options) or Criterion())
        return dict(zip(self.categories.names, thresholds, strict=True))

    def kept(self, result: Detections) -> Tensor | None:
        """Return (D,) which rows of this model's output pass the options' threshold; None if they set none."""
        if get_criterion(self.options) is None or result.probability is None:
            return None
        pipeline = self.pipeline if self.pipeline.has_required_features(result) else self.fallback_pipeline
        thresholds = self.list_label_thresholds(pipeline or self.pipeline, result.categories)
        if not self.options.per_class:
            return result.probability >= thresholds[-1]
        return result.probability >= copy_to_device(thresholds, result.probability)[result.labels]

    def list_label_thresholds(self, pipeline: Pipeline, categories: Categories) -> list[float]:
        """Return the options' thresholds: with `per_class`, one for each of `categories`; and then the pooled one."""
        if pipeline not in self._thresholds:
            self._thresholds[pipeline] = self._select_thresholds(pipeline, self.options)
        thresholds = self._thresholds[pipeline]
        if not self.options.per_class:
            return thresholds
        return [thresholds[label] for label in (*categories.map_labels_to(self.categories), -1)]

    def _select_thresholds(self, pipeline: Pipeline, options: ApplySettings) -> list[float]:
        """Return each class's threshold if `per_class` is set, and then the pooled one, which unknown classes get."""
        if (criterion := get_criterion(options)) is None:
            return []
        curves = pipeline.probability.curves
        pooled_value = curves.find_threshold(criterion, on_probability=True).value
        by_class = curves.find_class_thresholds(criterion) if options.per_class else []
        if names := [
            name for name, item in zip(self.categories.names, by_class, strict=False) if not item.is_guaranteed
        ]:
            self.warn_once(
                f"{criterion} is not guaranteed for {len(names)} of the {len(by_class)} classes, whose data in the fit "
                f"does not support it, so they borrow from the curve of all classes: {format_examples(names, 80)}"
            )
        return [*(item.value for item in by_class), pooled_value]

    def log_drift(self, raw: Detections) -> None:
        """Record a batch of a long run's raw detections, and log if the latest images have drifted from the fit's."""
        if message := self._drift_monitor.observe(raw, self.categories):
            logger.warning(message)

    def summary(self) -> str:
        """Describe what the fit measured."""
        return format_summary(self.header, self.threshold(), self.threshold(on_probability=True))

    def find_fitted_images(self, detections: Detections) -> list[bool]:
        """Return, for each image of the raw `detections`, whether it was in the fit."""
        return [fold >= 0 for fold in find_image_folds(detections, self.header).folds]

    def lookup_folds(self, detections: Detections) -> Tensor:
        """Return the (I,) `Batch.folds` of the raw `detections`."""
        return detections.labels.new_tensor(find_image_folds(detections, self.header).folds)

    def merge(self, sources: Sequence[Detections], names: Sequence[str] = ()) -> tuple[Detections, Tensor]:
        """Check the raw detections of each of the fit's sources, and join them into the rows that the model rescores.

        Args:
            sources: in the fit's order. Each lists the same images.
            names: their files' names, if they have any.

        Returns:
            D rows, and (D,) the row that each comes from, as an ascending index into the concatenated `sources`.
        """
        fitted = self.header.sources
        require_source_count(fitted, len(sources))
        first = sources[0]
        if not fitted:
            return first, torch.arange(len(first))
        for source in sources:
            check_raw_detections(source)
        sources = [source.with_images(first.images).with_categories(first.categories, "source 1") for source in sources]
        require_distinct(sources)
        if not self.options.allow_other_detector:
            check_source_order(fitted, sources, names)
        is_used = [source.is_used for source in fitted]
        if all(is_used):
            return merge_sources(sources)
        index = is_used.index(True)
        return sources[index], sum(map(len, sources[:index])) + torch.arange(len(sources[index]))

    def forward(self, detections: Detections | Sequence[Detections], images: ImageSource | None = None) -> Detections:
        """Rescore a detector's raw output.

        Args:
            detections: D rows of any number of images; or for a model of several sources, such rows from each.
            images: for a model that was fitted with images: their directory, or an RGB array or PIL image for each.

        Returns:
            The D rows with new boxes and scores, `probability` and, with a booster, `accepted` and `support`. Several
            sources give one row for each object.
        """
        if not isinstance(detections, Detections) or self.header.sources:
            sources = [detections] if isinstance(detections, Detections) else detections
            detections, _ = self.merge([complete_image_sizes(source, images) for source in sources])
        return self.rescore_rows(detections, images)

    def rescore_rows(self, detections: Detections, images: ImageSource | None = None) -> Detections:
        """As `forward`, for the rows that `merge` returns."""
        detections = complete_image_sizes(detections, images)
        return self.run(detections, images, partial(check_model_input, metadata=self.header, options=self.options))[0]

    @torch.no_grad()
    def run(
        self, detections: Detections, images: ImageSource | ImageReader | None, check: InputCheck = Detections.check
    ) -> tuple[Detections, list[int]]:
        """As `forward`, with the caller's own `check`, which may get a CPU copy. Also return each image's fold."""
        if (device := select_float64_device(detections.device)) != detections.device:
            result, folds = self.run(detections.to(device), images, check)
            return result.to(detections.device), folds
        if not len(detections):
            empty = detections.scores.float()[:, None]
            widths = self.pipeline.get_feature_widths()
            detections = detections.replace(**{name: empty.expand(0, width) for name, width in widths.items()})
        pipeline = self._select_pipeline(detections)
        if pipeline.device != device:
            self.to(device)
        inference = Inference(pipeline, self.header, self.options, check, self.warn_once)
        with disable_autocast_and_dynamic_threads(device):
            if self.embedder is None and pipeline.supports_padding and is_single_image(detections):
                return inference.run_single_image(detections, self._runners)
            return inference.run_in_chunks(detections, self.embedder, partial(self._open_images, images=images))

    def _apply(self, *args: Any, **kwargs: Any) -> "Calibrator":
        # A recording holds the addresses of the weights, which `to` replaces.
        self._runners = RunnerCache()
        return super()._apply(*args, **kwargs)

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    def _open_images(self, detections: Detections, images: ImageSource | ImageReader | None) -> ImageReader:
        """Check the image files and load the backbone."""
        assert self.embedder is not None
        if images is None:
            raise InputError("the model was fitted with images and needs them; give their directory with --images")
        reader = images if isinstance(images, ImageReader) else ImageReader(detections.images, images)
        reader.check(detections)
        train_files = self.embedder.info.train_files
        if train_files and not reader.compute_file_hashes().isdisjoint(train_files):
            self.warn_once("the image head was trained on some of these images, so a gain measured on them is too high")
        attach_backbone(self.embedder, self.options)
        return reader

    def _select_pipeline(self, detections: Detections) -> Pipeline:
        if self.pipeline.has_required_features(detections):
            return self.pipeline
        if self.fallback_pipeline is None:
            require_source_count(self.header.sources, 1)
            raise InputError(
                f"the model was fitted with evidence={self.detector_feature_mode!r}, but the detections lack those "
                "features; run it through the detector hook, or refit with evidence='none'"
            )
        self.warn_once("the detections lack the detector's features, so the fallback model is used, which gains less")
        return self.fallback_pipeline


def get_default_model_path(checkpoint: PathLike) -> Path:
    """Return the path of the model that belongs to a detector's `checkpoint`."""
    return Path(checkpoint).with_suffix(".ctxcalib.safetensors")
