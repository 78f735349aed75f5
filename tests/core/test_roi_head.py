"""The RoI head and its training data, with a tiny backbone. Images are synthetic unless stated."""

import json
import logging
import shutil

import PIL.Image
import PIL.ImageOps
import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator, InputError
from ctxcalib.evaluation.guard import Guard
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features.jitter import sample_training_boxes
from ctxcalib.modeling.image_features.roi_head import Refinement
from ctxcalib.modeling.image_features.roi_head import embedder as embedder_module
from ctxcalib.modeling.image_features.roi_head.inference import REFINEMENT_WIDTH
from ctxcalib.modeling.image_features.roi_head.network import _compute_grid_coordinates, _sample_bilinear
from ctxcalib.modeling.optimizers import Muon
from ctxcalib.modeling.rescorers import Batch, FitData
from ctxcalib.modeling.rescorers.context.refinement_rule import RefinementRule
from ctxcalib.settings import FitSettings
from ctxcalib.structures import box_ops
from demo.scenes import write_split
from tests.synthetic import count_offered_train_images, run_cli, run_cli_expecting_error, save_backbone, write_json


def write_loose_detections(annotations, path):
    """Write one detection for each object, with noise of 12% of the box's size on each coordinate."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for row in json.loads(annotations.read_text())["annotations"]:
        box = torch.tensor(row["bbox"]) + 0.12 * min(row["bbox"][2:]) * torch.randn(4, generator=generator)
        score = 0.5 + 0.4 * float(torch.rand(1, generator=generator))
        rows.append({key: row[key] for key in ("image_id", "category_id")} | {"bbox": box.tolist(), "score": score})
    return write_json(path, rows)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("head")
    for name, count in (("train", 70), ("val", 30), ("test", 30)):
        write_split(directory, name, count)
        write_loose_detections(directory / f"{name}.json", directory / f"{name}_detections.json")
    save_backbone(directory / "backbone")
    return directory


@pytest.fixture(scope="module")
def calibrator(directory):
    argv = [directory / "val.json", directory / "val_detections.json", "-o", directory / "model"]
    argv += ["--images", directory / "images", "--backbone", directory / "backbone", "--image-side", "224"]
    run_cli("fit", *argv, "--train-annotations", directory / "train.json")
    return Calibrator.load(directory / "model")


@pytest.fixture
def fit_and_record(directory, monkeypatch):
    """A function that fits with one training step for each head, and also returns each head's training images."""
    train_roi_head = embedder_module.train_roi_head
    file_names = []

    def train_and_record(head, config, ground_truth, loader, _):
        file_names.append({ground_truth.images[index].file_name for index in ground_truth.image_index.tolist()})
        train_roi_head(head, config, ground_truth, loader, 1)

    def fit(source=directory, **options):
        options |= {"images": source / "images", "backbone": directory / "backbone", "image_side": 64, "epochs": 1}
        return ctxcalib.fit(source / "val.json", source / "val_detections.json", **options), file_names

    monkeypatch.setattr(embedder_module, "train_roi_head", train_and_record)
    return fit


def read_split(directory, name):
    return ctxcalib.read_detections(directory / f"{name}_detections.json", directory / f"{name}.json")


def test_training_annotations_raise_ap_on_synthetic_data(directory, calibrator):
    raw = read_split(directory, "test")
    before, after = (
        ctxcalib.evaluate(directory / "test.json", detections)["AP"]
        for detections in (raw, calibrator(raw, directory / "images"))
    )
    assert after > before + 10
    assert count_offered_train_images(calibrator.summary()) == 70


def test_only_the_heads_training_images_cause_a_warning(directory, calibrator, caplog):
    with caplog.at_level(logging.WARNING, "ctxcalib"):
        calibrator(read_split(directory, "test").select_images(range(3)), directory / "images")
        assert not caplog.text
        calibrator(read_split(directory, "train").select_images(range(3)), directory / "images")
    assert "was trained on some of these images" in caplog.text


def test_copies_of_validation_images_are_left_out(data, fit_and_record, tmp_path):
    """Real images. The training set gets a recompressed, a mirrored and an enlarged copy, under other names."""
    content = json.loads((data / "coco-sample" / "annotations.json").read_text())
    image_directory = shutil.copytree(data / "coco-sample" / "images", tmp_path / "images", copy_function=shutil.copy)
    image_directory.chmod(0o755)
    validation_images = content["images"][:30]
    train_images = content["images"][30:]
    original_names = {image["file_name"] for image in train_images}
    for image, (is_mirrored, scale) in zip(validation_images, [(False, 1), (True, 1), (False, 2)], strict=False):
        size = {name: scale * image[name] for name in ("width", "height")}
        copy = {"id": -image["id"], "file_name": f"copy{len(train_images)}.jpg"} | size
        train_images.append(copy)
        pixels = PIL.Image.open(image_directory / image["file_name"]).resize(tuple(size.values()))
        (PIL.ImageOps.mirror(pixels) if is_mirrored else pixels).save(image_directory / copy["file_name"])
        for row in [row for row in content["annotations"] if row["image_id"] == image["id"]]:
            x, y, width, height = row["bbox"]
            box = [scale * value for value in (image["width"] - x - width if is_mirrored else x, y, width, height)]
            content["annotations"].append(row | {"id": -row["id"], "image_id": copy["id"], "bbox": box})
    for name, images in (("val", validation_images), ("train", train_images)):
        ids = {image["id"] for image in images}
        rows = [row for row in content["annotations"] if row["image_id"] in ids]
        write_json(tmp_path / f"{name}.json", content | {"images": images, "annotations": rows})
    write_loose_detections(tmp_path / "val.json", tmp_path / "val_detections.json")
    calibrator, file_names = fit_and_record(tmp_path, train_annotations=tmp_path / "train.json")
    assert file_names == [original_names]
    assert "3 that are near copies of validation images are left out" in calibrator.summary()


@pytest.mark.parametrize("train_split", [None, "val"])
def test_fitted_images_get_the_head_that_never_saw_them(directory, fit_and_record, train_split):
    calibrator, file_names = fit_and_record(train_annotations=train_split and directory / f"{train_split}.json")
    raw = read_split(directory, "val")
    folds = calibrator.lookup_folds(raw)
    for fold, names in enumerate(file_names):
        assert names == {image.file_name for image, other in zip(raw.images, folds, strict=True) if other != fold}
    reader = ImageReader(raw.images, directory / "images")
    before = calibrator.embedder(raw, reader, folds)
    calibrator.embedder.heads[1].box_output[-1].bias.data += 1
    is_changed = (calibrator.embedder(raw, reader, folds) != before).any(1)
    assert len(file_names) == 3 and torch.equal(is_changed, folds[raw.image_index] == 1)


def test_class_without_training_objects_gets_no_refinement(directory, fit_and_record, tmp_path):
    content = json.loads((directory / "train.json").read_text())
    content["annotations"] = [row for row in content["annotations"] if row["category_id"] != 1]
    calibrator, _ = fit_and_record(train_annotations=write_json(tmp_path / "train.json", content))
    raw = read_split(directory, "test")
    embeddings = calibrator.embedder(raw, ImageReader(raw.images, directory / "images"), torch.full((30,), -1))
    assert torch.equal(Refinement.from_embeddings(embeddings).deltas.flatten(1).any(1), raw.labels != 0)


def test_invalid_training_options_are_reported(directory, tmp_path):
    argv = ["fit", directory / "val.json", directory / "val_detections.json", "-o", tmp_path / "model"]
    train = ["--train-annotations", directory / "train.json"]
    images = ["--images", directory / "images", "--backbone", directory / "backbone"]
    assert "train_annotations needs images" in run_cli_expecting_error(*argv, *train)
    assert "train_annotations is not" in run_cli_expecting_error(*argv, *images, "--train-images", tmp_path)
    assert "train_0001.png" in run_cli_expecting_error(*argv, *images, *train, "--train-images", tmp_path)
    assert "is also an input" in run_cli_expecting_error(*argv[:-1], train[1], *images, *train)


def test_training_set_of_other_classes_is_refused(directory, fit_and_record, tmp_path):
    content = json.loads((directory / "train.json").read_text())
    content["categories"] = [row | {"name": f"car{row['id']}"} for row in content["categories"]]
    with pytest.raises(InputError, match=r"no object of the classes .*goal.*car1"):
        fit_and_record(train_annotations=write_json(tmp_path / "train.json", content))


def test_jittered_boxes_have_the_targets_of_their_best_object(directory):
    ground_truth = ctxcalib.read_annotations(directory / "train.json")
    torch.manual_seed(0)
    proposals, target_boxes, iou, class_targets = sample_training_boxes(ground_truth, torch.arange(70), 8)
    overlaps = box_ops.compute_iou(proposals.boxes[:, None], ground_truth.boxes.float())
    overlaps *= proposals.image_index[:, None] == ground_truth.image_index
    torch.testing.assert_close(iou, (overlaps * (proposals.labels[:, None] == ground_truth.labels)).amax(1))
    torch.testing.assert_close(box_ops.compute_iou(proposals.boxes, target_boxes)[iou > 0], iou[iou > 0])
    best_iou, best_rows = overlaps.max(1)
    assert torch.equal(class_targets, torch.where(best_iou >= 0.5, ground_truth.labels[best_rows], 4))
    assert (iou > 0.9).any() and (class_targets == 4).any()


def test_bilinear_sampling_equals_grid_sample():
    torch.manual_seed(0)
    maps = torch.randn(2, 5, 7, 3)
    map_index = torch.tensor([1, 0, 1])
    boxes = torch.tensor([[0.1, 0.2, 0.5, 0.9], [0, 0, 1, 1], [0.9, 0.3, 0.4, 0.35]])
    coordinates = _compute_grid_coordinates(boxes, 4)
    grid = torch.stack(torch.broadcast_tensors(coordinates[:, 0, None, :], coordinates[:, 1, :, None]), 3)
    expected = torch.nn.functional.grid_sample(
        maps[map_index].permute(0, 3, 1, 2), 2 * grid - 1, padding_mode="border", align_corners=False
    )
    torch.testing.assert_close(_sample_bilinear(maps, map_index, coordinates), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("is_informative", [True, False])
def test_guard_accepts_only_an_informative_head_on_50_images(data, is_informative):
    """Real detections. The synthetic head predicts each box's true error with noise, or noise alone."""
    ground_truth = ctxcalib.read_annotations(data / "ppe" / "annotations.json.gz")
    raw = ctxcalib.read_detections(data / "ppe" / "detections" / "yolov8m.json.gz", ground_truth)
    ground_truth, raw = (table.select_images(range(0, 400, 8)) for table in (ground_truth, raw))
    overlaps = box_ops.compute_iou(raw.boxes[:, None], ground_truth.boxes)
    overlaps *= (raw.image_index[:, None] == ground_truth.image_index) & (raw.labels[:, None] == ground_truth.labels)
    iou, rows = overlaps.max(1)
    errors = (ground_truth.boxes[rows] - raw.boxes) / box_ops.compute_box_size(raw.boxes).repeat(1, 2)
    torch.manual_seed(0)
    embeddings = torch.zeros(len(raw), REFINEMENT_WIDTH)
    refinement = Refinement.from_embeddings(embeddings)
    refinement.deltas[:, 0] = is_informative * errors * (iou[:, None] > 0.5) + 0.05 * torch.randn(len(raw), 4)
    refinement.quality_logits[:, :, 1] = (is_informative * 8 * iou + 2 * torch.randn(len(raw)))[:, None] - 4
    groups = torch.arange(50)
    batch = Batch(raw, groups % 5, groups < 0, embeddings)
    rule = RefinementRule()
    rule.fit(FitData(ground_truth, batch, groups), Guard(ground_truth, raw, groups), FitSettings())
    result = rule(batch).detections
    assert (rule.weights > 0).tolist() == [is_informative] * 2
    assert torch.equal(result.boxes, raw.boxes) == torch.equal(result.scores, raw.scores) == (not is_informative)


def test_muon_steps_have_equal_singular_values():
    torch.manual_seed(0)
    matrix = torch.zeros(64, 32, requires_grad=True)
    bias = torch.zeros(3, requires_grad=True)
    matrix.grad = torch.randn(64, 32) * torch.logspace(0, -1, 32)
    bias.grad = torch.tensor([0.01, -1, 100])
    Muon([matrix, bias], learning_rate=0.1, weight_decay=0, matrix_step_size=0.5).step(torch.tensor(1.0))
    singular_values = torch.linalg.svdvals(matrix.detach()) / (0.1 * 0.5 * 8)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25
    assert bias.tolist() == pytest.approx([-0.1, 0.1, -0.1])


@pytest.mark.parametrize("option", ["--train-annotations", "--holdout"])
def test_output_does_not_replace_an_image_of_another_split(directory, option):
    image = directory / "images" / json.loads((directory / "test.json").read_text())["images"][0]["file_name"]
    content = image.read_bytes()
    split = [directory / "test.json", directory / "test_detections.json"][: 1 + (option == "--holdout")]
    argv = [directory / "val.json", directory / "val_detections.json", "--images", directory / "images", "-o", image]
    assert "is also an input" in run_cli_expecting_error("fit", *argv, option, *split)
    assert image.read_bytes() == content
