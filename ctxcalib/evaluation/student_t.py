"""Student's t distribution, which torch has no distribution function for.

With t = sqrt(degrees_of_freedom) * tan(angle), the density of the angle is proportional to a power of its cosine.
"""

import math

import numpy as np

_ANGLES = np.linspace(0, np.pi / 2, 4001)


def compute_t_confidence(critical_value: float, degrees_of_freedom: float) -> float:
    """Return the probability that |t| is below `critical_value`, for `degrees_of_freedom` of 1 or more."""
    angle = math.atan(critical_value / math.sqrt(degrees_of_freedom))
    return float(np.interp(angle, _ANGLES, _integrate_density(degrees_of_freedom)))


def compute_t_critical_value(confidence: float, degrees_of_freedom: float) -> float:
    """Return the value that |t| is below with probability `confidence`, for `degrees_of_freedom` of 1 or more."""
    angle = np.interp(confidence, _integrate_density(degrees_of_freedom), _ANGLES)
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def _integrate_density(degrees_of_freedom: float) -> np.ndarray:
    areas = np.append(0, (np.cos((_ANGLES[1:] + _ANGLES[:-1]) / 2) ** (degrees_of_freedom - 1)).cumsum())
    return areas / areas[-1]
