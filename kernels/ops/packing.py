"""From padded batches to packed rows and back. Nothing here waits for the device."""

from __future__ import annotations

from typing import NamedTuple

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu import packing as cpu
from bert_parity.kernels.cuda.rows import packing as cuda
from bert_parity.kernels.ops.checks import MAX_EXTENT, require, require_matrix
from bert_parity.kernels.ops.convert import convert


class MaskIndex(NamedTuple):
    """All int32."""

    offsets: Buffer
    """[B + 1] cumulative lengths."""
    to_packed: Buffer
    """[B * S]: for `gather_rows`, the padded row that each packed row comes from; then -1."""
    to_padded: Buffer
    """[B * S]: for `gather_rows`, the packed row that each padded row comes from, or -1."""
    counts: Buffer
    """[4]: how many entries are kept, are 1, are at most -1000, and are none of 0, 1 and at most -1000."""


def index_mask(ctx: Context, mask: Buffer, additive: bool | None = False) -> MaskIndex:
    """Index a [B, S] mask of any dtype, which may have holes.

    An additive mask keeps its zeros, and any other its non-zeros. With `additive=None` it counts as
    additive if an entry is at most -1000. `counts` lets the caller refuse a mask that is neither.
    """
    if len(mask.shape) != 2 or mask.size > MAX_EXTENT or mask.dtype not in NUMPY_DTYPES:
        raise ValueError(f"the mask is {mask.dtype} {list(mask.shape)}, expected numbers as [batch, length]")
    if mask.strides is not None or mask.device != ctx.device:
        mask = convert(ctx, mask, "float32")
    sizes = mask.shape[0] + 1, mask.size, mask.size, 4
    index = MaskIndex(*(ctx.empty((size,), "int32") for size in sizes))
    ctx.run(cpu.index_mask, cuda.index_mask, mask, additive, **index._asdict())
    return index


def gather_rows(ctx: Context, x: Buffer, index: Buffer, rows: int | None = None) -> Buffer:
    """`x[index[:rows]]`, with zeros where an index lies outside `x`. This is both pad and unpad."""
    width = require_matrix(ctx, "the input", x)[1]
    require(ctx, "the index", index, (index.size,), "int32")
    rows = index.size if rows is None else rows
    if not 0 <= rows <= min(index.size, MAX_EXTENT):
        raise ValueError(f"cannot take {rows} rows with an index of {index.size}")
    out = ctx.empty((rows, width), x.dtype)
    ctx.run(cpu.gather_rows, cuda.gather_rows, x, index, out=out)
    return out


def _plan(ctx: Context, offsets: Buffer | None, count: int, rows: int) -> Sequences:
    if min(count, rows) < 0 or Sequences.table_size(count, rows) > MAX_EXTENT:
        raise ValueError(f"cannot plan {count} sequences in {rows} rows")
    sequences = Sequences(ctx.empty((Sequences.table_size(count, rows),), "int32"), count, rows)
    ctx.run(cpu.plan, cuda.plan, offsets, sequences=sequences)
    return sequences


def plan_sequences(ctx: Context, offsets: Buffer, rows: int) -> Sequences:
    """Plan a batch, once for all layers, from its [B + 1] cumulative lengths of any integer dtype.

    Offsets must start at 0, never fall, and end at `rows` or before. Bad ones on the host are refused.
    Reading those on a device would stall it, so they are clamped into that form instead.
    """
    if len(offsets.shape) != 1 or offsets.size == 0 or "int" not in offsets.dtype:
        raise ValueError(f"offsets are {offsets.dtype} {list(offsets.shape)}, expected batch + 1 integers")
    if offsets.device is None:
        values = offsets.array()
        if values[0] != 0 or values[-1] > rows or (values[1:] < values[:-1]).any():
            raise ValueError(f"offsets must rise from 0 to at most {rows}, the number of rows: {values}")
    return _plan(ctx, convert(ctx, offsets, "int32"), offsets.size - 1, rows)


def uniform_sequences(ctx: Context, count: int, length: int) -> Sequences:
    """Plan `count` sequences of the same length."""
    return _plan(ctx, None, count, count * length)
