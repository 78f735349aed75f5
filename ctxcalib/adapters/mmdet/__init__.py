"""ctxcalib in MMDetection. Importing this registers its detector, metrics and training hook."""

from ctxcalib.adapters.mmdet.config import ContextDetector
from ctxcalib.adapters.mmdet.evaluator import ContextCocoMetric, ContextMetric
from ctxcalib.adapters.mmdet.model_hook import attach
from ctxcalib.adapters.mmdet.training_hook import ContextFitHook

__all__ = ["ContextCocoMetric", "ContextDetector", "ContextFitHook", "ContextMetric", "attach"]
