"""Attention, one sequence and head at a time.

A row's statistics are its largest score and the inverse of its sum of exponentials. Kept apart, they stay
exact however large the scores are.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bert_parity.kernels.core.buffer import Buffer, Heads, split_heads
from bert_parity.kernels.core.dropout import attention_keep, keep_scale
from bert_parity.kernels.core.scores import Scores
from bert_parity.kernels.cpu.numeric import rounded


class _Block(NamedTuple):
    """One head of one sequence. `queries` and `keys` index a [rows, heads, ...] array."""

    queries: tuple[slice, int]
    keys: tuple[slice, int]
    scores: np.ndarray
    keep: np.ndarray


def _load(heads: Heads) -> np.ndarray:
    return heads.array().astype(np.float32)


def _blocks(query: np.ndarray, key: np.ndarray, scores: Scores) -> Iterator[_Block]:
    heads, dropout = query.shape[1], scores.dropout
    spans = zip(scores.queries.host_spans(), scores.keys.host_spans(), strict=True)
    for sequence, (rows, columns) in enumerate(spans):
        shape = heads, rows.stop - rows.start, columns.stop - columns.start
        if 0 in shape:
            continue
        keep = np.broadcast_to(True, shape)
        if dropout:
            keep = attention_keep(dropout.host_key(), dropout.site, dropout.probability, sequence, *shape)
        for head in range(heads):
            values = query[rows, head] @ key[columns, head].T * np.float32(scores.scale)
            if scores.mask:
                mask = scores.mask.array()
                values += mask[sequence % mask.shape[0], head % mask.shape[1], : shape[1], : shape[2]]
            yield _Block((rows, head), (columns, head), values, keep[head])


def _keep_scale(scores: Scores) -> np.float32:
    return np.float32(keep_scale(scores.dropout.probability) if scores.dropout else 1)


def forward(
    query: Heads, key: Heads, value: Heads, scores: Scores, *, context: Buffer, statistics: Buffer
) -> None:
    values, out = _load(value), split_heads(context, query.count)[0].array()
    by_row = statistics.array().transpose(1, 0, 2)
    out[...] = by_row[...] = 0
    for block in _blocks(_load(query), _load(key), scores):
        largest = block.scores.max(axis=1, keepdims=True)
        largest[largest == -np.inf] = 0
        weights = np.exp(block.scores - largest)
        total = weights.sum(axis=1, keepdims=True)
        inverse = np.where(total == 0, total, 1 / total)
        mixed = rounded(weights * block.keep, context.dtype) @ values[block.keys]
        out[block.queries] = mixed * (inverse * _keep_scale(scores))
        by_row[block.queries] = np.hstack([largest, inverse])


def backward(
    d_context: Buffer,
    context: Buffer,
    statistics: Buffer,
    query: Heads,
    key: Heads,
    value: Heads,
    scores: Scores,
    *,
    d_query: Heads,
    d_key: Heads,
    d_value: Heads,
) -> None:
    queries, keys, values = _load(query), _load(key), _load(value)
    upstream, out = (_load(split_heads(buffer, query.count)[0]) for buffer in (d_context, context))
    by_row = statistics.array().transpose(1, 0, 2)
    kept_scale, scale = _keep_scale(scores), np.float32(scores.scale)
    d_query.array()[...] = d_key.array()[...] = d_value.array()[...] = 0
    for block in _blocks(queries, keys, scores):
        largest, inverse = np.hsplit(by_row[block.queries], 2)
        probabilities, d_out = np.exp(block.scores - largest) * inverse, upstream[block.queries]
        d_probabilities = d_out @ values[block.keys].T * block.keep * kept_scale
        delta = (d_out * out[block.queries]).sum(axis=1, keepdims=True)
        d_scores = rounded(probabilities * (d_probabilities - delta), context.dtype)
        kept = rounded(probabilities * block.keep, context.dtype)
        d_value.array()[block.keys] = kept.T @ d_out * kept_scale
        d_query.array()[block.queries] = d_scores @ keys[block.keys] * scale
        d_key.array()[block.keys] = d_scores.T @ queries[block.queries] * scale
