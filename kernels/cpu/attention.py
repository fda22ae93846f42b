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
from bert_parity.kernels.core.positions import Rotation
from bert_parity.kernels.core.scores import Scores
from bert_parity.kernels.cpu.numeric import load, rounded
from bert_parity.kernels.cpu.rotary import rotated


class _Block(NamedTuple):
    """One head of one sequence. `queries` and `keys` index a [rows, heads, ...] array."""

    queries: tuple[slice, int]
    keys: tuple[slice, int]
    scores: np.ndarray
    keep: np.ndarray
    buckets: np.ndarray | None


def _load(heads: Heads) -> np.ndarray:
    return heads.array().astype(np.float32)


def _by_distance(scores: Scores, positions: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """For one sequence's pairs: which lie outside the window, and their buckets."""
    if scores.window is None and scores.bias is None:
        return None, None
    distances = positions - positions[:, None]
    outside = None if scores.window is None else abs(distances) > scores.window
    return outside, scores.bias.buckets(distances) if scores.bias else None


def _blocks(query: np.ndarray, key: np.ndarray, scores: Scores) -> Iterator[_Block]:
    heads, dropout, positions = query.shape[1], scores.dropout, scores.queries.host_positions()
    spans = zip(scores.queries.host_spans(), scores.keys.host_spans(), strict=True)
    for sequence, (rows, columns) in enumerate(spans):
        shape = heads, rows.stop - rows.start, columns.stop - columns.start
        if 0 in shape:
            continue
        keep = np.broadcast_to(True, shape)
        if dropout:
            keep = attention_keep(dropout.host_key(), dropout.site, dropout.probability, sequence, *shape)
        outside, buckets = _by_distance(scores, positions[rows])
        for head in range(heads):
            values = query[rows, head] @ key[columns, head].T * np.float32(scores.scale)
            if scores.bias:
                values += load(scores.bias.table)[:, head][buckets]
            if outside is not None:
                values[outside] = -np.inf
            if scores.mask:
                mask = scores.mask.array()
                values += mask[sequence % mask.shape[0], head % mask.shape[1], : shape[1], : shape[2]]
            yield _Block((rows, head), (columns, head), values, keep[head], buckets)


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
    rotation: Rotation | None,
    *,
    d_query: Heads,
    d_key: Heads,
    d_value: Heads,
    d_bias: Buffer | None,
) -> None:
    queries, keys, values = _load(query), _load(key), _load(value)
    upstream, out = (_load(split_heads(buffer, query.count)[0]) for buffer in (d_context, context))
    by_row = statistics.array().transpose(1, 0, 2)
    kept_scale, scale = _keep_scale(scores), np.float32(scores.scale)
    d_query.array()[...] = d_key.array()[...] = d_value.array()[...] = 0
    d_table = np.zeros(d_bias.shape if d_bias else 0)

    def turned_back(gradient: np.ndarray, rows: slice) -> np.ndarray:
        return rotated(gradient, rotation.turns.array()[rows], inverse=True) if rotation else gradient

    for block in _blocks(queries, keys, scores):
        largest, inverse = np.hsplit(by_row[block.queries], 2)
        probabilities, d_out = np.exp(block.scores - largest) * inverse, upstream[block.queries]
        d_probabilities = d_out @ values[block.keys].T * block.keep * kept_scale
        delta = (d_out * out[block.queries]).sum(axis=1, keepdims=True)
        d_scores = probabilities * (d_probabilities - delta)
        if block.buckets is not None:
            d_table[:, block.queries[1]] += np.bincount(block.buckets.ravel(), d_scores.ravel(), len(d_table))
        d_scores = rounded(d_scores, context.dtype)
        kept = rounded(probabilities * block.keep, context.dtype)
        d_value.array()[block.keys] = kept.T @ d_out * kept_scale
        d_query.array()[block.queries] = turned_back(d_scores @ keys[block.keys], block.queries[0]) * scale
        d_key.array()[block.keys] = turned_back(d_scores.T @ queries[block.queries], block.keys[0]) * scale
    if d_bias:
        d_bias.array()[...] = d_table.astype(np.float32)
