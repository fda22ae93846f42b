"""Guessing how many rows a batch needs, from the batches before it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Hashable

from bert_parity.kernels.core.sequences import bucket

_REMEMBERED = 64


def capacity(tokens: int) -> int:
    """`tokens` rounded up to a bucket, of which it chooses at most eight between two powers of two."""
    grain = 1 << max((tokens - 1).bit_length() - 4, 0)
    return bucket(tokens + -tokens % grain)


class Forecast:
    """Of batches that are drawn alike, at most one in 65 has more tokens than all the 64 before it."""

    def __init__(self) -> None:
        self._tokens: deque[int] = deque(maxlen=_REMEMBERED)

    def note(self, tokens: int) -> None:
        self._tokens.append(tokens)

    def forget(self) -> None:
        self._tokens.clear()

    def rows(self, padded_rows: int) -> int:
        """0 if there is nothing to go by."""
        return capacity(min(max(self._tokens, default=0), padded_rows))


@functools.lru_cache(maxsize=1024)
def forecast_for(model: Hashable, sequences: int) -> Forecast:
    return Forecast()
