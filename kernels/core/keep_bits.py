"""Dropout masks as packed bits, which a caller can keep and hand back. cuda/probabilities.cu draws the same.

Element `i` of the flattened [batch, heads, queries, keys] probabilities is bit `i % 8` of byte `i // 8`, the
least significant bit first. 1 means kept, and the last byte's spare bits are 0.

A mask that is handed back carries no record of its rate, so its scale has to be 1 / (1 - p) as asked. Each
decision therefore takes 32 bits, not the 8 of dropout.py, and the real rate is the asked one.
"""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.dropout import philox


def byte_count(elements: int) -> int:
    return (elements + 7) // 8


def wide_threshold(probability: float) -> int:
    if not 0 <= probability <= 1:
        raise ValueError(f"a dropout probability must lie between 0 and 1, not {probability}")
    return round(probability * 2**32)


def exact_scale(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def draw_keep(key: int, probability: float, shape: tuple[int, ...]) -> np.ndarray:
    """Booleans of `shape`. The counter (key position // 4, query, sequence, head) gives four draws."""
    batch, heads, queries, keys = shape
    groups = -(-keys // 4)
    sequence, head, query, group = np.ogrid[:batch, :heads, :queries, :groups]
    draws = np.stack(philox(key, (group, query, sequence, head)), axis=-1)
    return draws.reshape(batch, heads, queries, 4 * groups)[..., :keys] >= wide_threshold(probability)


def pack(keep: np.ndarray) -> np.ndarray:
    return np.packbits(keep, axis=None, bitorder="little")


def unpack(bits: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.unpackbits(bits, count=int(np.prod(shape)), bitorder="little").reshape(shape).astype(bool)
