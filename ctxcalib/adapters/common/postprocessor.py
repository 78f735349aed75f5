"""The forward hook that rescores a detector's outputs. Each framework subclasses it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from ctxcalib.adapters.common.feature_capture import FeatureCapture
from ctxcalib.adapters.common.logs import forward_logs
from ctxcalib.adapters.common.model_selection import ActiveModel, ModelSelector
from ctxcalib.adapters.common.predictions import Fields, Prediction, describe_views, rescore
from ctxcalib.adapters.common.probing import MapProbe, Probe
from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.io.image_reader import ImageSource
from ctxcalib.modeling.metadata import DetectorInfo
from ctxcalib.runtime.fingerprint import compute_fingerprint
from ctxcalib.settings import DetectorFeatureMode, HookSettings, update_settings
from ctxcalib.structures import Categories

_RAW_OUTPUT_HINT = "For raw output, set `context_hook.enabled = False` on the detector"
_EXPORT_ERROR = (
    "the context hook cannot be traced or scripted. Export the detector from a config without ContextDetector, "
    "and the context model with `ctxcalib export`"
)


class Postprocessor(ABC):
    """A forward hook on a detector. It is not a module, so checkpoints and optimizers never include the calibrator.

    Attributes:
        enabled: the user's switch. If false, detections are not rescored, and only get their background probability.
    """

    framework: str

    def __init__(
        self, detector: nn.Module, settings: HookSettings, head_probe: Probe | None, map_probe: MapProbe | None
    ) -> None:
        if get_postprocessor(detector) is not None:
            raise InputError("the detector already has a context hook; attach it only once")
        self.enabled = True
        self._settings = settings
        self._selector = ModelSelector()
        self._capture = FeatureCapture(head_probe, map_probe)
        self._capture_mode: DetectorFeatureMode = "none"
        self._is_training_run = False
        self._is_augmented = False
        self._is_in_tta_view = False
        self._is_in_detector_call = False
        detector.context_hook = self  # type: ignore[assignment]
        detector.register_forward_hook(self, with_kwargs=True)
        detector.forward = partial(self._run_method, detector.forward)  # type: ignore[method-assign]
        vars(detector)["__prepare_scriptable__"] = _reject_scripting

    @abstractmethod
    def read_outputs(self, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[Prediction] | None:
        """Return the predictions in a forward pass's `outputs`, or None if they are not detections."""

    @abstractmethod
    def write_output(self, output: Any, prediction: Prediction) -> None:
        """Write one image's `prediction` into its `output`."""

    @abstractmethod
    def get_input_images(self, detector: nn.Module, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[Tensor]:
        """Return a forward pass's (H, W, 3) RGB images, in the range 0 to 255 and without padding."""

    @abstractmethod
    def get_input_scales(self, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[tuple[float, float]]:
        """Return each image's x and y factors from the original size to the input size."""

    @abstractmethod
    def get_logger(self) -> logging.Logger:
        """Return the framework's logger."""

    @abstractmethod
    def get_checkpoint(self, detector: nn.Module) -> str | None:
        """Return the checkpoint path in the config."""

    @abstractmethod
    def get_categories(self, detector: nn.Module, calibrator: Calibrator) -> Categories | None:
        """Return what the detector's labels index, or None if the config does not define it."""

    @abstractmethod
    def get_test_settings(self, detector: nn.Module) -> dict[str, Any]:
        """Return the score threshold, NMS settings and input size."""

    @property
    def settings(self) -> HookSettings:
        return self._settings

    def configure(self, options: dict[str, Any]) -> None:
        """Update `settings` with `options`, before the first inference."""
        self._settings = update_settings(self._settings, options)

    def set_model(self, calibrator: Calibrator, path: Path | None = None) -> None:
        """Apply `calibrator` from now on, instead of the configured file. `path` is its file, for the log."""
        self._selector.set_model(calibrator, path)

    def mark_training(self) -> None:
        """Record that the weights are being trained. Detections then pass through while no model matches them."""
        self._is_training_run = True
        self._selector.invalidate()

    def mark_augmented(self) -> None:
        """Record that the detector runs with test-time augmentation, which is one of its test settings."""
        if not self._is_augmented:
            self._is_augmented = True
            self._selector.invalidate()

    @contextmanager
    def capture_raw(self, mode: DetectorFeatureMode) -> Iterator[None]:
        """Within the block, do not rescore, and add the detector features of `mode` to the raw outputs."""
        previous_state = self.enabled, self._capture_mode
        self.enabled = False
        self._capture_mode = mode
        try:
            yield
        finally:
            self.enabled, self._capture_mode = previous_state

    def describe(self, detector: nn.Module, classes: Sequence[str] = ()) -> DetectorInfo:
        """Return the detector's fingerprint and test settings, as a model file stores them."""
        settings = self.get_test_settings(detector) | {"test-time augmentation": self._is_augmented}
        settings = msgspec.json.decode(msgspec.json.encode(settings, enc_hook=repr))
        return DetectorInfo(compute_fingerprint(detector), self.framework, settings, list(classes))

    def select_model(self, detector: nn.Module) -> ActiveModel | None:
        """Return the model for the detector's current weights; None if disabled, or if training has none yet."""
        if not self.enabled:
            return None
        with forward_logs(self.get_logger):
            return self._selector.select(detector, self, is_required=not self._is_training_run)

    def __call__(self, detector: nn.Module, args: tuple, kwargs: dict[str, Any], outputs: Any) -> None:
        if detector.training:
            self.mark_training()
            return
        predictions = [] if self._is_in_tta_view else self.read_outputs(args, kwargs, outputs) or []
        if predictions and torch.jit.is_tracing():
            if self.enabled:
                raise InputError(_EXPORT_ERROR)
            predictions = []
        with forward_logs(self.get_logger):
            model = self.select_model(detector) if predictions else None
            mode = model.calibrator.detector_feature_mode if model else self._capture_mode
            self._capture.add_features(
                predictions, outputs, mode, partial(self.get_input_scales, args, kwargs, outputs)
            )
            needs_images = model and model.calibrator.header.backbone
            images = self.get_input_images(detector, args, kwargs, outputs) if needs_images else ""
            self._rescore_outputs(outputs, predictions, model, images)

    def run_direct_call(self, detector: nn.Module, call: Callable[[], Any], inputs: Any, unsupported: str = "") -> Any:
        """Run a prediction method that bypasses forward hooks, and rescore its outputs as `forward`'s.

        Args:
            detector: the method's owner.
            call: the method, bound to its arguments.
            inputs: its first argument, which is also `forward`'s.
            unsupported: the error message, if the arguments request outputs that cannot be rescored.

        Returns:
            The method's outputs. Within `forward` or test-time augmentation they stay raw, to be rescored once, later.
        """
        if self._is_in_detector_call or self._is_in_tta_view or detector.training:
            return call()
        if self.enabled and torch.jit.is_tracing():
            raise InputError(_EXPORT_ERROR)
        if unsupported and self.select_model(detector):
            raise InputError(f"{unsupported}. {_RAW_OUTPUT_HINT}")
        outputs = self._run_method(call)
        if not unsupported:
            self(detector, (inputs,), {}, outputs)
        return outputs

    def run_tta(
        self, detector: nn.Module, run_views: Callable[[], list], views: Sequence[Sequence[Fields]], *args: Any
    ) -> list:
        """Run test-time augmentation, and rescore the merged detections once, with the views as their sources.

        Args:
            detector: the detector that `run_views` calls.
            run_views: runs it on every view, and merges the outputs.
            views: filled by `run_views`: for each image, each view's detections in the original image's pixels.
            args: the arguments of `forward` that `read_outputs` needs.

        Returns:
            The merged outputs, one for each image.
        """
        self.mark_augmented()
        self._is_in_tta_view = True
        try:
            outputs = run_views()
        finally:
            self._is_in_tta_view = False
        predictions = self.read_outputs(args, {}, outputs) or []
        with forward_logs(self.get_logger):
            model = self.select_model(detector) if predictions else None
            if (model.calibrator.detector_feature_mode if model else self._capture_mode) != "none":
                for prediction, image_views in zip(predictions, views, strict=False):
                    prediction.fields["source_features"] = describe_views(prediction, image_views)
            self._rescore_outputs(outputs, predictions, model)
        return outputs

    def _run_method(self, method: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """Run a method of the detector. Calls nested in it are not rescored."""
        was_in_detector_call = self._is_in_detector_call
        self._is_in_detector_call = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_in_detector_call = was_in_detector_call

    def _rescore_outputs(
        self, outputs: Any, predictions: list[Prediction], model: ActiveModel | None, images: ImageSource = ""
    ) -> None:
        """Rescore `predictions` if there is a `model`, and write them into `outputs`."""
        if model:
            predictions = rescore(predictions, *model, images, check_detector=not self._is_training_run)
        for index, prediction in enumerate(predictions):
            self.write_output(outputs[index], prediction)


def _reject_scripting() -> None:
    raise InputError(_EXPORT_ERROR)


def get_postprocessor(detector: nn.Module) -> Postprocessor | None:
    return getattr(detector, "context_hook", None)
