import pickle

import pytest
import safetensors.torch
import torch

import ctxcalib
from ctxcalib import Calibrator, Categories, Detections, Image, InputError
from tests.synthetic import NAMES, create_random_detections

CUDA_MARKS = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(scope="module", params=["context", "cnn"])
def calibrator(request, files):
    calibrator = ctxcalib.fit(files.annotations, files.detections, method=request.param)
    calibrator.configure(precision="fp32")
    return calibrator


@pytest.fixture(scope="module")
def raw(files):
    return ctxcalib.read_detections(files.new_detections, files.new_annotations)


def assert_same(left, right, tolerance=1e-5):
    assert left.get_columns().keys() == right.get_columns().keys()
    for name, column in left.get_columns().items():
        torch.testing.assert_close(column, right.get_columns()[name], atol=tolerance, rtol=tolerance, msg=name)


def test_a_saved_model_gives_the_same_results(calibrator, raw, tmp_path):
    calibrator.save(tmp_path / "model")
    loaded = Calibrator.load(tmp_path / "model", precision="fp32")
    assert loaded.header == calibrator.header
    assert_same(loaded(raw), calibrator(raw), 0)


def test_results_are_independent_of_row_order_and_batching(calibrator, raw):
    result = calibrator(raw)
    order = torch.randperm(len(raw), generator=torch.Generator().manual_seed(0))
    assert_same(calibrator(raw[order]), result[order])
    assert_same(calibrator(raw.select_images([5])), result.select_images([5]))


def test_the_same_seed_gives_the_same_model_from_rows_in_any_order(calibrator, files, raw):
    detections = ctxcalib.read_detections(files.detections, files.annotations)
    state = torch.get_rng_state()
    with torch.inference_mode():
        backwards = detections[torch.arange(len(detections)).flip(0)]
        again = ctxcalib.fit(files.annotations, backwards, method=calibrator.header.settings.method)
    assert torch.equal(state, torch.get_rng_state())
    again.configure(precision="fp32")
    assert_same(again(raw), calibrator(raw), 0)


@pytest.mark.parametrize("count", [0, 1])
def test_no_or_one_detection(calibrator, count):
    boxes = [[1, 2, 30, 40]] * count
    detections = Detections.from_image(
        boxes, [0.5] * count, [0] * count, width=64, height=48, categories=calibrator.categories
    )
    result = calibrator(detections)
    assert len(result) == count and result.scores.isfinite().all()


def test_labels_are_matched_by_name(calibrator, raw):
    renumbered = Categories((7, 3, 2, 1, 0), ("parent", *NAMES[::-1]))
    result = calibrator(raw.with_categories(renumbered, "the test"))
    assert result.categories == renumbered
    assert_same(result.with_categories(raw.categories, "the test"), calibrator(raw))


def test_other_classes_are_refused(calibrator, raw):
    with pytest.raises(InputError, match=r"'cat'.* not among those of the model"):
        calibrator(raw.replace(categories=Categories.from_names(["cat", *NAMES[1:]])))


def test_results_are_independent_of_the_callers_autocast(calibrator, raw):
    with torch.autocast("cpu"):
        inside = calibrator(raw)
    assert_same(inside, calibrator(raw), 0)


def test_fitted_images_are_recognised_by_name_and_size(calibrator, raw):
    images = [
        Image(99, 320, 240, "/data/x/fit0001.jpg"),
        Image(1, 320, 240, "new0001.jpg"),
        Image(1, 9, 9, "fit0001.jpg"),
    ]
    detections = raw[:0].replace(images=images)
    assert calibrator.find_fitted_images(detections) == [True, False, False]


def test_invalid_model_files_are_reported(calibrator, tmp_path):
    calibrator.save(tmp_path / "whole")
    content = (tmp_path / "whole").read_bytes()
    (tmp_path / "cut").write_bytes(content[:-100])
    (tmp_path / "newer").write_bytes(content.replace(b'format_version\\":5', b'format_version\\":9'))
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "foreign")
    for name, cause in {"cut": "damaged", "newer": "format 9", "foreign": "no ctxcalib", "absent": "not exist"}.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            Calibrator.load(tmp_path / name)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_agrees_with_the_cpu(calibrator, raw, files):
    assert_same(calibrator(raw.to("cuda")).to("cpu"), calibrator(raw), 1e-3)
    fitted = ctxcalib.fit(files.annotations, files.detections, device="cuda", method=calibrator.header.settings.method)
    before, after = (ctxcalib.evaluate(files.new_annotations, detections)["AP50"] for detections in (raw, fitted(raw)))
    assert after > before + 5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA_MARKS)])
def test_recorded_model_gives_the_batched_results_for_every_size(files, device):
    calibrator = Calibrator.load(files.model, allow_other_detector=True)
    calibrator.pipeline.rescorer.correction_scales.fill_(1)
    counts = [*range(20, 33), 1, 2, 128, 129, *range(300, 288, -1), 5]
    batch = create_random_detections(counts, len(NAMES)).replace(categories=calibrator.categories)
    expected = calibrator(batch)
    # Later calls must not overwrite earlier results.
    results = [calibrator(batch.select_images([index]).to(device)) for index in range(len(counts))]
    for index, result in enumerate(results):
        assert_same(result.to("cpu"), expected.select_images([index]), 1e-3)
    assert_same(pickle.loads(pickle.dumps(calibrator))(batch.select_images([0])), expected.select_images([0]), 1e-3)
