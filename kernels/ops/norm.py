"""Dropout-add-LayerNorm over the rows of a matrix. The spare rows of `sequences` give zeros, both ways."""

from __future__ import annotations

from typing import NamedTuple

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.float8 import Float8Rows
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu import norm as cpu
from bert_parity.kernels.cuda.rows import norm as cuda
from bert_parity.kernels.ops.checks import (
    active_dropout,
    require,
    require_float,
    require_float8_rows,
    require_matrix,
    require_sequences,
)

MAX_WIDTH = 8192


class Normalized(NamedTuple):
    out: Buffer
    summed: Buffer
    """The norm's input, `residual + dropout(x)`; `x` itself if there is neither."""
    statistics: Buffer
    """float32 [rows, 2]: each row's mean and inverse standard deviation."""


class NormGradients(NamedTuple):
    summed: Buffer
    """The gradient of the norm's input, and so of the residual."""
    x: Buffer
    """The same after dropout; the same buffer without it."""
    gain: Buffer
    bias: Buffer


def _require_rows(ctx: Context, x: Buffer, gain: Buffer, sequences: Sequences | None) -> tuple[int, int]:
    rows, width = require_matrix(ctx, "the norm's input", x)
    if width > MAX_WIDTH:
        raise ValueError(f"LayerNorm takes rows of at most {MAX_WIDTH} elements, not {width}")
    require(ctx, "the norm's gain", gain, (width,), x.dtype)
    require_sequences(ctx, "the sequences", sequences, rows)
    return rows, width


def layer_norm(
    ctx: Context,
    x: Buffer,
    gain: Buffer,
    bias: Buffer | None,
    eps: float,
    *,
    dropout: Dropout | None = None,
    residual: Buffer | None = None,
    sequences: Sequences | None = None,
    float8: Float8Rows | None = None,
) -> Normalized:
    """`LayerNorm(residual + dropout(x))`, with biased variance and `eps` inside the root.

    The result is also written to `float8`.
    """
    require_float8_rows(ctx, float8, x.shape)
    rows, width = _require_rows(ctx, x, gain, sequences)
    require(ctx, "the norm's bias", bias, (width,), x.dtype)
    require(ctx, "the residual", residual, x.shape, x.dtype)
    if not eps >= 0:
        raise ValueError(f"LayerNorm's eps must not be negative, but is {eps}")
    dropout = active_dropout(ctx, dropout, rows)
    summed = ctx.empty(x.shape, x.dtype) if dropout or residual else None
    out, statistics = ctx.empty(x.shape, x.dtype), ctx.empty((rows, 2), "float32")
    inputs = x, gain, bias, eps, dropout, residual, sequences
    ctx.run(cpu.forward, cuda.forward, *inputs, out=out, summed=summed, statistics=statistics, float8=float8)
    return Normalized(out, summed or x, statistics)


def round_rows(ctx: Context, x: Buffer, float8: Float8Rows) -> None:
    """Write `x` to `float8`, with the bits that a norm would give it there."""
    if require_matrix(ctx, "the rows", x)[1] > MAX_WIDTH:
        raise ValueError(f"float8 takes rows of at most {MAX_WIDTH} elements, not {x.shape[1]}")
    require_float8_rows(ctx, float8, x.shape)
    ctx.run(cpu.round_rows, cuda.round_rows, x, float8=float8)


def layer_norm_gradient(
    ctx: Context,
    d_out: Buffer,
    summed: Buffer,
    statistics: Buffer,
    gain: Buffer,
    *,
    dropout: Dropout | None = None,
    sequences: Sequences | None = None,
    d_skip: Buffer | None = None,
    dtype: str | None = None,
    bias_dtype: str | None = None,
    float8: Float8Rows | None = None,
) -> NormGradients:
    """The gradients of `layer_norm`; the gain's in `dtype` and the bias's in `bias_dtype`.

    `d_skip` is what the norm's input gets by another path, as in a pre-norm block. It is added to that
    input's gradient, before the dropout. The gradient after the dropout is also written to `float8`.
    """
    require_float8_rows(ctx, float8, summed.shape)
    rows, width = _require_rows(ctx, summed, gain, sequences)
    require(ctx, "the output gradient", d_out, summed.shape, summed.dtype)
    require(ctx, "the skip path's gradient", d_skip, summed.shape, summed.dtype)
    require(ctx, "the statistics", statistics, (rows, 2), "float32")
    dtype = dtype or summed.dtype
    require_float("the gain's gradient", dtype)
    require_float("the bias gradient", bias_dtype or dtype)
    dropout = active_dropout(ctx, dropout, rows)
    d_summed = ctx.empty(summed.shape, summed.dtype)
    d_x = ctx.empty(summed.shape, summed.dtype) if dropout else None
    d_gain, d_bias = ctx.empty((width,), dtype), ctx.empty((width,), bias_dtype or dtype)
    inputs = d_out, summed, statistics, gain, dropout, sequences, d_skip
    ctx.run(
        cpu.backward,
        cuda.backward,
        *inputs,
        d_summed=d_summed,
        d_x=d_x,
        d_gain=d_gain,
        d_bias=d_bias,
        float8=float8,
    )
    return NormGradients(d_summed, d_x or d_summed, d_gain, d_bias)
