"""The ways in which attention can depend on where tokens stand, other than through their embeddings."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bert_parity.kernels.core.buffer import Buffer

MOST_BUCKETS = 32


@dataclass(frozen=True, slots=True)
class RelativeBias:
    """A learned term of the scores, by head and by bucket of the distance from query to key.

    `table` is [2 * len(starts), heads]. `starts` rises from 0, and holds each bucket's least absolute
    distance. The table's second half serves keys that come after their query.
    """

    table: Buffer
    starts: tuple[int, ...]

    def buckets(self, distances: np.ndarray) -> np.ndarray:
        """The table's row for each key position minus query position."""
        return np.searchsorted(self.starts, abs(distances), "right") - 1 + len(self.starts) * (distances > 0)


@dataclass(frozen=True, slots=True)
class Rotation:
    """Rotary positions. Features m and m + size / 2 of each head turn together, by their row's m-th angle.

    `turns` is [rows, head size]: each row's cosines and then its sines, in `turns_dtype`.
    """

    turns: Buffer

    @property
    def head_size(self) -> int:
        return self.turns.shape[1]


def turns_dtype(dtype: str) -> str:
    """Between -1 and 1, float16 is finer than bfloat16."""
    return "float32" if dtype == "float32" else "float16"


def rotary_frequencies(head_size: int, theta: float) -> tuple[float, ...]:
    """Radians for each position. Models are trained with float32 angles, whatever their dtype."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return tuple((1 / (float(theta) ** exponents.astype(np.float64)).astype(np.float32)).tolist())
