"""Frozen backbones, and the embedders that compute a vector for each detection from them."""

from ctxcalib.modeling.image_features.backbone import Backbone
from ctxcalib.modeling.image_features.base import AnnotatedImages, Embedder, select_embeddings
from ctxcalib.modeling.image_features.crops import CropEmbedder
from ctxcalib.modeling.image_features.pooled import PooledEmbedder
from ctxcalib.modeling.image_features.roi_head import RoiHeadEmbedder

# By `BackboneInfo.embedder`.
EMBEDDERS: dict[str, type[Embedder]] = {
    embedder.name: embedder for embedder in (RoiHeadEmbedder, CropEmbedder, PooledEmbedder)
}

__all__ = [
    "EMBEDDERS",
    "AnnotatedImages",
    "Backbone",
    "CropEmbedder",
    "Embedder",
    "RoiHeadEmbedder",
    "select_embeddings",
]
