"""Rotary positions."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.sequences import Sequences


def make_turns(sequences: Sequences, frequencies: tuple[float, ...], *, turns: Buffer) -> None:
    angles = np.outer(sequences.host_positions().astype(np.float32), np.array(frequencies, np.float32))
    turns.array()[...] = np.hstack([np.cos(angles), np.sin(angles)])


def rotated(heads: np.ndarray, turns: np.ndarray, inverse: bool = False) -> np.ndarray:
    """`heads` and `turns` have the head size last, and broadcast."""
    (x, y), (cos, sin) = np.split(heads, 2, axis=-1), np.split(turns.astype(np.float32), 2, axis=-1)
    sin = -sin if inverse else sin
    return np.concatenate([x * cos - y * sin, y * cos + x * sin], axis=-1)
