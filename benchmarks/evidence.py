"""The gain and the cost of detector features, in MMDetection's test loop and under the benchmark protocol.

python -m benchmarks.evidence COCO_PERSON_IMAGES VOC_IMAGES CACHE
"""

import argparse
from functools import partial
from pathlib import Path

import ctxcalib
from benchmarks.in_loop import measure_hook_overhead, open_collector
from benchmarks.protocol import compute_reference_metrics, cross_apply, get_data_directory
from benchmarks.scoreboard import FIT_IMAGE_COUNTS, match_at_iou_50
from ctxcalib import Calibrator
from ctxcalib.adapters.common.cache import DetectionCache
from ctxcalib.evaluation.calibration import compute_detection_ece

CASES = ("yolox:coco-person", "yolox:voc07-test", "detr:coco-person")
FEATURE_MODES = ("none", "candidates", "maps", "auto")


def measure_case(case: str, images: Path, cache: Path, curve: bool) -> None:
    detector, data = case.split(":")
    annotations = get_data_directory() / data / "annotations.json.gz"
    with open_collector(detector, annotations, images, cache) as collector:
        detections = collector.collect("maps", DetectionCache(collector, "maps", cache, []))
        ground_truth = ctxcalib.read_annotations(annotations)
        raw = detections.filter_by_categories(ground_truth.categories).with_images(ground_truth.images)
        raw_ap = compute_reference_metrics(ground_truth, raw)[0]
        models = {}

        def fit_model(mode: str, *train_data: object) -> Calibrator:
            models[mode] = ctxcalib.fit(*train_data, evidence=mode)
            return models[mode]

        results = {mode: cross_apply(partial(fit_model, mode), ground_truth, raw) for mode in FEATURE_MODES}
        overheads = measure_hook_overhead(collector, models, 20)
    gains = {mode: compute_reference_metrics(ground_truth, result)[0] - raw_ap for mode, result in results.items()}
    summary = ", ".join(f"{mode} {gains[mode]:+.2f} for {overheads[mode]:.1f}%" for mode in FEATURE_MODES)
    print(f"{case}: raw AP {raw_ap:.2f}; {summary} more time", flush=True)
    is_true_positive, is_evaluated = match_at_iou_50(ground_truth, results["auto"])
    is_selected = is_evaluated & (results["auto"].scores > 0.3)
    ece = compute_detection_ece(results["auto"].probability[is_selected], is_true_positive[is_selected])
    print(f"  auto, D-ECE of the probability: {100 * ece:.1f}")
    if curve:
        results = {count: cross_apply(ctxcalib.fit, ground_truth, raw, count) for count in FIT_IMAGE_COUNTS}
        print(
            "  auto, by fitting images:",
            {
                count: round(ctxcalib.evaluate(ground_truth, result)["AP"] - raw_ap, 2)
                for count, result in results.items()
            },
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("person", "voc", "cache"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--curve", action="store_true", help="add the gain from fewer images")
    arguments = parser.parse_args()
    for case_name in arguments.cases:
        measure_case(
            case_name, arguments.voc if "voc" in case_name else arguments.person, arguments.cache, arguments.curve
        )
