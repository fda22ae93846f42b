"""Token ids, embedding lookups and their gradients."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import LOOKUP_WIDTH, MaskIndex, TokenIds
from bert_parity.kernels.cpu.numeric import load
from bert_parity.kernels.cpu.packing import index_entries


def _positions(ids: TokenIds) -> np.ndarray:
    if ids.positions:
        return ids.positions.array()
    if ids.count_after is None:
        return np.arange(ids.words.shape[1])
    counted = ids.words.array() != ids.count_after
    return counted.cumsum(axis=1) * counted + ids.count_after


def index_tokens(ids: TokenIds, mask: Buffer | None, *, index: MaskIndex, lookups: Buffer) -> None:
    entries = load(mask) if mask else np.ones(ids.words.shape, np.float32)
    index_entries(entries, False, index)
    columns = ids.words.array(), ids.types.array() if ids.types else np.int64(0), _positions(ids)
    found = np.zeros((*entries.shape, LOOKUP_WIDTH), np.int32)
    for column, (values, limit) in enumerate(zip(columns, ids.table_rows, strict=True)):
        found[..., column] = np.where((values >= 0) & (values < limit), values, -1)
    packed, kept = lookups.array(), found[entries != 0][: lookups.shape[0]]
    packed[: len(kept)], packed[len(kept) :] = kept, 0
    index.counts.array()[4:] = (found < 0).any(axis=-1).sum(), (entries[:, :1] == 0).sum()


def embed(lookups: Buffer, tables: tuple[Buffer | None, ...], *, out: Buffer) -> None:
    total = np.zeros(out.shape, np.float32)
    for ids, table in zip(lookups.array().T, tables, strict=False):
        if table is None:
            continue
        inside = (ids >= 0) & (ids < table.shape[0])
        total[inside] += table.array()[ids[inside]].astype(np.float32)
        total[~inside] = np.nan
    out.array()[...] = total


def sum_by_id(x: Buffer, ids: Buffer, skipped: int | None, *, out: Buffer) -> None:
    values = ids.array()
    counted = (values >= 0) & (values < out.shape[0]) & (values != skipped)
    present, groups = np.unique(values[counted], return_inverse=True)
    sums = np.zeros((len(present), out.shape[1]), np.float64)  # NumPy adds these one after another.
    np.add.at(sums, groups, load(x)[counted].astype(np.float64))
    out.array()[...] = 0
    out.array()[present] = sums.astype(np.float32)
