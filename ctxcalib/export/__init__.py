"""A model as an ONNX graph."""

from ctxcalib.export.onnx_file import export_onnx

__all__ = ["export_onnx"]
