"""Dropout-add-LayerNorm."""

from __future__ import annotations

import numpy as np

from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.float8 import Float8Rows
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu.float8 import store_rows
from bert_parity.kernels.cpu.numeric import drop_rows, load, rounded


def _spare(sequences: Sequences | None) -> slice:
    return slice(0, 0) if sequences is None else slice(int(sequences.host_offsets()[-2]), None)


def forward(
    x: Buffer,
    gain: Buffer,
    bias: Buffer | None,
    eps: float,
    dropout: Dropout | None,
    residual: Buffer | None,
    sequences: Sequences | None,
    *,
    out: Buffer,
    summed: Buffer | None,
    statistics: Buffer,
    float8: Float8Rows | None,
) -> None:
    values = drop_rows(load(x), dropout) if dropout else load(x)
    if residual:
        values += load(residual)
    values = rounded(values, x.dtype)
    mean = values.mean(axis=1, keepdims=True)
    centered = values - mean
    inverse = 1 / np.sqrt(np.square(centered).mean(axis=1, keepdims=True) + np.float32(eps))
    out.array()[...] = centered * inverse * load(gain) + (load(bias) if bias else 0)
    statistics.array()[...] = np.hstack([mean, inverse])
    if summed:
        summed.array()[...] = values
    for result in filter(None, (out, statistics, summed)):
        result.array()[_spare(sequences)] = 0
    if float8:
        round_rows(out, float8=float8)


def round_rows(x: Buffer, *, float8: Float8Rows) -> None:
    store_rows(float8, load(x))


def backward(
    d_out: Buffer,
    summed: Buffer,
    statistics: Buffer,
    gain: Buffer,
    dropout: Dropout | None,
    sequences: Sequences | None,
    d_skip: Buffer | None,
    *,
    d_summed: Buffer,
    d_x: Buffer | None,
    d_gain: Buffer,
    d_bias: Buffer,
    float8: Float8Rows | None,
) -> None:
    mean, inverse = np.hsplit(load(statistics), 2)
    normalized, upstream = (load(summed) - mean) * inverse, load(d_out)
    normalized[_spare(sequences)] = upstream[_spare(sequences)] = 0
    d_gain.array()[...] = (upstream * normalized).sum(axis=0, dtype=np.float64)
    d_bias.array()[...] = upstream.sum(axis=0, dtype=np.float64)
    upstream *= load(gain)
    along = (upstream * normalized).mean(axis=1, keepdims=True)
    values = (upstream - upstream.mean(axis=1, keepdims=True) - normalized * along) * inverse
    if d_skip:
        values += load(d_skip)
        values[_spare(sequences)] = 0
    d_summed.array()[...] = values
    if dropout and d_x:
        d_x.array()[...] = drop_rows(values, dropout)
    if float8:
        round_rows(d_x or d_summed, float8=float8)
