"""Detection and correction of annotation errors."""

from ctxcalib.audit.corrections import correct_annotations
from ctxcalib.audit.findings import Audit, Finding
from ctxcalib.audit.pipeline import audit_annotations

__all__ = ["Audit", "Finding", "audit_annotations", "correct_annotations"]
