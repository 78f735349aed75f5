"""The postprocessing hook on an MMDetection model."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from mmdet.registry import DATASETS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.logging import MessageHub, MMLogger
from torch import Tensor, nn

from ctxcalib.adapters.common.postprocessor import Postprocessor
from ctxcalib.adapters.common.predictions import Prediction
from ctxcalib.adapters.mmdet.augmentation import patch_tta_models
from ctxcalib.adapters.mmdet.convert import (
    ALL_INSTANCES_KEY,
    FITTED_KEY,
    get_dataset_categories,
    get_instance_fields,
    list_dataset_configs,
    read_predictions,
)
from ctxcalib.adapters.mmdet.inferencer import patch_inferencer
from ctxcalib.adapters.mmdet.probes import find_map_probe, find_probe
from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.settings import HookSettings, parse_settings
from ctxcalib.structures import Categories

_RESCALE_ERROR = "predict(rescale=False) cannot be rescored: the context model needs boxes in the original image"


class MMDetPostprocessor(Postprocessor):
    framework = "mmdet"

    def __init__(self, detector: nn.Module, settings: HookSettings) -> None:
        super().__init__(detector, settings, find_probe(detector), find_map_probe(detector))
        if hasattr(detector, "predict"):
            vars(detector)["predict"] = partial(self._run_predict, detector, cast(Callable, detector.predict))

    def _run_predict(self, detector: nn.Module, predict: Callable, /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(predict).bind(*args, **kwargs).arguments
        unsupported = "" if arguments.get("rescale", True) else _RESCALE_ERROR
        inputs = next(iter(arguments.values()))
        return self.run_direct_call(detector, partial(predict, *args, **kwargs), inputs, unsupported)

    def read_outputs(self, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[Prediction] | None:
        if isinstance(outputs, list) and all(_has_boxes(sample) for sample in outputs):
            for sample in outputs:
                # A reused sample still holds those of its previous prediction.
                sample.pop(ALL_INSTANCES_KEY, None)
            return read_predictions(outputs)
        return None

    def get_input_images(self, detector: nn.Module, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[Tensor]:
        batch = args[0] if args else kwargs["inputs"]
        preprocessor = cast(Any, detector.data_preprocessor)
        if getattr(preprocessor, "_enable_normalize", False):
            batch = batch * preprocessor.std + preprocessor.mean
        # Pipelines load BGR, and the preprocessor may have swapped it.
        batch = batch if getattr(preprocessor, "_channel_conversion", False) else batch.flip(1)
        images = []
        for image, sample in zip(batch, outputs, strict=True):
            # img_shape would include the padding that the Pad transform adds.
            scales = sample.get("scale_factor", (1, 1))[1::-1]
            height, width = (round(length * scale) for length, scale in zip(sample.ori_shape, scales, strict=False))
            top, _, left, _ = map(int, sample.get("border", (0, 0, 0, 0)))
            images.append(image[:, top : top + height, left : left + width].permute(1, 2, 0).expand(-1, -1, 3))
        return images

    def get_input_scales(self, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[tuple[float, float]]:
        return [sample.get("scale_factor", (1, 1))[:2] for sample in outputs]

    def write_output(self, output: Any, prediction: Prediction) -> None:
        output.pred_instances.set_data(get_instance_fields(prediction))
        if "kept" in prediction.fields:
            output.set_field(output.pred_instances, ALL_INSTANCES_KEY)
            output.pred_instances = output.pred_instances[prediction.fields["kept"]]
        output.set_metainfo({FITTED_KEY: prediction.is_fitted})

    def get_logger(self) -> logging.Logger:
        return MMLogger.get_current_instance()

    def get_checkpoint(self, detector: nn.Module) -> str | None:
        return _find_config(detector).get("load_from")

    def get_categories(self, detector: nn.Module, calibrator: Calibrator) -> Categories | None:
        if dataset := _find_test_dataset(detector):
            # A deployed config often names an annotation file that is not available.
            with contextlib.suppress(InputError, KeyError):
                return get_dataset_categories(DATASETS.build({**dataset, "lazy_init": True}))
        # A checkpoint's class names may not be in label order, so those of a fit on these weights take precedence.
        names = getattr(detector, "dataset_meta", {}).get("classes")
        return Categories.from_names(names) if names and calibrator.header.detector is None else None

    def get_test_settings(self, detector: nn.Module) -> dict[str, Any]:
        settings = {"test_cfg": getattr(detector, "test_cfg", None)}
        if scales := [step["scale"] for step in _find_test_dataset(detector).get("pipeline", []) if "scale" in step]:
            settings["input_size"] = scales[0]
        return settings


def _has_boxes(sample: Any) -> bool:
    return isinstance(sample, DetDataSample) and "pred_instances" in sample and "bboxes" in sample.pred_instances


def _find_config(detector: nn.Module) -> Any:
    """Return the detector's config. The inference APIs store it on the model; a Runner publishes it as text."""
    if hasattr(detector, "cfg"):
        return detector.cfg
    text = MessageHub.get_current_instance().get_info("cfg")
    # A config that holds live objects does not print as valid Python.
    with contextlib.suppress(SyntaxError, NameError):
        return Config.fromstring(text, ".py") if text else {}
    return {}


def _find_test_dataset(detector: nn.Module) -> Any:
    cfg = _find_config(detector)
    loader = cfg.get("test_dataloader") or cfg.get("val_dataloader")
    return list_dataset_configs(loader["dataset"])[0] if loader else {}


def attach(detector: nn.Module, **options: Any) -> nn.Module:
    """Attach the hook to a built model.

    Args:
        detector: any MMDetection model that predicts boxes, scores and labels.
        options: fields of `HookSettings`.

    Returns:
        `detector` itself.
    """
    patch_tta_models()
    patch_inferencer()
    MMDetPostprocessor(detector, parse_settings(HookSettings, options))
    return detector
