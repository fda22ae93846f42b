"""Attention of single tokens over caches."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cpu.probabilities import softmax_rows


def _attend(query: np.ndarray, cached: np.ndarray, heads: int) -> np.ndarray:
    """One sequence: `query` is [width], and `cached` [2, length, width]."""
    size = len(query) // heads
    keys, values = cached.astype(np.float32).reshape(2, cached.shape[1], heads, size).swapaxes(1, 2)
    scores = query.astype(np.float32).reshape(heads, 1, size) @ keys.swapaxes(1, 2) * np.float32(size**-0.5)
    return (softmax_rows(scores) @ values).ravel()


def set_position(value: int, *, position: Buffer) -> None:
    position.array()[0] = value


def attend_to_steps(
    qkv: Buffer, heads: int, layer: int, position: Buffer, *, cache: Buffer, context: Buffer
) -> None:
    step, cached, out = int(position.array()[0]), cache.array()[layer], context.array()
    queries, cached[0, step], cached[1, step] = np.split(qkv.array(), 3, axis=1)
    for sequence, query in enumerate(queries):
        out[sequence] = _attend(query, cached[:, : step + 1, sequence], heads)


def attend_to_memory(
    query: Buffer, heads: int, layer: int, cache: Buffer, lengths: Buffer, longest: int, *, context: Buffer
) -> None:
    queries, cached, out = query.array(), cache.array()[layer], context.array()
    for sequence, length in enumerate(lengths.array()):
        out[sequence] = _attend(queries[sequence], cached[:, sequence, : min(length, longest)], heads)
