"""Which classes occur together: autoencoders, the anomalies that they find, and the booster."""

from ctxcalib.modeling.cooccurrence.anomalies import Anomalies, CooccurrenceModel
from ctxcalib.modeling.cooccurrence.class_presence import ClassPresence

__all__ = ["Anomalies", "ClassPresence", "CooccurrenceModel"]
