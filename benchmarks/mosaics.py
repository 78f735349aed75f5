"""Whether tiling the neighbor search lowers AP, on 2 x 2 mosaics of DETR's images: python -m benchmarks.mosaics."""

from typing import TypeVar
from unittest.mock import patch

import torch

import ctxcalib
from benchmarks.protocol import cross_apply, load_row
from ctxcalib import Detections, GroundTruth, Image
from ctxcalib.modeling.rescorers.context import tiles
from ctxcalib.structures import box_ops

IMAGE_SIDE = 500
Table = TypeVar("Table", Detections, GroundTruth)


def build_mosaics(table: Table) -> Table:
    offset = torch.stack([table.image_index % 2, table.image_index // 2 % 2], 1).repeat(1, 2)
    boxes = IMAGE_SIDE * (box_ops.normalize_boxes(table.boxes, table.image_sizes[table.image_index]) + offset)
    images = [Image(image_id, 2 * IMAGE_SIDE, 2 * IMAGE_SIDE) for image_id in range(-(-len(table.images) // 4))]
    return table.replace(boxes=boxes, image_index=table.image_index // 4, images=images)


if __name__ == "__main__":
    ground_truth, raw = map(build_mosaics, load_row("detr_r50"))
    raw_ap = ctxcalib.evaluate(ground_truth, raw)["AP"]
    for name, max_neighbors in (("in tiles", tiles.MAX_NEIGHBORS), ("all pairs", 400)):
        with patch.object(tiles, "MAX_NEIGHBORS", max_neighbors):
            result = cross_apply(ctxcalib.fit, ground_truth, raw)
        print(f"{name}: {ctxcalib.evaluate(ground_truth, result)['AP'] - raw_ap:+.2f}")
