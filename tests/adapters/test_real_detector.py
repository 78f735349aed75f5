"""The real YOLOX-nano through both tools, in both frameworks and on files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ctxcalib
from tests.synthetic import run_cli, run_cli_expecting_error, write_json

pytest.importorskip("detectron2")
pytest.importorskip("mmdet")

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.fixture(scope="module")
def sample(data):
    return data / "coco-sample"


@pytest.fixture(scope="module")
def run_directory(sample, tmp_path_factory):
    """A directory with the model, metrics and detections of both tools, run as subprocesses."""
    directory = tmp_path_factory.mktemp("yolox")
    (directory / "yolox.pth").symlink_to(sample / "yolox_nano.pth")

    def run_tool(name, *argv):
        command = [sys.executable, TOOLS / name, sample / "yolox_nano.py", "yolox.pth", *argv]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run_tool("train_calib.py", "--no-guard", "--evidence", "none")
    stdout = run_tool("test.py", "--with-context", "--json", "metrics.json", "--save-detections", "context.json")
    (directory / "stdout.txt").write_text(stdout)
    return directory


def test_mmdetection_metrics_match_fit_summary(run_directory, sample):
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert round(metrics["raw"]["AP"], 1) == 22.2
    assert metrics["context"]["AP"] != metrics["raw"]["AP"]
    assert "100 of these 100 images" in (run_directory / "stdout.txt").read_text()
    assert "Their metrics are out of fold" in (run_directory / "stdout.txt").read_text()
    fit_summary = ctxcalib.Calibrator.load(run_directory / "yolox.ctxcalib.safetensors").header.verdict
    assert metrics["context"]["AP"] - metrics["raw"]["AP"] == pytest.approx(fit_summary.gain, abs=0.02)
    saved = ctxcalib.evaluate(sample / "annotations.json", run_directory / "context.json")
    assert saved["AP"] == pytest.approx(metrics["context"]["AP"], abs=1e-3)


def test_detectron2_and_files_agree_with_mmdetection(run_directory, sample, tmp_path):
    weights = torch.load(sample / "yolox_nano.pth")["state_dict"]
    torch.save({"model": {f"yolox.{name}": value for name, value in weights.items()}}, tmp_path / "wrapped.pth")
    model = {"META_ARCHITECTURE": "WrappedYolox", "YOLOX_CONFIG": str(sample / "yolox_nano.py")}
    config = {"VERSION": 2, "MODEL": model, "INPUT": {"MIN_SIZE_TEST": 0}, "DATALOADER": {"NUM_WORKERS": 0}}
    argv = [write_json(tmp_path / "yolox.yaml", config), tmp_path / "wrapped.pth", "--json", tmp_path / "metrics.json"]
    argv += ["--annotations", sample / "annotations.json", "--images", sample / "images"]
    argv += ["--import", Path(__file__).with_name("yolox_in_detectron2.py")]
    run_cli("test", *argv, "--with-context", run_directory / "yolox.ctxcalib.safetensors")
    expected, metrics = (
        json.loads((directory / "metrics.json").read_text()) for directory in (run_directory, tmp_path)
    )
    for variant in ("raw", "context"):
        assert metrics[variant]["AP"] == pytest.approx(expected[variant]["AP"], abs=0.1)

    run_cli("test", *argv, "--save-detections", tmp_path / "raw.json")
    assert list(json.loads((tmp_path / "metrics.json").read_text())) == ["raw"]
    raw = ctxcalib.read_detections(tmp_path / "raw.json", sample / "annotations.json")
    file_detections = ctxcalib.Calibrator.load(run_directory / "yolox.ctxcalib.safetensors")(raw)
    assert ctxcalib.evaluate(sample / "annotations.json", file_detections)["AP"] == pytest.approx(
        expected["context"]["AP"], abs=0.1
    )


@pytest.mark.parametrize("evidence", ["candidates", "maps"])
def test_detector_features_are_applied_by_hook_and_required_on_files(run_directory, sample, evidence, tmp_path):
    argv = [sample / "yolox_nano.py", run_directory / "yolox.pth"]
    model = tmp_path / "model"
    run_cli("train", *argv, "--no-guard", "--evidence", evidence, "-o", model)
    run_cli("test", *argv, "--with-context", model, "--json", tmp_path / "metrics.json")
    raw, context = (metrics["AP"] for metrics in json.loads((tmp_path / "metrics.json").read_text()).values())
    ap_without_features = json.loads((run_directory / "metrics.json").read_text())["context"]["AP"]
    assert context - raw == pytest.approx(ctxcalib.Calibrator.load(model).header.verdict.gain, abs=0.02)
    assert context != ap_without_features

    ground_truth = json.loads((sample / "annotations.json").read_text())
    rows = write_json(tmp_path / "rows.json", [ground_truth["annotations"][0] | {"score": 0.5}])
    argv = ["apply", model, rows, "--image-info", sample / "annotations.json", "-o", tmp_path / "out.json"]
    assert "the detections lack those features" in run_cli_expecting_error(*argv)


def test_mismatched_weights_and_classes_are_rejected(run_directory, sample, files, tmp_path):
    checkpoint = torch.load(sample / "yolox_nano.pth")
    checkpoint["state_dict"]["backbone.stem.conv.conv.weight"] += 0.01
    torch.save(checkpoint, tmp_path / "other.pth")
    argv = ["test", sample / "yolox_nano.py", tmp_path / "other.pth", "--json", tmp_path / "metrics.json"]
    assert "another detector" in run_cli_expecting_error(
        *argv, "--with-context", run_directory / "yolox.ctxcalib.safetensors"
    )
    assert "not among those of the model" in run_cli_expecting_error(*argv, "--with-context", files.model)
    assert "no context model at" in run_cli_expecting_error(*argv, "--with-context")
    assert not (tmp_path / "metrics.json").exists()
