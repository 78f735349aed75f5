import json

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ctxcalib
from tests.synthetic import run_cli, run_cli_expecting_error, write_json


def build_decision(row, action, decision="accept", **suggestion):
    finding = {key: row[key] for key in ("image_id", "category_id")} | {
        "bbox": [round(value, 2) for value in row["bbox"]]
    }
    finding |= {
        "file_name": f"fit{row['image_id']:04}.jpg",
        "kind": "spurious",
        "score": 1,
        "reason": "",
        "annotation_id": row.get("id"),
    }
    return {"decision": decision, "finding": finding | {"suggestion": {"action": action, **suggestion}}}


def test_correct_applies_each_decision_and_preserves_other_content(files, tmp_path, capsys):
    rows = [row | {"id": 7, "note": "kept"} for row in files.content["annotations"]]
    source = write_json(tmp_path / "in.json", files.content | {"annotations": rows, "info": {"by": "me"}})
    added_row = {"image_id": 3, "category_id": 5, "bbox": [1, 2, 30, 40]}
    decisions = [
        build_decision(rows[0], "relabel", category_id=9),
        build_decision(rows[1], "move", bbox=[5, 5, 10, 20]),
        build_decision(rows[2], "remove"),
        build_decision(rows[3], "check", "remove"),
        build_decision(rows[4], "remove"),
        build_decision(rows[5], "check"),
        build_decision(added_row, "add", category_id=5, bbox=added_row["bbox"]),
    ]
    later_path = write_json(
        tmp_path / "later_path.json", {"decisions": [build_decision(rows[4], "remove", "reject"), decisions[-1]]}
    )
    run_cli(
        "correct",
        source,
        write_json(tmp_path / "first.json", {"decisions": decisions}),
        later_path,
        "-o",
        tmp_path / "out.json",
    )

    changed = [rows[0] | {"category_id": 9}, rows[1] | {"bbox": [5, 5, 10, 20], "area": 200}]
    expected = [*changed, *rows[4:], added_row | {"id": 8, "area": 1200, "iscrowd": 0}]
    assert json.loads((tmp_path / "out.json").read_text()) == json.loads(source.read_text()) | {"annotations": expected}
    assert f"manual correction:\n  'fit{rows[5]['image_id']:04}.jpg'" in capsys.readouterr().err

    repeat_argv = ["correct", tmp_path / "out.json", tmp_path / "first.json", "-o"]
    assert "give the file that was audited" in run_cli_expecting_error(*repeat_argv, tmp_path / "twice.json")
    assert "also an input" in run_cli_expecting_error(*repeat_argv, tmp_path / "out.json")
    assert "review page downloads" in run_cli_expecting_error("correct", source, source, "-o", tmp_path / "twice.json")


def test_correct_lists_every_accepted_check_with_class_box_and_reason(files, tmp_path, capsys):
    decisions = [build_decision(row, "check") for row in files.content["annotations"][:90]]
    for index, decision in enumerate(decisions):
        decision["finding"]["reason"] = f"reason {index}\x1b"
    path = write_json(tmp_path / "decisions.json", {"decisions": decisions})
    run_cli("correct", files.annotations, path, "-o", tmp_path / "out.json")
    output = capsys.readouterr().err
    names = {category["id"]: category["name"] for category in files.content["categories"]}
    for finding in (decision["finding"] for decision in decisions):
        box = [float(value) for value in finding["bbox"]]
        assert (
            f"'{finding['file_name']}': '{names[finding['category_id']]}', bbox {box}, {finding['reason']!r}" in output
        )


def build_row(annotation_id, bbox, **fields):
    return {"id": annotation_id, "image_id": 1, "category_id": 1, "bbox": bbox, "area": 7, "iscrowd": 0} | fields


def build_addition(bbox):
    return build_decision({"image_id": 1, "category_id": 1, "bbox": bbox}, "add", category_id=1, bbox=bbox)


@pytest.fixture
def apply_corrections(tmp_path):
    def run_correction(rows, decisions, file_name="fit0001.jpg"):
        content = {
            "info": {},
            "images": [{"id": 1, "file_name": file_name, "width": 200, "height": 100}],
            "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "dog"}],
            "annotations": rows,
        }
        decision_path = write_json(tmp_path / "decisions.json", {"decisions": decisions})
        output = tmp_path / "out.json"
        counts = ctxcalib.correct_annotations(write_json(tmp_path / "in.json", content), [decision_path], output)
        return json.loads(output.read_text())["annotations"], counts

    return run_correction


def test_correct_rejects_mismatched_file_name(apply_corrections):
    with pytest.raises(ctxcalib.InputError, match="file that was audited"):
        apply_corrections([build_row(1, [0, 0, 9, 9])], [build_addition([50, 50, 20, 20])], "other.jpg")


@pytest.mark.parametrize("copy_count", [2, 3])
def test_correct_keeps_one_duplicate(copy_count, apply_corrections):
    rows = [build_row(index + 1, [10 + index, 10, 40, 40]) for index in range(copy_count)]
    corrected, counts = apply_corrections(rows, [build_decision(row, "check", "remove") for row in rows])
    assert corrected == rows[-1:] and counts == {"remove": copy_count - 1, "skipped": 1}


def test_identical_rows_are_distinguished_by_index(apply_corrections):
    rows = [build_row(None, [10, 10, 40, 40], note=note) for note in "ab"]
    decisions = [build_decision(rows[0], "check", "reject"), build_decision(rows[1], "check", "remove")]
    for index, decision in enumerate(decisions):
        decision["finding"]["annotation_index"] = index
    assert apply_corrections(rows, decisions) == (rows[:1], {"rejected": 1, "remove": 1})


def test_no_decision_creates_a_duplicate(apply_corrections):
    rows = [
        build_row(1, [0, 10, 40, 40]),
        build_row(2, [30, 10, 40, 40]),
        build_row(3, [15, 10, 40, 40], category_id=2),
    ]
    decisions = [
        build_addition([17, 12, 40, 40]),
        build_decision(rows[0], "move", bbox=[15, 10, 40, 40]),
        build_decision(rows[1], "move", bbox=[16, 10, 40, 40]),
        build_decision(rows[2], "relabel", category_id=1),
    ]
    expected = [rows[0] | {"bbox": [15, 10, 40, 40], "area": 1600}, *rows[1:]]
    assert apply_corrections(rows, decisions) == (expected, {"move": 1, "skipped": 3})


def test_move_succeeds_after_overlapping_box_is_moved(apply_corrections):
    rows = [build_row(1, [0, 10, 40, 40]), build_row(2, [30, 10, 40, 40])]
    decisions = [
        build_decision(rows[0], "move", bbox=rows[1]["bbox"]),
        build_decision(rows[1], "move", bbox=[60, 10, 40, 40]),
    ]
    assert [row["bbox"][0] for row in apply_corrections(rows, decisions)[0]] == [30, 60]


def test_new_boxes_are_clipped_to_the_image(apply_corrections):
    rows = [build_row(1, [0, 0, 9, 9])]
    decisions = [build_addition([180, 90, 40, 40]), build_addition([210, 0, 9, 9])]
    corrected, counts = apply_corrections(rows, [*decisions, build_decision(rows[0], "move", bbox=[-5, -5, 20, 20])])
    assert [(row["bbox"], row["area"]) for row in corrected] == [([0, 0, 15, 15], 225), ([180, 90, 20, 10], 200)]
    assert counts == {"move": 1, "add": 1, "skipped": 1}


@pytest.mark.parametrize(("iou_type", "expected_recall"), [("bbox", 0.5), ("segm", 0.5), ("keypoints", 1)])
def test_corrected_masks_and_keypoints_evaluate_in_pycocotools(iou_type, expected_recall, apply_corrections, tmp_path):
    shapes = {"segmentation": [[10, 10, 50, 10, 10, 50]], "keypoints": [20, 20, 2] * 17, "num_keypoints": 17}
    row = build_row(1, [10, 10, 20, 20], area=800, **shapes)
    decisions = [build_decision(row, "move", bbox=[10, 10, 40, 40]), build_addition([100, 20, 30, 50])]
    (moved, added), _ = apply_corrections([row], decisions)
    assert moved == row | {"bbox": [10, 10, 40, 40]}

    coco = COCO(str(tmp_path / "out.json"))
    assert coco.annToMask(added).sum() == added["area"] == 1500
    evaluation = COCOeval(coco, coco.loadRes([moved | {"score": 1}]), iou_type)
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval["recall"][0, 0, 0, -1] == expected_recall
