import json
import re
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import PIL.Image
import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator
from ctxcalib.modeling.metadata import DetectorFeatureInfo, DetectorInfo
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.modeling.rescorers import ModelSpec
from tests.core.test_roi_head import directory as image_dataset  # noqa: F401
from tests.synthetic import create_random_detections, run_cli, run_cli_expecting_error


def run_graph(path, raw, **inputs):
    """Return the graph's outputs by the names of `Detections`' fields."""
    session = onnxruntime.InferenceSession(path)
    inputs = raw.get_columns() | {"size": raw.image_sizes[0]} | inputs
    outputs = session.run(None, {node.name: inputs[node.name].numpy() for node in session.get_inputs()})
    names = [node.name.removeprefix("new_") for node in session.get_outputs()]
    return dict(zip(names, map(torch.from_numpy, outputs), strict=True))


def create_input(calibrator, count, label=None):
    categories = calibrator.detector_classes
    raw = create_random_detections([count], classes=len(categories), seed=count).replace(categories=categories)
    raw = raw.replace(scores=raw.scores.round(decimals=2), background=0.9 * (1 - raw.scores))
    return raw if label is None else raw.replace(labels=torch.full_like(raw.labels, label))


def assert_same_results(calibrator, path, count, label=None):
    raw = create_input(calibrator, count, label)
    expected = calibrator(raw)
    columns = expected.get_columns() | {"kept": calibrator.kept(expected)}
    outputs = run_graph(path, raw)
    for name, output in outputs.items():
        torch.testing.assert_close(output, columns[name], atol=1e-3, rtol=1e-4)
    return outputs


@pytest.fixture(scope="module")
def exported(files, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    raw = ctxcalib.read_detections(files.detections, files.annotations)
    raw = raw.replace(boxes=raw.boxes + 3, background=0.9 * (1 - raw.scores))
    ctxcalib.fit(files.annotations, raw, guard=False).save(directory / "model")
    run_cli("export", directory / "model", "-o", directory / "model.onnx")
    return Calibrator.load(directory / "model"), directory / "model.onnx"


@pytest.mark.parametrize("count", [0, 1, 2, 3, 33, 100, 700])
def test_onnxruntime_gives_the_same_results_for_any_number_of_detections(exported, count):
    assert list(assert_same_results(*exported, count)) == ["boxes", "scores", "probability", "accepted", "support"]


def test_graph_has_the_documented_inputs_and_no_local_path(exported):
    session = onnxruntime.InferenceSession(exported[1])
    assert [node.name for node in session.get_inputs()] == ["size", "boxes", "scores", "labels", "background"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["categories"])["ids"] == [1, 2, 5, 9]
    assert str(Path(ctxcalib.__file__).parent).encode() not in exported[1].read_bytes()


def test_labels_outside_the_class_list_pass_through(exported):
    calibrator, path = exported
    raw = create_input(calibrator, 20)
    outputs = run_graph(path, raw, labels=torch.cat([torch.tensor([30, 4, -7]), raw.labels[3:]]))
    assert torch.equal(outputs["boxes"][:3], raw.boxes[:3]) and torch.equal(outputs["scores"][:3], raw.scores[:3])
    torch.testing.assert_close(outputs["scores"][3:], calibrator(raw[3:]).scores, atol=1e-3, rtol=1e-4)


def test_older_torch_is_refused_with_the_remedy(files, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    assert "in another environment" in run_cli_expecting_error("export", files.model, "-o", tmp_path / "model.onnx")


def test_other_methods_are_refused(files, tmp_path):
    ctxcalib.fit(files.annotations, files.detections, booster="paper").save(tmp_path / "model")
    assert "only the default method" in run_cli_expecting_error(
        "export", tmp_path / "model", "-o", tmp_path / "model.onnx"
    )


def test_graph_takes_the_detectors_labels_and_includes_the_options(files, tmp_path):
    calibrator = Calibrator.load(files.model, min_recall=0.6, per_class=True, probability_as_score=True)
    detector = DetectorInfo("", "", {}, ["person", "orange", "bowl", "cup", "ball", "goal"])
    calibrator.header = msgspec.structs.replace(calibrator.header, unannotated_labels=[0, 2], detector=detector)
    ctxcalib.export_onnx(calibrator, tmp_path / "model.onnx")
    for count, label in ((50, None), (300, None), (0, None), (5, 2), (5, 1), (5, 0)):
        assert "kept" in assert_same_results(calibrator, tmp_path / "model.onnx", count, label)
    (tmp_path / "classes.txt").write_text("person\ncup\n")
    arguments = files.model, "--classes", tmp_path / "classes.txt", "-o", tmp_path / "model.onnx"
    assert "none of the classes 'person', 'cup'" in run_cli_expecting_error("export", *arguments)


def test_model_with_image_features_gives_the_same_results(image_dataset, tmp_path):  # noqa: F811
    directory = image_dataset
    options = {"images": directory / "images", "backbone": directory / "backbone", "image_side": 96, "guard": False}
    calibrator = ctxcalib.fit(directory / "val.json", directory / "val_detections.json", **options)
    assert len(calibrator.embedder.heads) == 3
    ctxcalib.export_onnx(calibrator, tmp_path / "model.onnx")
    detections = ctxcalib.read_detections(directory / "train_detections.json", directory / "train.json")
    for index, row_count in ((0, None), (1, 1), (2, 0)):
        raw = detections.select_images([index])[:row_count]
        raw = raw.replace(boxes=raw.boxes.float(), scores=raw.scores.float())
        pixels = np.array(PIL.Image.open(directory / "images" / raw.images[0].file_name))
        outputs = run_graph(tmp_path / "model.onnx", raw, image=torch.from_numpy(pixels))
        expected = calibrator(raw, [pixels])
        # The graph rounds the resized image differently, and never computes in bf16.
        torch.testing.assert_close(outputs["boxes"], expected.boxes, atol=0.3, rtol=0)
        torch.testing.assert_close(outputs["probability"], expected.probability, atol=0.02, rtol=0)
        assert row_count is not None or (expected.boxes - raw.boxes).abs().max() > 1


def test_drop_evidence_exports_the_fallback_model_which_the_documented_snippet_runs(files, tmp_path, monkeypatch):
    fallback = Calibrator.load(files.model)
    summaries = [msgspec.structs.replace(fallback.header.verdict, gain=gain) for gain in (1.66, 0.33)]
    evidence = DetectorFeatureInfo(candidates=True, map_width=0, fallback_summary=summaries[1])
    header = msgspec.structs.replace(fallback.header, verdict=summaries[0], evidence=evidence)
    calibrator = Calibrator(header, Pipeline(ModelSpec.from_metadata(header)), fallback.pipeline)
    with pytest.raises(ctxcalib.InputError, match=r"\+1.66 AP with them and \+0.33 without.*drop_evidence"):
        ctxcalib.export_onnx(calibrator, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
    ctxcalib.export_onnx(calibrator, tmp_path / "model.onnx", drop_evidence=True)
    expected = assert_same_results(fallback, tmp_path / "model.onnx", 20)

    page = (Path(__file__).parents[2] / "docs" / "files.md").read_text()
    namespace = {"one": create_input(fallback, 20)}
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(import onnxruntime.*?)```", page, re.S)[1], namespace)
    assert np.array_equal(namespace["scores"], expected["scores"])
