"""Attention's probabilities and masks as tensors in memory, for interfaces that show them to the caller.

Scores and probabilities are [batch, heads, queries, keys]. keep_bits.py defines the packed masks.
"""

from __future__ import annotations

import math

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.keep_bits import byte_count, wide_threshold
from bert_parity.kernels.core.views import broadcast
from bert_parity.kernels.cpu import probabilities as cpu
from bert_parity.kernels.cuda.attention import probabilities as cuda
from bert_parity.kernels.ops.checks import MAX_EXTENT, active_dropout, require, require_device, require_float
from bert_parity.kernels.ops.convert import convert
from bert_parity.kernels.ops.strided import require_view


def _require_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 4 or max(shape) > MAX_EXTENT:
        raise ValueError(f"the scores have shape {list(shape)}, expected [batch, heads, queries, keys]")


def _require_scores(ctx: Context, name: str, scores: Buffer, bits: Buffer) -> None:
    _require_shape(scores.shape)
    require(ctx, name, scores, scores.shape, "float32")
    require(ctx, "the dropout mask", bits, (byte_count(scores.size),), "uint8")


def hiding_mask(ctx: Context, flags: Buffer) -> Buffer:
    """An additive float32 mask from one of any dtype and strides: minus infinity where that is not zero."""
    flags = convert(ctx, flags, "float32")
    out = ctx.empty(flags.shape, "float32")
    ctx.run(cpu.hiding_mask, cuda.hiding_mask, flags, out=out)
    return out


def attention_factors(ctx: Context, heads: int, queries: int, keys: int, dropout: Dropout | None) -> Buffer:
    """What `attention` multiplies its first sequence's probabilities by: float32 [heads, queries, keys]."""
    _require_shape((1, heads, queries, keys))
    out = ctx.empty((heads, queries, keys), "float32")
    ctx.run(cpu.attention_factors, cuda.attention_factors, active_dropout(ctx, dropout, queries), out=out)
    return out


def draw_keep_bits(ctx: Context, shape: tuple[int, ...], probability: float, key: int | Buffer) -> Buffer:
    """A fresh packed mask."""
    _require_shape(shape)
    wide_threshold(probability)
    active_dropout(ctx, Dropout(1.0, key), 0)  # checks the key, at a rate that cannot round to nothing
    bits = ctx.empty((byte_count(math.prod(shape)),), "uint8")
    ctx.run(cpu.draw_keep_bits, cuda.draw_keep_bits, shape, probability, key, bits=bits)
    return bits


def copy_keep_bits(ctx: Context, shape: tuple[int, ...], given: Buffer) -> Buffer:
    """A caller's packed mask, which may be a strided vector, in memory of its own."""
    count = byte_count(math.prod(shape))
    if given.dtype != "uint8":
        raise TypeError(
            f"the dropout mask is {given.dtype}, expected uint8 with one bit for each probability"
        )
    if given.shape != (count,):
        raise ValueError(f"the dropout mask has shape {list(given.shape)}; {list(shape)} bits take [{count}]")
    require_device(ctx, "the dropout mask", given)
    bits = ctx.empty((count,), "uint8")
    ctx.run(cpu.copy_keep_bits, cuda.copy_keep_bits, given, bits=bits)
    return bits


def softmax_dropout(
    ctx: Context, scores: Buffer, mask: Buffer, bits: Buffer, scale: float, dtypes: tuple[str, str]
) -> tuple[Buffer, Buffer]:
    """`P = softmax(scores + mask)` and `P * bits * scale`, in the two `dtypes`.

    `scores` is float32. `mask` has any float dtype and strides, and any of its sizes may be 1. A query with
    no visible key gives zeros.
    """
    _require_scores(ctx, "the scores", scores, bits)
    mask = broadcast(mask, scores.shape)
    require_view(ctx, "the mask", mask, scores.shape, mask.dtype)
    for dtype in dtypes:
        require_float("the probabilities", dtype)
    probabilities, dropped = (ctx.empty(scores.shape, dtype) for dtype in dtypes)
    ctx.run(
        cpu.softmax, cuda.softmax, scores, mask, bits, scale, probabilities=probabilities, dropped=dropped
    )
    return probabilities, dropped


def softmax_dropout_gradient(
    ctx: Context, d_dropped: Buffer, probabilities: Buffer, bits: Buffer, scale: float, dtype: str
) -> Buffer:
    """The scores' gradient in `dtype`, from the float32 gradient of the dropped probabilities."""
    _require_scores(ctx, "the probabilities' gradient", d_dropped, bits)
    require(ctx, "the probabilities", probabilities, d_dropped.shape, probabilities.dtype)
    require_float("the probabilities", probabilities.dtype)
    require_float("the scores' gradient", dtype)
    out = ctx.empty(d_dropped.shape, dtype)
    ctx.run(cpu.softmax_gradient, cuda.softmax_gradient, d_dropped, probabilities, bits, scale, out=out)
    return out
