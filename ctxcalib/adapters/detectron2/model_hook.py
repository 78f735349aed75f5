"""The postprocessing hook on a Detectron2 model."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from detectron2.modeling.roi_heads.rotated_fast_rcnn import RROIHeads
from torch import Tensor, nn

from ctxcalib.adapters.common.box_format import ROTATED_BOXES_ERROR
from ctxcalib.adapters.common.postprocessor import Postprocessor
from ctxcalib.adapters.common.predictions import Prediction
from ctxcalib.adapters.detectron2.convert import get_batched_inputs, load_categories, read_predictions, write_prediction
from ctxcalib.adapters.detectron2.probes import find_map_probe, find_probe
from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.settings import HookSettings, parse_settings
from ctxcalib.structures import Categories

_TEST_SETTINGS = ("test_score_thresh", "test_nms_thresh", "test_topk_per_image", "max_detections_per_image")
_POSTPROCESS_ERROR = (
    "inference(do_postprocess=False) cannot be rescored: the context model needs the final boxes in the original "
    "image. Use do_postprocess=True, or for test-time augmentation ContextRCNNWithTTA"
)


class Detectron2Postprocessor(Postprocessor):
    framework = "detectron2"

    def __init__(
        self,
        detector: nn.Module,
        settings: HookSettings,
        checkpoint: str | None,
        dataset_name: str | None,
        input_size: Any,
        image_format: str | None,
    ) -> None:
        super().__init__(detector, settings, find_probe(detector), find_map_probe(detector))
        self._checkpoint = checkpoint
        self._dataset_name = dataset_name
        self._input_size = input_size
        self._image_format = image_format
        inference: Any = getattr(detector, "inference", None)
        # Some meta-architectures use the name for a decoding step inside `forward`.
        if inspect.ismethod(inference) and "batched_inputs" in inspect.signature(inference).parameters:
            vars(detector)["inference"] = partial(self._run_inference, detector, inference)

    def _run_inference(self, detector: nn.Module, inference: Callable, /, *args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(inference).bind(*args, **kwargs).arguments
        call = partial(inference, *args, **kwargs)
        if arguments.get("detected_instances") is not None:
            # The boxes and scores are the caller's; only masks and keypoints are predicted.
            return call()
        unsupported = "" if arguments.get("do_postprocess", True) else _POSTPROCESS_ERROR
        return self.run_direct_call(detector, call, arguments["batched_inputs"], unsupported)

    def read_outputs(self, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[Prediction] | None:
        if not isinstance(outputs, list) or not all("instances" in output for output in outputs):
            return None
        return read_predictions(get_batched_inputs(args, kwargs), outputs)

    def get_input_images(self, detector: nn.Module, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[Tensor]:
        channel_order = self._image_format or getattr(detector, "input_format", None) or "BGR"
        if channel_order not in ("RGB", "BGR", "L"):
            raise InputError(f"the context model needs RGB, BGR or grey input, but image_format={channel_order!r}")
        images = [record["image"].permute(1, 2, 0).expand(-1, -1, 3) for record in get_batched_inputs(args, kwargs)]
        return [image.flip(2) if channel_order == "BGR" else image for image in images]

    def get_input_scales(self, args: tuple, kwargs: dict[str, Any], outputs: Any) -> list[tuple[float, float]]:
        pairs = zip(
            get_batched_inputs(args, kwargs), (output["instances"].image_size for output in outputs), strict=True
        )
        return [
            (record["image"].shape[2] / width, record["image"].shape[1] / height) for record, (height, width) in pairs
        ]

    def write_output(self, output: Any, prediction: Prediction) -> None:
        write_prediction(output, prediction)

    def get_logger(self) -> logging.Logger:
        return get_framework_logger()

    def get_checkpoint(self, detector: nn.Module) -> str | None:
        return self._checkpoint

    def get_categories(self, detector: nn.Module, calibrator: Calibrator) -> Categories | None:
        # A deployed config often names a dataset that is not available.
        with contextlib.suppress(KeyError, OSError, InputError):
            if self._dataset_name:
                return load_categories(self._dataset_name)
        return None

    def get_test_settings(self, detector: nn.Module) -> dict[str, Any]:
        settings = {
            name: getattr(module, name)
            for module in detector.modules()
            for name in _TEST_SETTINGS
            if hasattr(module, name)
        }
        return settings | ({} if self._input_size is None else {"input_size": self._input_size})


def get_framework_logger() -> logging.Logger:
    return logging.getLogger("detectron2.ctxcalib")


def attach(
    detector: nn.Module,
    *,
    checkpoint: str | None = None,
    dataset_name: str | Sequence[str] | None = None,
    input_size: Any = None,
    image_format: str | None = None,
    **options: Any,
) -> nn.Module:
    """Attach the hook to a built model.

    Args:
        detector: any Detectron2 model that predicts boxes, scores and labels.
        checkpoint: the default model file is next to this path.
        dataset_name: a dataset whose classes are the detector's. Without one, labels are in the model file's order.
        input_size: the test-time input size, for comparison with that of the fit.
        image_format: the order of the input's channels. By default the detector's `input_format`, else BGR.
        options: the fields of `HookSettings`.

    Returns:
        `detector` itself.
    """
    if isinstance(getattr(detector, "roi_heads", None), RROIHeads):
        raise InputError(ROTATED_BOXES_ERROR)
    if dataset_name is not None and not isinstance(dataset_name, str):
        dataset_name = dataset_name[0]
    Detectron2Postprocessor(
        detector, parse_settings(HookSettings, options), checkpoint, dataset_name, input_size, image_format
    )
    return detector
