"""Adding the outputs of a detector's probes to its predictions."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ctxcalib.adapters.common.candidate_fields import CandidateFieldBuilder
from ctxcalib.adapters.common.predictions import Prediction
from ctxcalib.adapters.common.probing import MapProbe, Probe
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads
from ctxcalib.settings import DetectorFeatureMode

logger = logging.getLogger("ctxcalib")


class FeatureCapture:
    """The probes of one detector. Either is None if the detector's architecture does not support it."""

    def __init__(self, head_probe: Probe | None, map_probe: MapProbe | None) -> None:
        self._head_probe = head_probe
        self._map_probe = map_probe
        self._field_builder = CandidateFieldBuilder()

    def add_features(
        self,
        predictions: list[Prediction],
        outputs: Any,
        mode: DetectorFeatureMode,
        get_input_scales: Callable[[], Sequence[Sequence[float]]],
    ) -> None:
        """Add the latest forward pass's features to `predictions`, in place, and clear the probes.

        Args:
            predictions: one for each image. An empty list only clears the probes.
            outputs: the framework's outputs that `predictions` were read from.
            mode: which features to add. The background probability is added in every mode.
            get_input_scales: returns each image's x and y factors from the original size to the input size.
        """
        if self._head_probe:
            self._add_candidate_fields(self._head_probe, predictions, outputs, mode != "none")
        if self._map_probe:
            targets = predictions if mode == "maps" else []
            scales = get_input_scales() if targets else []
            for prediction, fields in zip(targets, self._map_probe.pop(targets, scales), strict=True):
                prediction.fields.update(fields)

    def _add_candidate_fields(
        self, probe: Probe, predictions: list[Prediction], outputs: Any, with_features: bool
    ) -> None:
        is_needed = predictions and (with_features or probe.has_background)
        try:
            with torch.inference_mode():
                all_candidates = probe.pop(outputs if is_needed else []) or []
            for prediction, candidates in zip(predictions, all_candidates, strict=False):
                with disable_autocast_and_dynamic_threads(candidates.boxes.device), torch.inference_mode():
                    fields = self._field_builder(prediction, candidates, with_features)
                # The caller could not modify tensors of inference mode.
                prediction.fields.update({name: field.clone() for name, field in fields.items()})
        except (RuntimeError, LookupError, TypeError, ValueError) as error:
            # A subclass of a supported head may behave differently, which must not abort inference.
            self._head_probe = None
            logger.warning(
                "cannot decode the outputs of this detector's head (%s), so its candidates are not used", error
            )
