"""Interrupted processes, full disks, and input above the size limits."""

import gzip
import signal
import subprocess
import sys

import pytest

import ctxcalib
from ctxcalib.modeling.image_features import Backbone
from ctxcalib.runtime import limits
from tests.synthetic import create_image_dataset, save_backbone, write_json

# The limits apply after the imports: 600 MB of additional memory and five additional seconds of CPU time.
RESOURCE_LIMITED_SCRIPT = """
import resource, sys, time, ctxcalib.cli.files
allocated = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
maximums = {resource.RLIMIT_AS: allocated + (600 << 20), resource.RLIMIT_CPU: int(time.process_time()) + 6}
for limit, value in maximums.items():
    resource.setrlimit(limit, (value, value))
for argv in sys.argv[1:]:
    try:
        ctxcalib.cli.main(argv.split("|"))
    except SystemExit as error:
        print(error.code)
"""


def run_python(code, *argv):
    return subprocess.run([sys.executable, "-c", code, *map(str, argv)], capture_output=True, text=True)


def test_oversized_input_is_rejected_within_resource_limits(files, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(limits.MAX_JSON_BYTES + 1)
    (tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b" " * (1 << 22)) * 100)
    (tmp_path / "deep.json").write_text("[" * 5_000_000)
    crowded_path = write_json(tmp_path / "crowded.json", files.rows[:1] * (limits.MAX_BOXES_PER_IMAGE + 1))

    def write_categories(count):
        categories = [{"id": id_, "name": str(id_)} for id_ in range(count + 1)]
        return write_json(tmp_path / f"{count}.json", files.content | {"categories": categories})

    fit = f"|{files.detections}|-o|{tmp_path}/out"
    cases = {
        f"eval|{files.annotations}|{tmp_path}/huge.json": "limit of 8,589,934,592",
        f"eval|{files.annotations}|{tmp_path}/bomb.json.gz": "decompresses to more than",
        f"eval|{files.annotations}|{tmp_path}/deep.json": "nested too deeply",
        f"eval|{files.annotations}|{crowded_path}": "30,001 boxes in one image",
        f"fit|{write_categories(limits.MAX_CLASSES)}{fit}": "20,001 classes",
        f"fit|{write_categories(2500)}{fit}|--method|cnn": "2,501 classes for method='cnn'",
        f"audit|{write_categories(5000)}|--detections{fit}": "5,001 classes for the audit",
    }
    result = run_python(RESOURCE_LIMITED_SCRIPT, *cases)
    assert result.returncode == 0, result.stderr
    for cause, line in zip(cases.values(), result.stdout.splitlines(), strict=True):
        assert cause in line


@pytest.mark.parametrize("signal_handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "no space"])
def test_interrupted_write_preserves_existing_output(files, tmp_path, signal_handler):
    """A file size limit ends the write halfway, by a fatal signal or by an error."""
    code = f"""
import resource, signal, ctxcalib.cli.files
signal.signal(signal.SIGXFSZ, signal.{signal_handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
ctxcalib.cli.main()
"""
    (tmp_path / "out").write_text("old")
    result = run_python(
        code, "apply", files.model, files.detections, "--image-info", files.annotations, "-o", tmp_path / "out"
    )
    assert (tmp_path / "out").read_text() == "old"
    assert (
        result.returncode == (-signal.SIGXFSZ if signal_handler == "SIG_DFL" else 1)
        and "Traceback" not in result.stderr
    )


@pytest.mark.parametrize(("method", "entry_point"), [("context", "extract_stages"), ("cnn", "__call__")])
@pytest.mark.usefixtures("short_head_training")
def test_interrupted_feature_extraction_resumes(tmp_path, monkeypatch, method, entry_point):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = create_image_dataset(tmp_path, "fit", 20)
    options = {"images": tmp_path, "backbone": save_backbone(tmp_path / "backbone"), "image_side": 224, "epochs": 1}
    run_backbone = getattr(Backbone, entry_point)

    def fit_and_count_calls(name, max_call_count=None):
        calls = []

        def run_or_interrupt(*arguments):
            if len(calls) == max_call_count:
                raise KeyboardInterrupt
            calls.append(1)
            return run_backbone(*arguments)

        monkeypatch.setattr(Backbone, entry_point, run_or_interrupt)
        ctxcalib.fit(*paths, method=method, **options).save(tmp_path / name)
        return len(calls)

    def list_cache_files():
        return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]

    call_count = fit_and_count_calls("uninterrupted")
    assert not list_cache_files()
    with pytest.raises(KeyboardInterrupt):
        fit_and_count_calls("interrupted", call_count - 1)
    assert list_cache_files()
    assert fit_and_count_calls("resumed") < call_count - 3
    assert not list_cache_files()
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
