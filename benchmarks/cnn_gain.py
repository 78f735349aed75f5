"""The unguarded `cnn` method's gain, and its paper's Table 2: python -m benchmarks.cnn_gain [ROW ...]."""

import argparse
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor

import ctxcalib
from benchmarks.pixels import TRAIN_FILES, load_first_images, select_first_images
from benchmarks.protocol import ROWS, compute_reference_metrics, cross_apply, fit_cnn, get_data_directory
from ctxcalib import Detections, GroundTruth
from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features import Backbone, CropEmbedder, select_embeddings
from ctxcalib.modeling.metadata import BackboneInfo
from ctxcalib.modeling.rescorers.cnn import CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.training import compute_classification_table
from ctxcalib.modeling.train_loop import use_seed
from ctxcalib.runtime.numerics import disable_autocast_and_dynamic_threads, select_dtype
from ctxcalib.settings import FitSettings
from ctxcalib.training.head_data import TrainSet, load_train_set
from ctxcalib.training.splits import load_split

TABLE_IMAGE_COUNT = 500

# By name: (D, E) embeddings and their description, or None twice without images.
Variants = dict[str, tuple[Tensor | None, BackboneInfo | None]]


def embed_crops(row: str, ground_truth: GroundTruth, raw: Detections, arguments: argparse.Namespace) -> Variants:
    """Run the paper's image branch once for both halves, with the crop classifier if there are training images."""
    settings = FitSettings(method="cnn")
    backbone = Backbone(arguments.backbone)
    describe = partial(CropEmbedder.describe, backbone, settings, len(raw.categories))
    with use_seed(0):
        embedder = CropEmbedder(describe(int(arguments.train_images > 0)), settings, len(raw.categories))
        embedder.to(raw.device).attach(backbone, None)
        if arguments.train_images:
            annotations = ctxcalib.read_annotations(get_data_directory() / TRAIN_FILES[ROWS[row]])
            train_set = TrainSet(select_first_images(annotations, arguments.train_images), arguments.images)
            embedder.fit(load_train_set(train_set, [load_split(ground_truth, raw, arguments.images, raw.device)])[0])
    embeddings = embedder(raw, ImageReader(raw.images, arguments.images), torch.full((len(raw.images),), UNSEEN))
    variants: Variants = {"with the image branch": (embeddings[:, : describe(0).width], describe(0))}
    return variants | ({"and the crop classifier": (embeddings, embedder.info)} if arguments.train_images else {})


def measure_variant(
    ground_truth: GroundTruth, raw: Detections, network: str, embeddings: Tensor | None, info: BackboneInfo | None
) -> dict[str, dict[str, float]]:
    """Return Table 2's metrics for the detector and for the network, with the AP of each."""
    models: list[CalibrationCnn] = []
    dtype = select_dtype("auto", raw.device)

    def fit_half(fit_ground_truth: GroundTruth, detections: Detections) -> partial:
        models.append(fit_cnn(fit_ground_truth, detections, network, select_rows(detections), info))
        return partial(apply_model, models[-1])

    def select_rows(detections: Detections) -> Tensor | None:
        return select_embeddings(embeddings, detections.file_rows)

    def apply_model(model: CalibrationCnn, detections: Detections) -> Detections:
        return model(detections.replace(file_rows=None), dtype, select_rows(detections))

    result = cross_apply(fit_half, ground_truth, raw)
    indices = range(1, len(raw.images), 2)[:TABLE_IMAGE_COUNT]
    sample = raw.select_images(indices)
    probabilities = models[0].predict_probabilities(sample, dtype, select_rows(sample))
    table = compute_classification_table(ground_truth.select_images(indices), sample, probabilities)
    for name, detections in (("detector", raw), ("network", result)):
        table[name]["AP"] = compute_reference_metrics(ground_truth, detections)[0]
    return table


def main(arguments: argparse.Namespace) -> None:
    for row in arguments.rows:
        ground_truth, raw = (table.to(arguments.device) for table in load_first_images(row, arguments.first))
        variants: Variants = {"without images": (None, None)}
        if arguments.images:
            variants |= embed_crops(row, ground_truth, raw, arguments)
        for name, variant in variants.items():
            table = measure_variant(ground_truth, raw, arguments.network, *variant)
            print(f"{row}, {arguments.network}, {name}: {table['network']['AP'] - table['detector']['AP']:+.3f} AP")
            print(tabulate([{"": key} | values for key, values in table.items()], "keys", floatfmt=".2f"), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--network", default="pointwise")
    parser.add_argument("--first", type=int, help="use only this many images")
    parser.add_argument("--images", help="the directory of the validation and the training images")
    parser.add_argument("--train-images", type=int, default=0, help="train the crop classifier on this many images")
    parser.add_argument("--backbone", default=CropEmbedder.default_backbone)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parsed = parser.parse_args()
    with disable_autocast_and_dynamic_threads(parsed.device):
        main(parsed)
