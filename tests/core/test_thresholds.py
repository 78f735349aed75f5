"""Operating points, on synthetic samples whose true precision and recall are known."""

import json

import pytest
import torch

import ctxcalib
from ctxcalib import Calibrator, InputError
from ctxcalib.evaluation.class_thresholds import measure_class_curves, select_class_threshold
from ctxcalib.evaluation.thresholds import Criterion, Curve, Sample, list_operating_points, measure_curve
from tests.synthetic import NAMES, run_cli, run_cli_expecting_error


def draw_sample(seed, count, copies=1):
    """Each value is its true-positive probability, so a threshold t has precision (1 + t) / 2 and recall 1 - t^2."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.rand(count, generator=generator)
    is_true_positive = torch.rand(count, generator=generator) < values
    return Sample(values.repeat(copies), is_true_positive.repeat(copies), torch.arange(count).repeat(copies))


def get_object_groups(sample):
    return sample.groups[sample.is_true_positive]


def fit_curve(*samples):
    return measure_curve(samples, get_object_groups(samples[0]))


def find_threshold(curve, *criterion):
    return curve.find_threshold(Criterion(*criterion))


@pytest.mark.parametrize("copies", [1, 10])
def test_minimums_hold_at_the_requested_confidence(copies):
    curves = [fit_curve(draw_sample(seed, 1000, copies)) for seed in range(100)]
    for kind, compute_rate in (("min_precision", lambda t: (1 + t) / 2), ("min_recall", lambda t: 1 - t**2)):
        for confidence, min_misses, max_misses in ((0.5, 30, 70), (0.9, 2, 14)):
            rates = [compute_rate(find_threshold(curve, kind, 0.8, confidence).value) for curve in curves]
            assert min_misses <= sum(rate < 0.8 for rate in rates) <= max_misses


def test_duplicated_detections_do_not_tighten_the_bound():
    single, copied = (
        find_threshold(fit_curve(draw_sample(0, 1000, copies)), "min_precision", 0.9, 0.9) for copies in (1, 10)
    )
    assert copied.value == pytest.approx(single.value, abs=0.01)


def test_min_precision_uses_the_least_precise_sample():
    sample = draw_sample(0, 4000)
    overconfident = sample._replace(values=sample.values.sqrt())
    for samples, expected in (([sample], 0.6), ([sample, overconfident], 0.6**0.5)):
        assert find_threshold(fit_curve(*samples), "min_precision", 0.8).value == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("kind", ["min_precision", "min_recall"])
def test_thirty_correct_detections_do_not_support_099(kind):
    curve = fit_curve(Sample(torch.linspace(0.5, 1, 30), torch.ones(30, dtype=torch.bool), torch.arange(30)))
    with pytest.raises(InputError, match=rf"{kind}=0.99 .* at most 0\.91\d"):
        find_threshold(curve, kind, 0.99, 0.9)
    assert find_threshold(curve, kind, 0.91, 0.9).recall == 1


def test_undetected_objects_count_against_recall():
    sample = draw_sample(0, 1000)
    object_groups = torch.cat([get_object_groups(sample), 1000 + get_object_groups(sample)])
    with pytest.raises(InputError, match=r"at most 0\.4\d+; .* lower the detector's score threshold"):
        find_threshold(measure_curve([sample], object_groups), "min_recall", 0.6, 0.9)


def test_operating_point_has_its_count_and_intervals():
    sample = draw_sample(0, 1000)
    point = list_operating_points(sample, get_object_groups(sample), 0.9)["min_precision=0.8"]
    assert point.detection_count == (sample.values >= point.value).sum()
    margin = 1.96 * (point.precision * (1 - point.precision) / point.detection_count) ** 0.5
    assert point.precision_interval == pytest.approx((point.precision - margin, point.precision + margin), abs=0.01)


@pytest.mark.parametrize(
    ("kind", "expected"), [("min_precision", (0.6, 0.6**0.5)), ("min_recall", (0.2**0.5, 0.2**0.25))]
)
def test_each_class_gets_its_own_threshold_and_a_rare_class_borrows(kind, expected):
    """Class 1 is overconfident, class 2 has three detections, and class 3 none."""
    parts = [draw_sample(0, 4000), draw_sample(1, 4000), draw_sample(2, 3)]
    parts[1] = parts[1]._replace(values=parts[1].values.sqrt())
    sample = Sample(*map(torch.cat, zip(*parts, strict=True)))
    labels = torch.repeat_interleave(torch.tensor([4000, 4000, 3]))
    tables = measure_class_curves([sample], [labels], get_object_groups(sample), labels[sample.is_true_positive], 4)
    pooled = fit_curve(sample)
    criterion = Criterion(kind, 0.8, 0.9)
    pooled_value = pooled.find_threshold(criterion).value
    thresholds = [select_class_threshold(Curve(*table.T), pooled, pooled_value, criterion) for table in tables]
    assert [item.is_guaranteed for item in thresholds] == [True, True, False, False]
    assert [item.value for item in thresholds[:2]] == pytest.approx(expected, abs=0.05)
    assert thresholds[3].value == pooled_value
    assert (thresholds[2].value >= pooled_value) if kind == "min_precision" else (thresholds[2].value <= pooled_value)


def test_confidence_is_an_option(files, tmp_path):
    low, high = (Calibrator.load(files.model, confidence=value).threshold(0.95).value for value in (0.5, 0.99))
    assert low < high
    low, high = (Calibrator.load(files.model, confidence=value).threshold(recall=0.8).value for value in (0.99, 0.5))
    assert low < high
    arguments = files.model, files.new_detections, "--image-info", files.new_annotations, "-o", tmp_path / "out.json"
    assert "support at most 0.9" in run_cli_expecting_error("apply", *arguments, "--min-precision", "0.9999")
    assert "choose one" in run_cli_expecting_error("apply", *arguments, "--best-f1", "--min-recall", "0.5")
    assert "per_class needs" in run_cli_expecting_error("apply", *arguments, "--per-class")


def test_per_class_recall_on_files_and_by_class_metrics(files, tmp_path, capsys):
    output = tmp_path / "out.json"
    arguments = "apply", files.model, files.new_detections, "--image-info", files.new_annotations, "-o", output
    run_cli(*arguments, "--min-recall", "0.6", "--per-class")
    assert "not guaranteed" not in capsys.readouterr().err
    run_cli("eval", files.new_annotations, output, "--json", tmp_path / "metrics.json")
    metrics = json.loads((tmp_path / "metrics.json").read_text())[str(output)]
    assert tuple(metrics["classes"]) == NAMES and metrics["errors"]["missed"] > 5
    assert sum(entry["AP"] for entry in metrics["classes"].values()) / 4 == pytest.approx(metrics["AP"])
    for entry in metrics["classes"].values():
        assert 0.5 < entry["probability_thresholds"]["best_f1"]["recall"] < 0.95
        assert entry["thresholds"]["min_recall=0.95"] is None and entry["probability_D-ECE"] < entry["D-ECE"]

    # A goal is in about 60 of the fit's images, which is too few for this minimum.
    run_cli(*arguments, "--min-recall", "0.97", "--per-class")
    assert "'goal'" in capsys.readouterr().err.partition("is not guaranteed")[2]


def test_per_class_thresholds_follow_class_names(files):
    calibrator = Calibrator.load(files.model, min_recall=0.6, per_class=True)
    thresholds = calibrator.get_class_thresholds()
    raw = ctxcalib.read_detections(files.new_detections, files.new_annotations)
    result = calibrator(raw.with_categories(ctxcalib.Categories.from_names(NAMES[::-1]), "the test"))
    expected = torch.tensor([thresholds[name].value for name in NAMES])[raw.labels]
    assert len(expected.unique()) == 4 and torch.equal(calibrator.kept(result), result.probability >= expected)
