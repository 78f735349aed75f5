"""Writing a model as an ONNX file, through `torch.export`."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

import msgspec
import torch

from ctxcalib.calibrator import Calibrator
from ctxcalib.errors import InputError
from ctxcalib.export.decompositions import DECOMPOSITIONS
from ctxcalib.export.graph import ExportedModel
from ctxcalib.io.atomic_write import PathLike, write_bytes
from ctxcalib.modeling.image_features import RoiHeadEmbedder
from ctxcalib.modeling.pipeline import Pipeline
from ctxcalib.structures import Categories

OPSET = 18
MIN_TORCH_VERSION = "2.10"
_AXIS_NAMES = {"size": {}, "image": {0: "height", 1: "width"}}


def export_onnx(
    calibrator: Calibrator, path: PathLike, *, drop_evidence: bool = False, classes: Sequence[str] | None = None
) -> None:
    """Write the model, with the options that it is configured with. Every image is treated as a new one.

    Args:
        calibrator: a model of the default method.
        path: the ONNX file.
        drop_evidence: the graph has no input for the detector's features. If the model reads them, export its
            fallback model, which gains less. Without this option, such a model is refused.
        classes: the detector's class names in label order. The default is `calibrator.detector_classes`.
    """
    categories = calibrator.detector_classes if classes is None else Categories.from_names(classes)
    pipeline = _select_pipeline(calibrator, drop_evidence)
    if torch.__version__ < MIN_TORCH_VERSION or find_spec("onnxscript") is None:
        raise InputError(
            f"exporting needs torch {MIN_TORCH_VERSION} or later, and ctxcalib's `onnx` extra. It needs no framework, "
            "so the model file can be exported in another environment"
        )
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    model = ExportedModel(calibrator, pipeline, categories).eval()
    row_count = 5
    examples = {
        "size": torch.tensor([640.0, 480]),
        "boxes": torch.zeros(row_count, 4),
        "scores": torch.zeros(row_count),
        "labels": torch.zeros(row_count, dtype=torch.long),
        "background": torch.zeros(row_count),
        "image": torch.zeros(480, 640, 3, dtype=torch.uint8),
    }
    arguments = ([examples[name] for name in model.input_names],)
    axis_names = [_AXIS_NAMES.get(name, {0: "detections"}) for name in model.input_names]
    dynamic_axes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in axis_names]
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        exported = torch.export.export(model, arguments, dynamic_shapes=(dynamic_axes,))
        program = torch.onnx.export(
            exported.run_decompositions(DECOMPOSITIONS),
            input_names=model.input_names,
            output_names=model.output_names,
            dynamic_shapes=(axis_names,),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    # Each node has a stack trace, with the user's paths.
    ClearMetadataAndDocStringPass()(program.model)
    program.model.metadata_props["categories"] = msgspec.json.encode(categories).decode()
    write_bytes(path, [program.model_proto.SerializeToString()])


def _select_pipeline(calibrator: Calibrator, drop_evidence: bool) -> Pipeline:
    header = calibrator.header
    if header.sources:
        raise InputError("a model of several sources cannot be exported; fit one on a single detector's results")
    pipeline = calibrator.fallback_pipeline or calibrator.pipeline
    has_other_embedder = not isinstance(calibrator.embedder, RoiHeadEmbedder | None)
    if not pipeline.supports_padding or has_other_embedder or pipeline.spec.detector_features:
        raise InputError("only the default method can be exported; refit the model without other options")
    if header.verdict and header.evidence and header.evidence.fallback_summary and not drop_evidence:
        raise InputError(
            f"the model reads the detector's features, which an ONNX graph cannot: its gain is "
            f"{header.verdict.gain:+.2f} AP with them and {header.evidence.fallback_summary.gain:+.2f} without. "
            "To export it without, set drop_evidence (--drop-evidence)"
        )
    return pipeline
