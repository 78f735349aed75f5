"""Joining the parts of a concatenated dataset."""

import json

import pytest

from ctxcalib import InputError
from ctxcalib.adapters.common.concatenation import join_datasets
from ctxcalib.adapters.common.ground_truth import Annotation, ImageRecord, build_ground_truth
from ctxcalib.structures import Categories, Image


def build_part(image_id, file_name, names=("cat", "dog"), mask=None, ignore=False, **fields):
    annotation = Annotation([0, 0, 9, 9], 0, False, {"segmentation": mask}, ignore)
    record = ImageRecord(Image(image_id, 20, 20, file_name), [annotation], fields | {"video_id": 1})
    return build_ground_truth([record], Categories.from_names(names))


def test_distinct_ids_are_kept_and_repeated_images_count_once():
    joined = join_datasets([build_part(1, "a.png"), build_part(2, "b.png"), build_part(1, "a.png")])
    assert [image.id for image in joined.ground_truth.images] == [1, 2] and len(joined.ground_truth) == 2
    assert joined.get_unique_id(Image(2, 20, 20)) == 2


def test_equal_ids_are_prefixed_and_metadata_is_preserved():
    mask = [[0, 0, 9, 0, 9, 9]]
    second = build_part(1, "b.png", ("dog", "cat"), mask, ignore=True, neg_category_ids=[1])
    joined = join_datasets([build_part(1, "a.png"), second])
    ground_truth = joined.ground_truth
    assert [(image.id, image.sequence) for image in ground_truth.images] == [("0/1", "0/1"), ("1/1", "1/1")]
    assert ground_truth.labels.tolist() == ground_truth.image_index.tolist() == [0, 1]
    assert ground_truth.ignore.tolist() == [False, True] and ground_truth.federated.negative == {"1/1": [0]}
    assert json.loads(ground_truth.source_records[1]) == {"segmentation": mask}
    assert joined.get_unique_id(Image(1, 20, 20, "b.png")) == "1/1"
    with pytest.raises(InputError, match="share image ids"):
        joined.get_unique_id(Image(1, 20, 20))


def test_parts_with_other_classes_are_rejected():
    with pytest.raises(InputError, match="the first concatenated dataset"):
        join_datasets([build_part(1, "a.png"), build_part(2, "b.png", ("bird",))])
