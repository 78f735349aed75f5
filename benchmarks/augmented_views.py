"""YOLOX-nano with flips and two scales, under the protocol: python -m benchmarks.augmented_views IMAGES."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import ctxcalib
from benchmarks.protocol import compute_reference_metrics, cross_apply, get_data_directory
from ctxcalib.adapters.loader import open_experiment
from ctxcalib.io.json_file import read_utf8
from ctxcalib.structures.sources import extract_source

SIDES = (416, 576)
META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "flip", "flip_direction")
VIEWS = [
    [{"type": "Resize", "scale": (side, side), "keep_ratio": True} for side in SIDES],
    [{"type": "RandomFlip", "prob": probability} for probability in (0.0, 1.0)],
    [{"type": "Pad", "pad_to_square": True, "pad_val": {"img": (114.0, 114.0, 114.0)}}],
    [{"type": "PackDetInputs", "meta_keys": META_KEYS}],
]


def main(images: Path, first: int) -> None:
    sample = get_data_directory() / "coco-sample"
    content = json.loads(read_utf8(get_data_directory() / "coco-person" / "annotations.json.gz"))
    content["images"] = content["images"][:first]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] in image_ids]
    pipeline = [{"type": "LoadImageFromFile"}, {"type": "TestTimeAug", "transforms": VIEWS}]
    with tempfile.TemporaryDirectory() as directory:
        config, annotations = Path(directory, "config.py"), Path(directory, "annotations.json")
        config.write_text(f"_base_ = {str(sample / 'yolox_nano.py')!r}\ntta_pipeline = {pipeline!r}\n")
        annotations.write_text(json.dumps(content))
        overrides = ["test_dataloader.num_workers=0", "test_dataloader.persistent_workers=False"]
        data = {"annotations": annotations, "images": images, "overrides": overrides}
        with open_experiment(config, str(sample / "yolox_nano.pth"), split="test", tta=True, **data) as experiment:
            detections = experiment.collector.collect("auto")
        ground_truth = ctxcalib.read_annotations(annotations)
    merged = detections.filter_by_categories(ground_truth.categories).with_images(ground_truth.images)
    results = {"the first view's part of the merge": extract_source(merged, 0), "the framework's merge": merged}
    for name, evidence in (("the merge, rescored", "none"), ("the views as sources", "auto")):
        results[name] = cross_apply(partial(ctxcalib.fit, evidence=evidence), ground_truth, merged)
    for name, result in results.items():
        print(f"{name}: AP {compute_reference_metrics(ground_truth, result)[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the images of coco-person")
    parser.add_argument("--first", type=int, default=1000, help="use only this many images")
    main(**vars(parser.parse_args()))
