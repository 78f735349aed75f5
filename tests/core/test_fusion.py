"""Several sources of detections. All data is synthetic, apart from the last test's."""

import json
import random

import pytest
import torch

import ctxcalib
from benchmarks.protocol import load_row
from ctxcalib import Calibrator, Detections, InputError
from ctxcalib.modeling.image_features.roi_head.inference import REFINEMENT_WIDTH, Refinement, rebase_refinements
from ctxcalib.structures.box_ops import compute_iou
from ctxcalib.structures.sources import extract_source, merge_sources, split_source_features
from tests.synthetic import (
    create_coco_dataset,
    create_image_dataset,
    create_random_detections,
    run_cli,
    run_cli_expecting_error,
    save_backbone,
    write_json,
)


def simulate_detector(content, name, max_score, noise=3.0, recall=0.8):
    """Return results with independent misses, box noise and false positives."""
    generator = random.Random(f"{name}{len(content['images'])}")
    rows = []
    for annotation in content["annotations"]:
        row = {key: annotation[key] for key in ("image_id", "category_id")} | {"detector": name}
        if generator.random() < recall:
            box = [round(value + generator.gauss(0, noise), 2) for value in annotation["bbox"]]
            rows.append(row | {"bbox": box, "score": round(max_score * generator.uniform(0.4, 1), 4)})
        if generator.random() < 0.5:
            box = [round(generator.uniform(0, 280), 2), 205, 30, 30]
            rows.append(row | {"bbox": box, "score": round(max_score * generator.uniform(0.05, 0.6), 4)})
    return rows


def write_split(directory, prefix, count):
    content, _ = create_coco_dataset(count, seed=count, prefix=prefix)
    second = [row | {"background_score": 0.5} for row in simulate_detector(content, "b", 0.3)]
    return (
        write_json(directory / f"{prefix}.json", content),
        write_json(directory / f"{prefix}_a.json", simulate_detector(content, "a", 0.99)),
        write_json(directory / f"{prefix}_b.json", second),
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fusion")
    write_split(directory, "new", 100)
    fit_files = write_split(directory, "fit", 120)
    run_cli("fit", *fit_files, "-o", directory / "model", "--report", directory / "report.html")
    return directory


def build_apply_arguments(directory, output, *sources):
    return ["apply", directory / "model", *sources, "--image-info", directory / "new.json", "-o", output]


def read_sources(directory):
    return [ctxcalib.read_detections(directory / f"new_{name}.json", directory / "new.json") for name in "ab"]


@pytest.mark.parametrize("seed", range(5))
def test_merge_keeps_every_box_once_with_one_of_each_source_in_a_row(seed):
    first = create_random_detections([30, 0, 12], classes=2, seed=seed)
    noise = 3 * torch.randn(len(first), 4, generator=torch.Generator().manual_seed(seed))
    shifted = first.replace(boxes=first.boxes + noise, scores=first.scores.flip(0))
    sources = [first, first[:0], shifted, create_random_detections([5, 9, 40], classes=2, seed=seed + 9)]
    merged, origin_rows = merge_sources(sources)
    assert len(first) < len(merged) < sum(map(len, sources))
    assert torch.equal(origin_rows[: len(first)], torch.arange(len(first))) and (origin_rows.diff() > 0).all()
    assert torch.equal(merged.scores, split_source_features(merged.source_features)[1].amax(1))
    for index, source in enumerate(sources):
        expected, actual = (table[table.scores.argsort()] for table in (source, extract_source(merged, index)))
        assert torch.equal(actual.labels, expected.labels) and torch.equal(actual.image_index, expected.image_index)
        assert torch.allclose(actual.boxes, expected.boxes, atol=1e-3)


def test_fusion_beats_both_sources_with_one_box_for_each_object(directory, tmp_path):
    paths = directory / "new_a.json", directory / "new_b.json"
    run_cli(*build_apply_arguments(directory, tmp_path / "out.json", *paths))
    annotations = directory / "new.json"
    fused = ctxcalib.read_detections(tmp_path / "out.json", annotations)
    best_ap = max(ctxcalib.evaluate(annotations, path)["AP"] for path in paths)
    assert ctxcalib.evaluate(annotations, fused)["AP"] > best_ap + 8
    confident = fused[fused.scores > 0.5]
    is_duplicate = compute_iou(confident.boxes[:, None], confident.boxes).triu(1) > 0.6
    assert (is_duplicate & (confident.image_index[:, None] == confident.image_index)).sum() <= 2

    first_rows = json.loads(paths[0].read_text())
    assert len(confident) == pytest.approx(sum(row["score"] > 0.5 for row in first_rows), rel=0.12)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["detector"] for row in rows] == ["a"] * len(first_rows) + ["b"] * (len(rows) - len(first_rows))

    result = Calibrator.load(directory / "model")(read_sources(directory))
    assert torch.allclose(result.scores.double(), fused.scores.double(), atol=1e-6)


def test_single_images_give_the_results_of_a_batch(directory):
    calibrator = Calibrator.load(directory / "model")
    sources = read_sources(directory)
    batch = calibrator(sources)
    for index in range(12):
        single = calibrator([source.select_images([index]) for source in sources])
        assert torch.allclose(single.scores, batch.select_images([index]).scores, atol=1e-4)
    assert not len(calibrator([source[:0] for source in sources]))


def test_summary_compares_with_the_best_source_and_says_what_each_adds(directory):
    calibrator = Calibrator.load(directory / "model")
    source_ap = [ctxcalib.evaluate(directory / "fit.json", directory / f"fit_{name}.json")["AP"] for name in "ab"]
    assert calibrator.header.verdict.raw_ap == pytest.approx(max(source_ap), abs=0.02)
    assert f"fit_b.json alone has AP {source_ap[1]:.2f}, and adds +" in calibrator.summary()
    assert "could be dropped" not in calibrator.summary()


def test_missing_swapped_and_repeated_sources_are_refused(directory, tmp_path):
    first, second = directory / "new_a.json", directory / "new_b.json"
    cases = {
        "fitted on 2 sources": [first],
        "and got 3": [first, second, second],
        "1 and 2 are swapped": [second, first],
        "1 and 2 are identical": [first, first],
        "source 2 has no detections": [first, write_json(tmp_path / "empty.json", [])],
        "file names in another order": [
            write_json(tmp_path / name, json.loads(path.read_text()))
            for name, path in (("fit_b.json", first), ("fit_a.json", second))
        ],
    }
    for message, sources in cases.items():
        assert message in run_cli_expecting_error(*build_apply_arguments(directory, tmp_path / "out.json", *sources))
    assert not (tmp_path / "out.json").exists()
    assert "also an input" in run_cli_expecting_error(*build_apply_arguments(directory, second, first, second))
    with pytest.raises(InputError, match="fitted on 2 sources"):
        Calibrator.load(directory / "model")(read_sources(directory)[0])
    fit_argv = ["fit", directory / "new.json", first, second, "-o", tmp_path / "model"]
    assert "cannot fuse 2 sources" in run_cli_expecting_error(*fit_argv, "--method", "cnn")
    assert "the holdout 1" in run_cli_expecting_error(*fit_argv, "--holdout", directory / "new.json", first)


def test_guard_falls_back_to_the_best_source(tmp_path):
    content, _ = create_coco_dataset(60)
    exact = [row | {"score": 0.9, "detector": "exact"} for row in content["annotations"]]
    annotations = write_json(tmp_path / "annotations.json", content)
    sources = [
        write_json(tmp_path / name, rows)
        for name, rows in (("weak.json", simulate_detector(content, "weak", 0.9, 6)), ("exact.json", exact))
    ]
    run_cli("fit", annotations, *sources, "-o", tmp_path / "model", "--report", tmp_path / "report.html")
    assert "rescores exact.json alone" in Calibrator.load(tmp_path / "model").summary()
    run_cli("apply", tmp_path / "model", *sources, "--image-info", annotations, "-o", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [{key: row[key] for key in exact[0]} for row in rows] == exact


def test_fusion_takes_a_holdout(directory, tmp_path):
    holdout = [part for name in "ab" for part in ("--holdout", directory / "new.json", directory / f"new_{name}.json")]
    sources = directory / "fit_a.json", directory / "fit_b.json"
    run_cli("fit", directory / "fit.json", *sources, *holdout, "-o", tmp_path / "model")
    summary = Calibrator.load(tmp_path / "model").header.verdict
    assert summary.image_count == 100 and summary.gain > 8


def test_fusion_takes_images(tmp_path):
    annotations, first = create_image_dataset(tmp_path, "fit", 24)
    rows = [row | {"bbox": [row["bbox"][0] + 2, *row["bbox"][1:]]} for row in json.loads(first.read_text())]
    sources = [ctxcalib.read_detections(path, annotations) for path in (first, write_json(tmp_path / "b.json", rows))]
    options = {"backbone": save_backbone(tmp_path / "backbone"), "image_side": 96, "guard": False}
    result = ctxcalib.fit(annotations, sources, images=tmp_path, **options)(sources, tmp_path)
    assert len(result) == len(rows)
    assert ctxcalib.evaluate(annotations, result)["AP50"] > ctxcalib.evaluate(annotations, first)["AP50"] + 20


def test_rebased_refinements_lead_to_the_same_boxes():
    embeddings = 0.1 * torch.randn(1, 3 + REFINEMENT_WIDTH, generator=torch.Generator().manual_seed(0))
    boxes, new_boxes = torch.tensor([[[10.0, 20, 50, 100]], [[12, 15, 62, 75]]])
    rebased = rebase_refinements(embeddings, boxes, new_boxes)
    before, after = map(Refinement.from_embeddings, (embeddings, rebased))
    expected = boxes + before.deltas * torch.tensor([40, 80, 40, 80])
    assert torch.allclose(new_boxes + after.deltas * torch.tensor([50, 60, 50, 60]), expected)
    assert torch.equal(rebased[:, :3], embeddings[:, :3]) and torch.equal(after.log_scales, before.log_scales)


def test_fusion_gains_on_real_detectors(data, monkeypatch):
    monkeypatch.setenv("CTXCALIB_DATA", str(data))
    ground_truth, first = load_row("mobilenet_yolo")
    tables = ground_truth, first, load_row("yolov2")[1]
    (fit_annotations, *fit_sources), (annotations, *sources) = (
        [table.select_images(indices) for table in tables] for indices in (range(500), range(500, 1500))
    )
    calibrator = ctxcalib.fit(fit_annotations, fit_sources)
    result = calibrator(sources)
    assert isinstance(result, Detections)
    assert ctxcalib.evaluate(annotations, result)["AP"] > ctxcalib.evaluate(annotations, sources[0])["AP"] + 5
    with pytest.raises(InputError, match="swapped"):
        calibrator(sources[::-1])
