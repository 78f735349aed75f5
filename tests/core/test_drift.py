"""The drift monitor, on real detections."""

import pytest
import torch

from benchmarks.protocol import load_row
from ctxcalib.modeling.drift import WINDOW_IMAGE_COUNT, DriftMonitor, measure_input_statistics


def collect_messages(fitted, stream):
    monitor = DriftMonitor(measure_input_statistics(fitted))
    batches = (stream.select_images(indices) for indices in torch.arange(len(stream.images)).split(50))
    return [message for batch in batches if (message := monitor.observe(batch, fitted.categories))]


@pytest.mark.parametrize("row", ["faster_rcnn_r50", "mobilenet_yolo"])
def test_same_distribution_is_not_a_drift_even_under_a_score_threshold(data, row):
    _, detections = load_row(row)
    stream = detections.select_images(range(100, len(detections.images)))
    for rows in (slice(None), stream.scores >= 0.5):
        assert collect_messages(detections.select_images(range(100)), stream[rows]) == []


def test_drift_is_reported_once_with_its_cause_and_its_end(data):
    _, detections = load_row("mobilenet_yolo")
    fitted = detections.select_images(range(300))
    stream = detections.select_images(range(300, 300 + 3 * WINDOW_IMAGE_COUNT))
    is_changed = stream.image_index < 2 * WINDOW_IMAGE_COUNT
    changes = {
        "highest score": {"scores": stream.scores * (1 - 0.3 * is_changed)},
        "size of confident boxes": {"boxes": stream.boxes * (1 - 0.5 * is_changed)[:, None]},
        "'aeroplane' is": {"labels": stream.labels * ~(is_changed & (stream.labels > 10))},
    }
    for cause, fields in changes.items():
        start, end = collect_messages(fitted, stream.replace(**fields))
        assert cause in start and "again" in end
