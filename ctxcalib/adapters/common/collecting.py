"""Collecting a detector's raw detections on a dataset, and fitting on them."""

import logging
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from ctxcalib.adapters.common.distributed import gather, is_distributed, is_main_process, propagate_rank_errors
from ctxcalib.adapters.common.ground_truth import check_images
from ctxcalib.adapters.common.postprocessor import Postprocessor, get_postprocessor
from ctxcalib.adapters.common.predictions import Prediction, to_detections
from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.io.ids import normalize_id
from ctxcalib.runtime.fingerprint import compute_fingerprint
from ctxcalib.runtime.progress import track_progress
from ctxcalib.settings import DetectorFeatureMode, parse_fit_settings
from ctxcalib.structures import Categories, Detections, GroundTruth
from ctxcalib.training.fitting import FitResult, fit_and_validate
from ctxcalib.training.head_data import TrainSet, concat_annotations

logger = logging.getLogger("ctxcalib")

Holdout = tuple[GroundTruth, Detections]
_FLUSH_INTERVAL_SECONDS = 30


class DetectionStore(Protocol):
    """Persists the detections collected so far, in parts that hold whole images."""

    def load(self) -> list[Detections]: ...

    def add(self, part: Detections) -> None: ...


@dataclass
class DetectionCollector:
    """A detector that has the postprocessing hook, and a dataset to run it on.

    Attributes:
        predict: runs the detector on one of `batches`.
        get_image_ids: returns the image ids of one of `batches`.
        config: the config values that can affect the detections, for the cache key.
        annotated_categories: the annotated classes under the user's ids, if they differ from the detector's.
        max_detections: the limit of the framework's evaluator, if it is not the default.
        load_train_annotations: returns the annotations of each dataset that the detector was trained on.
    """

    detector: nn.Module
    ground_truth: GroundTruth
    batches: Collection[Any]
    predict: Callable[[Any], list[Prediction]]
    get_image_ids: Callable[[Any], list[Any]]
    config: Any = None
    annotated_categories: Categories | None = None
    max_detections: int | None = None
    load_train_annotations: Callable[[], list[GroundTruth]] = list

    @property
    def hook(self) -> Postprocessor:
        return require_hook(self.detector)

    def collect(self, feature_mode: DetectorFeatureMode, store: DetectionStore | None = None) -> Detections:
        """Run the detector on the dataset. Every rank must call this.

        Args:
            feature_mode: "maps" captures RoI features in addition to candidate features.
            store: a cache. Images that it holds are skipped, and new detections are added to it.

        Returns:
            The raw detections of all ranks.
        """
        parts = store.load() if store and is_main_process() else []
        cached_ids = gather({image.id for part in parts for image in part.images})[0]
        if not cached_ids.issuperset(image.id for image in self.ground_truth.images):
            logger.info("running the detector on %d images", len(self.ground_truth.images) - len(cached_ids))
            with propagate_rank_errors(), self._use_capture_mode(feature_mode):
                self._run_detector(cached_ids, parts, store)
        # Samplers pad with repeated images, which count once.
        detections = Detections.concat([part for rank_parts in gather(parts) for part in rank_parts])
        index_by_id = {image.id: index for index, image in enumerate(detections.images)}
        return detections.select_images(list(index_by_id.values())).with_images(self.ground_truth.images)

    def _run_detector(self, cached_ids: set, parts: list[Detections], store: DetectionStore | None) -> None:
        pending: list[Prediction] = []

        def flush_pending() -> None:
            if pending:
                parts.append(to_detections(pending, self.ground_truth.categories))
                pending.clear()
                if store:
                    store.add(parts[-1])

        last_flush_time = time.monotonic()
        try:
            for batch in track_progress(self.batches, "running the detector", len(self.batches)):
                if not cached_ids.issuperset(map(normalize_id, self.get_image_ids(batch))):
                    pending += map(Prediction.copy_to_cpu, self.predict(batch))
                if time.monotonic() > last_flush_time + _FLUSH_INTERVAL_SECONDS:
                    flush_pending()
                    last_flush_time = time.monotonic()
        finally:
            flush_pending()

    @contextmanager
    def _use_capture_mode(self, feature_mode: DetectorFeatureMode) -> Iterator[None]:
        training_flags = {module: module.training for module in self.detector.modules()}
        self.detector.eval()
        try:
            # Candidate features are cheap, and let any later fit reuse the cached detections.
            with torch.no_grad(), self.hook.capture_raw("maps" if feature_mode == "maps" else "candidates"):
                yield
        finally:
            for module, is_training in training_flags.items():
                module.training = is_training

    def fit(
        self,
        detections: Detections,
        holdout: Holdout | None,
        options: dict[str, Any],
        train_set: TrainSet | None = None,
    ) -> FitResult:
        """Fit a model for this detector.

        Args:
            detections: the result of `collect`.
            holdout: validation data for the guard, if `detections` are of the detector's training set.
            options: fields of `FitSettings`.
            train_set: the data for the image head, in place of `load_train_annotations`.

        Returns:
            The calibrator and the data of its validation.
        """
        options = options | {"max_detections": options.get("max_detections") or self.max_detections}
        device = next(self.detector.parameters()).device
        # A framework's file names are complete paths, so the image directory is empty.
        images = "" if options.get("use_images") else None
        classes = self.annotated_categories or self.ground_truth.categories
        holdout = holdout and (holdout[0].filter_by_categories(classes), holdout[1].filter_by_categories(classes))
        ground_truth = self.ground_truth.filter_by_categories(classes)
        detections = detections.filter_by_categories(classes)
        detector = self.hook.describe(self.detector, self.ground_truth.categories.names)
        if images is not None and train_set is None and holdout is None:
            train_set = self._find_train_set(classes)
        return fit_and_validate(ground_truth, detections, images, holdout, None, device, options, train_set, detector)

    def _find_train_set(self, categories: Categories) -> TrainSet | None:
        """Return the config's training set, or None if this machine does not have it."""
        try:
            tables = self.load_train_annotations()
            if not tables:
                return None
            annotations = concat_annotations(tables, categories)
            check_images(annotations.images)
            if annotations.crowd.all():
                raise InputError("it has no object of the validation set's classes")
        except Exception as error:
            # The frameworks raise arbitrary types for a dataset that is not registered or not on disk.
            logger.warning("the config's training set is not used for the image head: %s", error)
            return None
        return TrainSet(annotations, "")


def require_hook(detector: nn.Module) -> Postprocessor:
    hook = get_postprocessor(detector)
    if hook is None:
        raise InputError("the detector has no context hook; enable it in the config with ContextDetector")
    return hook


def _broadcast_model(calibrator: Calibrator | None) -> Calibrator:
    """Return the main process's `calibrator` on every rank. The ranks need not share a file system."""
    if calibrator is not None and not is_distributed():
        return calibrator
    with tempfile.TemporaryDirectory(prefix="ctxcalib-", ignore_cleanup_errors=True) as directory:
        path = Path(directory, "model.safetensors")
        with propagate_rank_errors():
            if calibrator is not None:
                calibrator.save(path)
        content = gather(b"" if calibrator is None else path.read_bytes())[0]
        if calibrator is not None:
            return calibrator
        path.write_bytes(content)
        return Calibrator.load(path)


def fit_during_training(
    build_collectors: Callable[[], list[DetectionCollector]],
    output: Path,
    options: dict[str, Any],
    fitted_models: dict[str, Calibrator] | None = None,
) -> None:
    """Fit a model, save it, and set it on the detector's hook. Errors are logged, so that they never abort training.

    Every rank must call this. The main one fits, and all get its model.

    Args:
        build_collectors: returns the collector to fit on and, if that has the training set, one for the validation set.
        output: the path of the model file.
        options: fields of `FitSettings`.
        fitted_models: this run's models by the fingerprint of their weights. A match is saved without another fit,
            and a new model is added.
    """
    fitted_models = {} if fitted_models is None else fitted_models
    try:
        with propagate_rank_errors():
            collector, *holdout_collectors = build_collectors()
        fingerprint = compute_fingerprint(collector.detector)
        if not all(gather(fingerprint in fitted_models)):
            mode = parse_fit_settings(options).evidence
            holdout = next(((other.ground_truth, other.collect(mode)) for other in holdout_collectors), None)
            detections = collector.collect(mode)
            with propagate_rank_errors():
                fitted = collector.fit(detections, holdout, options).calibrator if is_main_process() else None
            fitted_models[fingerprint] = _broadcast_model(fitted)
        calibrator = fitted_models[fingerprint]
        collector.hook.set_model(calibrator, output)
        if is_main_process():
            calibrator.save(output)
            logger.info("saved the context model to %s", output)
    except Exception as error:
        logger.error("no context model was saved: %s. `ctxcalib train` can fit one on the checkpoint", error)
