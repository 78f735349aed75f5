"""Model files of earlier formats load with all of their header and give their saved results.

Never regenerate these fixtures: every release must pass with the same files. All come from synthetic data.
Commit d64622f saved `format_2` and computed its expected values, with fp32 arithmetic throughout. To keep the files
small, large weights are rounded, the CNNs are pruned, and only `default` has five folds. The guard allowed both the box
and the score correction in every `context` model. The inputs are two images each from the training folds, from the
holdout of `cnn_holdout`, and from neither. Commit 6cfd061 saved `format_3` and 0ed5817 `format_4`, for the same
inputs and backbone.
"""

import json
import lzma
from pathlib import Path

import msgspec
import pytest
import safetensors
import torch

from ctxcalib import Calibrator, Detections, Image
from ctxcalib.cli import main

FORMAT_1 = Path(__file__).with_name("format_1")
FORMAT_2 = Path(__file__).with_name("format_2")
FORMAT_3 = Path(__file__).with_name("format_3")
FORMAT_4 = Path(__file__).with_name("format_4")
FORMAT_1_MODELS = ["context", "cnn", "none"]
FORMAT_2_MODELS = ["default", "candidates", "maps", "pixels", "cnn_holdout", "paper_booster"]

# Stored names that differ from today's. Header keys are dotted paths, and each maps to the last attribute's name:
# {"evidence.spare": "fallback_summary"} reads that stored key from `header.evidence.fallback_summary`.
SUMMARY_KEYS = {"images": "image_count", "low": "gain_ci_lower", "high": "gain_ci_upper"}
RENAMED_HEADER_KEYS = {"evidence.spare": "fallback_summary"} | {
    f"{parent}.{old}": new for parent in ("verdict", "evidence.spare") for old, new in SUMMARY_KEYS.items()
}
RENAMED_DETECTION_FIELDS = {"evidence": "candidate_features", "pooled": "roi_features"}

TOLERANCE = 1e-3
# The backbone runs in bf16 on hardware that supports it, and no option changes that.
BACKBONE_TOLERANCE = 0.025


def read_json(path):
    return json.loads(path.read_text())


def extract_model(fixture_directory, name, output_directory):
    path = fixture_directory / f"{name}.safetensors"
    if path.exists():
        return path
    output_path = output_directory / path.name
    output_path.write_bytes(lzma.decompress(path.with_suffix(".safetensors.xz").read_bytes()))
    return output_path


def assert_header_matches(actual, stored, prefix=""):
    """Every value in the `stored` JSON is in the `actual` header, which may have more attributes."""
    if isinstance(stored, dict) and not isinstance(actual, dict):
        assert actual is not None, f"header key {prefix!r} loaded as None"
        for key, value in stored.items():
            path = f"{prefix}.{key}".lstrip(".")
            assert_header_matches(getattr(actual, RENAMED_HEADER_KEYS.get(path, key)), value, path)
    else:
        assert json.loads(msgspec.json.encode(actual)) == stored, f"header key {prefix!r} changed"


def assert_outputs_match(result, expected_outputs, tolerance=TOLERANCE):
    for name, expected in expected_outputs.items():
        # Boxes are in pixels and the other outputs in [0, 1].
        field_tolerance = 10 * tolerance if name == "boxes" else tolerance
        torch.testing.assert_close(
            {name: getattr(result, name)}, {name: torch.tensor(expected)}, atol=field_tolerance, rtol=0
        )


def build_format_2_inputs(categories, optional_fields):
    inputs = read_json(FORMAT_2 / "inputs.json")
    fields = ["boxes", "scores", "labels", "image_index", *optional_fields]
    columns = {RENAMED_DETECTION_FIELDS.get(name, name): torch.tensor(inputs[name]) for name in fields}
    return Detections(images=[Image(*image) for image in inputs["images"]], categories=categories, **columns)


@pytest.fixture(params=["load", "load-save-load"])
def load_model(request, tmp_path):
    """A function that returns a fixture's `Calibrator` and the header JSON that is stored in the fixture."""

    def load(fixture_directory, name, **options):
        path = extract_model(fixture_directory, name, tmp_path)
        with safetensors.safe_open(path, framework="pt") as file:
            stored_header = json.loads(file.metadata()["ctxcalib.model"])
        if stored_header["format_version"] <= 2:
            # These formats added `folds` to a holdout image's fold. Such images now have their own table.
            folds = stored_header.pop("fitted_images").items()
            fold_count = stored_header["folds"]
            stored_header["fitted_images"] = {key: fold for key, fold in folds if fold < fold_count}
            stored_header["holdout_images"] = {key: fold - fold_count for key, fold in folds if fold >= fold_count}
        # Saving writes the current format's version.
        assert f"format_{stored_header.pop('format_version')}" == fixture_directory.name
        if request.param == "load-save-load":
            saved_path = tmp_path / "saved.safetensors"
            Calibrator.load(path).save(saved_path)
            path = saved_path
        return Calibrator.load(path, precision="fp32", **options), stored_header

    return load


@pytest.mark.parametrize("name", FORMAT_1_MODELS)
def test_format_1_gives_its_saved_results(load_model, name):
    calibrator, stored_header = load_model(FORMAT_1, name)
    assert_header_matches(calibrator.header, stored_header)

    case = read_json(FORMAT_1 / f"{name}.json")
    result = calibrator(Detections.from_image(**case["input"], categories=calibrator.categories))
    assert_outputs_match(result, case["output"])


@pytest.mark.parametrize("name", FORMAT_2_MODELS)
def test_format_2_gives_its_saved_results(load_model, name):
    uses_images = name == "pixels"
    options = {"backbone": FORMAT_2 / "backbone"} if uses_images else {}
    image_directory = FORMAT_2 / "images" if uses_images else None
    tolerance = BACKBONE_TOLERANCE if uses_images else TOLERANCE
    calibrator, stored_header = load_model(FORMAT_2, name, **options)
    boosting_calibrator, _ = load_model(FORMAT_2, name, boost_scores=True, **options)
    assert_header_matches(calibrator.header, stored_header)

    case = read_json(FORMAT_2 / f"{name}.json")
    for column, expected in case["thresholds"].items():
        threshold = calibrator.threshold(on_probability=column == "probability")
        assert {field: getattr(threshold, field) for field in expected} == pytest.approx(expected, abs=1e-6)
    for call in case["calls"]:
        detections = build_format_2_inputs(calibrator.categories, call["optional_inputs"])
        assert_outputs_match(calibrator(detections, image_directory), call["outputs"], tolerance)
        boosted = boosting_calibrator(detections, image_directory)
        assert_outputs_match(boosted, {"scores": call["boosted_scores"]}, tolerance)


@pytest.mark.parametrize("name", ["default", "roi_head"])
def test_format_3_gives_its_saved_results(load_model, name):
    uses_images = name == "roi_head"
    calibrator, stored_header = load_model(FORMAT_3, name, **{"backbone": FORMAT_2 / "backbone"} if uses_images else {})
    assert_header_matches(calibrator.header, stored_header)

    case = read_json(FORMAT_3 / f"{name}.json")
    assert calibrator.threshold() == pytest.approx(case["thresholds"]["best_f1"])
    assert calibrator.threshold(0.8, on_probability=True) == pytest.approx(case["thresholds"]["min_precision"])
    assert 0.8 < calibrator.threshold(recall=0.8).recall < 0.9
    assert not any(threshold.is_guaranteed for threshold in calibrator.get_class_thresholds().values())
    result = calibrator(build_format_2_inputs(calibrator.categories, []), FORMAT_2 / "images" if uses_images else None)
    tolerance = BACKBONE_TOLERANCE if uses_images else TOLERANCE
    assert_outputs_match(result, {key: case["outputs"][key] for key in ("boxes", "scores", "probability")}, tolerance)


@pytest.mark.parametrize("name", ["default", "roi_head"])
def test_format_4_gives_its_saved_results(load_model, name):
    uses_images = name == "roi_head"
    calibrator, _ = load_model(FORMAT_4, name, **{"backbone": FORMAT_2 / "backbone"} if uses_images else {})
    case = read_json(FORMAT_4 / f"{name}.json")
    assert calibrator.threshold(0.8, on_probability=True) == pytest.approx(case["thresholds"]["min_precision"])
    result = calibrator(build_format_2_inputs(calibrator.categories, []), FORMAT_2 / "images" if uses_images else None)
    tolerance = BACKBONE_TOLERANCE if uses_images else TOLERANCE
    assert_outputs_match(result, {key: case["outputs"][key] for key in ("boxes", "scores", "probability")}, tolerance)


def test_format_2_fallback_model_keeps_its_own_best_f1_threshold(tmp_path):
    """COCO files have no candidate features, so the fallback model applies. The main model's threshold is 0.619."""
    fallback_threshold = 0.456
    model_path = extract_model(FORMAT_2, "candidates", tmp_path)
    categories = Calibrator.load(model_path).categories
    inputs = read_json(FORMAT_2 / "inputs.json")
    image_info = {
        "images": [
            {"id": index, "width": width, "height": height, "file_name": file_name}
            for index, (_, width, height, file_name) in enumerate(inputs["images"])
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(categories.names)],
    }
    columns = [inputs[name] for name in ("image_index", "labels", "boxes", "scores", "background")]
    rows = [
        {
            "image_id": index,
            "category_id": label,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
            "background_score": background,
        }
        for index, label, (x1, y1, x2, y2), score, background in zip(*columns, strict=True)
    ]
    (tmp_path / "images.json").write_text(json.dumps(image_info))
    (tmp_path / "detections.json").write_text(json.dumps(rows))
    argv = [model_path, tmp_path / "detections.json", "--image-info", tmp_path / "images.json"]
    main(["apply", *map(str, argv), "--best-f1", "-o", str(tmp_path / "output.json")])

    probabilities = read_json(FORMAT_2 / "candidates.json")["calls"][1]["outputs"]["probability"]
    expected = [probability for probability in probabilities if probability >= fallback_threshold]
    assert [row["probability"] for row in read_json(tmp_path / "output.json")] == pytest.approx(expected, abs=TOLERANCE)


def test_header_size_is_independent_of_the_number_of_fitted_images(files, tmp_path):
    calibrator = Calibrator.load(files.model)
    fitted_images = {f"{index:012x}": index % 5 for index in range(100_000)}
    calibrator.header = msgspec.structs.replace(calibrator.header, fitted_images=fitted_images)
    calibrator.save(tmp_path / "model")
    assert int.from_bytes((tmp_path / "model").read_bytes()[:8], "little") < 20_000
    assert Calibrator.load(tmp_path / "model").header == calibrator.header
