"""Fitting a calibrator."""

from ctxcalib.training.fitting import fit

__all__ = ["fit"]
