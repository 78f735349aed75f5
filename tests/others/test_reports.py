"""The review page in headless Chromium, on synthetic data whose names contain HTML markup."""

import base64
import io
import json
from itertools import combinations

import msgspec
import numpy as np
import PIL.Image
import pytest
from playwright.sync_api import expect

import ctxcalib
from ctxcalib.audit.findings import Audit, Finding, ImageScore, Suggestion
from tests.others.conftest import MARKUP
from tests.synthetic import run_cli, run_cli_expecting_error, write_json


def test_reviewing_by_keyboard_corrects_the_annotations(directory, page):
    annotations = directory / "annotations.json"
    argv = ["--detections", directory / "detections.json", "--images", directory, "--report", directory / "review.html"]
    run_cli("audit", annotations, *argv, "-o", directory / "audit.json")
    findings = json.loads((directory / "audit.json").read_text())["findings"]
    page.goto((directory / "review.html").as_uri())
    assert page.locator("#list li").count() == len(findings) and page.inner_text("#reason") == findings[0]["reason"]

    page.select_option("#kind", "missing")
    page.select_option("#class", MARKUP)
    missing = [row for row in findings if (row["kind"], row["category_id"]) == ("missing", 1)]
    assert 4 < page.locator("#list li").count() == len(missing) < len(findings)
    assert page.locator("#overlay image").count() == page.locator("#overlay rect.suggested").count() == 1
    for key in ("a", "r", "d", "a", "a", "k", "u"):
        page.keyboard.press(key)
    page.reload()
    assert page.inner_text("#progress").startswith("3 of")
    with page.expect_download() as download:
        page.keyboard.press("s")

    run_cli("correct", annotations, download.value.path(), "-o", directory / "corrected.json")
    before, after = (
        json.loads(path.read_text())["annotations"] for path in (annotations, directory / "corrected.json")
    )
    added = [(row["image_id"], row["bbox"]) for row in after[len(before) :]]
    assert after[: len(before)] == before and added == [
        (missing[index]["image_id"], missing[index]["bbox"]) for index in (0, 2)
    ]


def test_review_page_size_is_independent_of_dataset_size(directory, page, tmp_path):
    ground_truth = ctxcalib.read_annotations(directory / "annotations.json")
    finding = ctxcalib.audit_annotations(ground_truth, directory / "detections.json").findings[0]
    ground_truth = ground_truth.replace(
        images=[*ground_truth.images, *(ctxcalib.Image(-number, 9, 9) for number in range(1, 117_000))]
    )
    audit = Audit([ImageScore(image.id, 0.5) for image in ground_truth.images], [finding] * 50_000, [])
    ctxcalib.write_review(tmp_path / "large.html", ground_truth, audit, first=501)
    page.goto((tmp_path / "large.html").as_uri())
    assert page.locator("#list li").count() == 500 and "--report-from 1001" in page.inner_text("body")
    assert (tmp_path / "large.html").stat().st_size < 500_000

    ctxcalib.write_review(tmp_path / "none.html", ground_truth, Audit(audit.images, [], []))
    page.goto((tmp_path / "none.html").as_uri())
    assert page.inner_text("h1").startswith("No findings")


@pytest.fixture
def review_url(files, page, tmp_path):
    """Opens a page whose findings suggest removing the annotations with ids 1 to 5."""
    findings = [
        Finding(
            image_id=row["image_id"],
            file_name=f"fit{row['image_id']:04}.jpg",
            kind="bad_box" if row["id"] > 3 else "spurious",
            score=0.5,
            reason="",
            category_id=row["category_id"],
            bbox=row["bbox"],
            annotation_id=row["id"],
            suggestion=Suggestion("remove"),
        )
        for row in files.content["annotations"][:5]
    ]
    ctxcalib.write_review(tmp_path / "review.html", files.annotations, Audit([], findings, []))
    page.goto((tmp_path / "review.html").as_uri())
    return page.url


def get_decisions(page):
    return page.locator("#list li").evaluate_all("items => items.map(item => item.className)")


def download_decisions(page, path):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path)
    return path


def test_typing_in_select_records_no_decision(review_url, page):
    page.focus("#kind")
    page.keyboard.type("bad")
    assert page.input_value("#kind") == "bad_box" and page.inner_text("#progress").startswith("0 of")
    page.keyboard.press("Escape")
    page.keyboard.press("a")
    assert get_decisions(page) == ["accept", ""]


def test_double_click_or_key_repeat_records_one_decision(review_url, page):
    page.dblclick("[data-key=a]")
    assert get_decisions(page) == ["accept", "", "", "", ""]
    for key in ("r", "Enter"):
        for _ in range(3):
            page.keyboard.down(key)
        page.keyboard.up(key)
    assert get_decisions(page) == ["accept", "reject", "accept", "", ""]


def test_two_tabs_share_their_decisions(review_url, page):
    second_tab = page.context.new_page()
    second_tab.goto(review_url)
    page.keyboard.press("a")
    second_tab.keyboard.type("jr")
    for tab in (page, second_tab):
        expect(tab.locator("#progress")).to_have_text("2 of 5 decided")
    page.reload()
    assert get_decisions(page) == ["accept", "reject", "", "", ""]


def test_newest_decision_applies_in_any_file_order(review_url, page, files, tmp_path):
    page.keyboard.type("aar")
    older = download_decisions(page, tmp_path / "older.json")
    page.keyboard.type("kkkujra")
    newer = download_decisions(page, tmp_path / "newer.json")
    expected = [row for row in files.content["annotations"] if row["id"] != 3]
    for paths in ([older, newer], [newer, older]):
        counts = ctxcalib.correct_annotations(files.annotations, paths, tmp_path / "out.json")
        assert counts == {"rejected": 1, "remove": 1}
        assert json.loads((tmp_path / "out.json").read_text())["annotations"] == expected


def test_decisions_are_bound_to_the_audited_annotations(review_url, page, files, tmp_path):
    page.keyboard.press("a")
    decisions = download_decisions(page, tmp_path / "decisions.json")
    other = write_json(tmp_path / "other.json", files.content | {"annotations": files.content["annotations"][:-1]})
    assert "made for other annotations" in run_cli_expecting_error(
        "correct", other, decisions, "-o", tmp_path / "out.json"
    )
    assert not (tmp_path / "out.json").exists()
    reformatted = tmp_path / "reformatted.json"
    reformatted.write_text(json.dumps(files.content, indent=2, sort_keys=True))
    assert ctxcalib.correct_annotations(reformatted, [decisions], tmp_path / "out.json") == {"remove": 1}

    finding = json.loads(decisions.read_text())["decisions"][0]["finding"]
    ctxcalib.write_review(tmp_path / "review.html", other, Audit([], [msgspec.convert(finding, Finding)], []))
    page.reload()
    assert get_decisions(page) == [""]


def test_review_page_tolerates_missing_images(directory, page, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("ctxcalib.report.page.logger.warning", lambda *arguments: warnings.append(arguments))
    audit = ctxcalib.audit_annotations(directory / "annotations.json", directory / "detections.json")
    assert len({finding.image_id for finding in audit.findings}) > 1
    ctxcalib.write_review(tmp_path / "review.html", directory / "annotations.json", audit, tmp_path)
    page.goto((tmp_path / "review.html").as_uri())
    assert page.locator("#overlay rect").count() and not page.locator("#overlay image[href^=data]").count()
    assert len(warnings) == 1


def test_rejection_carries_over_to_other_annotations(review_url, page, files, tmp_path):
    page.keyboard.type("ar")
    decisions = json.loads(download_decisions(page, tmp_path / "decisions.json").read_text())["decisions"]
    findings = [msgspec.convert(decision["finding"] | {"annotation_index": 9}, Finding) for decision in decisions]
    other = write_json(tmp_path / "other.json", files.content | {"annotations": files.content["annotations"][:-1]})
    ctxcalib.write_review(tmp_path / "review.html", other, Audit([], findings, []))
    page.reload()
    assert get_decisions(page) == ["", "reject"]


@pytest.fixture
def crowded_page(page, tmp_path):
    """Opens a laptop-sized page of a large image with adjacent small objects, and a suggestion far from its box."""
    stripes = np.tile(np.array([0, 0, 255, 255], np.uint8), (3000, 1000))
    PIL.Image.fromarray(stripes).save(tmp_path / "large.png")
    rows = [
        {"id": index, "image_id": 1, "category_id": 1 + index % 2, "bbox": [2000 + 12 * index, 1500, 10, 20]}
        for index in range(12)
    ]
    content = {
        "images": [{"id": 1, "file_name": "large.png", "width": 4000, "height": 3000}],
        "categories": [{"id": 1, "name": "pedestrian"}, {"id": 2, "name": "cyclist"}],
        "annotations": rows,
    }
    findings = [
        Finding(
            image_id=1,
            file_name="large.png",
            kind=kind,
            score=0.5,
            reason="a long reason " * repeats,
            category_id=row["category_id"],
            bbox=row["bbox"],
            suggestion=Suggestion("move", bbox=[2060, 1560, 30, 40]),
        )
        for row, kind, repeats in zip(rows, ("bad_box", "spurious"), (1, 60), strict=False)
    ]
    annotations = write_json(tmp_path / "large.json", content)
    ctxcalib.write_review(tmp_path / "review.html", annotations, Audit([], findings, []), tmp_path)
    page.set_viewport_size({"width": 1366, "height": 650})
    page.goto((tmp_path / "review.html").as_uri())
    return page


def list_bounds(page, selector):
    return page.locator(selector).evaluate_all("nodes => nodes.map(node => node.getBoundingClientRect().toJSON())")


def test_buttons_stay_in_position_and_the_page_fits_a_laptop(crowded_page):
    before = list_bounds(crowded_page, "[data-key]")
    crowded_page.keyboard.press("j")
    assert list_bounds(crowded_page, "[data-key]") == before
    assert crowded_page.evaluate("document.documentElement.scrollHeight") <= 650
    assert list_bounds(crowded_page, "#overlay")[0]["height"] > 350
    assert "other annotations" in crowded_page.inner_text("#legend")


def test_zoom_shows_both_boxes_sharply_and_labels_do_not_overlap(crowded_page):
    crowded_page.keyboard.press("z")
    (view,) = list_bounds(crowded_page, "#overlay")
    boxes = list_bounds(crowded_page, "#overlay rect.focus")
    assert len(boxes) == 2 and all(box["height"] > 20 for box in boxes)
    assert all(view["top"] < box["top"] and box["bottom"] < view["bottom"] for box in boxes)
    labels = list_bounds(crowded_page, "#overlay text")
    assert len(labels) > 2
    for first, second in combinations(labels, 2):
        assert any(a["right"] <= b["left"] or a["bottom"] <= b["top"] for a, b in ((first, second), (second, first)))
    url = crowded_page.locator("#overlay image").last.get_attribute("href")
    assert np.array(PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).std() > 100


def test_filters_agree_with_the_list_when_empty_and_after_back(crowded_page, tmp_path):
    crowded_page.select_option("#kind", "bad_box")
    crowded_page.select_option("#class", "cyclist")
    assert crowded_page.is_visible("#empty") and not crowded_page.is_visible("#overlay")
    (tmp_path / "other.html").write_text("")
    crowded_page.goto((tmp_path / "other.html").as_uri())
    crowded_page.go_back()
    assert crowded_page.locator("#list li").count() == (0 if crowded_page.input_value("#kind") else 2)
