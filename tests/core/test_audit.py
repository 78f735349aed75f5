import copy
import gzip
import json
import random

import msgspec
import pytest
import torch

import ctxcalib
from benchmarks.real_errors import count_verified_errors, list_unmatched_detections, load_kitti
from demo.scenes import write_split
from tests.synthetic import IDS, create_coco_dataset, run_cli, run_cli_expecting_error, save_backbone, write_json


@pytest.fixture(scope="module")
def noisy_files(tmp_path_factory):
    """Synthetic scenes with an accurate detector, and annotation errors in images 1 to 5."""
    content, _ = create_coco_dataset(300)
    generator = torch.Generator().manual_seed(0)
    rows = [
        {"score": float(torch.rand(1, generator=generator))}
        | {key: copy.copy(row[key]) for key in ("image_id", "category_id", "bbox")}
        for row in content["annotations"]
    ]
    first_rows = {row["image_id"]: row for row in reversed(content["annotations"])}
    original = copy.deepcopy(first_rows)
    content["annotations"].remove(first_rows[1])
    first_rows[2]["category_id"] = IDS[2] if first_rows[2]["category_id"] == IDS[0] else IDS[0]
    first_rows[3]["bbox"][3] *= 2.2
    content["annotations"].append(first_rows[4] | {"id": "extra", "bbox": [250, 215, 40, 22]})
    first_rows[5].update(iscrowd=1, bbox=[0, 0, 80, 240])
    directory = tmp_path_factory.mktemp("audit")
    return (
        write_json(directory / "annotations.json", content),
        write_json(directory / "detections.json", rows),
        original,
    )


def test_audit_reports_each_error_kind_with_its_correction(noisy_files, tmp_path):
    annotations, detections, original = noisy_files
    original_bytes = annotations.read_bytes()
    run_cli("audit", annotations, "--detections", detections, "-o", tmp_path / "audit.json")
    result = json.loads((tmp_path / "audit.json").read_text())
    assert annotations.read_bytes() == original_bytes
    assert len(result["images"]) == 300 and {image["image_id"] for image in result["images"][:4]} == {1, 2, 3, 4}
    findings = {finding["image_id"]: finding for finding in reversed(result["findings"])}
    assert [findings[image]["kind"] for image in (1, 2, 3, 4)] == ["missing", "wrong_class", "bad_box", "spurious"]
    assert 5 not in findings
    for image in (1, 3):
        assert findings[image]["suggestion"]["bbox"] == pytest.approx(original[image]["bbox"], abs=0.01)
    assert findings[2]["suggestion"] == {"action": "relabel", "category_id": original[2]["category_id"]}
    assert "is unlikely beside" in findings[2]["reason"]
    assert findings[4]["annotation_id"] == "extra"


def test_audit_is_invariant_to_score_scale(noisy_files, tmp_path):
    annotations, detections, _ = noisy_files
    logits = [row | {"score": 30 * row["score"] - 12} for row in json.loads(detections.read_text())]
    rescaled = ctxcalib.audit_annotations(annotations, write_json(tmp_path / "logits.json", logits[::-1]))
    assert rescaled == ctxcalib.audit_annotations(annotations, detections)


def test_audit_reports_errors_without_detections(noisy_files):
    findings = {(finding.image_id, finding.kind) for finding in ctxcalib.audit_annotations(noisy_files[0]).findings}
    assert {(1, "missing_class"), (2, "unlikely_class"), (4, "implausible_box")} <= findings


def test_audit_reports_insufficient_data(noisy_files, tmp_path):
    ground_truth = ctxcalib.read_annotations(noisy_files[0])
    small_audit = ctxcalib.audit_annotations(
        ground_truth.select_images(range(40)),
        ctxcalib.read_detections(noisy_files[1], ground_truth).select_images(range(40)),
    )
    assert "co-occurrence features were not used" in small_audit.notes[0]
    assert 1 in {image.image_id for image in small_audit.images[:5]}
    assert "requires at least 10" in run_cli_expecting_error(
        "audit", write_json(tmp_path / "tiny.json", create_coco_dataset(3)[0]), "-o", tmp_path / "out"
    )
    assert "also an input" in run_cli_expecting_error("audit", noisy_files[0], "-o", noisy_files[0])


def test_audit_ranks_injected_errors_in_real_data(data):
    directory = data / "voc07-test"
    result = ctxcalib.audit_annotations(directory / "planted.json.gz", directory / "detections" / "yolov2.json.gz")
    noisy_image_ids = {
        error["image_id"] for error in json.loads(gzip.decompress((directory / "planted_key.json.gz").read_bytes()))
    }
    has_error = torch.tensor([image.image_id in noisy_image_ids for image in result.images])
    assert (has_error.cumsum(0) / torch.arange(1, len(has_error) + 1))[has_error].mean() > 0.65


def build_complete_files(image_count):
    """Synthetic annotations, and detections of every object above as many low-scoring false positives."""
    content, _ = create_coco_dataset(image_count)
    generator = random.Random(0)
    rows = []
    for annotation in content["annotations"]:
        row = {key: annotation[key] for key in ("image_id", "category_id", "bbox")}
        rows.append(row | {"score": generator.uniform(0.5, 1)})
        rows.append(row | {"score": generator.uniform(0, 0.3), "bbox": [generator.uniform(0, 280), 215, 30, 22]})
    return content, rows


def audit_content(content, rows, directory, **options):
    return ctxcalib.audit_annotations(
        write_json(directory / "annotations.json", content), write_json(directory / "rows.json", rows), **options
    )


def list_probable_findings(audit):
    return [finding for finding in audit.findings if finding.score > 0.5]


def test_audit_skips_ignored_boxes_and_their_detections(tmp_path):
    content, rows = build_complete_files(60)
    first_rows = {row["image_id"]: row for row in reversed(content["annotations"])}
    first_rows[1].update(ignore=1, bbox=[0, 0, 80, 240])
    for image_id, ignore in ((2, 1), (3, 0)):
        content["annotations"].append(
            first_rows[image_id] | {"id": -image_id, "bbox": [300, 0, 15, 200], "ignore": ignore}
        )
    findings = list_probable_findings(audit_content(content, rows, tmp_path))
    assert {finding.image_id for finding in findings} & {1, 2, 3} == {3}


def test_audit_reports_missing_objects_only_for_exhaustive_lvis_classes(tmp_path):
    content, rows = build_complete_files(150)
    first_rows = {row["image_id"]: row for row in reversed(content["annotations"])}
    for image in content["images"]:
        image |= {"neg_category_ids": [], "not_exhaustive_category_ids": []}
        if image["id"] <= 40:
            content["annotations"].remove(first_rows[image["id"]])
    content["images"][0]["neg_category_ids"] = [first_rows[1]["category_id"]]
    last_rows = {row["image_id"]: row for row in content["annotations"]}
    for image_id in (41, 42):
        rows.append(last_rows[image_id] | {"bbox": [275, 195, 40, 40], "score": 0.99})
    content["images"][40]["not_exhaustive_category_ids"] = [last_rows[41]["category_id"]]
    findings = list_probable_findings(audit_content(content, rows, tmp_path))
    assert {finding.image_id for finding in findings if finding.kind.startswith("missing")} == {1, 42}


def test_unlabeled_images_are_reported_and_unannotated_classes_are_named(tmp_path):
    content, rows = build_complete_files(120)
    content["categories"].append({"id": 20, "name": "car"})
    rows += [{"image_id": id_, "category_id": 20, "bbox": [280, 0, 35, 35], "score": 0.999} for id_ in range(1, 121)]
    omitted = content["annotations"].pop()
    content["annotations"] = [row for row in content["annotations"] if row["image_id"] > 60]
    audit = audit_content(content, rows, tmp_path)
    assert "'car'" in audit.notes[0] and audit.notes[1].startswith("60 images appear to be unlabelled")
    missing = [finding for finding in list_probable_findings(audit) if finding.kind == "missing"]
    assert {finding.image_id for finding in missing} == {*range(1, 61), omitted["image_id"]}
    assert 20 not in {finding.category_id for finding in audit.findings}


def test_audit_finds_more_verified_errors_than_unmatched_detections(data):
    ground_truth, detections, errors = load_kitti(data)
    found = count_verified_errors(ctxcalib.audit_annotations(ground_truth, detections).findings, errors)
    baseline = count_verified_errors(list_unmatched_detections(ground_truth, detections), errors)
    assert all(found[depth - 1] >= baseline[depth - 1] for depth in (10, 25, 50, 100, 400))
    assert found[199] >= 1.15 * baseline[199]


def test_each_error_has_one_finding_which_has_its_fix(tmp_path):
    content, rows = build_complete_files(300)
    first_rows = {row["image_id"]: row for row in reversed(content["annotations"])}
    original_id = first_rows[1]["category_id"]
    first_rows[1]["category_id"] = IDS[2] if original_id == IDS[0] else IDS[0]
    content["annotations"].remove(first_rows[2])
    content["annotations"].append(first_rows[3] | {"id": "copy"})
    findings = list_probable_findings(audit_content(content, rows, tmp_path))
    assert sorted((finding.image_id, finding.suggestion.action) for finding in findings) == [
        (1, "relabel"),
        (2, "add"),
        (3, "remove"),
    ]
    assert "copy" in {finding.annotation_id for finding in findings}


def test_max_findings_sets_the_depth(tmp_path):
    content, rows = build_complete_files(200)
    default = audit_content(content, rows, tmp_path).findings
    assert audit_content(content, rows, tmp_path, max_findings=7).findings == default[:7]
    deeper = audit_content(content, rows, tmp_path, max_findings=len(default) + 20).findings
    assert len(deeper) == len(default) + 20 and deeper[: len(default)] == default


def test_systematic_omission_of_small_objects_is_reported(tmp_path):
    content, rows = build_complete_files(150)
    generator = random.Random(1)
    assert not audit_content(content, rows, tmp_path).omissions
    for image_id in range(1, 41):
        box = [generator.uniform(0, 300), 0, 9, 11]
        rows.append({"image_id": image_id, "category_id": IDS[0], "bbox": box, "score": generator.uniform(0.5, 1)})
    audit = audit_content(content, rows, tmp_path)
    (omission,) = audit.omissions
    assert omission.category_id == IDS[0] and 11 < omission.max_height <= 32
    assert "are rarely labelled" in omission.description
    assert all(finding.bbox[2:] == [9, 11] for finding in audit.findings[:40])


def test_rejected_findings_are_left_out_of_the_audit_of_a_corrected_file(noisy_files, tmp_path):
    annotations, detections, _ = noisy_files
    findings = {
        finding.image_id: finding for finding in ctxcalib.audit_annotations(annotations, detections).findings[::-1]
    }
    decisions = [
        {"decision": decision, "finding": msgspec.to_builtins(findings[image_id])}
        for image_id, decision in ((1, "reject"), (3, "accept"), (4, "reject"))
    ]
    path = write_json(tmp_path / "decisions.json", {"decisions": decisions})
    run_cli("correct", annotations, path, "-o", tmp_path / "corrected.json")
    content = json.loads((tmp_path / "corrected.json").read_text())
    renumbered = write_json(tmp_path / "renumbered.json", content | {"annotations": content["annotations"][::-1]})
    run_cli("audit", renumbered, "--detections", detections, "--decisions", path, "-o", tmp_path / "audit.json")
    result = json.loads((tmp_path / "audit.json").read_text())
    assert {finding["image_id"] for finding in result["findings"]} & {1, 2, 3, 4} == {2}
    assert result["notes"] == ["2 findings that were rejected earlier are left out"]


def test_image_head_suggests_fixes_without_detections(tmp_path):
    """Synthetic scenes, of which one has no file, and a backbone with random weights."""
    write_split(tmp_path, "val", 60)
    content = json.loads((tmp_path / "val.json").read_text())
    (tmp_path / "images" / content["images"][-1]["file_name"]).unlink()
    original = copy.deepcopy(content["annotations"][10:100:15])
    for row in content["annotations"][10:100:15]:
        row["bbox"][0] += 0.3 * row["bbox"][2]
    argv = ["audit", write_json(tmp_path / "noisy.json", content), "-o", tmp_path / "audit.json"]
    argv += ["--images", tmp_path / "images", "--backbone", save_backbone(tmp_path / "backbone"), "--image-side", "224"]
    run_cli(*argv)
    result = json.loads((tmp_path / "audit.json").read_text())
    assert "the pixels of 1 images were not used" in result["notes"][0]
    moves = {finding["annotation_id"]: finding["suggestion"].get("bbox") for finding in result["findings"][:12]}
    fixed = [
        row for row in original if abs((moves.get(row["id"]) or [1e3])[0] - row["bbox"][0]) < 0.15 * row["bbox"][2]
    ]
    assert len(fixed) >= 4

    run_cli(*argv, "--no-use-images")
    assert "bad_box" not in {
        finding["kind"] for finding in json.loads((tmp_path / "audit.json").read_text())["findings"]
    }
    assert "cannot load the backbone" in run_cli_expecting_error(*argv, "--backbone", tmp_path / "images")
