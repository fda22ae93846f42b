"""Rounding to FP8 and reading it back."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.float8 import Float8Rows, scale_for

_LARGEST = 448
_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def store(target: Buffer, values: np.ndarray, scales: np.ndarray) -> None:
    scaled = np.clip(values / scales, -_LARGEST, _LARGEST)
    target.array()[...] = scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def stored(source: Buffer) -> np.ndarray:
    """float32, without the scales."""
    return _VALUES[source.array()]


def store_rows(target: Float8Rows, values: np.ndarray) -> None:
    """Each with the scale of its largest element."""
    scales = scale_for(np.fmax.reduce(np.abs(values), axis=1, initial=0))
    target.scales.array()[...] = np.stack([scales, np.sqrt(np.square(values).sum(axis=1))], axis=1)
    store(target.values, values, scales[:, None])
