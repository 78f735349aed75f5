"""The default model's cost on one thread, beside a GRU of Seeing without Looking's shape.

python -m benchmarks.context_speed
"""

import torch
from tabulate import tabulate

import ctxcalib
from benchmarks.protocol import load_row, measure_best_times
from ctxcalib.grouping.folds import UNSEEN
from ctxcalib.modeling.rescorers import Batch

IMAGE_COUNT = 100


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    ground_truth, detections = load_row("detr_r50")
    calibrator = ctxcalib.fit(ground_truth.select_images(range(500)), detections.select_images(range(500)), guard=False)
    all_images = detections.select_images(range(500, 500 + IMAGE_COUNT))
    single_images = [all_images.select_images([index]) for index in range(IMAGE_COUNT)]
    batches = [Batch(image, torch.tensor([UNSEEN]), torch.tensor([False])) for image in single_images]
    rescorer = calibrator.pipeline.rescorer
    gru = torch.nn.GRU(85, 256, 3, batch_first=True, bidirectional=True)
    sequence = torch.randn(1, 100, 85)

    def run_gru() -> None:
        for _ in range(IMAGE_COUNT):
            states = gru(sequence)[0]
            (states @ states.mT).softmax(2) @ states

    times = measure_best_times(
        {
            "the GRU, an image a call": run_gru,
            "the rescorer, an image a call": lambda: [rescorer(inputs, calibrator.options) for inputs in batches],
            "the whole model, an image a call": lambda: [calibrator(image) for image in single_images],
            "the whole model, 100 images a call": lambda: calibrator(all_images),
        }
    )
    gru_seconds = next(iter(times.values()))
    table = [[name, 1000 * seconds / IMAGE_COUNT, gru_seconds / seconds] for name, seconds in times.items()]
    print(tabulate(table, ["100 detections", "ms an image", "speed-up"], "github", floatfmt=["", ".2f", ".1f"]))


if __name__ == "__main__":
    main()
