"""Where each sequence of a packed batch lies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bert_parity.kernels.core.buffer import Buffer

TILE_ROWS = 128
"""Rows of one sequence that one attention block works on."""


def bucket(rows: int) -> int:
    """`rows` rounded up to one of few sizes, by whole tiles or else by at most 1/64.

    Sums over tokens are ordered by this and not by `rows`, so spare rows up to it change no bit of a
    gradient.
    """
    grain = 64 if rows <= 512 else max(TILE_ROWS, 1 << (rows - 1).bit_length() - 7)
    return rows + -rows % grain


@dataclass(frozen=True, slots=True)
class Sequences:
    """`count` sequences packed into `rows` rows. Rows after the last sequence are spare.

    `table` is one int32 array, so that a framework can pass it around as a single tensor. It holds, in order:

    - `tile_count` x (sequence, first position, first row of the sequence, its length): the attention work,
      longest sequence first. Spare rows count as sequence `count`; unused entries have length 0.
    - `count` x the same: the first entry of each sequence that has rows, in that order.
    - `rows` x (sequence, position): each row's coordinates, which dropout is a function of.
    - `count + 2` offsets: the caller's `count + 1`, then `rows`.

    The NumPy back end fills and reads the offsets alone.

    `origins` is int32, with at least `rows` entries: the row of the padded batch that each row came from.
    Where padding lay between a sequence's tokens, it says how far apart they really are. Without it, rows
    that follow each other are neighbours.
    """

    table: Buffer
    count: int
    rows: int
    origins: Buffer | None = None

    @staticmethod
    def table_size(count: int, rows: int) -> int:
        return 4 * (rows // TILE_ROWS + 2 * count + 1) + 2 * rows + count + 2

    @property
    def tile_count(self) -> int:
        return self.rows // TILE_ROWS + self.count + 1

    @property
    def order_pointer(self) -> int:
        return self.table.pointer + 16 * self.tile_count

    @property
    def coordinates_pointer(self) -> int:
        return self.order_pointer + 16 * self.count

    @property
    def offsets_pointer(self) -> int:
        return self.coordinates_pointer + 8 * self.rows

    def offsets(self) -> Buffer:
        """The caller's `count + 1` offsets, as a view that need not be aligned."""
        return Buffer(self.offsets_pointer, (self.count + 1,), "int32", self.table.owner, self.table.device)

    def host_offsets(self) -> np.ndarray:
        """A writable view of the `count + 2` offsets of a table on the host."""
        return self.table.array()[-(self.count + 2) :]

    def host_positions(self) -> np.ndarray:
        """How far each row of a table on the host is from the first of its sequence."""
        origins = self.origins.array()[: self.rows] if self.origins else np.arange(self.rows)
        offsets = self.host_offsets()
        return origins - origins[np.repeat(offsets[:-1], np.diff(offsets))]

    def host_spans(self) -> list[slice]:
        """The rows of each sequence of a table on the host."""
        offsets = self.host_offsets().tolist()
        return [slice(offsets[index], offsets[index + 1]) for index in range(self.count)]
