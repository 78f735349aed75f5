"""The gain from the RoI head, under the protocol: python -m benchmarks.pixels DATASET IMAGES CACHE.

It runs the stages of `ctxcalib.fit` one by one, so that all detectors and both halves share a head. That head is not
trained on near copies of any validation image, whereas a single fit would know only of its own half.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import ctxcalib
from benchmarks.protocol import (
    DOMAIN_ROWS,
    ROWS,
    compute_reference_metrics,
    cross_apply,
    get_data_directory,
    load_row,
    split_images,
)
from ctxcalib import Detections, GroundTruth
from ctxcalib.evaluation.guard import Guard
from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.detection_statistics import measure_image_scales
from ctxcalib.modeling.image_features import Backbone, RoiHeadEmbedder
from ctxcalib.modeling.image_features.base import CROSS_FIT_FOLD_COUNT
from ctxcalib.modeling.rescorers import Batch, FitContext, FitData, ModelSpec
from ctxcalib.modeling.rescorers.context import ContextRescorer
from ctxcalib.modeling.train_loop import use_seed
from ctxcalib.settings import ApplySettings, FitSettings
from ctxcalib.training.head_data import TrainSet, build_cross_fit_data, load_train_set
from ctxcalib.training.splits import Split, assign_split_folds, load_split

TRAIN_FILES = {name: f"{name}/train.json.gz" for name in ("strawberry", "ppe", "blood-cells")}
TRAIN_FILES["voc07-test"] = "voc07-trainval/annotations.json.gz"


def select_first_images(table: GroundTruth, count: int | None) -> GroundTruth:
    return table.select_images(range(len(table.images))[:count])


def train_embedders(
    split: Split, train_set: TrainSet | None, settings: FitSettings, device: torch.device
) -> list[tuple[RoiHeadEmbedder, Tensor]]:
    """Return an embedder for each half that is fitted on, with the (I,) folds of its cross-fitted heads."""
    backbone = Backbone(settings.backbone or RoiHeadEmbedder.default_backbone)
    class_count = len(split.ground_truth.categories)
    info = RoiHeadEmbedder.describe(backbone, settings, class_count, 1 if train_set else CROSS_FIT_FOLD_COUNT)
    embedders = []
    for indices in split_images(split.ground_truth)[: 1 if train_set else 2]:
        folds = torch.full((len(split.ground_truth.images),), UNSEEN)
        if train_set:
            data, note = load_train_set(train_set, [split])
            print(note)
        else:
            half = assign_split_folds(split.select_images(torch.tensor(indices)), None, CROSS_FIT_FOLD_COUNT, None)
            data = build_cross_fit_data([half])
            folds[half.split.reader.source_indices] = half.folds
        with use_seed(0):
            embedder = RoiHeadEmbedder(info, settings, class_count).to(device)
            embedder.attach(backbone, settings.feature_cache).fit(data.to(device))
        embedders.append((embedder, folds))
    return embedders


def fit_rescorer(
    spec: ModelSpec, fit_tables: list[tuple[Tensor, Tensor]], ground_truth: GroundTruth, detections: Detections
) -> partial:
    """Fit on one half. It takes the first of `fit_tables`: all images' head folds, and embeddings by `file_rows`."""
    head_folds, embeddings = fit_tables.pop(0)
    split, groups, folds, _, fold_count = assign_split_folds(
        Split(ground_truth, detections), None, spec.fold_count, None
    )
    if (head_folds != UNSEEN).any():
        folds = head_folds[[image.id for image in split.ground_truth.images]]
    batch = Batch(split.detections, folds, folds < 0, embeddings[split.detections.file_rows], {})
    data = FitData(split.ground_truth, batch, groups)
    with use_seed(0):
        rescorer = ContextRescorer(spec._replace(fold_count=fold_count, image_scales=measure_image_scales(detections)))
        rescorer.fit(FitContext(data, data, Guard(split.ground_truth, split.detections, groups), {}))
    return partial(apply_rescorer, rescorer, embeddings)


@torch.no_grad()
def apply_rescorer(rescorer: ContextRescorer, embeddings: Tensor, detections: Detections) -> Detections:
    folds = torch.full((len(detections.images),), UNSEEN)
    batch = Batch(detections.replace(file_rows=None), folds, folds >= 0, embeddings[detections.file_rows])
    return rescorer(batch, ApplySettings()).result


def load_first_images(row: str, image_count: int | None) -> tuple[GroundTruth, Detections]:
    """Return a row's first images, with their indices as their ids, and `file_rows` that index the detections."""
    ground_truth, detections = load_row(row)
    indices = range(len(ground_truth.images))[:image_count]
    images = [ground_truth.images[index]._replace(id=index) for index in indices]
    detections = detections.select_images(indices)
    detections = detections.replace(images=images, file_rows=torch.arange(len(detections)))
    return ground_truth.select_images(indices).replace(images=images), detections


def main(
    dataset: str,
    images: str,
    cache: Path,
    rows: list[str] | None,
    limits: list[int],
    first: int | None,
    device: torch.device,
    **options: object,
) -> None:
    settings = FitSettings(use_images=True, feature_cache=str(cache), **options)
    rows = rows or [row for row in (*ROWS, *DOMAIN_ROWS) if dataset in (ROWS.get(row), row.partition("/")[0])]
    train_set = None
    if dataset in TRAIN_FILES:
        annotations = ctxcalib.read_annotations(get_data_directory() / TRAIN_FILES[dataset])
        train_set = TrainSet(select_first_images(annotations, first), images)
    start = time.process_time()
    embedders = train_embedders(
        load_split(*load_first_images(rows[0], first), images, "cpu"), train_set, settings, device
    )
    print(f"features and heads: {time.process_time() - start:.0f} CPU seconds", flush=True)

    for row in rows:
        ground_truth, raw = load_first_images(row, first)
        reader = ImageReader(raw.images, images)
        tables = [(folds, embedder(raw.to(device), reader, folds.to(device)).cpu()) for embedder, folds in embedders]
        fold_count = ContextRescorer.max_fold_count if train_set else CROSS_FIT_FOLD_COUNT
        raw_ap = compute_reference_metrics(ground_truth, raw)[0]
        cases = [(None, False), (None, True), *((limit, False) for limit in limits if train_set)]
        for limit, keep_boxes in cases:
            case_settings = FitSettings(use_images=True, keep_boxes=keep_boxes)
            spec = ModelSpec(case_settings, len(raw.categories), fold_count, embedders[0][0].info)
            result = cross_apply(partial(fit_rescorer, spec, 2 * tables), ground_truth, raw, limit)
            gain = compute_reference_metrics(ground_truth, result)[0] - raw_ap
            print(f"{row}, raw AP {raw_ap:.2f}, {limit=}, {keep_boxes=}: {gain:+.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=[*TRAIN_FILES, "coco-person"])
    parser.add_argument("images", help="the directory of the validation and the training images")
    parser.add_argument("cache", type=Path, help="the directory for the feature maps")
    parser.add_argument("--rows", nargs="+")
    parser.add_argument("--limits", nargs="*", type=int, default=[50, 100, 200], help="numbers of fitting images")
    parser.add_argument("--first", type=int, help="use only this many validation images, and training images")
    parser.add_argument("--backbone")
    parser.add_argument("--device", type=torch.device, default="cpu", help="for the backbone and the heads")
    parser.add_argument("--image-side", type=int, default=FitSettings().image_side)
    main(**vars(parser.parse_args()))
