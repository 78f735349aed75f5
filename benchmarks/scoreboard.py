"""The default method's gain and that of baselines, under the protocol: python -m benchmarks.scoreboard."""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from tabulate import tabulate

import ctxcalib
from benchmarks.protocol import (
    DOMAIN_ROWS,
    ROWS,
    Method,
    apply_cnn,
    compute_reference_metrics,
    cross_apply,
    fit_cnn,
    load_row,
)
from ctxcalib import Detections, GroundTruth
from ctxcalib.evaluation.calibration import compute_detection_ece
from ctxcalib.structures.matching import IOU_THRESHOLDS, match_detections

FIT_IMAGE_COUNTS = (50, 200, 500, 1000)


def fit_platt(scores: np.ndarray, is_true_positive: np.ndarray) -> Callable:
    def compute_logits(values: np.ndarray) -> np.ndarray:
        return torch.from_numpy(values).logit(1e-6)[:, None].numpy()

    model = LogisticRegression(C=100).fit(compute_logits(scores), is_true_positive)
    return lambda values: model.predict_proba(compute_logits(values))[:, 1]


def fit_isotonic(scores: np.ndarray, is_true_positive: np.ndarray) -> Callable:
    return IsotonicRegression(out_of_bounds="clip").fit(scores, is_true_positive).predict


def fit_per_class(
    calibrate: Callable, ground_truth: GroundTruth, detections: Detections
) -> Callable[[Detections], Detections]:
    """Fit `calibrate` per class. A class without both true and false positives uses the curve of all classes."""
    is_true_positive, is_counted = match_at_iou_50(ground_truth, detections)
    scores, labels, is_true_positive = (
        column[is_counted].numpy() for column in (detections.scores, detections.labels, is_true_positive)
    )
    shared_curve = calibrate(scores, is_true_positive)
    fitted_labels = [label for label in np.unique(labels) if 0 < is_true_positive[labels == label].mean() < 1]
    curves = {label: calibrate(scores[labels == label], is_true_positive[labels == label]) for label in fitted_labels}

    def apply_curves(new_detections: Detections) -> Detections:
        calibrated = new_detections.scores.clone()
        for label in new_detections.labels.unique().tolist():
            rows = new_detections.labels == label
            calibrated[rows] = torch.from_numpy(curves.get(label, shared_curve)(new_detections.scores[rows].numpy()))
        return new_detections.replace(scores=calibrated)

    return apply_curves


def match_at_iou_50(ground_truth: GroundTruth, detections: Detections) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (D,) whether each detection is a true positive, and (D,) whether it is not ignored."""
    matches = match_detections(ground_truth, detections, IOU_THRESHOLDS[:1])
    return matches.is_true_positive[:, 0], ~matches.is_ignored[:, 0]


def compute_score_quality(
    ground_truth: GroundTruth, raw: Detections, result: Detections, baseline: Detections
) -> list[float]:
    """Return, in percent, the largest change in the count above a threshold, the D-ECE, and two Brier scores.

    Args:
        raw, result: the D detections before and after rescoring, row for row.
        baseline: the same detections with a baseline's scores, which give the second Brier score.
    """
    count_changes = [
        float((result.scores >= threshold).sum() / (raw.scores >= threshold).sum() - 1) for threshold in (0.3, 0.5, 0.7)
    ]
    is_true_positive, is_counted = match_at_iou_50(ground_truth, result)
    is_raw_true_positive, is_raw_counted = match_at_iou_50(ground_truth, raw)
    is_confident = is_counted & (raw.scores > 0.3)
    residuals = (result.probability - is_true_positive.float())[is_counted]
    baseline_residuals = (baseline.scores - is_raw_true_positive.float())[is_raw_counted]
    ece = compute_detection_ece(result.probability[is_confident], is_true_positive[is_confident])
    brier_scores = [residuals.square().mean(), baseline_residuals.square().mean()]
    return [100 * float(value) for value in (max(count_changes, key=abs), ece, *brier_scores)]


def print_table(title: str, table: dict[str, dict[str, float]], float_format: str) -> None:
    rows = [{"": row} | metrics for row, metrics in table.items()]
    rows.append({"": "mean"} | {name: float(np.mean([row[name] for row in rows])) for name in list(rows[0])[1:]})
    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt=float_format)}", flush=True)


def main(rows: list[str], cnn: bool, curve: bool, domains: bool, default_only: bool) -> None:
    methods: dict[str, Method] = {
        "context": ctxcalib.fit,
        "keep_boxes": partial(ctxcalib.fit, keep_boxes=True),
        "Platt": partial(fit_per_class, fit_platt),
        "isotonic": partial(fit_per_class, fit_isotonic),
    }
    if default_only or domains:
        # The table of probabilities needs isotonic regression.
        methods = {name: methods[name] for name in ("context", "isotonic")}
    if cnn:
        methods["cnn"] = lambda ground_truth, detections: partial(apply_cnn, fit_cnn(ground_truth, detections), "auto")
    gains = {}
    quality = {}
    curves = {}
    for row in rows or (DOMAIN_ROWS if domains else ROWS):
        ground_truth, raw = load_row(row)
        raw_ap = compute_reference_metrics(ground_truth, raw)[0]
        results = {name: cross_apply(method, ground_truth, raw) for name, method in methods.items()}
        gains[row] = {
            name: compute_reference_metrics(ground_truth, result)[0] - raw_ap for name, result in results.items()
        }
        reordered = cross_apply(lambda *_: lambda detections: detections, ground_truth, raw)
        metrics = compute_score_quality(ground_truth, reordered, results["context"], results["isotonic"])
        quality[row] = dict(zip(("kept, %", "calibration error", "Brier", "isotonic's Brier"), metrics, strict=True))
        if curve:
            limited = {str(images): cross_apply(ctxcalib.fit, ground_truth, raw, images) for images in FIT_IMAGE_COUNTS}
            curves[row] = {
                name: compute_reference_metrics(ground_truth, result)[0] - raw_ap for name, result in limited.items()
            }
            curves[row]["all"] = gains[row]["context"]
    print_table("AP gain", gains, "+.2f")
    print_table("Scores and probabilities, in points", quality, ".2f")
    if curve:
        print_table("AP gain by the number of fitting images", curves, "+.2f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="names of standard rows, or DATASET/DETECTOR (default: all)")
    parser.add_argument("--domains", action="store_true", help="evaluate the default method on users' data sets")
    parser.add_argument("--default-only", action="store_true", help="skip keep_boxes and Platt scaling")
    parser.add_argument("--cnn", action="store_true", help="add the paper's CNN, which takes an hour on a CPU")
    parser.add_argument("--curve", action="store_true", help="add the gain from fewer images")
    main(**vars(parser.parse_args()))
