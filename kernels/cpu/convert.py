"""Copies between dtypes and out of strided views."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer


def convert(sources: tuple[Buffer, ...], *, outs: tuple[Buffer, ...]) -> None:
    for source, out in zip(sources, outs, strict=True):
        if out.dtype == "int32":
            limits = np.iinfo(np.int32)
            out.array()[...] = source.array().astype(np.float64).clip(limits.min, limits.max)
        else:
            out.array()[...] = source.array().astype(np.float32, copy=False)
