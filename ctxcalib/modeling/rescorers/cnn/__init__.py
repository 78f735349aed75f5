"""The calibration CNN of Kishimoto et al."""

from ctxcalib.modeling.rescorers.cnn.algorithm import CalibrationCnn
from ctxcalib.modeling.rescorers.cnn.features import support_tensor
from ctxcalib.modeling.rescorers.cnn.rescorer import CnnRescorer

__all__ = ["CalibrationCnn", "CnnRescorer", "support_tensor"]
