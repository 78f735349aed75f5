"""Detectron2 and MMDetection. Each is imported only by its own package."""
