"""Loading the model for a detector's current weights, and checking that it was fitted on them."""

import logging
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import nn

from ctxcalib.calibrator import Calibrator, get_default_model_path
from ctxcalib.errors import InputError
from ctxcalib.modeling.metadata import DetectorInfo
from ctxcalib.runtime.fingerprint import WeightChangeDetector
from ctxcalib.settings import ApplySettings, HookSettings
from ctxcalib.structures import Categories

logger = logging.getLogger("ctxcalib")


class ActiveModel(NamedTuple):
    """`categories` is what the detector's labels index."""

    calibrator: Calibrator
    categories: Categories


class DetectorInspector(Protocol):
    """The part of `Postprocessor` that model selection needs."""

    @property
    def settings(self) -> HookSettings: ...

    def describe(self, detector: nn.Module) -> DetectorInfo: ...

    def get_checkpoint(self, detector: nn.Module) -> str | None: ...

    def get_categories(self, detector: nn.Module, calibrator: Calibrator) -> Categories | None: ...


class ModelSelector:
    """Caches the checked model until the detector's weights change."""

    def __init__(self) -> None:
        self._weights = WeightChangeDetector()
        self._calibrator: Calibrator | None = None
        self._active_model: ActiveModel | None = None
        self._path: Path | None = None
        self._is_logged = False

    def invalidate(self) -> None:
        """Repeat the checks at the next `select`."""
        self._weights.reset()

    def set_model(self, calibrator: Calibrator, path: Path | None) -> None:
        self._calibrator = calibrator
        self._path = path
        self._is_logged = False
        self.invalidate()

    def select(self, detector: nn.Module, inspector: DetectorInspector, is_required: bool) -> ActiveModel | None:
        """Return the model for the current weights. Without one, raise if `is_required`, else return None."""
        if self._weights.has_changed(detector):
            try:
                calibrator = self._load_model(detector, inspector)
                _check_detector(calibrator, detector, inspector)
                categories = inspector.get_categories(detector, calibrator) or calibrator.detector_classes
                self._active_model = ActiveModel(calibrator, categories)
                if not self._is_logged:
                    self._is_logged = True
                    log_active_model(self._path)
            except InputError as error:
                self._active_model = None
                if is_required:
                    self.invalidate()
                    raise
                logger.debug(str(error))
                logger.info("no context model for these weights yet; detections pass through unchanged")
        return self._active_model

    def _load_model(self, detector: nn.Module, inspector: DetectorInspector) -> Calibrator:
        settings = inspector.settings
        if self._calibrator is None:
            checkpoint = None if settings.model else inspector.get_checkpoint(detector)
            self._path = find_model_file(settings.model, checkpoint)
            self._calibrator = Calibrator.load(self._path)
        self._calibrator.configure(**{name: getattr(settings, name) for name in ApplySettings.__struct_fields__})
        if self._calibrator.header.detector is not None or settings.allow_other_weights:
            # The fingerprint identifies the detector exactly, which score statistics cannot.
            self._calibrator.configure(allow_other_detector=True)
        return self._calibrator


def log_active_model(path: Path | None) -> None:
    logger.info("context is on: detections are rescored with %s", path or "a model that was set in code")


def _check_detector(calibrator: Calibrator, detector: nn.Module, inspector: DetectorInspector) -> None:
    """Raise if the weights differ from those of the fit, and warn if the test settings do."""
    expected = calibrator.header.detector
    if expected is None:
        return
    actual = inspector.describe(detector)
    if expected.fingerprint != actual.fingerprint and not inspector.settings.allow_other_weights:
        raise InputError(
            f"the context model was fitted on another detector (weights {expected.fingerprint}, these are "
            f"{actual.fingerprint}); refit it with `ctxcalib train`, or set allow_other_weights"
        )
    if expected.framework == actual.framework:
        for name in sorted(expected.settings.keys() & actual.settings.keys()):
            if expected.settings[name] != actual.settings[name]:
                calibrator.warn_once(
                    f"the context model was fitted with {name}={expected.settings[name]}, "
                    f"and the detector now has {actual.settings[name]}; refit it for the full gain"
                )


def find_model_file(model: str | None, checkpoint: str | None) -> Path:
    """Return the path `model` if it is set, else the default model path of `checkpoint`."""
    if not model and not checkpoint:
        raise InputError("no context model is configured; set `model` in the config's context options")
    path = Path(model) if model else get_default_model_path(checkpoint or "")
    if not path.is_file():
        raise InputError(f"there is no context model at {path}; fit one with `ctxcalib train`, or set another path")
    return path
