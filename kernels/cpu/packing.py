"""Mask indices, batch plans and copies of rows."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import MaskIndex, RowSource
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu.numeric import load

_HIDDEN = -1000


def index_entries(values: np.ndarray, additive: bool | None, index: MaskIndex) -> None:
    zeros, ones, hidden = values == 0, values == 1, values <= _HIDDEN
    keep = zeros if (hidden.any() if additive is None else additive) else ~zeros
    kept = np.flatnonzero(keep)
    to_packed, to_padded = index.to_packed.array().ravel(), index.to_padded.array()
    index.offsets.array().ravel()[:] = np.concatenate([[0], keep.sum(axis=1).cumsum()])
    to_packed[...] = to_padded[...] = -1
    to_packed[: len(kept)] = kept[: len(to_packed)]
    to_padded[kept] = np.arange(len(kept))
    index.counts.array()[:4] = len(kept), ones.sum(), hidden.sum(), (~(zeros | ones | hidden)).sum()


def index_mask(mask: Buffer, additive: bool | None, *, index: MaskIndex) -> None:
    index_entries(load(mask), additive, index)


def copy_rows(sources: tuple[RowSource, ...], *, outs: tuple[Buffer, ...]) -> None:
    for rows, out in zip(sources, outs, strict=True):
        target = out.array()
        pattern = np.frombuffer(rows.fill.to_bytes(8, "little"), target.dtype)
        target[...] = np.resize(pattern, target.shape[1])
        if rows.source:
            chosen = rows.index.array().ravel()[: len(target)] if rows.index else np.arange(len(target))
            inside = np.flatnonzero((chosen >= 0) & (chosen < rows.source.shape[0]))
            target[inside] = rows.source.array()[chosen[inside]]


def plan(offsets: Buffer | None, *, sequences: Sequences) -> None:
    length = sequences.rows // max(sequences.count, 1)
    starts = offsets.array() if offsets else np.arange(sequences.count + 1) * length
    sequences.table.array()[...] = 0
    sequences.host_offsets()[...] = np.append(np.minimum(starts, sequences.rows), sequences.rows)
