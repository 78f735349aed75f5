"""Ambiguous or inconsistent files: each is resolved or rejected, never misread. All data is synthetic."""

import json
import logging

import numpy as np
import pytest
import torch

import ctxcalib
from ctxcalib import Categories, Detections, InputError
from ctxcalib.converters import from_dicts, to_dicts
from ctxcalib.evaluation.masks_and_keypoints import encode_rle
from ctxcalib.io.coco_annotations import parse_annotations
from ctxcalib.io.coco_results import CocoResults
from ctxcalib.io.datasets import read_image_info
from ctxcalib.io.validation import check_image_sizes, require_agreement
from tests.synthetic import IDS, NAMES, create_coco_dataset, write_json


@pytest.fixture
def content():
    return create_coco_dataset()[0]


@pytest.fixture
def rows():
    return create_coco_dataset()[1]


@pytest.fixture
def read_results(tmp_path):
    def read(content, rows, has_annotations=True, **options):
        info = (ctxcalib.read_annotations if has_annotations else read_image_info)(
            write_json(tmp_path / "a.json", content)
        )
        return CocoResults(write_json(tmp_path / "d.json", rows)).read(info, **options)

    return read


def get_image_ids(detections):
    return [detections.images[index].id for index in detections.image_index.tolist()]


def test_image_metadata_is_parsed(content):
    content["images"][0] |= {"video_id": "7"}
    content["images"][1] |= {"sequence": "MOT17-02", "file_name": None, "coco_url": "http://host/val2017/1.jpg"}
    images = parse_annotations(content).images
    assert [image.sequence for image in images[:3]] == [7, "MOT17-02", None]
    assert images[1].file_name == "val2017/1.jpg"


@pytest.mark.parametrize(("size", "step", "cause"), [((160, 120), 1, "too small"), ((240, 320), 5, "swapped")])
def test_contradicted_image_sizes_are_rejected(content, rows, read_results, size, step, cause):
    for image in content["images"][::step]:
        image["width"], image["height"] = size
    with pytest.raises(InputError, match=rf"fit0\d+\.jpg.*{cause}"):
        parse_annotations(content)
    with pytest.raises(InputError, match=cause):
        read_results(content, rows, has_annotations=False)


def test_single_image_is_rejected_only_for_several_outside_boxes():
    boxes = [[10, 10, 50, 50], [-20, 60, 130, 135], [120, 10, 150, 50], [150, 60, 190, 90], [10, 150, 50, 190]]
    categories = Categories.from_names("a")
    detections = Detections.from_image(boxes, [0.9] * 5, [0] * 5, width=100, height=100, categories=categories)
    check_image_sizes(detections[:3])
    with pytest.raises(InputError, match="100 x 100"):
        check_image_sizes(detections)


@pytest.mark.parametrize("writes_stems", [False, True])
def test_stems_equal_to_other_image_ids_are_resolved(content, rows, read_results, writes_stems):
    for image in content["images"]:
        image["file_name"] = f"{121 - image['id']:04}.jpg"
    expected = [row["image_id"] for row in rows]
    written = [row | {"image_id": 121 - row["image_id"]} for row in rows] if writes_stems else rows
    assert get_image_ids(read_results(content, written)) == expected
    with pytest.raises(InputError, match="ambiguous"):
        read_results(content, written, has_annotations=False, uses_pixels=True)
    # Without annotations, the images' sizes decide.
    for image in content["images"]:
        image["width"] = max(row["bbox"][0] + row["bbox"][2] for row in rows if row["image_id"] == image["id"])
    assert get_image_ids(read_results(content, written, has_annotations=False)) == expected


@pytest.mark.parametrize("has_annotations", [False, True])
def test_stems_shared_by_directories_require_full_paths(content, rows, read_results, has_annotations):
    for index, image in enumerate(content["images"]):
        image["file_name"] = f"video{index // 60}/{index % 60 + 1:04}.jpg"
    names = [content["images"][row["image_id"] - 1]["file_name"] for row in rows]
    stems = [row | {"image_id": (row["image_id"] - 1) % 60 + 1} for row in rows]
    with_base_names = [row | {"file_name": name[-8:]} for row, name in zip(stems, names, strict=True)]
    for written in (stems, with_base_names):
        with pytest.raises(InputError, match=r"video0/0001\.jpg.*video1/0001\.jpg"):
            read_results(content, written, has_annotations)
    with_paths = [row | {"file_name": name} for row, name in zip(stems, names, strict=True)]
    for written in (rows, with_paths):
        assert get_image_ids(read_results(content, written, has_annotations)) == [row["image_id"] for row in rows]


def test_mismatched_image_ids_are_reported(content, rows, read_results, caplog):
    ground_truth = parse_annotations(content)
    require_agreement(ground_truth, read_results(content, rows))
    shifted = read_results(content, [row | {"image_id": row["image_id"] % 120 + 1} for row in rows])
    with pytest.raises(InputError, match="image ids are suspect"):
        require_agreement(ground_truth, shifted)
    logger = logging.getLogger("ctxcalib")
    logger.addHandler(caplog.handler)
    try:
        assert ctxcalib.evaluate(ground_truth, shifted)["AP"] < 1
    finally:
        logger.removeHandler(caplog.handler)
    assert "image ids are suspect" in caplog.text


@pytest.mark.parametrize(("empty_id", "has_annotations"), [(0, False), (0, True), (50, True)])
def test_unused_class_with_duplicate_name_is_not_selected(content, rows, read_results, empty_id, has_annotations):
    content["categories"].append({"id": empty_id, "name": NAMES[0]})
    wrapped = {
        "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)],
        "annotations": [row | {"category_id": IDS.index(row["category_id"])} for row in rows],
    }
    assert torch.equal(read_results(content, wrapped, has_annotations).labels, read_results(content, rows).labels)


def test_category_names_must_agree_with_ids(content, rows, read_results):
    named = [row | {"category_name": NAMES[IDS.index(row["category_id"])].upper()} for row in rows]
    assert len(read_results(content, named)) == len(rows)
    named[4] |= {"category_id": IDS[0], "category_name": NAMES[1]}
    with pytest.raises(InputError, match="disagree in 1 rows: row 4 is named 'ball'"):
        read_results(content, named)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bbox": [50, 50, -20, 20]}, "row 3 has a negative width"),
        ({"image_id": None}, "`image_id` is null in row 3"),
        ({"bbox": None}, "row 3 has neither a `bbox` nor"),
    ],
)
def test_invalid_row_is_reported(content, rows, read_results, change, cause):
    rows[3] |= change
    with pytest.raises(InputError, match=cause):
        read_results(content, rows)


def test_a_box_is_derived_from_a_mask(content, read_results):
    binary_mask = np.zeros((240, 320), bool)
    binary_mask[20:50, 10:70] = True
    row = {"image_id": 1, "category_id": 1, "score": 0.5, "segmentation": encode_rle(binary_mask)}
    assert read_results(content, [row]).boxes.tolist() == [[10, 20, 70, 50]]


def test_a_rotated_box_becomes_its_enclosing_box(content):
    for row, degrees in zip(content["annotations"], (90.0, 45, 0), strict=False):
        row |= {"bbox": [60, 90, 80, 20], "attributes": {"rotation": degrees}}
    radius = 50 / 2**0.5
    expected = [[90, 60, 110, 140], [100 - radius, 100 - radius, 100 + radius, 100 + radius], [60, 90, 140, 110]]
    torch.testing.assert_close(parse_annotations(content).boxes[:3], torch.tensor(expected, dtype=torch.float64))


def test_annotations_of_unlisted_images_are_skipped(content):
    expected = [index for index, row in enumerate(content["annotations"]) if row["image_id"] != 1]
    assert parse_annotations(content | {"images": content["images"][1:]}).file_rows.tolist() == expected
    with pytest.raises(InputError, match="unknown images"):
        parse_annotations(content | {"images": [content["images"][0] | {"id": 999}]})


def test_rewriting_updates_box_areas_and_keeps_user_fields(content, tmp_path):
    row = {"image_id": 1, "category_id": 1, "score": 0.5, "bbox": [0, 0, 10, 20], "support": "tripod"}
    rows = [row | {"area": 200, "accepted": "by Ann"}, row | {"area": 120}]
    results = CocoResults(write_json(tmp_path / "in.json", rows))
    original = results.read(parse_annotations(content))
    assert original.accepted is None
    result = original.replace(
        boxes=2 * original.boxes, support=torch.tensor([0.25, 0.5]), accepted=torch.tensor([1, 0]) > 0
    )
    results.rewrite(tmp_path / "out.json", original, result)
    moved = {"bbox": [0, 0, 20, 40]}
    assert json.loads((tmp_path / "out.json").read_text()) == [
        rows[0] | moved | {"area": 800, "ctxcalib_support": 0.25, "ctxcalib_accepted": True},
        rows[1] | moved | {"ctxcalib_support": 0.5, "ctxcalib_accepted": False},
    ]
    assert ctxcalib.read_detections(tmp_path / "out.json", parse_annotations(content)).accepted.tolist() == [
        True,
        False,
    ]


def test_dicts_keep_their_probability():
    output = {"boxes": [[0, 0, 10, 10]], "scores": [0.5], "labels": [0], "probability": [0.25]}
    assert from_dicts(to_dicts(from_dicts([output], [(20, 20)], "a")), [(20, 20)], "a").probability.tolist() == [0.25]
