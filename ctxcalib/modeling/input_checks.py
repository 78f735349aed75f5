"""Whether detections are the kind of input that a model was fitted on."""

from ctxcalib.errors import InputError
from ctxcalib.io.image_sizes import require_image_sizes
from ctxcalib.io.validation import check_image_sizes
from ctxcalib.modeling.detection_statistics import check_same_detector
from ctxcalib.modeling.metadata import ModelMetadata
from ctxcalib.runtime.devices import to_numpy
from ctxcalib.settings import ApplySettings
from ctxcalib.structures import Detections

_NEGLIGIBLE_SCORE_CUT = 0.02


def check_raw_detections(detections: Detections) -> None:
    """Raise `InputError` for detections that are malformed or already rescored."""
    detections.check()
    require_image_sizes(detections)
    if detections.probability is not None:
        raise InputError("the detections have `probability`, so they were rescored before; give the raw ones")
    check_image_sizes(detections)


def check_model_input(detections: Detections, metadata: ModelMetadata, options: ApplySettings) -> None:
    """As `check_raw_detections`, and also for detections that are clearly another detector's."""
    check_raw_detections(detections)
    if not options.allow_other_detector:
        check_same_detector(metadata.top_scores, detections)


def list_input_warnings(detections: Detections, metadata: ModelMetadata, has_unknown_classes: bool) -> list[str]:
    """Return a message for each difference from the fit's input that the model tolerates."""
    messages = []
    if has_unknown_classes:
        messages.append("detections of classes that the model was not fitted on keep their boxes and scores")
    if not len(detections):
        return messages
    if metadata.lowest_score > _NEGLIGIBLE_SCORE_CUT and to_numpy(detections.scores).min() < metadata.lowest_score / 2:
        messages.append(
            f"the model was fitted on scores from {metadata.lowest_score:.2f}, and these go far lower; "
            "refit it with the same score threshold for the full gain"
        )
    if metadata.uses_background and detections.background is None:
        messages.append("the model was fitted with background probabilities; these detections lack them")
    return messages
