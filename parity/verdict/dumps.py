"""Comparing two files of named arrays, key by key. There is no oracle here, so the tolerance is fixed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bert_parity.fixtures.core.errors import InputError, some_of
from bert_parity.fixtures.formats import read_arrays
from bert_parity.fixtures.formats.stored import StoredArrays
from bert_parity.parity.core.arrays import upload
from bert_parity.parity.core.comparison import Allowance, Comparison, Expected, root_mean_square
from bert_parity.parity.core.tensors import FORWARD, Key

# `rtol` by the coarser of the two dtypes. `atol` is this times the first array's root mean square.
# Whole numbers must be equal.
TOLERANCES = {"float64": 1e-9, "float32": 5e-5, "float16": 2e-2, "bfloat16": 1.5e-1}
# Masked scores are below the first, and larger than every other element by at least the second.
_MASKED, _GAP = -900.0, 10.0


@dataclass(frozen=True)
class Entry:
    """One key. Without a `comparison`, `problem` says why there is none."""

    key: str
    comparison: Comparison | None = None
    problem: str = ""

    @property
    def passed(self) -> bool:
        return self.comparison is not None and self.comparison.passed


def compare_dumps(
    first: str, second: str, rtol: float | None, atol: float | None, common_only: bool
) -> Iterator[Entry]:
    """In the first file's order, reading one pair at a time."""
    ours, theirs = _read(first), _read(second)
    if not ours.keys() & theirs.keys():
        raise InputError(
            f"{first} has the keys [{some_of(list(ours))}] and {second} has [{some_of(list(theirs))}], "
            "so nothing would be compared. Save the same tensors under the same keys."
        )
    unread = ours.passed_over | theirs.passed_over
    for key in {**ours, **theirs, **unread}:
        if key not in ours or key not in theirs:
            if not common_only and key in unread:
                yield Entry(key, problem="not read as an array of numbers; --common-keys passes over it")
            elif not common_only:
                yield Entry(key, problem=f"only in {first if key in ours else second}")
        elif ours[key].shape != theirs[key].shape:
            yield Entry(key, problem=f"shapes {list(ours[key].shape)} and {list(theirs[key].shape)}")
        elif 0 in ours[key].shape:
            yield Entry(key, problem="empty")
        else:
            yield Entry(
                key,
                _compare(key, np.atleast_1d(ours[key].load()), np.atleast_1d(theirs[key].load()), rtol, atol),
            )


def _read(path: str) -> StoredArrays:
    """Plain numbers count too, such as a loss or a list of them."""
    arrays = read_arrays(path)
    for key, value in list(arrays.passed_over.items()):
        numbers = value if isinstance(value, list | tuple) else [value]
        if key not in arrays and all(isinstance(number, int | float) for number in numbers):
            array = np.array(arrays.passed_over.pop(key))
            arrays.add(path, key, array.shape, array.copy)
    return arrays


def _compare(
    key: str, expected: np.ndarray, actual: np.ndarray, rtol: float | None, atol: float | None
) -> Comparison:
    tolerance = max(TOLERANCES.get(array.dtype.name, 0.0) for array in (expected, actual))
    if expected.dtype.kind in "iu" and actual.dtype.kind in "iu":
        # Beyond 2**53 a float64 cannot tell neighbours apart.
        rounded = (expected != actual) & (expected.astype(np.float64) == actual.astype(np.float64))
        actual = np.where(rounded, np.nextafter(actual, np.inf), actual)
    expected = upload(expected, np)
    magnitude = _magnitude(expected[np.isfinite(expected)])
    wanted = Expected(expected, Allowance(tolerance, tolerance * magnitude), magnitude).overridden(rtol, atol)
    with np.errstate(all="ignore"):
        return wanted.compare("dump", Key(0, FORWARD, key), actual)


def _magnitude(values: np.ndarray) -> float:
    """The root mean square, less what a mask has hidden: beside -10000 any difference would look small."""
    masked = values < _MASKED
    if masked.any() and _GAP * float(abs(values[~masked]).max(initial=0)) < -values[masked].max():
        values = values[~masked]
    return root_mean_square(values)
