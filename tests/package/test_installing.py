"""A wheel and a git URL of the last commit, each installed and run outside the clone: `make test-package`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ctxcalib import Calibrator

ROOT = Path(__file__).parents[2]
NEWEST_PYTHON = ROOT / ".venvs" / "package" / "bin" / "python"
INSPECTION_SCRIPT = """
import ctxcalib, importlib.util, json, pathlib
directory = pathlib.Path(ctxcalib.__file__).parent
frameworks = [name for name in ("detectron2", "mmdet", "torchvision") if importlib.util.find_spec(name)]
print(json.dumps([str(directory), [str(path.relative_to(directory)) for path in directory.rglob("*")], frameworks]))
"""


def run_command(working_directory, *argv):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        list(map(str, argv)), cwd=working_directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_package(directory, base_python, *pip_arguments):
    """Return the command's path, the package's directory and the names of the importable frameworks."""
    run_command(directory, base_python, "-m", "venv", "--system-site-packages", "env")
    python = directory / "env" / "bin" / "python"
    run_command(directory, python, "-m", "pip", "install", *pip_arguments)
    location, installed_files, frameworks = json.loads(run_command(directory, python, "-c", INSPECTION_SCRIPT))
    package_directory = Path(location)
    assert package_directory.is_relative_to(directory)
    configs = [str(path.relative_to(ROOT)) for path in ROOT.glob("configs/*/*.*")]
    assert {"py.typed", *configs} <= set(installed_files)
    assert not any(package_directory.with_name(name).exists() for name in ("tests", "tools"))
    return python.with_name("ctxcalib"), package_directory, frameworks


def read_ap_values(path):
    return [metrics["AP"] for metrics in json.loads(path.read_text()).values()]


@pytest.fixture(scope="module", params=["wheel", "git"])
def requirement(request, tmp_path_factory):
    if request.param == "git":
        return f"git+{ROOT.as_uri()}"
    directory = tmp_path_factory.mktemp("wheel")
    run_command(directory, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    return next(directory.glob("*.whl"))


def test_install_without_frameworks_raises_ap_on_synthetic_files(requirement, files, tmp_path):
    command, _, frameworks = install_package(tmp_path, NEWEST_PYTHON, requirement)
    assert not frameworks

    for argv in (
        ["fit", files.annotations, files.detections, "-o", "model", "--report", "report.html"],
        ["apply", "model", files.new_detections, "--image-info", files.new_annotations, "-o", "rescored.json"],
        ["eval", files.new_annotations, files.new_detections, "rescored.json", "--json", "metrics.json"],
        ["audit", files.annotations, "-o", "audit.json", "--report", "review.html"],
    ):
        run_command(tmp_path, command, *argv)
    raw_ap, rescored_ap = read_ap_values(tmp_path / "metrics.json")
    assert rescored_ap > raw_ap + 10
    assert "AP by class" in (tmp_path / "report.html").read_text()


def test_install_with_frameworks_reproduces_measured_gain(requirement, data, tmp_path):
    """The sample's 100 real images are too few for a significant gain, but the guard must prevent a loss."""
    # The base environment has an editable install of the clone, which would satisfy the requirement.
    pip_arguments = ["--ignore-installed", "--no-deps", requirement]
    command, package_directory, frameworks = install_package(tmp_path, sys.executable, *pip_arguments)
    assert {"detectron2", "mmdet"} <= set(frameworks)

    sample = data / "coco-sample"
    argv = [package_directory / "configs" / "mmdet" / "yolox_nano.py", sample / "yolox_nano.pth"]
    argv += ["--annotations", sample / "annotations.json", "--images", sample / "images"]
    run_command(tmp_path, command, "train", *argv, "-o", "model", "--report", "report.html")
    argv += ["--with-context", "model", "--json", "metrics.json", "--save-detections", "rescored.json"]
    run_command(tmp_path, command, "test", *argv)
    raw_ap, rescored_ap = read_ap_values(tmp_path / "metrics.json")
    assert raw_ap == pytest.approx(22.2, abs=0.1)
    assert rescored_ap >= raw_ap
    assert rescored_ap - raw_ap == pytest.approx(Calibrator.load(tmp_path / "model").header.verdict.gain, abs=0.02)
    assert "probability" in json.loads((tmp_path / "rescored.json").read_text())[0]
    assert "AP by class" in (tmp_path / "report.html").read_text()
