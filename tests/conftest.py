import os
from pathlib import Path

# As in the Makefile, for direct pytest invocations.
os.environ["OPENCV_FOR_OPENMP_DYNAMIC_DISABLE"] = "1"
# Ultralytics, whose results one recipe converts, would otherwise access the network on import.
os.environ["YOLO_OFFLINE"] = "true"

import pytest
from hypothesis import settings

from demo.scenes import write_split
from tests import synthetic

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    _fail_skips_in_ci((yield).get_result(), item.get_closest_marker("cuda"))


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _fail_skips_in_ci((yield).get_result(), None)


def _fail_skips_in_ci(report, needs_gpu):
    if report.skipped and os.environ.get("CI") and not needs_gpu:
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("CTXCALIB_DATA"):
        pytest.skip("CTXCALIB_DATA is not set")
    return Path(os.environ["CTXCALIB_DATA"]).absolute()


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("ultralytics")))
        yield


@pytest.fixture
def short_head_training(monkeypatch):
    """For tests of where the RoI head's data comes from, which do not need an accurate head."""
    monkeypatch.setattr("ctxcalib.modeling.image_features.roi_head.embedder._SAMPLES_PER_OBJECT", 2)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Synthetic annotations and detections, and a model fitted on them."""
    return synthetic.Files(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The demo's synthetic images, whose classes are those of the `files` fixture's model."""
    directory = tmp_path_factory.mktemp("scenes")
    for name, count in (("train", 160), ("val", 48), ("test", 8)):
        write_split(directory, name, count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCENES", str(directory))
        yield directory
