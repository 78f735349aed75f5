"""Converting the content of older model files to the current format."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Metadata = dict[str, Any]
Tensors = dict[str, Tensor]

# Applied in order to each tensor name of format 2.
_TENSOR_RENAMES = (
    (r"^(?!spare\.)", "pipeline."),
    (r"^spare\.", "fallback_pipeline."),
    (r"\.rescorer\.(?=appearance|maps|scene|baseline|mover|ranker|center|spread)", ".rescorer.network."),
    (r"\.appearance\.", ".image_probe."),
    (r"\.maps\.", ".feature_map_probe."),
    (r"\.scene\.", ".cooccurrence_model."),
    (r"\.mover\.traits$", ".box_head.class_embedding"),
    (r"\.mover\.from_traits\.", ".box_head.class_projection."),
    (r"\.mover\.", ".box_head."),
    (r"\.ranker\.", ".score_head."),
    (r"\.center$", ".feature_mean"),
    (r"\.spread$", ".feature_std"),
    (r"\.strengths$", ".correction_scales"),
    (r"\.scale\.sources$", ".quantile_mapping.input_knots"),
    (r"\.scale\.targets$", ".quantile_mapping.output_knots"),
    (r"\.left_out$", ".excluded_classes"),
    (r"\.members\.", ".fold_models."),
)
_SUMMARY_RENAMES = {"images": "image_count", "low": "gain_ci_lower", "high": "gain_ci_upper"}
_CLASS_CURVE_SHAPE = (60, 7)
# Older formats did not record how errors cluster in images. This is above the usual value for still images.
_ASSUMED_DESIGN_EFFECT = 2


def migrate_model(metadata: Metadata, tensors: Tensors) -> None:
    """Update a model file's `metadata` and `tensors` in place. `format_version` remains that of the file."""
    # Format 1 is a subset of format 2.
    if metadata["format_version"] <= 2:
        _migrate_format_2_metadata(metadata)
        _migrate_format_2_tensors(tensors)
    if metadata["format_version"] <= 3:
        _migrate_format_3_curves(tensors, len(metadata["categories"]["ids"]))


def _migrate_format_3_curves(tensors: Tensors, class_count: int) -> None:
    for name in list(tensors):
        if match := re.fullmatch(r"(.*\.probability\.)(score|probability)_curve\.points", name):
            points = tensors.pop(name)
            _, precision, recall = points.unbind(1)
            # The first point has at least one true positive, which gives a lower bound on the number of objects.
            object_counts = (1 / recall[0]).nan_to_num(0, 0).expand_as(recall)
            detection_counts = (recall * object_counts / precision).nan_to_num(0, 0).round()
            worst_cases = tensors.pop(name.replace("points", "worst_cases"))
            columns = [points, worst_cases, object_counts / _ASSUMED_DESIGN_EFFECT, detection_counts]
            tensors[f"{match[1]}curves.{match[2]}"] = torch.column_stack(columns)
            # Every class then borrows the pooled threshold.
            tensors[f"{match[1]}curves.class_probability"] = torch.zeros(class_count, *_CLASS_CURVE_SHAPE)


def _migrate_format_2_metadata(metadata: Metadata) -> None:
    metadata["verdict"] = _rename_summary_keys(metadata.get("verdict"))
    if detector_features := metadata.get("evidence"):
        detector_features["fallback_summary"] = _rename_summary_keys(detector_features.pop("spare", None))
    if backbone := metadata.get("backbone"):
        backbone["embedder"] = "crops" if metadata["settings"]["method"] == "cnn" else "pooled"
    # A holdout image was marked by adding the number of folds to its fold.
    fold_count = metadata["folds"]
    folds = metadata["fitted_images"].items()
    metadata["holdout_images"] = {key: fold - fold_count for key, fold in folds if fold >= fold_count}
    metadata["fitted_images"] = {key: fold for key, fold in folds if fold < fold_count}


def _rename_summary_keys(summary: Metadata | None) -> Metadata | None:
    return summary and {_SUMMARY_RENAMES.get(key, key): value for key, value in summary.items()}


def _migrate_format_2_tensors(tensors: Tensors) -> None:
    for old_name in list(tensors):
        name = old_name
        for pattern, replacement in _TENSOR_RENAMES:
            name = re.sub(pattern, replacement, name)
        tensor = tensors.pop(old_name)
        if name.endswith(".probability.curves"):
            tensors.update(_split_curves(name.removesuffix("curves"), tensor))
            tensors.update(_build_identity_logistic(name.removesuffix("curves") + "score_logistic."))
        elif name.endswith(".probability.logistic.linear.weight"):
            # The four inputs that depend on the image's lowest score get zero weights.
            tensors[name] = F.pad(tensor, (0, 0, 0, 4))
        else:
            tensors[name] = tensor
        if match := re.fullmatch(r"(pipeline\.rescorer\.)(fold_models\.\d+\.)network\.layers\.0\.bias", name):
            # The CNN did not start from the detector's score, and was not under the guard.
            tensors[f"{match[1]}{match[2]}prior_weight"] = torch.tensor(0.0)
            tensors[f"{match[1]}correction_scale"] = torch.tensor(1.0)


def _build_identity_logistic(prefix: str) -> Tensors:
    """Classes that the model was not fitted on had their score as their probability."""
    return {
        f"{prefix}linear.weight": torch.tensor([[[1.0], [0.0]]]),
        f"{prefix}linear.bias": torch.zeros(1, 1, 1),
        f"{prefix}offsets": torch.zeros(1, 0, 1),
    }


def _split_curves(prefix: str, curves: Tensor) -> Tensors:
    tensors = {}
    for name, points in zip(("score_curve", "probability_curve"), curves, strict=True):
        _, precision, recall = points.unbind(1)
        # The first point has at least one true positive, which gives a lower bound on each point's count.
        count = (recall / recall[0] / precision).nan_to_num(0, 0)
        tensors[f"{prefix}{name}.points"] = points
        tensors[f"{prefix}{name}.worst_cases"] = torch.stack([precision, count / _ASSUMED_DESIGN_EFFECT], 1)
    return tensors
