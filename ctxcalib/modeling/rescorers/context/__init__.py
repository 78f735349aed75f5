"""The default method: small networks that correct the box and score of each detection from its neighbours."""

from ctxcalib.modeling.rescorers.context.rescorer import ContextRescorer

__all__ = ["ContextRescorer"]
