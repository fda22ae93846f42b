"""The oracle's two kinds of arithmetic: exact, and rounded as in a correct implementation."""

import math
from functools import cache
from types import ModuleType

import numpy as np

from bert_parity.fixtures.model.precision import FLOAT32, Precision
from bert_parity.fixtures.scenarios import draws
from bert_parity.parity.core.arrays import Array, keep_mantissa, module_of, round_to

# Adding n terms of random sign one after another, the worst order in real use, leaves a relative error
# of about this many unit roundoffs times sqrt(n).
SEQUENTIAL_SUM = 0.3
# Fused attention runs float32 on tensor cores as three TF32 products. That drops the low halves' product,
# about 4 roundoffs, and the sums are cut off rather than rounded, so their error grows with n itself.
_ATTENTION_PRODUCTS = ("scores", "context", "dv", "dp", "dq", "dk")
_OUTER_PRODUCTS = ("pooler", "embeddings.projection")
_SPLIT_PRODUCT, _TRUNCATED_SUM = 4.0, 0.1
# Abramowitz and Stegun, formula 7.1.26: the least exact erf in real use. PyTorch's GELU has it on many CPUs.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)  # The highest power first.
# Paddle's tanh on a CPU errs by this many roundoffs until it saturates. GELU's 1 + tanh lays that bare.
_RATIONAL_TANH = 1.5
_NOISE_LENGTH = 65521  # A prime, so that the pattern lines up with no tensor's rows.


class Exact:
    """float64."""

    dtype: type = np.float64

    def rounded(self, value: Array) -> Array:
        """What is left of a result once it is stored."""
        return value

    def product(self, site: str, left: Array, right: Array) -> Array:
        """A matrix product. `site` names it, for the replay of faults."""
        return left @ right

    def total(self, rows: Array) -> Array:
        """The sum over all tokens."""
        return rows.sum(axis=0)

    def totals(self, rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """The sum of each group's rows, one after another. The `count` groups are numbered from 0."""
        ends = np.bincount(groups, minlength=count).cumsum()
        parts = np.split(rows[np.argsort(groups, kind="stable")], ends[:-1])
        return np.stack([part.sum(axis=0) for part in parts])

    def step(self, value: Array) -> Array:
        """1 above zero and 0 below: the slope of ReLU."""
        return (value > 0).astype(value.dtype)

    def rebuilt(self, probabilities: Array, scores: Array, terms: int) -> Array:
        """The probabilities as a fused backward pass has them, from scores of so many terms."""
        return probabilities

    def erf(self, value: Array) -> Array:
        if module_of(value) is np:
            from scipy.special import erf
        else:
            from cupyx.scipy.special import erf  # type: ignore[no-redef]
        return erf(value)

    def tanh(self, value: Array) -> Array:
        return module_of(value).tanh(value)


class Honest(Exact):
    """float32 arithmetic whose every result is stored in the tested dtype, as in an eager framework.

    BLAS sums in blocks, which is kinder than the single running sum of a GPU thread. So in float32, where
    it matters, each sum is also given the error of that order. Likewise erf, tanh and the backward pass's
    softmax take the least exact form in real use. In float8, every product of a layer's dense modules,
    forward and backward, has both operands in FP8.
    """

    dtype = np.float32

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._offset = 0

    def rounded(self, value: Array) -> Array:
        return round_to(value, self._precision)

    def product(self, site: str, left: Array, right: Array) -> Array:
        if self._precision.scaled_operands and site not in (*_ATTENTION_PRODUCTS, *_OUTER_PRODUCTS):
            left, right = round_to_float8(left), round_to_float8(right)
        terms = left.shape[-1]
        roundoffs = SEQUENTIAL_SUM * math.sqrt(terms)
        if site in _ATTENTION_PRODUCTS:
            roundoffs = _SPLIT_PRODUCT + _TRUNCATED_SUM * terms
        return self._accumulated(left @ right, roundoffs)

    def total(self, rows: Array) -> Array:
        return self._accumulated(rows.sum(axis=0), SEQUENTIAL_SUM * math.sqrt(len(rows)))

    def totals(self, rows: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        # Frameworks add into an embedding table's gradient in its own dtype.
        return super().totals(self._precision.store(rows), groups, count).astype(self.dtype)

    def step(self, value: Array) -> Array:
        # Rounding can put a value this close to zero on either side, and one run would rarely show that.
        xp = module_of(value)
        doubtful = abs(value) < min(128 * self._precision.unit_roundoff, 2**-10) * abs(value).mean()
        return xp.where(doubtful, np.float32(0.5), super().step(value))

    def rebuilt(self, probabilities: Array, scores: Array, terms: int) -> Array:
        if self._precision.is_narrow:
            return probabilities
        # The scores round anew, as if summed in another order, but keep the forward pass's log-sum-exp.
        # Where they are large, the rows then no longer quite sum to 1.
        drift = self._accumulated(scores, SEQUENTIAL_SUM * math.sqrt(2 * terms)) - scores
        return probabilities + probabilities * drift

    def erf(self, value: Array) -> Array:
        if self._precision.is_narrow:
            return super().erf(value)
        xp = module_of(value)
        t, polynomial = 1 / (1 + _ERF_SCALE * abs(value)), xp.zeros_like(value)
        for term in _ERF_TERMS:
            polynomial = (polynomial + term) * t
        return xp.sign(value) * (1 - polynomial * xp.exp(-value * value))

    def tanh(self, value: Array) -> Array:
        exact = super().tanh(value)
        if self._precision.is_narrow:
            return exact
        return module_of(value).where(abs(exact) < 1, self._accumulated(exact, _RATIONAL_TANH), exact)

    def _accumulated(self, sums: Array, roundoffs: float) -> Array:
        if self._precision.is_narrow:
            return self.rounded(sums)
        xp = module_of(sums)
        self._offset = (self._offset + 40499) % _NOISE_LENGTH
        pattern = _noise(xp)[self._offset : self._offset + min(sums.size, _NOISE_LENGTH)]
        noise = xp.tile(pattern, -(-sums.size // _NOISE_LENGTH))[: sums.size].reshape(sums.shape)
        return sums + sums * noise * np.float32(roundoffs * FLOAT32.unit_roundoff)


def round_to_float8(value: Array) -> Array:
    """To E4M3, under one scale for the tensor: the power of two that puts its peak in [64, 128).

    E4M3 reaches 448, so that is about the headroom that a scale taken from earlier calls needs.
    """
    xp, peak = module_of(value), float(abs(value).max()) if value.size else 0.0
    scale = np.float32(2.0 ** max(math.frexp(peak)[1] - 7, -120))
    scaled = value / scale
    subnormal = xp.rint(scaled * 2**9) / 2**9
    return xp.where(abs(scaled) < 2**-6, subnormal, keep_mantissa(scaled, 3)) * scale


@cache
def _noise(xp: ModuleType) -> Array:
    return xp.asarray(np.tile(draws.normal(0, "accumulation", (_NOISE_LENGTH,)), 2))
