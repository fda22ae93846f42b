"""Mask indices, row gathers and batch plans."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu.numeric import load

_HIDDEN = -1000


def index_mask(
    mask: Buffer,
    additive: bool | None,
    *,
    offsets: Buffer,
    to_packed: Buffer,
    to_padded: Buffer,
    counts: Buffer,
) -> None:
    values = load(mask)
    zeros, ones, hidden = values == 0, values == 1, values <= _HIDDEN
    keep = zeros if (hidden.any() if additive is None else additive) else ~zeros
    kept = np.flatnonzero(keep)
    offsets.array()[...] = np.concatenate([[0], keep.sum(axis=1).cumsum()])
    to_packed.array()[...] = to_padded.array()[...] = -1
    to_packed.array()[: len(kept)] = kept
    to_padded.array()[kept] = np.arange(len(kept))
    counts.array()[...] = len(kept), ones.sum(), hidden.sum(), (~(zeros | ones | hidden)).sum()


def gather_rows(x: Buffer, index: Buffer, *, out: Buffer) -> None:
    sources = index.array()[: out.shape[0]]
    inside = (sources >= 0) & (sources < x.shape[0])
    out.array()[~inside] = 0
    out.array()[inside] = x.array()[sources[inside]]


def plan(offsets: Buffer | None, *, sequences: Sequences) -> None:
    length = sequences.rows // max(sequences.count, 1)
    starts = offsets.array() if offsets else np.arange(sequences.count + 1) * length
    sequences.table.array()[...] = 0
    sequences.host_offsets()[...] = np.append(starts, sequences.rows)
