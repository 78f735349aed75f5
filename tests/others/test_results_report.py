"""The results report in headless Chromium."""

import json
import re

import pytest
import torch

import ctxcalib
from ctxcalib.evaluation.error_types import compute_error_costs
from tests.others.conftest import MARKUP
from tests.synthetic import (
    create_coco_dataset,
    create_image_dataset,
    run_cli,
    run_cli_expecting_error,
    save_backbone,
    write_json,
)


@pytest.fixture
def open_eval_report(page, tmp_path):
    """Returns a function that runs `eval` with its arguments, opens the report, and returns the summary's text."""

    def open_report(*argv):
        run_cli("eval", *argv, "--report", tmp_path / "eval.html")
        page.goto((tmp_path / "eval.html").as_uri())
        return page.inner_text("#summary")

    return open_report


def apply_model(files, output_path, *options):
    run_cli(
        "apply", files.model, files.new_detections, "--image-info", files.new_annotations, "-o", output_path, *options
    )
    return output_path


def parse_captions(card):
    """Return the score, the status and the IoU of the card's subject, before and after."""
    matches = (
        re.search(r": ([\d.]+), (.+), IoU ([\d.]+)$", text) for text in card.locator("figcaption").all_inner_texts()
    )
    return [(float(match[1]), match[2], float(match[3])) for match in matches]


def assert_causes_are_drawn(page):
    cause_count = 0
    for card in page.locator(".card").all():
        causes = set(re.findall(r"#\d+", " ".join(card.locator(".explanation").all_inner_texts())))
        for figure in card.locator("figure").all():
            assert set(figure.locator(".cause text:visible").all_text_contents()) == causes
        cause_count += len(causes)
    assert cause_count


def test_fit_report_shows_summary_tables_and_gallery(directory, page):
    argv = [directory / "annotations.json", directory / "detections.json", "--images", directory, "--no-use-images"]
    run_cli("fit", *argv, "-o", directory / "model", "--report", directory / "fit.html")
    page.goto((directory / "fit.html").as_uri())
    calibrator = ctxcalib.Calibrator.load(directory / "model")
    fit_summary = calibrator.header.verdict
    summary_text = page.inner_text("#summary")
    assert (
        summary_text.startswith(f"{fit_summary.gain:+.2f} AP")
        and f"{fit_summary.gain_ci_lower:+.2f} to {fit_summary.gain_ci_upper:+.2f}." in summary_text
    )
    assert "The guard" in summary_text and calibrator.header.backbone is None

    for sign in (1, -1):
        page.click("#classes th:last-child")
        changes = [sign * float(text) for text in page.locator("#classes td:last-child").all_inner_texts()]
        assert changes == sorted(changes) and len(set(changes)) > 2
    assert MARKUP in page.locator("#classes td:first-child").all_inner_texts()
    assert page.locator(".chart polyline").count() == 6
    assert float(page.locator("#thresholds b").nth(1).inner_text()) == pytest.approx(
        calibrator.threshold().value, abs=0.02
    )

    for kind, is_improvement in (("improvements", True), ("regressions", False)):
        card = page.locator(f"#{kind} .card").first
        (before, _, _), (after, status, _) = parse_captions(card)
        assert ((after > before) == (status == "true positive")) == is_improvement
        assert "from" in card.locator(".explanation").first.inner_text() and card.locator("image").count() == 1
    assert_causes_are_drawn(page)
    assert page.inner_text("body").lower().count("best f1") == 1


def test_eval_report_supports_single_results(directory, files, page):
    ground_truth = files.new_annotations
    raw = files.new_detections
    for results in (raw, write_json(directory / "empty.json", [])):
        run_cli("eval", ground_truth, results, "--report", directory / "one.html")
        page.goto((directory / "one.html").as_uri())
        assert page.inner_text("h1") == f"{ctxcalib.evaluate(ground_truth, results)['AP']:.2f} AP"
    assert "also an input" in run_cli_expecting_error("eval", ground_truth, raw, "--report", ground_truth)
    assert "same file" in run_cli_expecting_error(
        "eval", ground_truth, raw, "--report", directory / "x", "--json", directory / "x"
    )


@pytest.mark.parametrize("max_detections", [None, 1])
def test_every_ap_on_the_report_has_one_detection_limit(max_detections, files, page, tmp_path):
    ground_truth = ctxcalib.read_annotations(files.new_annotations)
    raw = ctxcalib.read_detections(files.new_detections, ground_truth)
    results = {"raw": raw, "reversed": raw.replace(scores=1 - raw.scores)}
    ctxcalib.write_report(tmp_path / "report.html", ground_truth, results, max_detections=max_detections)
    page.goto((tmp_path / "report.html").as_uri())
    expected = [ctxcalib.evaluate(ground_truth, rows, max_detections=max_detections)["AP"] for rows in results.values()]
    assert page.inner_text("h1").endswith("from {:.2f} to {:.2f}".format(*expected))
    assert f"at most {max_detections or 100} detections per image and class" in page.inner_text("#summary")
    assert page.locator("tr:has(td:text-is('AP')) td").all_inner_texts()[1:] == [f"{ap:.2f}" for ap in expected]
    class_aps = [float(text) for text in page.locator("#classes td:nth-child(3)").all_inner_texts()]
    assert sum(class_aps) / len(class_aps) == pytest.approx(expected[0], abs=0.05)


@pytest.mark.parametrize(("image_count", "unattainable_count"), [(3, 6), (60, 0)])
def test_precision_threshold_requires_enough_images(image_count, unattainable_count, page, tmp_path):
    content, _ = create_coco_dataset(image_count)
    correct_rows = write_json(tmp_path / "rows.json", [row | {"score": 0.9} for row in content["annotations"]])
    ctxcalib.write_report(tmp_path / "report.html", write_json(tmp_path / "in.json", content), {"raw": correct_rows})
    page.goto((tmp_path / "report.html").as_uri())
    assert page.inner_text("#thresholds").count("unattainable") == unattainable_count
    count, precision, recall = page.locator("#thresholds tbody td").all_inner_texts()[2:5]
    assert int(count) == len(content["annotations"])
    for text in (precision, recall):
        lower_bound = float(re.fullmatch(r"1\.00 \((.+) to 1\.00\)", text)[1])
        assert (lower_bound > 0.9) == (image_count == 60)


def test_thresholded_results_are_compared_at_equal_count(files, page, open_eval_report, tmp_path):
    filtered = apply_model(files, tmp_path / "filtered.json", "--best-f1")
    summary = open_eval_report(files.new_annotations, files.new_detections, filtered, "--model", files.model)
    raw_rows = json.loads(files.new_detections.read_text())
    kept_count = len(json.loads(filtered.read_text()))
    assert summary.startswith(f"Thresholded to {kept_count} of {len(raw_rows)} detections")
    # The boxes are accurate, and a detection is correct if its image has an annotation of its class.
    annotations = json.loads(files.new_annotations.read_text())["annotations"]
    keys = {(row["image_id"], row["category_id"]) for row in annotations}
    top_rows = sorted(raw_rows, key=lambda row: -row["score"])[:kept_count]
    correct_count = sum((row["image_id"], row["category_id"]) in keys for row in top_rows)
    assert f"precision {correct_count / kept_count:.3f} and recall {correct_count / len(annotations):.3f}" in summary
    assert "Fit summary" in summary and not page.locator("#summary .negative, .notice").count()
    assert page.locator("#classes th").nth(3).inner_text() == f"before, top {kept_count}"
    assert "dropped" in page.locator("#improvements figcaption").nth(1).inner_text()
    assert_causes_are_drawn(page)


@pytest.mark.parametrize("options", [[], ["--probability-as-score"], ["--boost-scores"]])
def test_sorted_results_give_the_same_gallery(options, files, page, open_eval_report, tmp_path):
    paths = [files.new_detections, apply_model(files, tmp_path / "rescored.json", *options)]
    open_eval_report(files.new_annotations, *paths, "--model", files.model)
    expected = [parse_captions(card) for card in page.locator(".card").all()]
    for index, path in enumerate(paths):
        rows = sorted(json.loads(path.read_text()), key=lambda row: (row["image_id"], -row["score"]))
        paths[index] = write_json(tmp_path / f"sorted{index}.json", rows)
    open_eval_report(files.new_annotations, *paths, "--model", files.model)
    assert [parse_captions(card) for card in page.locator(".card").all()] == expected
    # The explanation is on the scale of the results, whichever option set their scores.
    score_change = float(page.locator(".explanation b span").first.inner_text())
    assert score_change == pytest.approx(expected[0][1][0] - expected[0][0][0], abs=0.011)


def test_model_that_did_not_produce_the_results_is_omitted(files, page, open_eval_report, tmp_path, capsys):
    other_model = ctxcalib.fit(files.new_annotations, files.new_detections, epochs=2, guard=False)
    other_model.save(tmp_path / "other")
    paths = [files.new_detections, apply_model(files, tmp_path / "rescored.json")]
    summary = open_eval_report(files.new_annotations, *paths, "--model", tmp_path / "other")
    assert "does not reproduce" in summary and "does not reproduce" in capsys.readouterr().err
    assert "Fit summary" not in summary and "out of fold" not in summary
    assert page.locator(".card").count() and not page.locator(".explanation").count()

    results = dict(zip(("raw", "context"), paths, strict=True))
    ctxcalib.write_report(tmp_path / "eval.html", files.new_annotations, results, other_model, trust_model=True)
    page.reload()
    assert "Fit summary" in page.inner_text("#summary") and not page.locator(".explanation").count()


def test_gallery_explains_moved_boxes(page, tmp_path):
    content, _ = create_coco_dataset(60)
    rows = [
        row | {"bbox": [row["bbox"][0] + shift * row["bbox"][2], *row["bbox"][1:]], "score": score}
        for row in content["annotations"]
        for shift, score in ((0.2, 0.9), (0.1, 0.05))
    ]
    annotations = write_json(tmp_path / "annotations.json", content)
    raw = ctxcalib.read_detections(write_json(tmp_path / "raw.json", rows), annotations)
    calibrator = ctxcalib.fit(annotations, raw)
    moved = calibrator(raw)
    assert torch.equal(moved.scores, raw.scores)
    ctxcalib.write_report(tmp_path / "report.html", annotations, {"raw": raw, "context": moved}, calibrator)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("#improvements .card").count() == 10
    card = page.locator("#improvements .card").first
    (_, _, iou_before), (_, _, iou_after) = parse_captions(card)
    assert iou_before == 0.67 and iou_after > 0.75
    total, own, others = map(float, card.locator(".explanation:has-text('IoU') span").all_inner_texts())
    assert total == pytest.approx(iou_after - iou_before, abs=0.011) and total == pytest.approx(own + others, abs=0.002)
    assert_causes_are_drawn(page)


@pytest.mark.usefixtures("short_head_training")
def test_report_of_model_with_pixels(page, open_eval_report, tmp_path):
    annotations, raw = create_image_dataset(tmp_path, "fit", 12)
    options = [
        "--images",
        tmp_path,
        "--backbone",
        save_backbone(tmp_path / "backbone"),
        "--image-side",
        64,
        "--no-guard",
    ]
    model = tmp_path / "model"
    run_cli("fit", annotations, raw, *options, "--epochs", 4, "-o", model, "--report", tmp_path / "fit.html")
    page.goto((tmp_path / "fit.html").as_uri())
    assert "from the box itself and its pixels" in page.locator(".explanation").first.inner_text()
    assert "Fit summary" in page.inner_text("#summary") and not page.locator(".notice").count()
    card_count = page.locator(".card").count()
    file_names = page.locator("#improvements h3 .muted bdi").all_inner_texts()

    run_cli("apply", model, raw, "--image-info", annotations, "--images", tmp_path, "-o", tmp_path / "rescored.json")
    argv = [annotations, raw, tmp_path / "rescored.json", "--model", model]
    summary = open_eval_report(*argv)
    assert "could not be verified" in summary and "--images" in summary and "Fit summary" in summary
    assert not page.locator(".explanation").count()

    (tmp_path / file_names[0]).unlink()
    (tmp_path / file_names[1]).write_text("not an image")
    open_eval_report(*argv, "--images", tmp_path)
    intact_cards = page.locator(".card:has(image):has(.explanation)").count()
    unreadable_cards = page.locator(".card:has-text('the image cannot be read'):has-text('No explanation')").count()
    assert 2 <= unreadable_cards <= 4 and intact_cards == card_count - unreadable_cards


def test_unknown_image_sizes_leave_the_model_unverified(files, page, open_eval_report, tmp_path):
    content = json.loads(files.new_annotations.read_text())
    content["images"] = [{"id": image["id"], "file_name": image["file_name"]} for image in content["images"]]
    argv = [write_json(tmp_path / "annotations.json", content), files.new_detections]
    summary = open_eval_report(*argv, apply_model(files, tmp_path / "rescored.json"), "--model", files.model)
    assert "could not be verified" in summary and "no width and height" in summary and "Fit summary" in summary
    assert "nan" not in page.locator(".overlay").first.get_attribute("viewBox")
    summary = open_eval_report(*argv, write_json(tmp_path / "empty.json", []), "--model", files.model)
    assert "to 0.00" in summary and "the last results are empty" in summary


def test_refused_correction_is_in_the_heading(page, open_eval_report, tmp_path):
    content, rows = create_coco_dataset(12)
    paths = [write_json(tmp_path / "annotations.json", content), write_json(tmp_path / "raw.json", rows)]
    run_cli("fit", *paths, "--epochs", 1, "-o", tmp_path / "model", "--report", tmp_path / "fit.html")
    page.goto((tmp_path / "fit.html").as_uri())
    assert page.inner_text("h1").startswith("The guard refused the correction") and "too few" in page.inner_text("ul")
    run_cli("apply", tmp_path / "model", paths[1], "--image-info", paths[0], "-o", tmp_path / "rescored.json")
    assert open_eval_report(*paths, tmp_path / "rescored.json").startswith("Boxes and scores are unchanged")


def test_long_file_names_leave_change_columns_visible(files, page, open_eval_report, tmp_path):
    stem = "faster_rcnn_r50_fpn_1x_coco_20200130_047c8118_val2017_detections"
    paths = [write_json(tmp_path / f"{stem}.json", json.loads(files.new_detections.read_text()))]
    paths.append(apply_model(files, tmp_path / f"{stem}_rescored.json"))
    summary = open_eval_report(files.new_annotations, *paths)
    assert f"{paths[0]} (before) and {paths[1]} (after)" in summary
    assert page.locator("#classes th").all_inner_texts()[2:] == ["before", "after", "Change"]
    for width in (1366, 1024):
        page.set_viewport_size({"width": width, "height": 768})
        overflows = page.locator("html, .scroll").evaluate_all("all => all.map(e => e.scrollWidth - e.clientWidth)")
        assert overflows == [0] * 4


def test_error_table_shows_costs_before_and_after(files, page, open_eval_report, tmp_path):
    paths = [files.new_detections, apply_model(files, tmp_path / "rescored.json")]
    open_eval_report(files.new_annotations, *paths)
    ground_truth = ctxcalib.read_annotations(files.new_annotations)
    costs = [compute_error_costs(ground_truth, ctxcalib.read_detections(path, ground_truth)) for path in paths]
    before, after = (cost["classification"] for cost in costs)
    cells = page.locator("#errors tr:has-text('Classification') td").all_inner_texts()[1:]
    assert cells == [f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f}"] and after < before
    assert page.locator("#errors tr:has-text('Classification') .positive").count() == 1
