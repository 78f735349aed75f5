"""A third rescorer is added by registration alone. All data is synthetic."""

import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator, Detections, InputError
from ctxcalib.registry import RESCORERS
from tests.core.class_prior_rescorer import ClassPriorRescorer
from tests.synthetic import run_cli

METHOD = "class_prior"


@pytest.fixture
def registration(monkeypatch):
    monkeypatch.setattr(RESCORERS, "_entries", dict(RESCORERS._entries))
    RESCORERS.register(METHOD, ClassPriorRescorer)


@pytest.fixture(scope="module")
def calibrator(files):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RESCORERS, "_entries", dict(RESCORERS._entries))
        RESCORERS.register(METHOD, ClassPriorRescorer)
        return ctxcalib.fit(files.annotations, files.detections, method=METHOD, booster="none")


@pytest.fixture
def model_path(calibrator, tmp_path):
    calibrator.save(tmp_path / "model")
    return tmp_path / "model"


def compute_ap_gain(files, result):
    raw_ap = ctxcalib.evaluate(files.new_annotations, files.new_detections)["AP"]
    return ctxcalib.evaluate(files.new_annotations, result)["AP"] - raw_ap


@pytest.mark.usefixtures("registration")
def test_registered_rescorer_gains_ap_after_save_and_load(files, calibrator, model_path):
    raw = ctxcalib.read_detections(files.new_detections, files.new_annotations)
    loaded = Calibrator.load(model_path)
    result = loaded(raw)
    assert loaded.pipeline.rescorer.scale > 0
    assert "The class prior has scale" in loaded.summary()
    assert torch.equal(result.scores, calibrator(raw).scores)
    assert compute_ap_gain(files, result) > 5


@pytest.mark.usefixtures("registration")
def test_registered_rescorer_is_explained(calibrator):
    boxes = [[10, 20, 50, 70], [90, 30, 135, 75]]
    raw = Detections.from_image(boxes, [0.8, 0.5], [0, 1], width=320, height=240, categories=calibrator.categories)
    (influence,) = ctxcalib.explain(calibrator, raw, 1).influences
    assert influence.name == "goal"
    assert influence.change > 0.1


@pytest.mark.usefixtures("registration")
def test_commands_fit_report_and_apply_registered_rescorer(files, tmp_path):
    model_path = tmp_path / "model"
    report_path = tmp_path / "report.html"
    output_path = tmp_path / "output.json"
    run_cli("fit", files.annotations, files.detections, "--method", METHOD, "-o", model_path, "--report", report_path)
    run_cli("apply", model_path, files.new_detections, "--image-info", files.new_annotations, "-o", output_path)
    assert "The class prior has scale" in report_path.read_text(encoding="utf-8")
    assert compute_ap_gain(files, output_path) > 5


def test_entry_point_registers_rescorer(model_path, tmp_path, monkeypatch):
    dist_info = tmp_path / "site" / "class_prior-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: class-prior\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(
        f"[ctxcalib.rescorers]\n{METHOD} = {ClassPriorRescorer.__module__}:ClassPriorRescorer\n"
    )
    monkeypatch.syspath_prepend(dist_info.parent)
    assert METHOD in RESCORERS.list_names()
    assert isinstance(Calibrator.load(model_path).pipeline.rescorer, ClassPriorRescorer)


def test_load_rejects_unregistered_rescorer(model_path):
    with pytest.raises(InputError, match=f"no rescorer named '{METHOD}' is registered.*install the package"):
        Calibrator.load(model_path)
