"""A small head on a frozen backbone, trained on annotations alone, that refines and classifies each detection."""

from ctxcalib.modeling.image_features.roi_head.embedder import RoiHeadEmbedder
from ctxcalib.modeling.image_features.roi_head.inference import Refinement

__all__ = ["Refinement", "RoiHeadEmbedder"]
