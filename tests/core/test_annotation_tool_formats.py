"""Files in the formats of other annotation tools, and common format errors. All data is synthetic."""

import copy
import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ctxcalib
from ctxcalib import InputError
from ctxcalib.io.ids import normalize_id
from ctxcalib.io.results import load_detections
from ctxcalib.io.validation import require_agreement
from ctxcalib.structures.box_ops import compute_box_size
from tests.synthetic import IDS, run_cli, run_cli_expecting_error, write_json


def renumber_ids(content, rows, kind, new_id):
    table = content["images" if kind == "image" else "categories"]
    for row in table:
        row["id"] = new_id(row["id"])
    for row in (*content["annotations"], *rows):
        row[f"{kind}_id"] = new_id(row[f"{kind}_id"])


def convert_to_cvat(content, rows):
    content |= {"licenses": [{"name": "", "id": 0, "url": ""}], "info": {"year": ""}}
    for row in content["annotations"]:
        row |= {"segmentation": [], "attributes": {"occluded": False, "rotation": 0.0}}
    return rows


def convert_to_label_studio_on_windows(content, rows):
    renumber_ids(content, rows, "image", lambda id_: id_ - 1)
    renumber_ids(content, rows, "category", {1: 2, 2: 0, 5: 1, 9: 3}.get)
    content["categories"].sort(key=lambda row: row["id"])
    for row in content["images"]:
        row["file_name"] = "images\\1\\" + row["file_name"]
    for row in content["annotations"]:
        row |= {"segmentation": [], "ignore": 0}
    return rows


def convert_to_roboflow(content, rows):
    content["categories"].insert(0, {"id": 0, "name": "things", "supercategory": "none"})
    return rows


def convert_to_fiftyone(content, rows):
    """Predictions inside a separate data set, with renumbered images and classes."""
    wrapped = copy.deepcopy(content) | {"annotations": rows}
    renumber_ids(wrapped, [], "image", lambda id_: 61 - id_)
    renumber_ids(wrapped, [], "category", {1: 5, 2: 1, 5: 2, 9: 9}.get)
    return wrapped


def convert_to_ultralytics(content, rows):
    names = {image["id"]: image["file_name"] for image in content["images"]}
    return [row | {"image_id": names[row["image_id"]].removesuffix(".jpg")} for row in rows]


def convert_to_ultralytics_with_numeric_stems(content, rows):
    """Each stem is also the id of another image."""
    for image in content["images"]:
        image["file_name"] = f"{61 - image['id']}.jpg"
    return [row | {"image_id": 61 - row["image_id"], "file_name": f"{61 - row['image_id']}.jpg"} for row in rows]


def use_text_and_float_ids(content, rows):
    renumber_ids(content, rows, "image", lambda id_: f"frame-{id_:03}")
    renumber_ids(content, rows, "category", lambda id_: 100.0 * id_)
    return rows


def shuffle_and_drop_optional_fields(content, rows):
    for row in content["annotations"]:
        del row["area"], row["iscrowd"], row["id"]
    for table in (*content.values(), rows):
        random.Random(0).shuffle(table)
    return rows


def quote_numbers(content, rows):
    for row in (*content["images"], *content["annotations"], *rows):
        row |= {key: list(map(str, value)) if key == "bbox" else str(value) for key, value in row.items()}
    return rows


def apply_and_evaluate(files, annotations, detections, directory):
    run_cli("apply", files.model, detections, "--image-info", annotations, "-o", directory / "out.json")
    scores = sorted(row["score"] for row in json.loads((directory / "out.json").read_text()))
    return [ctxcalib.evaluate(annotations, path)["AP"] for path in (detections, directory / "out.json")] + scores


EXPORT_FORMATS = [
    convert_to_cvat,
    convert_to_label_studio_on_windows,
    convert_to_roboflow,
    convert_to_fiftyone,
    convert_to_ultralytics,
    convert_to_ultralytics_with_numeric_stems,
]


@pytest.mark.parametrize(
    "export", [*EXPORT_FORMATS, use_text_and_float_ids, shuffle_and_drop_optional_fields, quote_numbers]
)
def test_exported_file_gives_same_result_as_clean_file(files, export, tmp_path):
    content, rows = (json.loads(path.read_text()) for path in (files.new_annotations, files.new_detections))
    rows = export(content, rows)
    for name, value, encoding in (("a", content, "utf-8-sig"), ("d", rows, "utf-16")):
        (tmp_path / name).write_text(json.dumps(value, indent=1), encoding, newline="\r\n")
    expected = apply_and_evaluate(files, files.new_annotations, files.new_detections, tmp_path)
    assert apply_and_evaluate(files, tmp_path / "a", tmp_path / "d", tmp_path) == pytest.approx(expected, abs=1e-4)


def test_fit_accepts_degenerate_boxes_extreme_scores_and_empty_class(files, tmp_path):
    content = files.content | {"categories": [*files.content["categories"], {"id": 20, "name": "rare"}]}
    boxes = [[5, 5, 0, 0], [300, 200, 90, 90], [-30, -30, 50, 50], [400, 400, 9, 9]]
    degenerate_rows = [files.rows[0] | {"bbox": box, "score": score} for box in boxes for score in (0, 1)]
    content["annotations"] = content["annotations"] + degenerate_rows
    annotations = write_json(tmp_path / "a", content)
    calibrator = ctxcalib.fit(annotations, write_json(tmp_path / "d", files.rows + degenerate_rows))
    rare = write_json(tmp_path / "rare", [row | {"category_id": 20} for row in degenerate_rows] + degenerate_rows)
    result = calibrator(ctxcalib.read_detections(rare, annotations))
    assert calibrator.header.verdict.gain > 3 and all(
        column.isfinite().all() for column in result.get_columns().values()
    )


def map_bbox(change):
    return lambda row: row | {"bbox": change(*row["bbox"])}


FORMAT_ERRORS = {
    "corners": map_bbox(lambda x, y, w, h: [x, y, x + w, y + h]),
    "normalised": map_bbox(lambda x, y, w, h: [x / 320, y / 240, w / 320, h / 240]),
    "indices 0..3 instead of the ids 1..9": lambda row: row | {"category_id": IDS.index(row["category_id"])},
    "indices 1..4": lambda row: row | {"category_id": IDS.index(row["category_id"]) + 1},
    "off by one; add 1": lambda row: row | {"category_id": row["category_id"] - 1},
    "off by one; subtract 1": lambda row: row | {"category_id": row["category_id"] + 1},
    "unknown images": lambda row: row | {"image_id": row["image_id"] + 1},
    "NaN": lambda row: row | {"score": "nan"},
    "not between 0 and 1": lambda row: row | {"score": 100 * row["score"]},
}


@pytest.mark.parametrize("message", FORMAT_ERRORS)
def test_every_command_reports_format_error(files, message, tmp_path):
    rows = write_json(tmp_path / "in.json", list(map(FORMAT_ERRORS[message], files.rows)))
    output = ["-o", tmp_path / "out"]
    assert message in run_cli_expecting_error("apply", files.model, rows, "--image-info", files.annotations, *output)
    assert message in run_cli_expecting_error("fit", files.annotations, rows, *output)
    assert message in run_cli_expecting_error("eval", files.annotations, rows)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("message", ["corners", "normalised"])
def test_annotation_format_error_is_reported(files, message, tmp_path):
    content = files.content | {"annotations": list(map(FORMAT_ERRORS[message], files.content["annotations"]))}
    with pytest.raises(InputError, match=message):
        ctxcalib.read_annotations(write_json(tmp_path / "a", content))


def test_format_errors_are_detected_by_matching_annotations(files, tmp_path):
    centred = list(map(map_bbox(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), files.rows))
    assert "centre x" in run_cli_expecting_error("eval", files.annotations, write_json(tmp_path / "centred", centred))
    # With an unused parent class at 0, ids that are too low by one are all listed.
    content, rows = copy.deepcopy((files.content, files.rows))
    renumber_ids(content, rows, "category", lambda id_: IDS.index(id_) + 1)
    rows = list(map(FORMAT_ERRORS["off by one; add 1"], convert_to_roboflow(content, rows)))
    assert "off by one; add 1" in run_cli_expecting_error(
        "eval", write_json(tmp_path / "a", content), write_json(tmp_path / "d", rows)
    )


def test_conventions_are_checked_once_for_a_file_and_on_request_in_memory(files, monkeypatch):
    ground_truth = ctxcalib.read_annotations(files.annotations)
    detections = ctxcalib.read_detections(files.detections, ground_truth)
    centered = detections.replace(boxes=detections.boxes + compute_box_size(detections.boxes).repeat(1, 2) / 2)
    with pytest.raises(InputError, match="centre x"):
        load_detections(centered, ground_truth, check_in_memory=True)

    calls = []
    for module in ("results", "validation"):
        monkeypatch.setattr(f"ctxcalib.io.{module}.check_conventions", lambda *arguments: calls.append(arguments))
    require_agreement(ground_truth, load_detections(files.detections, ground_truth, check_in_memory=True))
    assert len(calls) == 1


NUMBERS = st.floats(20, 40)
ROWS = st.lists(st.tuples(st.integers(1, 120), st.sampled_from(IDS), st.tuples(*[NUMBERS] * 4), st.floats(0, 1)))


@given(ROWS, st.sampled_from([int, float, str]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_results_round_trip_with_any_id_type_and_encoding(files, rows, id_type, encoding):
    path = files.model.with_name("generated.json")
    written = [{"image_id": id_type(i), "category_id": id_type(c), "bbox": b, "score": s} for i, c, b, s in rows]
    path.write_text(json.dumps(written), encoding)
    ctxcalib.write_detections(path, ctxcalib.read_detections(path, files.annotations))
    round_tripped = json.loads(path.read_text())
    assert [(row["image_id"], row["category_id"], row["score"]) for row in round_tripped] == [
        (i, c, s) for i, c, _, s in rows
    ]
    torch.testing.assert_close(
        torch.tensor([row["bbox"] for row in round_tripped]), torch.tensor([row[2] for row in rows])
    )


JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
JSON_VALUES = st.recursive(JSON_SCALARS, lambda inner: st.lists(inner, max_size=5), max_leaves=6)


@given(st.sampled_from(["images", "annotations", "categories"]), st.integers(0, 5), JSON_VALUES)
def test_arbitrary_field_value_is_parsed_or_rejected(files, table, field, value):
    content = files.content | {table: copy.deepcopy(files.content[table])}
    row = content[table][0]
    row[list(row)[field % len(row)]] = value
    try:
        ground_truth = ctxcalib.read_annotations(write_json(files.model.with_name("generated.json"), content))
    except InputError as error:
        assert "generated.json" in str(error)
    else:
        image_ids = {image.id for image in ground_truth.images}
        assert len(ground_truth) == sum(normalize_id(row["image_id"]) in image_ids for row in content["annotations"])
        assert ground_truth.boxes.isfinite().all()
