import json

import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator
from ctxcalib.modeling import chunking
from ctxcalib.modeling.ensemble import EnsembleLogisticRegression, select_out_of_fold
from ctxcalib.modeling.rescorers import Batch, Rescorer
from tests.synthetic import create_coco_dataset, create_random_detections, run_cli, run_cli_expecting_error, write_json


def fit_on_rows(directory, content, rows, **options):
    paths = write_json(directory / "annotations.json", content), write_json(directory / "detections.json", rows)
    return ctxcalib.fit(*paths, **options), ctxcalib.read_detections(paths[1], paths[0])


def compute_fold_scores(calibrator, detections, fold):
    """Run the pipeline with every image assigned to `fold`."""
    folds = torch.full((len(detections.images),), fold)
    with torch.no_grad():
        return calibrator.pipeline(Batch(detections, folds, torch.zeros_like(folds).bool()), calibrator.options).scores


def test_guard_fallback_returns_exactly_the_raw_detections(tmp_path):
    content, _ = create_coco_dataset()
    perfect = [row | {"score": 0.4 + row["id"] % 50 / 100} for row in content["annotations"]]
    calibrator, raw = fit_on_rows(tmp_path, content, perfect)
    result = calibrator(raw)
    assert all(torch.equal(getattr(result, name), getattr(raw, name)) for name in ("boxes", "scores", "labels"))
    assert result.probability.min() > 0.9
    assert "leaves scores as they are" in calibrator.summary() and "more labelled images" in calibrator.summary()
    unguarded, _ = fit_on_rows(tmp_path, content, perfect, guard=False)
    assert not torch.equal(unguarded(raw).scores, raw.scores)


def test_box_bias_is_corrected_unless_keep_boxes_is_set(files, tmp_path):
    shifted = [row | {"bbox": [row["bbox"][0] + 4, *row["bbox"][1:]]} for row in files.rows]
    calibrator, raw = fit_on_rows(tmp_path, files.content, shifted)
    assert (calibrator(raw).boxes - raw.boxes).mean(0).tolist() == pytest.approx([-4, 0, -4, 0], abs=1.1)
    score_only_calibrator, _ = fit_on_rows(tmp_path, files.content, shifted, keep_boxes=True)
    assert torch.equal(score_only_calibrator(raw).boxes, raw.boxes) and not torch.equal(
        score_only_calibrator(raw).scores, raw.scores
    )


@pytest.mark.parametrize("method", ["context", "cnn"])
def test_fitted_images_use_their_fold_model_under_any_id_or_name(files, tmp_path, method):
    calibrator, raw = fit_on_rows(tmp_path, files.content, files.rows, method=method, epochs=1, guard=False)
    first = raw.select_images([0])
    out_of_fold, ensemble_mean = (compute_fold_scores(calibrator, first, fold) for fold in (0, -1))
    assert not torch.allclose(out_of_fold, ensemble_mean)
    renamed = first.replace(images=[first.images[0]._replace(id="renumbered", file_name="another.jpg")])
    assert torch.equal(calibrator(renamed).scores, out_of_fold)
    unseen = renamed.replace(boxes=first.boxes + 2)
    assert torch.equal(calibrator(unseen).scores, compute_fold_scores(calibrator, unseen, -1))


def test_fold_models_are_not_trained_on_their_fold():
    logistic = EnsembleLogisticRegression(2, input_count=1, monotonic_input_count=0)
    folds = torch.arange(200) % 2
    logistic.fit(torch.zeros(200, 1), folds[:, None] == 0, folds)
    first, second, unseen = (
        select_out_of_fold(logistic(torch.zeros(3, 1)), torch.tensor([0, 1, -1]))[:, 0].sigmoid().tolist()
    )
    assert first < 0.01 and second > 0.99 and unseen == pytest.approx(0.5, abs=0.1)


def test_apply_on_fitted_images_reproduces_the_out_of_fold_gain(files, tmp_path):
    run_cli("apply", files.model, files.detections, "--image-info", files.annotations, "-o", tmp_path / "out.json")
    before, after = (
        ctxcalib.evaluate(files.annotations, path)["AP"] for path in (files.detections, tmp_path / "out.json")
    )
    summary = Calibrator.load(files.model).header.verdict
    assert (
        after - before == pytest.approx(summary.gain, abs=0.01)
        and 0 < summary.gain_ci_lower < summary.gain < summary.gain_ci_upper
    )


def test_guard_validates_on_the_holdout(files, tmp_path):
    content, _ = create_coco_dataset(60, seed=1, prefix="new")
    perfect = write_json(tmp_path / "perfect.json", [row | {"score": 0.9} for row in content["annotations"]])
    run_cli(
        "fit",
        files.annotations,
        files.detections,
        "--holdout",
        files.new_annotations,
        perfect,
        "-o",
        tmp_path / "model",
    )
    calibrator = Calibrator.load(tmp_path / "model")
    assert (calibrator.header.verdict.image_count, calibrator.header.verdict.gain) == (60, 0)
    assert calibrator.pipeline.rescorer.correction_scales.tolist() == [0, 0]


def test_model_is_independent_of_input_order(files, tmp_path):
    reversed_content = {key: rows[::-1] if key != "categories" else rows for key, rows in files.content.items()}
    fit_on_rows(tmp_path, reversed_content, files.rows[::-1])[0].save(tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == files.model.read_bytes()


def test_thresholds_and_probabilities_in_apply(files, tmp_path):
    def run_apply(*options):
        run_cli(
            "apply",
            files.model,
            files.new_detections,
            "--image-info",
            files.new_annotations,
            "-o",
            tmp_path / "o",
            *options,
        )
        return json.loads((tmp_path / "o").read_text())

    all_rows = run_apply()
    cut = Calibrator.load(files.model).threshold(on_probability=True).value
    assert run_apply("--best-f1") == [row for row in all_rows if row["probability"] >= cut] != all_rows
    assert 0 < len(run_apply("--min-precision", "0.95")) < len(all_rows)
    assert [row["score"] for row in run_apply("--probability-as-score")] == [row["probability"] for row in all_rows]
    argv = ["apply", files.model, files.detections, "--image-info", files.annotations, "-o", tmp_path / "o"]
    assert "choose one" in run_cli_expecting_error(*argv, "--best-f1", "--min-precision", "0.5")


def test_results_are_independent_of_chunk_size(files, monkeypatch):
    calibrator = Calibrator.load(files.model)
    raw = ctxcalib.read_detections(files.detections, files.annotations)
    raw = raw[torch.randperm(len(raw), generator=torch.Generator().manual_seed(0))]
    whole = calibrator(raw)
    monkeypatch.setitem(chunking._CHUNK_SIZES, "cpu", 50)
    torch.testing.assert_close(calibrator(raw).get_columns(), whole.get_columns(), atol=1e-4, rtol=1e-5)


def test_degenerate_boxes_and_scores_give_finite_results(files):
    calibrator = Calibrator.load(files.model)
    boxes = [[5, 5, 5, 5], [400, 400, 500, 500], [-20, -20, 900, 900], [5, 5, 5, 5]]
    size = {"width": 320, "height": 240, "categories": calibrator.categories}
    result = calibrator(ctxcalib.Detections.from_image(boxes, [0, 1, 1, 0.5], [0, 1, 2, 0], **size))
    assert all(column.isfinite().all() for column in result.get_columns().values())


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("classes", [1, 4])
def test_fit_on_too_few_images_falls_back(count, classes, tmp_path):
    content, rows = create_coco_dataset(count)
    if classes == 1:
        content["annotations"], rows = (
            [row | {"category_id": 1} for row in part] for part in (content["annotations"], rows)
        )
        content["categories"] = content["categories"][:1]
    calibrator, raw = fit_on_rows(tmp_path, content, rows)
    result = calibrator(raw)
    assert torch.equal(result.scores, raw.scores) and torch.equal(result.boxes, raw.boxes)
    assert result.probability.isfinite().all() and "too few" in calibrator.summary()


def test_large_set_is_subsampled_and_all_images_are_indexed(files, monkeypatch):
    monkeypatch.setattr(Rescorer, "max_fit_detections", len(files.rows) // 2)
    calibrator = ctxcalib.fit(files.annotations, files.detections)
    assert calibrator.header.verdict.image_count in (59, 60) and calibrator.header.verdict.gain > 3
    assert all(calibrator.find_fitted_images(ctxcalib.read_detections(files.detections, files.annotations)))


@pytest.mark.parametrize(
    "options", [{}, {"method": "none", "booster": "paper"}, {"method": "cnn", "epochs": 1}], ids=str
)
def test_fit_supports_1203_classes(options):
    detections = create_random_detections([300, 9, 9, 9], 1203)
    fields = {name: column[::3] for name, column in detections.get_columns().items() if name != "scores"}
    ground_truth = ctxcalib.GroundTruth(
        crowd=fields["labels"] < 0,
        areas=detections.scores[::3],
        images=detections.images,
        categories=detections.categories,
        **fields,
    )
    assert ctxcalib.fit(ground_truth, detections, **options)(detections).probability.isfinite().all()


def test_holdout_uses_the_cnn_that_was_trained_on_all_folds(files):
    unseen = files.new_annotations, files.new_detections
    calibrator = ctxcalib.fit(files.annotations, files.detections, holdout=unseen, method="cnn", epochs=1)
    raw = ctxcalib.read_detections(*unseen[::-1])
    assert all(calibrator.find_fitted_images(raw))
    assert torch.equal(calibrator(raw).scores, compute_fold_scores(calibrator, raw, -1))
