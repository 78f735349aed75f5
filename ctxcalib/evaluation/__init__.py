"""Metrics of detections against annotations."""

from ctxcalib.evaluation.by_class import evaluate_by_class
from ctxcalib.evaluation.summary import evaluate

__all__ = ["evaluate", "evaluate_by_class"]
