"""Loading, rounding and dropping, as every NumPy op does them."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.dropout import Dropout, hidden_keep, keep_scale


def load(buffer: Buffer) -> np.ndarray:
    """A float32 copy. A fresh array also keeps BLAS's path independent of the framework's alignment."""
    return buffer.array().astype(np.float32)


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    return values.astype(NUMPY_DTYPES[dtype], copy=False).astype(np.float32, copy=False)


def drop_rows(values: np.ndarray, dropout: Dropout) -> np.ndarray:
    """Dropout on a [rows, width] array. Spare rows count as one more sequence."""
    offsets = [0, len(values)] if dropout.sequences is None else dropout.sequences.host_offsets().tolist()
    draw = dropout.host_key(), dropout.site, dropout.probability
    lengths = np.diff(offsets).tolist()
    keep = [hidden_keep(*draw, sequence, length, values.shape[1]) for sequence, length in enumerate(lengths)]
    return np.where(np.concatenate(keep), values * np.float32(keep_scale(dropout.probability)), np.float32(0))
