"""Conversion of the outputs of real torchvision and Hugging Face detectors with random weights."""

import numpy as np
import pytest
import torch
import torchvision
import transformers

import ctxcalib
from ctxcalib import Calibrator, InputError
from ctxcalib.converters import from_arrays, from_dicts, to_dicts
from tests.synthetic import NAMES


def assert_rescored_like_plain_boxes(calibrator, outputs, sizes, classes):
    results = to_dicts(calibrator(from_dicts(outputs, sizes, classes)))
    for output, result, (height, width) in zip(outputs, results, sizes, strict=True):
        names = [classes[label] for label in output["labels"].tolist()]
        is_known = torch.tensor([name in NAMES for name in names])
        columns = (
            output["boxes"][is_known],
            output["scores"][is_known],
            [NAMES.index(name) for name in names if name in NAMES],
        )
        reference = ctxcalib.Detections.from_image(
            *columns, width=width, height=height, categories=calibrator.categories
        )
        assert len(reference) > 1 and torch.equal(result["labels"], output["labels"])
        torch.testing.assert_close(result["scores"][is_known], calibrator(reference).scores, atol=1e-4, rtol=0)


def test_torchvision_outputs_are_converted(files):
    torch.manual_seed(0)
    options = {"weights_backbone": None, "num_classes": 5, "min_size": 64, "box_detections_per_img": 9}
    detector = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(**options).eval()
    outputs = detector([torch.rand(3, 64, 96), torch.rand(3, 80, 64)])
    classes = ["__background__", *NAMES[::-1]]
    assert_rescored_like_plain_boxes(Calibrator.load(files.model), outputs, [(64, 96), (80, 64)], classes)


def test_hugging_face_outputs_are_converted(files):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "image_size": [64, 64], "initializer_range": 0.2}
    config = transformers.YolosConfig(id2label=dict(enumerate(NAMES[::-1])), **sizes)
    detector = transformers.YolosForObjectDetection(config).eval()
    torch.nn.init.normal_(detector.vit.embeddings.detection_tokens)
    predicted = detector(torch.rand(2, 3, 64, 64))
    post_process = transformers.YolosImageProcessor().post_process_object_detection
    sizes = [(240, 320), (100, 50)]
    assert_rescored_like_plain_boxes(
        Calibrator.load(files.model), post_process(predicted, 0, sizes), sizes, config.id2label
    )
    with pytest.raises(InputError, match="normalised"):
        from_dicts(post_process(predicted, 0), sizes, config.id2label)


@pytest.mark.parametrize(
    ("box", "options"),
    [
        ([20, 10, 60, 40], {}),
        ([20, 10, 40, 30], {"box_format": "xywh"}),
        ([0.2, 0.25, 0.2, 0.3], {"box_format": "cxcywh", "normalised": True}),
    ],
)
def test_from_arrays_converts_every_box_format(box, options):
    detections = from_arrays(np.array([box]), np.array([0.5]), np.array([7.0]), (100, 200), {7: "a", 3: "b"}, **options)
    assert detections.boxes[0].tolist() == pytest.approx([20, 10, 60, 40])
    assert detections.categories.names[detections.labels[0]] == "a" and to_dicts(detections)[0]["labels"].tolist() == [
        7
    ]
    with pytest.raises(InputError, match="labels 2 have no name"):
        from_arrays([box], [0.5], [2], (100, 200), ["a", "b"], **options)
