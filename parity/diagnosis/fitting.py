"""Fitting a fault's number, such as an eps, to what a target computed."""

import math
from collections.abc import Callable

import numpy as np

from bert_parity.parity.core.comparison import root_mean_square

_STEPS = 8  # Sharp attention bends the residual, so a scale that starts far off needs over five.
_HOPELESS = 0.95


def fit(
    residual: Callable[[float], np.ndarray], start: float, plausible: Callable[[float], bool]
) -> float | None:
    """The value that leaves the least residual, by secant steps from `start`. None if no step helps."""
    previous, value = start * 1.1, start
    before = residual(previous)
    for _ in range(_STEPS):
        now = residual(value)
        change = now - before
        squares = float((change * change).sum())
        if not 0 < squares < math.inf:
            break
        share = -float((now * change).sum()) / squares
        following = value + share * (value - previous)
        if abs(following - value) <= 1e-6 * abs(value):
            return following
        if root_mean_square(now + share * change) > _HOPELESS * root_mean_square(now):
            break
        previous, before, value = value, now, following if plausible(following) else value / 4
    return None if value == start else value


def roundings(value: float) -> list[float]:
    """The value with ever more digits: people write round numbers."""
    return list(dict.fromkeys(float(f"{value:.{digits}g}") for digits in (1, 2, 3, 8)))
