"""Placing the embeddings that a model computes a few sequences at a time."""

import numpy as np


class Pieces:
    """Finds where in a batch each call of the embeddings is: by its ids, or else by the order of the calls.

    A piece is some sequences, each with its padding or without, or all the real tokens packed.
    """

    def __init__(self, ids: np.ndarray, mask: np.ndarray) -> None:
        self._ids, self._real = ids.ravel(), mask.ravel() == 1
        self._rows = np.arange(mask.size).reshape(mask.shape)
        self._waiting = list(range(len(mask)))
        self._covered = np.zeros(mask.size, bool)

    @property
    def is_complete(self) -> bool:
        return bool(self._covered[self._real].all())

    def place(self, shape: tuple[int, ...], ids: np.ndarray | None) -> np.ndarray | None:
        """For embeddings of `shape` and a width: their rows among the batch's B * S, if they are a piece."""
        rows = self._at_once(shape, ids)
        if rows is None and len(shape) in (1, 2):
            count, waiting = shape[0] if len(shape) == 2 else 1, list(self._waiting)
            lines = [None] * count if ids is None else ids.reshape(count, -1)
            found = [self._sequence(shape[-1], line, waiting) for line in lines]
            if all(item is not None for item in found):
                rows, self._waiting = np.reshape(found, shape), waiting  # type: ignore[arg-type]
        if rows is not None:
            self._covered[rows] = True
        return rows

    def _at_once(self, shape: tuple[int, ...], ids: np.ndarray | None) -> np.ndarray | None:
        if shape == self._rows.shape:
            return self._rows
        flat = [self._rows.ravel(), np.flatnonzero(self._real)]
        for rows in (self._rows.T, *flat, *(item[None] for item in flat)) if ids is not None else ():
            if rows.shape == shape and np.array_equal(self._ids[rows], ids):  # type: ignore[arg-type]
                return rows
        return None

    def _sequence(self, length: int, ids: np.ndarray | None, waiting: list[int]) -> np.ndarray | None:
        """The first of `waiting` that fits, which is taken out of it."""
        for sequence in waiting:
            every = self._rows[sequence]
            real = every[self._real[every]]
            for rows in (real, every[:length], every[-length:]):
                whole = len(rows) == length and self._real[rows].sum() == len(real)
                if whole and (ids is None or np.array_equal(self._ids[rows], ids)):
                    waiting.remove(sequence)
                    return rows
        return None
