"""Finding the real tokens in a tensor, however a model arranges its batch."""

import math
from dataclasses import dataclass

import numpy as np

from bert_parity.parity.core.arrays import upload


@dataclass(frozen=True)
class Arrangement:
    """`rows[b, s]` is the row that holds position s of sequence b, or -1 if padding has been removed."""

    rows: np.ndarray
    mask: np.ndarray

    def real(self, array: np.ndarray) -> np.ndarray:
        flat, wanted = array.reshape(-1, array.shape[-1]), self.rows[self.mask]
        return flat if np.array_equal(wanted, np.arange(len(flat))) else flat[wanted]

    def padding(self, array: np.ndarray) -> np.ndarray | None:
        wanted = self.rows[~self.mask]
        return array.reshape(-1, array.shape[-1])[wanted] if wanted.size and wanted.min() >= 0 else None

    def spread(self, padded: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A [B, S, width] array in this arrangement."""
        flat, present = np.empty((math.prod(shape[:-1]), shape[-1]), padded.dtype), self.rows >= 0
        flat[self.rows[present]] = padded[present]
        return flat.reshape(shape)


class Arrangements:
    """[B, S], [S, B], either of them flattened, or packed. Other shapes are not observed."""

    def __init__(self, mask: np.ndarray) -> None:
        self._mask = mask = mask.astype(bool)
        positions = np.arange(mask.size)
        self.batch_major = Arrangement(positions.reshape(mask.shape), mask)
        self._time_major = Arrangement(positions.reshape(mask.shape[::-1]).T, mask)
        self._packed = Arrangement(np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1), mask)
        self._preferred = self.batch_major
        self._reordered = False

    def of(self, shape: tuple[int, ...]) -> Arrangement | None:
        candidates = [] if self._reordered else self.candidates(shape)
        preferred = any(item is self._preferred for item in candidates)
        return self._preferred if preferred else next(iter(candidates), None)

    def is_certain(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 and 1 not in shape[:2] and len(self.candidates(shape)) == 1

    def learn(self, seen: np.ndarray, hidden: np.ndarray) -> None:
        """Settle what a shape leaves open, from the first layer's input, which ought to be `hidden`."""
        real, candidates = hidden[self._mask], self.candidates(seen.shape)
        for candidate in candidates:
            if np.array_equal(candidate.real(seen), real):
                self._preferred = candidate
                return
        # The same tokens in an order of the model's own, such as sorted by length.
        firsts = upload(seen, np)[..., 0]
        self._reordered = bool(candidates) and bool(np.isin(upload(real, np)[:, 0], firsts).all())

    def candidates(self, shape: tuple[int, ...]) -> list[Arrangement]:
        leading, (batch, length) = tuple(shape[:-1]), self._mask.shape
        flat = len(leading) == 1 or (len(leading) == 2 and 1 in leading)
        rows = math.prod(leading) if flat else None
        fits = (
            (self.batch_major, leading == (batch, length) or rows == batch * length),
            (self._time_major, leading == (length, batch) or rows == batch * length),
            (self._packed, rows == self._mask.sum() != batch * length),
        )
        return [arrangement for arrangement, fitting in fits if fitting]
