"""The usual ways of making one vector of a sequence without weights, and the usual mistakes in them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

# From a sequence's [S, H] rows, padding included, and its [S] mask of booleans.
Reduce = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Pooling:
    """
    Attributes:
        applies: From a sequence's mask, whether all correct implementations agree on it.
        exception: In words, the sequences with tokens to which it does not apply.
        normalised: The vector is then scaled to a length of 1.
        meant: For a mistake, the pooling that it stands in for.
    """

    words: str
    reduce: Reduce
    applies: Callable[[np.ndarray], bool] = lambda real: bool(real.any())
    exception: str = ""
    normalised: bool = False
    meant: "Pooling | None" = None

    def sequences(self, mask: np.ndarray) -> np.ndarray:
        return np.array([self.applies(real) for real in mask == 1])

    def of(self, hidden: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[B, H] twice: the value, and its size if no terms cancelled. Zero where it does not apply."""
        value, terms = np.zeros((2, len(mask), hidden.shape[-1]))
        for index in np.flatnonzero(self.sequences(mask)):
            rows, real = hidden[index].astype(np.float64), mask[index] == 1
            vector = self.reduce(rows, real)
            length = max(np.linalg.norm(vector), 1e-12) if self.normalised else 1.0
            value[index], terms[index] = vector / length, self.reduce(abs(rows), real) / length
        return value, terms

    def with_unit_length(self) -> "Pooling":
        meant = self.meant and self.meant.with_unit_length()
        return replace(self, words=f"{self.words}, normalised", normalised=True, meant=meant)


def _weighted_mean(x: np.ndarray, real: np.ndarray) -> np.ndarray:
    return np.average(x[real], axis=0, weights=np.arange(real.sum()) + 1)


def _starts_real(real: np.ndarray) -> bool:
    return bool(real[0])


def _right_padded(real: np.ndarray) -> bool:
    return bool(real[0] and (real[1:] <= real[:-1]).all())


FIRST = Pooling("the first token", lambda x, real: x[0], _starts_real, "where it reads a padded row")
_MEAN = Pooling("the mean of the real tokens", lambda x, real: x[real].mean(axis=0))
_SUM = Pooling("the sum of the real tokens", lambda x, real: x[real].sum(axis=0))
_MAXIMUM = Pooling("the maximum over the real tokens", lambda x, real: x[real].max(axis=0))
_LAST = Pooling("the last real token", lambda x, real: x[real][-1])
SECOND = Pooling("the second token", lambda x, real: x[1 % len(x)], meant=FIRST)

USUAL = (
    FIRST,
    _MEAN,
    _SUM,
    _MAXIMUM,
    _LAST,
    Pooling("the sum over the root of the length", lambda x, real: x[real].sum(axis=0) / real.sum() ** 0.5),
    Pooling("the mean weighted by position", _weighted_mean, _right_padded, "unless padded on the right"),
)
_MISTAKES = (
    Pooling("the mean of all positions, padding included", lambda x, real: x.mean(axis=0), meant=_MEAN),
    Pooling("the sum over the padded length", lambda x, real: x[real].sum(axis=0) / len(x), meant=_MEAN),
    Pooling("a mean whose sum includes the padding", lambda x, real: x.sum(axis=0) / real.sum(), meant=_MEAN),
    Pooling("the sum of all positions, padding included", lambda x, real: x.sum(axis=0), meant=_SUM),
    Pooling("the maximum over all positions, padding included", lambda x, _: x.max(axis=0), meant=_MAXIMUM),
    Pooling(
        "the maximum with padding as zero", lambda x, real: (x * real[:, None]).max(axis=0), meant=_MAXIMUM
    ),
    Pooling("the last position, padding or not", lambda x, real: x[-1], meant=_LAST),
)
# These two are right wherever the padding is on the right.
_AS_LENGTHS = (
    Pooling("the token at the length less 1", lambda x, real: x[real.sum() - 1], meant=_LAST),
    Pooling(
        "the mean of the first so many positions", lambda x, real: x[: real.sum()].mean(axis=0), meant=_MEAN
    ),
)

# Where two give the same numbers, the earlier is taken.
POOLINGS = tuple(
    form for pooling in (*USUAL, *_MISTAKES, *_AS_LENGTHS) for form in (pooling, pooling.with_unit_length())
)
