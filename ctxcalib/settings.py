"""The options of fitting and applying: the same names in Python, in framework configs and on the command line."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from ctxcalib.errors import InputError

Precision = Literal["auto", "fp32", "bf16"]
DetectorFeatureMode = Literal["auto", "candidates", "maps", "none"]
FeatureCache = Annotated[str, Meta(description="a directory that caches each image's feature map for later runs")]
BackboneName = Annotated[str, Meta(description="the timm model for image features, by name or directory")]
ImageSide = Annotated[
    int, Meta(ge=32, le=2048, description="the side that images are resized to for the RoI head; larger costs more")
]
Settings = TypeVar("Settings", bound=msgspec.Struct)


def _list_rescorer_names() -> list[str]:
    # The registry imports importlib.metadata, which `ctxcalib --help` does not need.
    from ctxcalib.registry import RESCORERS

    return RESCORERS.list_names()


class FitSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a model is fitted. The model file stores these, and each description is the help of a command-line option."""

    method: Annotated[
        str, Meta(description="the rescorer; none fits the booster alone", extra={"list_choices": _list_rescorer_names})
    ] = "context"
    guard: Annotated[bool, Meta(description="scale down or drop a correction whose gain is not significant")] = True
    keep_boxes: Annotated[bool, Meta(description="restrict the context method to changing scores")] = False
    group_by: (
        Annotated[str, Meta(description="a regular expression: file names with the same match share a fold")] | None
    ) = None
    max_detections: (
        Annotated[int, Meta(gt=0, description="the detections per image and class that AP counts (COCO's: 100)")] | None
    ) = None
    evidence: Annotated[
        DetectorFeatureMode,
        Meta(description="the detector features to read in a framework; auto selects candidates if they raise AP"),
    ] = "auto"
    use_images: Annotated[bool, Meta(description="use image features; on files, --images enables this")] = False
    backbone: BackboneName | None = None
    image_side: ImageSide = 560
    feature_cache: FeatureCache | None = None
    network: Annotated[
        Literal["pointwise", "mlp"], Meta(description="the feature module of the cnn method: Fig. 4 or Table 2's MLP")
    ] = "pointwise"
    epochs: Annotated[int, Meta(gt=0, description="the rescorer's number of training epochs")] | None = None
    learning_rate: Annotated[float, Meta(gt=0, description="the rescorer's peak learning rate")] | None = None
    booster: Annotated[
        Literal["masked", "paper", "none"], Meta(description="the autoencoder that accepts or rejects detections")
    ] = "masked"
    booster_hidden: Annotated[int, Meta(gt=0, description="the booster's hidden units (the paper's: 20)")] | None = None
    booster_floor: Annotated[
        float, Meta(ge=0, le=0.5, description="T of the paper's booster: lower scores are never accepted")
    ] = 0.2
    seed: Annotated[int, Meta(ge=0, description="the same seed gives the same model")] = 0


class AuditSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How annotations are audited."""

    max_findings: (
        Annotated[int, Meta(gt=0, description="list this many findings, instead of the probable ones and up to 500")]
        | None
    ) = None
    use_images: Annotated[bool, Meta(description="train an RoI head on the images, if they are given")] = True
    backbone: BackboneName | None = None
    image_side: ImageSide = 336
    feature_cache: FeatureCache | None = None
    seed: Annotated[int, Meta(ge=0, description="the same seed gives the same findings")] = 0


class ApplySettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a fitted model is applied."""

    precision: Annotated[
        Precision,
        Meta(description="the cnn method's floating-point type; auto is bf16 on hardware that accelerates it"),
    ] = "auto"
    boost_scores: Annotated[
        bool, Meta(description="let the booster change scores, so that those above 0.5 are the accepted ones")
    ] = False
    backbone: Annotated[str, Meta(description="the location of the model's backbone, if it has moved")] | None = None
    feature_cache: FeatureCache | None = None
    probability_as_score: Annotated[bool, Meta(description="replace the score with the probability")] = False
    allow_other_detector: Annotated[
        bool, Meta(description="accept detections whose statistics differ clearly from those in the fit")
    ] = False
    best_f1: Annotated[bool, Meta(description="keep only the detections above the threshold of the best F1")] = False
    min_precision: (
        Annotated[float, Meta(gt=0, le=1, description="keep only the detections that have at least this precision")]
        | None
    ) = None
    min_recall: (
        Annotated[float, Meta(gt=0, le=1, description="keep the fewest detections that have at least this recall")]
        | None
    ) = None
    per_class: Annotated[bool, Meta(description="select the threshold for each class separately")] = False
    confidence: Annotated[
        float, Meta(ge=0.5, lt=1, description="the probability with which a minimum precision or recall holds")
    ] = 0.9

    def __post_init__(self) -> None:
        if self.boost_scores and self.probability_as_score:
            raise ValueError("boost_scores and probability_as_score both set the score, so choose one")
        criteria = [name for name in ("best_f1", "min_precision", "min_recall") if getattr(self, name)]
        if len(criteria) > 1:
            raise ValueError(f"{criteria[0]} and {criteria[1]} both set the threshold, so choose one")
        if self.per_class and not criteria:
            raise ValueError("per_class needs a threshold, so also set best_f1, min_precision or min_recall")


class HookSettings(ApplySettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a framework's hook finds and applies a model."""

    allow_other_weights: Annotated[bool, Meta(description="accept a model that was fitted on other weights")] = False
    # The model's path; by default, beside the checkpoint. On the command line it is the value of --with-context.
    model: str | None = None


def parse_settings(settings_type: type[Settings], options: Mapping[str, Any]) -> Settings:
    """Validate `options`, and raise `InputError` for an unknown name or an invalid value.

    Args:
        settings_type: the class of the result.
        options: values by field name. Paths are converted to strings.

    Returns:
        The settings, with defaults for the missing fields.
    """
    values = {name: str(value) if isinstance(value, PurePath) else value for name, value in options.items()}
    try:
        return msgspec.convert(values, settings_type)
    except msgspec.ValidationError as error:
        field_names = ", ".join(settings_type.__struct_fields__)
        raise InputError(f"invalid option: {error}; the options are {field_names}") from error


def update_settings(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """Return a validated copy of `settings`, with the fields in `options` replaced."""
    return parse_settings(type(settings), msgspec.structs.asdict(settings) | dict(options))


def parse_fit_settings(options: Mapping[str, Any]) -> FitSettings:
    """Return `options` as `FitSettings`, after the selected rescorer has also checked them."""
    from ctxcalib.registry import RESCORERS

    settings = parse_settings(FitSettings, options)
    RESCORERS.get(settings.method).check_settings(settings)
    return settings
