"""Grouping related images, recognising fitted ones, and the guard with few groups. Synthetic unless `data` is used."""

import numpy as np
import PIL.Image
import pytest
import torch

import ctxcalib
from ctxcalib import Categories, GroundTruth, Image
from ctxcalib.errors import InputError
from ctxcalib.evaluation.guard import Guard
from ctxcalib.evaluation.student_t import compute_t_confidence, compute_t_critical_value
from ctxcalib.grouping.fold_index import build_fold_index, lookup_folds
from ctxcalib.grouping.folds import assign_folds, find_groups
from ctxcalib.grouping.hash_matching import match_image_hashes
from ctxcalib.grouping.image_hash import compute_image_hashes
from ctxcalib.grouping.related_images import label_components
from ctxcalib.io.image_reader import ImageReader
from tests.synthetic import create_coco_dataset, create_random_detections, write_json

SIZE = 1000


def build_ground_truth(layouts, names=None, sequences=None):
    """One (N, 4) array of boxes for each image. The default names are in random order."""
    names = names or [f"{number}.jpg" for number in np.random.default_rng(0).permutation(len(layouts))]
    sequences = sequences or [None] * len(layouts)
    boxes = torch.from_numpy(np.concatenate(layouts)).float().clamp(0, SIZE)
    return GroundTruth(
        boxes=boxes,
        labels=torch.zeros(len(boxes), dtype=torch.long),
        image_index=torch.repeat_interleave(torch.tensor([len(layout) for layout in layouts])),
        images=[Image(index, SIZE, SIZE, name, sequences[index]) for index, name in enumerate(names)],
        categories=Categories.from_names(["object"]),
        crowd=torch.zeros(len(boxes), dtype=torch.bool),
        areas=torch.ones(len(boxes)),
    )


def build_empty_images(*names, sequences=None):
    return build_ground_truth([np.empty((0, 4))] * len(names), names, sequences)


def draw_boxes(generator, box_count):
    corners = generator.uniform(100, 700, (box_count, 2))
    return np.hstack([corners, corners + generator.uniform(40, 250, (box_count, 2))])


def assert_groups_equal(groups, expected):
    assert torch.equal(groups[:, None] == groups, expected[:, None] == expected)


TRANSFORMS = {
    "shift": lambda boxes, index: boxes + np.tile([17 * index, -23 * index], 2),
    "flip": lambda boxes, index: boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [SIZE, 0, SIZE, 0] if index % 2 else boxes,
    "rescaling": lambda boxes, index: boxes * np.tile([1 - 0.08 * index, 1 - 0.05 * index], 2),
    "transposition": lambda boxes, index: boxes[:, [1, 0, 3, 2]] if index % 2 else boxes,
    "motion": lambda boxes, index: boxes + 3 * index * np.tile(np.sin(boxes[:, :2]), 2),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_copies_form_one_group_under_any_names(transform):
    generator = np.random.default_rng(1)
    scenes = [draw_boxes(generator, 3 + index % 4) for index in range(40)]
    layouts = [TRANSFORMS[transform](scene, index) for scene in scenes for index in range(5)]
    assert_groups_equal(find_groups(build_ground_truth(layouts)), torch.arange(200) // 5)


@pytest.mark.parametrize("kind", ["static objects", "parking spaces", "centred object", "constant box", "fixed size"])
def test_independent_images_with_similar_layouts_are_not_grouped(kind):
    generator = np.random.default_rng(2)
    static_boxes = draw_boxes(generator, 30)
    draw_layout = {
        "static objects": lambda: np.vstack([static_boxes[:6], draw_boxes(generator, 2)]),
        "parking spaces": lambda: static_boxes[generator.random(30) < 0.4],
        "centred object": lambda: generator.normal([[250, 250, 750, 750]], 15),
        "constant box": lambda: static_boxes[:1],
        "fixed size": lambda: np.tile(generator.uniform(0, 900, (1, 2)), 2) + np.array([0, 0, 64, 64]),
    }[kind]
    group_sizes = find_groups(build_ground_truth([draw_layout() for _ in range(400)])).bincount()
    assert len(group_sizes) >= 360 and group_sizes.max() <= 5


def test_folds_are_contiguous_in_natural_file_name_order():
    frames = build_empty_images(*(f"frame{number}.jpg" for number in (10, 1, 9, 2, 3, 8, 4, 7, 5, 6)))
    assert assign_folds(find_groups(frames)).tolist() == [4, 0, 4, 0, 1, 3, 1, 3, 2, 2]


def test_sequences_and_roboflow_names_form_groups_unless_there_is_a_pattern():
    copies = build_empty_images("a_jpg.rf.0f.jpg", "b_jpg.rf.11.jpg", "a_jpg.rf.e2.jpg")
    assert find_groups(copies).tolist() == [0, 1, 0]
    frames = build_empty_images("1_camB.jpg", "2_camA.jpg", "3_camB.jpg", "4_camC.jpg", sequences=[0, 0, None, None])
    assert find_groups(frames).tolist() == [0, 0, 1, 2]
    assert find_groups(frames, pattern=r"cam(\w)").tolist() == [0, 1, 0, 2]
    with pytest.raises(InputError, match=r"does not match the file name 'other\.jpg'"):
        find_groups(build_empty_images("other.jpg"), pattern=r"cam(\w)")


def test_label_components_follows_long_chains():
    nodes = torch.randperm(1000, generator=torch.Generator().manual_seed(0))
    pairs = torch.stack([nodes[:-2], nodes[2:]], 1)
    assert_groups_equal(label_components(pairs, 1000)[nodes], torch.arange(1000) % 2)


def hash_images(pixels):
    images = [Image(index, *image.size) for index, image in enumerate(pixels)]
    return compute_image_hashes(ImageReader(images, pixels))


def draw_images(image_count):
    noise = np.random.default_rng(3).integers(0, 256, (image_count, 10, 10, 3), dtype=np.uint8)
    return [PIL.Image.fromarray(pixels).resize((200, 160), PIL.Image.BICUBIC) for pixels in noise]


def test_near_copies_are_matched_across_two_sets():
    originals = draw_images(20)
    blank = PIL.Image.new("RGB", (50, 50), "gray")
    padded = PIL.Image.new("RGB", (200, 200))
    padded.paste(originals[3], (0, 20))
    copies = [
        originals[0].resize((90, 90)).point(lambda value: 0.7 * value),
        originals[1].transpose(PIL.Image.FLIP_LEFT_RIGHT),
        originals[2].crop((20, 0, 200, 144)),
        padded,
        blank,
    ]
    pairs = match_image_hashes(hash_images(copies), hash_images([*originals, blank]))
    assert pairs.tolist() == [[0, 0], [1, 1], [2, 2], [3, 3]]


def test_image_hashes_group_copies_but_not_fixed_camera_frames():
    originals = draw_images(11)
    hashes = hash_images(originals[:10] * 2 + originals[10:] * 30)
    groups = find_groups(build_ground_truth([np.empty((0, 4))] * 50), image_hashes=hashes)
    assert_groups_equal(groups, torch.cat([torch.arange(20) % 10, torch.arange(20, 50)]))


@pytest.mark.parametrize(
    ("box_decimals", "score_decimals", "min_score"), [(5, 5, 0), (1, 3, 0), (0, 2, 0), (2, 4, 0.8)]
)
def test_fitted_images_are_recognised_under_new_names(box_decimals, score_decimals, min_score):
    fitted = create_random_detections([8] * 200)
    folds = torch.arange(200) % 5
    fold_index = build_fold_index(fitted, folds.tolist())
    corners = fitted.boxes[:, :2].round(decimals=box_decimals)
    sizes = (fitted.boxes[:, 2:] - fitted.boxes[:, :2]).round(decimals=box_decimals)
    renamed = fitted.replace(
        boxes=torch.cat([corners, corners + sizes], 1),
        scores=fitted.scores.round(decimals=score_decimals),
        images=[image._replace(file_name=f"new{image.id}.jpg") for image in fitted.images],
    )
    renamed = renamed[(renamed.scores >= min_score).nonzero()[:, 0].flip(0)]
    assert lookup_folds(renamed, fold_index) == torch.where(renamed.count_per_image() > 0, folds, -1).tolist()
    unseen = create_random_detections([8] * 200, seed=1).replace(images=renamed.images)
    assert set(lookup_folds(unseen, fold_index)) == {-1}


def test_t_distribution_agrees_with_the_table():
    for degrees_of_freedom, expected in ((1, 12.706), (2, 4.303), (6, 2.447), (24, 2.064)):
        assert compute_t_critical_value(0.95, degrees_of_freedom) == pytest.approx(expected, abs=1e-3)
        assert compute_t_confidence(expected, degrees_of_freedom) == pytest.approx(0.95, abs=1e-4)


@pytest.mark.parametrize(
    ("group_sizes", "has_enough_data", "critical_value"),
    [([40] * 3, False, 4.303), ([20] * 6, True, 2.571), ([100] + [1] * 20, False, 12.706)],
)
def test_guard_counts_independent_groups(files, group_sizes, has_enough_data, critical_value):
    ground_truth = ctxcalib.read_annotations(files.annotations)
    detections = ctxcalib.read_detections(files.detections, ground_truth)
    guard = Guard(ground_truth, detections, torch.repeat_interleave(torch.tensor(group_sizes)))
    inverted = detections.replace(scores=1 - detections.scores)
    gain = guard.compute_gains(guard.raw_ap, guard.compute_jackknife_ap(inverted))[0]
    assert guard.has_enough_data == has_enough_data
    assert (gain.compute_interval()[1] - gain.value) / gain.standard_error == pytest.approx(critical_value, abs=1e-3)


def test_a_single_video_gives_raw_boxes_and_scores_with_probabilities(tmp_path):
    content, rows = create_coco_dataset(40)
    for image in content["images"]:
        image["video_id"] = 7
    ground_truth = ctxcalib.read_annotations(write_json(tmp_path / "annotations.json", content))
    detections = ctxcalib.read_detections(write_json(tmp_path / "detections.json", rows), ground_truth)
    calibrator = ctxcalib.fit(ground_truth, detections)
    result = calibrator(detections)
    assert torch.equal(result.boxes, detections.boxes) and torch.equal(result.scores, detections.scores)
    assert result.probability[result.labels % 2 == 0].mean() > 0.8
    summary = calibrator.header.verdict
    assert (summary.group_count, summary.gain_ci_lower, summary.gain_ci_upper) == (1, 0, 0)
    assert "1 independent group," in calibrator.summary()


@pytest.mark.parametrize("name", ["coco-val", "voc07-test", "cardd", "widerface-val"])
def test_unrelated_real_images_are_nearly_all_singletons(data, name):
    group_sizes = find_groups(ctxcalib.read_annotations(data / name / "annotations.json.gz")).bincount()
    assert len(group_sizes) > 0.98 * group_sizes.sum() and group_sizes.max() <= 5
