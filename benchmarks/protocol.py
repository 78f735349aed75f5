"""The real data, in the directory CTXCALIB_DATA, and the protocol by which a gain is measured."""

import contextlib
import io
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

import ctxcalib
from ctxcalib import Detections, GroundTruth
from ctxcalib.io.coco_results import build_result_rows
from ctxcalib.modeling.image_features import select_embeddings
from ctxcalib.modeling.metadata import BackboneInfo
from ctxcalib.modeling.rescorers import Batch, FitData
from ctxcalib.modeling.rescorers.cnn import CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.training import train_cnn
from ctxcalib.modeling.train_loop import use_seed
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads, select_dtype
from ctxcalib.settings import FitSettings, Precision

ROWS = {
    "faster_rcnn_r50": "coco-val",
    "retinanet_r50": "coco-val",
    "detr_r50": "coco-person",
    "yolox_nano": "coco-person",
    "yolov2": "voc07-test",
    "mobilenet_yolo": "voc07-test",
}

# Fine-tuned detectors on their users' data sets, as DATASET/DETECTOR.
DOMAIN_ROWS = (
    "strawberry/yolov8n",
    "strawberry/yolov8s_seg",
    "strawberry/yolov8x_seg",
    "ppe/yolov8m",
    "blood-cells/yolov8n",
    "cotton-buds/yolov5_variant",
    "cardd/yolo11n",
    "widerface-val/yolov5_face",
    "widerface-val/yolov7_face",
    "mot17-valhalf/yolox_x",
)
_BOX_TABLE_FIELDS = ("boxes", "labels", "image_index", "images", "categories")

Method = Callable[[GroundTruth, Detections], Callable[[Detections], Detections]]


def get_data_directory() -> Path:
    return Path(os.environ["CTXCALIB_DATA"])


def load_row(row: str) -> tuple[GroundTruth, Detections]:
    """Read the annotations and detections of `row`, which is a key of `ROWS` or DATASET/DETECTOR."""
    dataset, _, detector = row.rpartition("/")
    directory = get_data_directory() / (dataset or ROWS[detector])
    ground_truth = ctxcalib.read_annotations(directory / "annotations.json.gz")
    return ground_truth, ctxcalib.read_detections(directory / "detections" / f"{detector}.json.gz", ground_truth)


def split_images(ground_truth: GroundTruth) -> list[list[int]]:
    """Return the even and the odd image indices or, for video frames, those of the even and the odd sequences."""
    keys = [index if image.sequence is None else int(image.sequence) for index, image in enumerate(ground_truth.images)]
    return [[index for index, key in enumerate(keys) if key % 2 == parity] for parity in (0, 1)]


def cross_apply(
    method: Method, ground_truth: GroundTruth, detections: Detections, limit: int | None = None
) -> Detections:
    """Fit on each half of `split_images`, and apply to the other half.

    Args:
        method: fits on annotations and detections, and returns a function that rescores detections.
        ground_truth, detections: both halves; D detections.
        limit: fit on only the first `limit` images of a half.

    Returns:
        The D rescored detections: those of the odd half, then those of the even half.
    """
    halves = split_images(ground_truth)
    outputs = []
    for fit_indices, test_indices in (halves, halves[::-1]):
        model = method(ground_truth.select_images(fit_indices[:limit]), detections.select_images(fit_indices[:limit]))
        outputs.append(model(detections.select_images(test_indices)))
    return Detections.concat(outputs).with_images(ground_truth.images)


def fit_cnn(
    ground_truth: GroundTruth,
    detections: Detections,
    network: str = "pointwise",
    embeddings: Tensor | None = None,
    backbone: BackboneInfo | None = None,
) -> CalibrationCnn:
    """Train the `cnn` method's network for new images, without the fold models that double a fit's time."""
    with use_seed(0), disable_autocast_and_dynamic_threads(ground_truth.device):
        rescorer = CalibrationCnn(len(ground_truth.categories), network, backbone).to(ground_truth.device)
        order = detections.argsort_by_score()
        # All images are in fold 0, so holding out fold 1 trains on all of them.
        folds = torch.zeros(len(ground_truth.images), dtype=torch.long, device=ground_truth.device)
        is_holdout = torch.zeros_like(folds, dtype=torch.bool)
        batch = Batch(detections[order], folds, is_holdout, select_embeddings(embeddings, order))
        train_cnn(rescorer, FitData(ground_truth, batch, groups=folds), 1, FitSettings(method="cnn"))
    return rescorer


def apply_cnn(rescorer: CalibrationCnn, precision: Precision, detections: Detections) -> Detections:
    with disable_autocast_and_dynamic_threads(detections.device):
        return rescorer(detections, select_dtype(precision, detections.device))


def compute_reference_metrics(ground_truth: GroundTruth, detections: Detections) -> list[float]:
    """Return pycocotools' twelve box metrics, in points."""
    boxes = Detections(scores=ground_truth.areas, **{name: getattr(ground_truth, name) for name in _BOX_TABLE_FIELDS})
    annotations = [
        row | {"id": annotation_id, "area": row["score"], "iscrowd": crowd}
        for annotation_id, (row, crowd) in enumerate(
            zip(build_result_rows(boxes), ground_truth.crowd.tolist(), strict=True), 1
        )
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": image.id} for image in ground_truth.images],
            "categories": [{"id": id_} for id_ in ground_truth.categories.ids],
            "annotations": annotations,
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(build_result_rows(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return [100 * float(value) for value in evaluation.stats]


def measure_best_times(jobs: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Return each job's minimum time in seconds. Runs are interleaved, so that system load affects all jobs equally."""
    times = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name] = min(times[name], time.perf_counter() - start)
    return times
