"""Detections, ground truth, categories, box operations and matching."""

from ctxcalib.structures.box_table import BoxTable, Detections, GroundTruth, Image
from ctxcalib.structures.categories import Categories

__all__ = ["BoxTable", "Categories", "Detections", "GroundTruth", "Image"]
