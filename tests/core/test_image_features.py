import json

import numpy as np
import PIL.Image
import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator, Image, InputError
from ctxcalib.io.image_reader import ImageReader
from ctxcalib.modeling.image_features.backbone import Backbone
from ctxcalib.modeling.image_features.pooling import pool_batch_with_boundary_features, pool_with_boundary_features
from tests.synthetic import create_image_dataset, run_cli, run_cli_expecting_error, save_backbone


def test_pooling_averages_the_box_the_ring_and_the_image():
    feature_map = torch.zeros(1, 10, 20)
    feature_map[0, 2:6, 10:20] = 1
    vectors = pool_with_boundary_features(
        feature_map, torch.tensor([[0.5, 0.2, 1, 0.6], [0.25, 0.2, 0.75, 0.6], [0.7, 0.4, 0.7, 0.4]])
    )
    assert vectors[0, :3].tolist() == pytest.approx([1, 0, 0.2], abs=1e-5)
    assert vectors[1:, 0].tolist() == pytest.approx([0.5, 1]) and vectors.isfinite().all()


@pytest.mark.parametrize(
    "form", ["RGB", "L", "CMYK", "RGBA", "P", "I;16", "turned", "turned, boxes not", "upside down"]
)
def test_image_modes_and_orientations_are_read_as_annotated(form, tmp_path):
    grey = np.zeros((20, 40), np.uint8)
    grey[:10, :20] = 204
    pil_image = PIL.Image.fromarray(grey)
    exif = PIL.Image.Exif()
    if form == "I;16":
        pil_image = PIL.Image.fromarray(grey.astype(np.uint16) << 8)
    elif "turned" in form or form == "upside down":
        exif[0x0112] = 3 if form == "upside down" else 6
        pil_image = pil_image.rotate({"turned": 90, "upside down": 180}.get(form, 0), expand=True)
    else:
        pil_image = pil_image.convert(form)
    name = "image.jpg" if form == "CMYK" else "image.png"
    pil_image.save(tmp_path / name, exif=exif, quality=100)
    image = Image(1, 40, 20, name)
    assert (ImageReader([image], tmp_path).read(0).float() - torch.from_numpy(grey)).abs().max() < 4


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_mambaout"])
def test_backbones_of_any_layout_give_a_feature_map(name, tmp_path):
    backbone = Backbone(save_backbone(tmp_path, name))
    size = backbone.compute_input_size(torch.zeros(3, 100, 200), 128)
    _, _, height, width = backbone(torch.zeros(1, 3, *size)).shape
    assert width == pytest.approx(2 * height, abs=1) and height > 1


@pytest.fixture(scope="module")
def image_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    options = ["--backbone", save_backbone(directory / "backbone"), "--image-side", "128", "--images", directory]
    fitted = create_image_dataset(directory, "fit", 80)
    unseen = create_image_dataset(directory, "new", 30)
    run_cli("fit", *fitted, "-o", directory / "model", *options)
    return directory, fitted, unseen, options


@pytest.mark.parametrize("method", ["context", "cnn"])
def test_image_features_raise_ap_on_synthetic_data(image_dataset, method, tmp_path):
    directory, fitted, (annotations, detections), options = image_dataset
    model = directory / "model"
    if method == "cnn":
        run_cli("fit", *fitted, "-o", model := tmp_path / "model", *options, "--method", "cnn")
    run_cli("apply", model, detections, "--image-info", annotations, "--images", directory, "-o", tmp_path / "out.json")
    before, after = (ctxcalib.evaluate(annotations, path)["AP50"] for path in (detections, tmp_path / "out.json"))
    assert after > before + 15


def test_arrays_files_and_cached_maps_agree(image_dataset, tmp_path):
    directory, _, (annotations, detections), _ = image_dataset
    calibrator = Calibrator.load(directory / "model")
    raw = ctxcalib.read_detections(detections, annotations)
    expected = calibrator(raw, directory).scores
    arrays = [np.array(PIL.Image.open(directory / image.file_name)) for image in raw.images]
    assert torch.equal(calibrator(raw, arrays).scores, expected)
    calibrator.configure(feature_cache=tmp_path)
    assert all(torch.equal(calibrator(raw, directory).scores, expected) for _ in range(2))
    assert len(list(tmp_path.iterdir())) == len(raw.images)
    for path, length in zip(tmp_path.iterdir(), (0, 4, 20, -1), strict=False):
        path.write_bytes(path.read_bytes()[:length])
    assert torch.equal(calibrator(raw, directory).scores, expected)


def test_missing_or_mismatched_images_are_reported(image_dataset, tmp_path):
    directory, fitted, (annotations, detections), _ = image_dataset
    argv = ["apply", directory / "model", detections, "--image-info", annotations, "-o", tmp_path / "out"]
    assert "needs them" in run_cli_expecting_error(*argv)
    assert "new0001.png" in run_cli_expecting_error(*argv, "--images", tmp_path)
    other = save_backbone(tmp_path / "other", seed=1)
    assert "other weights" in run_cli_expecting_error(*argv, "--images", directory, "--backbone", other)
    content = json.loads(fitted[0].read_text())
    PIL.Image.new("RGB", (50, 200)).save(tmp_path / content["images"][0]["file_name"])
    with pytest.raises(InputError, match=r"fit0001\.png is 50x200"):
        ctxcalib.fit(*fitted, images=tmp_path, backbone="never loaded")


def test_arrays_are_matched_to_unnamed_images_by_index(image_dataset):
    directory, _, (annotations, detections), _ = image_dataset
    calibrator = Calibrator.load(directory / "model")
    raw = ctxcalib.read_detections(detections, annotations)
    arrays = [np.array(PIL.Image.open(directory / image.file_name)) for image in raw.images]
    unnamed = raw.replace(images=[Image(0, image.width, image.height) for image in raw.images])
    assert torch.equal(calibrator(unnamed, arrays).scores, calibrator(raw, directory).scores)


def test_pooling_a_batch_equals_pooling_each_image():
    generator = torch.Generator().manual_seed(0)
    maps = torch.randn(3, 8, 5, 6, generator=generator)
    boxes = [torch.rand(count, 2, 2, generator=generator).sort(1).values.flatten(1) for count in (4, 400, 1)]
    expected = torch.cat([pool_with_boundary_features(*pair) for pair in zip(maps, boxes, strict=True)])
    torch.testing.assert_close(pool_batch_with_boundary_features(maps, boxes), expected)
