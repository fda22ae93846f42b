"""Measuring how far one tensor is from another, and deciding whether that is allowed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bert_parity.parity.core.arrays import Array, download, module_of, upload
from bert_parity.parity.core.tensors import Key

# Elements in one pass: within the cache on a CPU, and few launches on a GPU.
_HOST_CHUNK, _DEVICE_CHUNK = 2**16, 2**24


@dataclass(frozen=True)
class Allowance:
    """`rtol` and `atol` bound each element, as in `assert_allclose`; `rms` bounds the error overall."""

    rtol: float
    atol: float
    rms: float | None = None

    def scaled(self, factor: float) -> "Allowance":
        return Allowance(self.rtol * factor, self.atol * factor, self.rms and self.rms * factor)


@dataclass(frozen=True)
class Difference:
    """
    Attributes:
        index: The flat index of the deciding element: the first that is not finite, or else the one that
            is furthest beyond `rtol`. If it is close, all are.
        excess: Its error less `rtol` times the expected value: the smallest `atol` that would pass.
        differing: How many elements are not equal, and `summed`, the sum of their absolute differences.
    """

    size: int
    rms: float
    index: int
    actual: float
    expected: float
    excess: float
    non_finite: int
    differing: int
    summed: float


@dataclass(frozen=True)
class Comparison:
    """One tensor of one run. `difference` is None if there was nothing of the right shape to compare."""

    case: str
    key: Key
    shape: tuple[int, ...]
    allowance: Allowance
    magnitude: float  # The expected tensor's root mean square.
    difference: Difference | None
    passed: bool

    @property
    def ratio(self) -> float:
        """Error over allowance, by the worse of the two measures."""
        if self.difference is None or self.difference.non_finite:
            return math.inf
        worst = _quotient(max(self.difference.excess, 0), self.allowance.atol)
        overall = 0 if self.allowance.rms is None else _quotient(self.difference.rms, self.allowance.rms)
        return max(worst, overall)

    @property
    def error(self) -> float:
        return self.difference.rms if self.difference and not self.difference.non_finite else math.inf

    @property
    def relative_error(self) -> float:
        return _quotient(self.error, self.magnitude)


@dataclass(frozen=True)
class Expected:
    value: Array
    allowance: Allowance
    magnitude: float  # The value's root mean square.
    honest_error: float = 0.0  # The same of the honest computation's error.
    peak: float = 0.0  # For a sum, its largest element, or what that would be if its terms did not cancel.

    def compare(self, case: str, key: Key, actual: Array) -> Comparison:
        shape = tuple(self.value.shape)
        if tuple(actual.shape) != shape or not self.value.size:
            return Comparison(case, key, shape, self.allowance, self.magnitude, None, False)
        if isinstance(actual, np.ndarray):
            actual = upload(actual, module_of(self.value))
        difference = differ(actual, self.value, self.allowance.rtol)
        passed = _within(difference, self.allowance)
        return Comparison(case, key, shape, self.allowance, self.magnitude, difference, passed)

    def overridden(self, rtol: float | None, atol: float | None) -> "Expected":
        if rtol is None and atol is None:
            return self
        measured = self.allowance
        chosen = Allowance(measured.rtol if rtol is None else rtol, measured.atol if atol is None else atol)
        return replace(self, allowance=chosen)


def differ(actual: Array, expected: Array, rtol: float = 0.0) -> Difference:
    """Compare two non-empty arrays of one shape, a piece at a time."""
    xp = module_of(expected)
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    squares = summed = 0.0
    non_finite = differing = index = 0
    excess = -math.inf
    chunk = _HOST_CHUNK if xp is np else _DEVICE_CHUNK
    for start in range(0, expected.size, chunk):
        wanted = expected[start : start + chunk].astype(np.float64, copy=False)
        error = abs(actual[start : start + chunk].astype(np.float64) - wanted)
        total = float(error.sum())
        if not math.isfinite(total):
            broken = (~xp.isfinite(error)).astype(np.float64)
            index = index if non_finite else start + int(broken.argmax())
            non_finite, excess = non_finite + int(broken.sum()), math.inf
        elif total or start == 0:
            summed, squares = summed + total, squares + float((error * error).sum())
            differing += int(xp.count_nonzero(error))
            beyond = error - rtol * abs(wanted) if rtol else error
            worst = int(beyond.argmax())
            if float(beyond[worst]) > excess:
                index, excess = start + worst, float(beyond[worst])
    rms = math.inf if non_finite else math.sqrt(squares / expected.size)
    pair = float(actual[index]), float(expected[index])
    return Difference(expected.size, rms, index, *pair, excess, non_finite, differing + non_finite, summed)


def relative_error(actual: np.ndarray | None, expected: np.ndarray) -> float:
    """The error's root mean square over the expected tensor's. Infinite for NaN, or for another size."""
    if actual is None or actual.size != expected.size or not actual.size:
        return math.inf
    return _quotient(differ(actual, expected).rms, root_mean_square(expected))


def root_mean_square(array: Array) -> float:
    flat = array.reshape(-1)
    chunk = _HOST_CHUNK if module_of(array) is np else _DEVICE_CHUNK
    pieces = (
        flat[start : start + chunk].astype(np.float64, copy=False) for start in range(0, flat.size, chunk)
    )
    return math.sqrt(sum(float((piece * piece).sum()) for piece in pieces) / max(flat.size, 1))


def error_map(actual: Array, expected: Expected, rows: int = 128, columns: int = 128) -> np.ndarray:
    """Each element's error over its allowance, reduced to the worst of each cell of a small grid."""
    xp = module_of(expected.value)
    value, found = (array.reshape(-1, array.shape[-1]) for array in (expected.value, actual))
    bands = []
    for band in np.array_split(np.arange(len(value)), min(rows, len(value))):
        part = slice(int(band[0]), int(band[-1]) + 1)
        limit = expected.allowance.atol + expected.allowance.rtol * abs(value[part]) + 1e-300
        ratio = abs(found[part].astype(np.float64) - value[part]) / limit
        bands.append(download(xp.where(xp.isfinite(ratio), ratio, math.inf).max(axis=0)))
    starts = [part[0] for part in np.array_split(np.arange(value.shape[1]), min(columns, value.shape[1]))]
    return np.maximum.reduceat(np.stack(bands), starts, axis=1)


def _within(difference: Difference, allowance: Allowance) -> bool:
    # `assert_allclose` alone would let matching NaNs and infinities through.
    if difference.non_finite or not math.isfinite(allowance.atol):
        return False
    try:
        np.testing.assert_allclose(difference.actual, difference.expected, allowance.rtol, allowance.atol)
    except AssertionError:
        return False
    return allowance.rms is None or difference.rms <= allowance.rms


def _quotient(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top else 0.0
