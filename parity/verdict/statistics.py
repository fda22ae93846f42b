"""Statistical tests whose outcome is a `Comparison`. Each fails by chance less often than `risk`."""

import math
from dataclasses import dataclass

import numpy as np

from bert_parity.parity.core.comparison import Allowance, Comparison, Expected
from bert_parity.parity.core.tensors import Key


@dataclass(frozen=True)
class ShareTest:
    """That `count` of `total` independent events is within chance of a rate from `low` to `high`."""

    case: str
    key: Key
    count: int
    total: int
    low: float
    high: float

    def outcome(self, risk: float) -> Comparison:
        from scipy.stats import binom  # Slow to import.

        middle, share = (self.low + self.high) / 2, self.count / self.total
        most = binom.isf(risk / 2, self.total, self.high) / self.total
        least = binom.ppf(risk / 2, self.total, self.low) / self.total
        limit, end = (most, 1) if share > middle else (least, 0)
        # On a side where no count can fail, the ratio should not look like a narrow escape.
        allowed = 1.0 if limit == end else abs(limit - middle) + 1e-12
        return _compared(self.case, self.key, share, middle, allowed)


@dataclass(frozen=True)
class RankTest:
    """Mann and Whitney's, that two samples differ by no more than `slack`. It assumes no distribution."""

    case: str
    key: Key
    found: np.ndarray
    expected: np.ndarray
    slack: float

    def outcome(self, risk: float) -> Comparison:
        from scipy.special import ndtri

        differences = np.sort(np.subtract.outer(self.found, self.expected), axis=None)
        pairs, samples = len(differences), len(self.found) + len(self.expected)
        # The statistic's tails are lighter than those of its normal approximation.
        outside = max(0, math.floor(pairs / 2 + ndtri(risk / 2) * math.sqrt(pairs * (samples + 1) / 12)))
        shift, centre = float(np.median(differences)), float(np.median(self.expected))
        chance = shift - differences[outside] if shift > 0 else differences[-1 - outside] - shift
        return _compared(self.case, self.key, centre + shift, centre, self.slack + chance)


Test = ShareTest | RankTest


def _compared(case: str, key: Key, found: float, expected: float, allowed: float) -> Comparison:
    wanted = Expected(np.array([expected]), Allowance(0.0, float(allowed)), abs(expected))
    return wanted.compare(case, key, np.array([found]))
