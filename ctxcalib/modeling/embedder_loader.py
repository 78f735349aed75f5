"""Loading a fitted model's backbone, whose weights are not in the model file."""

from ctxcalib.errors import InputError
from ctxcalib.modeling.image_features import Backbone, Embedder
from ctxcalib.modeling.metadata import BackboneInfo
from ctxcalib.settings import ApplySettings, Precision


def load_backbone(info: BackboneInfo, options: ApplySettings, precision: Precision = "auto") -> Backbone:
    backbone = Backbone(options.backbone or info.name, precision)
    if backbone.fingerprint != info.fingerprint:
        raise InputError(f"backbone={backbone.name!r} has other weights than in the fit; use those, or refit")
    return backbone


def attach_backbone(embedder: Embedder, options: ApplySettings) -> None:
    """Load the embedder's backbone on first use, and again when the `backbone` option changes."""
    backbone = getattr(embedder, "backbone", None)
    if backbone is None or backbone.name != (options.backbone or embedder.info.name):
        backbone = load_backbone(embedder.info, options)
    embedder.attach(backbone, options.feature_cache)
