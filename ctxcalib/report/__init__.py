"""Self-contained HTML pages: a comparison of results, and the review page for the audit's findings."""

from ctxcalib.report.results import write_report
from ctxcalib.report.review import write_review

__all__ = ["write_report", "write_review"]
