"""More from a trained object detector, from context."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ctxcalib.audit import audit_annotations as audit_annotations
    from ctxcalib.audit import correct_annotations as correct_annotations
    from ctxcalib.calibrator import Calibrator as Calibrator
    from ctxcalib.errors import InputError as InputError
    from ctxcalib.evaluation import evaluate as evaluate
    from ctxcalib.evaluation import evaluate_by_class as evaluate_by_class
    from ctxcalib.export import export_onnx as export_onnx
    from ctxcalib.io.coco_results import write_detections as write_detections
    from ctxcalib.io.datasets import read_annotations as read_annotations
    from ctxcalib.io.results import read_detections as read_detections
    from ctxcalib.modeling.rescorers.cnn import support_tensor as support_tensor
    from ctxcalib.report import write_report as write_report
    from ctxcalib.report import write_review as write_review
    from ctxcalib.report.explanation import explain as explain
    from ctxcalib.structures import Categories as Categories
    from ctxcalib.structures import Detections as Detections
    from ctxcalib.structures import GroundTruth as GroundTruth
    from ctxcalib.structures import Image as Image
    from ctxcalib.training import fit as fit

__version__ = "0.3.0"

# Loaded on first use, so that the command line's help needs no torch.
_MODULES = {
    "Calibrator": "calibrator",
    "Categories": "structures",
    "Detections": "structures",
    "GroundTruth": "structures",
    "Image": "structures",
    "InputError": "errors",
    "audit_annotations": "audit",
    "correct_annotations": "audit",
    "evaluate": "evaluation",
    "evaluate_by_class": "evaluation",
    "explain": "report.explanation",
    "export_onnx": "export",
    "fit": "training",
    "read_annotations": "io.datasets",
    "read_detections": "io.results",
    "support_tensor": "modeling.rescorers.cnn",
    "write_detections": "io.coco_results",
    "write_report": "report",
    "write_review": "report",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ctxcalib' has no attribute {name!r}")
    return getattr(import_module(f"ctxcalib.{_MODULES[name]}"), name)
