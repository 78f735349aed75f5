from unittest import mock

import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator, Categories, InputError
from ctxcalib.modeling.cooccurrence import CooccurrenceModel
from ctxcalib.modeling.rescorers.context.candidates import (
    CANDIDATE_FEATURE_COUNT,
    Candidates,
    compute_candidate_features,
    find_source_rows,
    split_candidate_features,
)
from ctxcalib.modeling.rescorers.context.network import ContextNetwork
from ctxcalib.structures.matching import match_detections
from tests.synthetic import NAMES

SIZE = torch.tensor([200.0, 100])


def compute_features(candidates, rows, labels):
    boxes = candidates.boxes[rows, labels if candidates.boxes.shape[1] > 1 else 0]
    kept = boxes, candidates.probabilities[rows, labels], labels
    sources = find_source_rows(*kept, candidates)
    assert torch.equal(sources, rows)
    return compute_candidate_features(*kept, SIZE, candidates, sources)


def test_only_overlapping_candidates_vote_on_an_edge():
    boxes = torch.tensor([[10.0, 10, 50, 50], [10, 10, 54, 50], [100, 10, 140, 50]])[:, None]
    candidates = Candidates(torch.tensor([[0.9, 0], [0.8, 0], [0.8, 0]]), boxes)
    _, votes = split_candidate_features(compute_features(candidates, torch.tensor([0, 2]), torch.tensor([0, 0])))
    assert votes[0, 0].tolist() == pytest.approx([0, 0, 0.09, 0], abs=0.005) and not votes[1].any()


def test_class_specific_and_class_agnostic_boxes_give_the_same_features():
    generator = torch.Generator().manual_seed(0)
    boxes = (torch.rand(300, 2, 2, generator=generator).sort(1).values * SIZE).reshape(300, 1, 4)
    probabilities = torch.rand(300, 3, generator=generator) / 3
    rows = torch.arange(200)
    shared, class_specific = (
        compute_features(Candidates(probabilities, b), rows, rows % 3) for b in (boxes, boxes.repeat(1, 3, 1))
    )
    torch.testing.assert_close(shared, class_specific, atol=1e-4, rtol=1e-4)


def create_detections_with_features(annotations, detections, is_informative=True):
    """Synthetic: scores are uninformative, half of the boxes are displaced, and the features may reveal which."""
    ground_truth = ctxcalib.read_annotations(annotations)
    detections = ctxcalib.read_detections(detections, ground_truth)
    generator = torch.Generator().manual_seed(0)
    detections = detections.replace(
        boxes=detections.boxes + 25 * (torch.rand(len(detections), 1, generator=generator) < 0.5)
    )
    is_true_positive = match_detections(ground_truth, detections).is_true_positive[:, :1].float() * is_informative
    noise = torch.rand(len(detections), CANDIDATE_FEATURE_COUNT + 12, generator=generator) / 100
    noise[:, :3] += is_true_positive
    noise[:, CANDIDATE_FEATURE_COUNT : CANDIDATE_FEATURE_COUNT + 2] += is_true_positive
    return ground_truth, detections.replace(
        candidate_features=noise[:, :CANDIDATE_FEATURE_COUNT], roi_features=noise[:, CANDIDATE_FEATURE_COUNT:].half()
    )


def test_auto_mode_selects_useful_features_and_keeps_a_fallback(files, tmp_path, caplog):
    ground_truth, detections = create_detections_with_features(files.annotations, files.detections)
    ctxcalib.fit(ground_truth, detections).save(tmp_path / "model")
    calibrator = Calibrator.load(tmp_path / "model", best_f1=True)
    detections_only = ctxcalib.fit(ground_truth, detections, evidence="none")
    assert calibrator.detector_feature_mode == "candidates"
    assert f"{calibrator.header.evidence.fallback_summary.gain:+.2f}" in calibrator.summary()

    ground_truth, detections = create_detections_with_features(files.new_annotations, files.new_detections)
    assert (
        ctxcalib.evaluate(ground_truth, calibrator(detections))["AP"]
        > ctxcalib.evaluate(ground_truth, detections_only(detections))["AP"] + 3
    )
    fallback_result = calibrator(detections.replace(candidate_features=None))
    assert torch.equal(fallback_result.scores, detections_only(detections).scores)
    assert torch.equal(calibrator.kept(fallback_result), detections_only.configure(best_f1=True).kept(fallback_result))
    assert len(calibrator(detections[:0].replace(candidate_features=None))) == 0


def test_auto_mode_shares_cooccurrence_model_and_base_features_between_candidates(files):
    def spy_on(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    ground_truth, detections = create_detections_with_features(files.annotations, files.detections)
    with spy_on(CooccurrenceModel, "fit") as fit_spy, spy_on(ContextNetwork, "_compute_base_features") as extract_spy:
        ctxcalib.fit(ground_truth, detections, evidence="auto", epochs=1)
    assert fit_spy.call_count == 1
    row_counts = [len(call.args[1].detections) for call in extract_spy.call_args_list]
    assert row_counts.count(len(detections)) == 1


def test_auto_mode_rejects_uninformative_features(files):
    assert (
        ctxcalib.fit(
            *create_detections_with_features(files.annotations, files.detections, is_informative=False)
        ).detector_feature_mode
        == "none"
    )


@pytest.mark.parametrize(("kind", "column"), [("candidates", "candidate_features"), ("maps", "roi_features")])
def test_explicit_feature_mode_requires_its_features(files, kind, column):
    ground_truth, detections = create_detections_with_features(files.annotations, files.detections)
    detections = detections.replace(candidate_features=None) if kind == "maps" else detections
    calibrator = ctxcalib.fit(ground_truth, detections, evidence=kind)
    assert (
        calibrator.header.verdict.gain > ctxcalib.fit(ground_truth, detections, evidence="none").header.verdict.gain + 3
    )
    with pytest.raises(InputError, match=f"fitted with evidence='{kind}', but the detections lack"):
        calibrator(detections.replace(**{column: None}))
    with pytest.raises(InputError, match=f"evidence='{kind}' is set, but the detections lack"):
        ctxcalib.fit(files.annotations, files.detections, evidence=kind)


def test_classes_are_matched_across_spellings():
    voc = Categories.from_names(["aeroplane", "diningtable", "Sofa", "forklift", "motorbike", "motorcycle"])
    coco = Categories.from_names(["motorcycle", "couch", "dining table", "airplane"])
    assert voc.map_labels_to(coco) == (3, 2, 1, -1, -1, 0)


def test_unknown_classes_pass_through(files):
    calibrator = Calibrator.load(files.model)
    raw = ctxcalib.read_detections(files.new_detections, files.new_annotations)
    wider = raw.with_categories(Categories.from_names(["cat", *NAMES]), "the test")
    cats = torch.arange(len(raw)) % 7 == 0
    result = calibrator(wider.replace(labels=wider.labels * ~cats))
    assert torch.equal(result.scores[cats], raw.scores[cats]) and torch.equal(result.boxes[cats], raw.boxes[cats])
    assert torch.equal(result.scores[~cats], calibrator(raw[~cats]).scores)
    assert torch.equal(result.labels, wider.labels * ~cats)
