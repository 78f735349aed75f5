"""Rescoring methods. A new one subclasses `Rescorer`, and is added to `ctxcalib.registry.RESCORERS`."""

from ctxcalib.modeling.rescorers.base import Batch, FitContext, FitData, ModelSpec, Rescored, Rescorer

__all__ = ["Batch", "FitContext", "FitData", "ModelSpec", "Rescored", "Rescorer"]
