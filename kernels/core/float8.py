"""Matrices in FP8 (E4M3), and the rule that gives them their scales.

A stored value times its scale is the number that it stands for. Each scale is a power of two and a pure
function of this call's tensors. None is carried from one step to the next, so none can go stale.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bert_parity.kernels.core.buffer import Buffer

FLOAT8 = "float8"
BESIDE_FLOAT8 = "bfloat16"
"""The dtype of all that an FP8 layer does not hold in FP8."""
WIDTH_MULTIPLE = 16


def storage_dtype(compute_dtype: str) -> str:
    return BESIDE_FLOAT8 if compute_dtype == FLOAT8 else compute_dtype


@dataclass(slots=True)
class Float8Rows:
    """Activations or their gradients, with a scale for each token."""

    values: Buffer
    """uint8 [rows, width]."""
    scales: Buffer
    """float32 [rows, 2]: a row's scale and, unless a product wrote it, its Euclidean length."""


@dataclass(slots=True)
class Float8Matrix:
    """A weight with one scale, laid out as a product reads it: [columns, depth]."""

    values: Buffer
    facts: Buffer
    """float32 [4]: the scale, a bound on the length of any row, the largest bias, and an unused one.

    The two bounds limit a product's result before it is computed, so that its epilogue can write FP8.
    """


def scale_for(bound: np.ndarray) -> np.ndarray:
    """The power of two that puts `bound` in [128, 256), well below E4M3's largest number, 448.

    An infinite bound gives an infinite scale, so that an overflow is never hidden by saturation.
    """
    exponents = np.asarray(bound, np.float32).view(np.uint32) >> 23 & 0xFF
    scales = np.ldexp(np.float32(1), np.maximum(exponents, 34).astype(np.int32) - 134)
    return np.where(exponents == 0xFF, np.inf, scales).astype(np.float32)
