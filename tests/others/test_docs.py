"""Every snippet of the manual, a page at a time, on the demo's synthetic scenes and tiny trained detectors."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import supervision
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from mmdet.apis import init_detector
from ultralytics.engine.results import Results

from ctxcalib.adapters.detectron2 import add_context_config
from tests.adapters.d2.conftest import sample_image  # noqa: F401
from tests.adapters.d2.conftest import trained as d2_trained  # noqa: F401
from tests.adapters.mm.building import CONFIG, ROOT
from tests.adapters.mm.conftest import trained as mm_trained  # noqa: F401
from tests.synthetic import NAMES, parse_cli, run_cli, write_json

# The checkout whose manual is tested. Another release's checkout tests backward compatibility.
DOCS_ROOT = ROOT
PAGES = [DOCS_ROOT / "README.md", DOCS_ROOT / "CHANGELOG.md", *sorted((DOCS_ROOT / "docs").glob("*.md"))]
# A snippet after such a comment needs what this environment lacks, and its commands are only parsed. Another test runs
# the one that needs a later torch.
SNIPPET = re.compile(r"(<!-- needs .*? -->\n)?```(sh|python|yaml)\n(.*?)```", re.S)
ENTRY_POINTS = {"ctxcalib": [], "tools/train_calib.py": ["train"], "tools/test.py": ["test"]}


@pytest.fixture(scope="module")
def workspace(scenes, d2_trained, mm_trained, tmp_path_factory):  # noqa: F811
    """A directory with the files that the manual refers to."""
    directory = shutil.copytree(scenes, tmp_path_factory.mktemp("manual") / "files")
    copies = {"config.py": CONFIG, "new.json": scenes / "test.json", "a.json": scenes / "val.json"}
    copies |= {"b.json": scenes / "test.json", "config.yaml": Path(d2_trained.OUTPUT_DIR, "config.yaml")}
    copies |= dict.fromkeys(["checkpoint.pth", "trained_on_a.pth", "trained_on_b.pth"], mm_trained)
    for name, source in copies.items():
        shutil.copy(source, directory / name)
    for split, name in (("val", "val"), ("test", "new")):
        run_cli(
            "test", CONFIG, mm_trained, "--split", split, "--save-detections", directory / f"{name}_detections.json"
        )
    run_cli("fit", directory / "val.json", directory / "val_detections.json", "-o", directory / "model.safetensors")
    write_json(directory / "decisions.json", {"decisions": []})
    return directory


def build_snippet_namespace():
    """Return the variables that the recipes expect from another detector's code."""
    rows = torch.tensor([[10, 20, 50, 70, 0.8, 0], [90, 30, 135, 75, 0.5, 1], [91, 31, 134, 77, 0.6, 3]])
    result = Results(np.zeros((160, 160, 3), np.uint8), "a.jpg", dict(enumerate(NAMES)), rows)
    output = {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()}
    supervision_detections = supervision.Detections.from_ultralytics(result)
    return {
        "result": result,
        "found": supervision_detections,
        "outputs": [output],
        "class_names": NAMES,
        "height": 160,
        "width": 160,
    }


def run_commands(text, parse_only):
    for line in text.replace("\\\n", " ").splitlines():
        argv = shlex.split(line, comments=True)
        if entry_point := next((argument for argument in argv if argument in ENTRY_POINTS), None):
            argv = ENTRY_POINTS[entry_point] + argv[argv.index(entry_point) + 1 :]
            (parse_cli if parse_only else run_cli)(*argv)
        elif argv[:1] == ["make"]:
            # CI runs these targets directly.
            assert all(target in (ROOT / ".ci" / "run").read_text().split() for target in argv[1:])
        elif argv[:2] == ["pip", "install"]:
            # tests/package covers installation.
            continue
        elif not parse_only:
            subprocess.run(line, shell=True, check=True)


def check_config(language, text):
    if language == "yaml":
        Path("snippet.yaml").write_text(text)
        cfg = add_context_config(get_cfg())
        cfg.merge_from_file("snippet.yaml")
        cfg.MODEL.DEVICE = "cpu"
        detector = build_model(cfg)
    else:
        Path("snippet.py").write_text('_base_ = "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"\n' + text)
        detector = init_detector("snippet.py", palette="coco", device="cpu")
    assert detector.context_hook.enabled


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=lambda page: page.name
)
def test_snippets_run(page, workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "files"))
    namespace = build_snippet_namespace()
    for requirement, language, text in SNIPPET.findall(page.read_text()):
        if language == "sh":
            run_commands(text, parse_only=bool(requirement))
        elif language == "yaml" or text.startswith("custom_imports"):
            check_config(language, text)
        elif not requirement:
            exec(text, namespace)
    for path in Path().glob("*.json"):
        json.loads(path.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
