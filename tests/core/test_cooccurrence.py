import json

import pytest
import torch

import ctxcalib
from benchmarks.anomalies import remove_class, run_experiments
from benchmarks.protocol import load_row
from ctxcalib import Detections
from ctxcalib.cooccurrence import fit_scene_model
from ctxcalib.evaluation.presence import compute_presence_metrics
from ctxcalib.modeling.cooccurrence import ClassPresence
from ctxcalib.modeling.cooccurrence.booster import PaperBooster
from tests.synthetic import NAMES, create_random_detections, run_cli, run_cli_expecting_error


def test_eqs_2_to_4():
    """The outputs are fixed at 0.5, 0.05, 0.05 and 0.5, and class 2 is excluded."""
    booster = PaperBooster(4, 0, width=2, min_score=0.2)
    network = booster.cooccurrence_model.network
    encoder_inputs = []
    network.decoder.weight.data.zero_()
    network.decoder.bias.data[0, 0] = torch.tensor([0.5, 0.05, 0.05, 0.5]).logit()
    network.excluded_classes[2] = True
    network.encoder.register_forward_pre_hook(lambda module, inputs: encoder_inputs.append(inputs[0]))
    scores = [0.3, 0.1, 0.3, 0.6, 0.3, 0.15]
    labels = [0, 0, 1, 1, 2, 3]
    categories = ctxcalib.Categories.from_names(NAMES)
    detections = Detections.from_image([[0, 0, 9, 9]] * 6, scores, labels, width=20, height=20, categories=categories)
    result = booster(detections, torch.tensor([-1]), False)
    assert encoder_inputs[0][0].tolist() == pytest.approx([0.3, 0.6, 0, 0])
    assert result.accepted.tolist() == [True, False, False, True, True, False]
    assert torch.equal(result.scores, detections.scores)


@pytest.mark.parametrize(
    ("score", "autoencoder_output", "expected"),
    [(0.3, 0.0999, False), (0.3, 0.1001, True), (0.5, 0.05, False), (0.501, 0.05, True)],
)
def test_eq_4_accepts_an_output_above_0_1_or_a_score_above_0_5(score, autoencoder_output, expected):
    booster = PaperBooster(len(NAMES), 0, width=2, min_score=0.2)
    decoder = booster.cooccurrence_model.network.decoder
    decoder.weight.data.zero_()
    decoder.bias.data.fill_(autoencoder_output).logit_()
    categories = ctxcalib.Categories.from_names(NAMES)
    detections = Detections.from_image([[0, 0, 9, 9]], [score], [0], width=20, height=20, categories=categories)
    assert booster(detections, torch.tensor([-1]), False).accepted.tolist() == [expected]


@pytest.mark.parametrize("booster", ["masked", "paper"])
def test_booster_changes_scores_only_with_boost_scores(files, booster, tmp_path):
    run_cli(
        "fit", files.annotations, files.detections, "-o", tmp_path / "model", "--method", "none", "--booster", booster
    )
    argv = ["apply", tmp_path / "model", files.detections, "--image-info", files.annotations, "-o"]
    run_cli(*argv, tmp_path / "marked")
    run_cli(*argv, tmp_path / "boosted", "--boost-scores")
    marked, boosted = (json.loads((tmp_path / name).read_text()) for name in ("marked", "boosted"))
    assert [{key: row[key] for key in files.rows[0]} for row in marked] == files.rows
    assert all(0 <= row["support"] <= 1 for row in marked)
    assert [row["score"] > 0.5 for row in boosted] == [row["accepted"] for row in marked]
    assert ctxcalib.evaluate(files.annotations, tmp_path / "marked")["presence_recall"] > 90


def test_fit_without_method_and_booster_is_rejected(files, tmp_path):
    argv = ["fit", files.annotations, files.detections, "-o", tmp_path / "model", "--method", "none"]
    assert "nothing to fit" in run_cli_expecting_error(*argv, "--booster", "none")


def test_presence_metrics_match_known_values(files):
    ground_truth = ctxcalib.read_annotations(files.annotations).select_images([0])
    present = ground_truth.labels.unique().tolist()
    absent = [label for label in range(4) if label not in present]
    labels = [present[0], present[0], absent[0], present[1], absent[1]]
    image = ground_truth.images[0]
    size = {"width": image.width, "height": image.height, "categories": ground_truth.categories}
    detections = Detections.from_image([[0, 0, 9, 9]] * 5, [0.9, 0.8, 0.7, 0.6, 0.5], labels, **size)
    metrics = compute_presence_metrics(ground_truth, detections[torch.tensor([0, 1, 3])], detections)
    assert list(metrics.values()) == pytest.approx([100, 100, 100, 200 / 3, 100, 80])


def test_masked_prediction_is_independent_of_the_predicted_class(files):
    model = fit_scene_model(files.annotations)
    presence, _ = ClassPresence.from_boxes(create_random_detections([40, 40], classes=4))
    torch.testing.assert_close(
        model.compute_logits(presence)[:, 2], model.compute_logits(remove_class(presence, 2))[:, 2]
    )


def test_anomalies_in_synthetic_scenes(files):
    ground_truth = ctxcalib.read_annotations(files.new_annotations)
    scene = ground_truth.select_images([int(ground_truth.image_index[ground_truth.labels == 0][0])])
    swapped = scene.replace(labels=scene.labels.masked_fill(scene.labels == 1, 3))
    _, unexpected, missing = fit_scene_model(files.annotations).anomalies(swapped)
    assert unexpected[0, 3] and missing[0, 1]


@pytest.mark.usefixtures("data")
def test_masked_autoencoder_outperforms_the_papers_on_real_annotations():
    ground_truth, _ = load_row("faster_rcnn_r50")
    fitted = ground_truth.select_images(range(0, 5000, 2))
    presence = ClassPresence.from_boxes(ground_truth.select_images(range(1, 5000, 2)))[0]
    paper = fit_scene_model(fitted, "paper", 10)
    assert paper.network.excluded_classes.nonzero().tolist() == [[ground_truth.categories.names.index("person")]]
    masked = run_experiments(fit_scene_model(fitted), presence)
    paper = run_experiments(paper, presence)
    assert masked[2] > max(65, paper[2]) and masked[6] > max(55, paper[6])
    assert 3 < masked[1] < 8 and 3 < masked[5] < 8


@pytest.mark.usefixtures("data")
def test_booster_outperforms_a_threshold_on_real_detections():
    ground_truth, raw = load_row("yolox_nano")
    even = range(0, 2693, 2)
    odd = range(1, 2693, 2)
    result = ctxcalib.fit(ground_truth.select_images(even), raw.select_images(even), method="none")(
        raw.select_images(odd)
    )
    metrics = compute_presence_metrics(ground_truth.select_images(odd), result[result.accepted], result)
    assert metrics["presence_precision"] > metrics["plain_precision"] + 2
