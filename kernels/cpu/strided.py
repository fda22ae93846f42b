"""Copies and batched products over strided views."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cpu.numeric import load


def copy(source: Buffer, scale: float, *, target: Buffer) -> None:
    target.array()[...] = source.array() if scale == 1 else load(source) * np.float32(scale)


def batched_product(a: Buffer, b: Buffer, scale: float, *, out: Buffer) -> None:
    out.array()[...] = load(a) @ load(b) * np.float32(scale)
