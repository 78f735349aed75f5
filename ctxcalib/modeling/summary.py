"""The text that describes a fitted model."""

from ctxcalib.evaluation.thresholds import Threshold
from ctxcalib.modeling.metadata import ModelMetadata


def describe_fit(metadata: ModelMetadata) -> list[str]:
    """Return the lines on the out-of-fold gain, the fit's notes and the detector features."""
    lines = []
    if summary := metadata.verdict:
        groups = f" in {summary.group_count} independent groups" if summary.group_count else ""
        lines.append(
            f"Out of fold on {summary.image_count} images{groups}: raw AP {summary.raw_ap:.2f}, gain "
            f"{summary.gain:+.2f} (95% interval {summary.gain_ci_lower:+.2f} to {summary.gain_ci_upper:+.2f})."
        )
        lines += summary.notes
    if (features := metadata.evidence) and not metadata.sources:
        fallback = features.fallback_summary
        without = f"; without them the gain is {fallback.gain:+.2f}" if fallback else ", and requires them"
        kind = "augmented views" if features.source_count else "feature maps" if features.map_width else "candidates"
        lines.append(f"The model reads the detector's {kind}{without}.")
    return lines


def format_summary(metadata: ModelMetadata, score_threshold: Threshold, probability_threshold: Threshold) -> str:
    """Join `describe_fit` and a line on the two thresholds with the best F1."""
    lines = describe_fit(metadata)
    lines.append(
        f"The best F1 at IoU 0.5 is at score {score_threshold.value:.3f} (precision {score_threshold.precision:.2f}, "
        f"recall {score_threshold.recall:.2f}), or at probability {probability_threshold.value:.3f}."
    )
    return "\n".join(lines)
