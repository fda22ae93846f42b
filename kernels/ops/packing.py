"""From padded batches to packed rows and back. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Sequence

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import NUMPY_DTYPES, Buffer
from bert_parity.kernels.core.indices import MASK_COUNTS, MaskIndex, RowSource
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu import packing as cpu
from bert_parity.kernels.cuda.rows import packing as cuda
from bert_parity.kernels.ops.checks import MAX_EXTENT, require_contiguous
from bert_parity.kernels.ops.convert import convert


def readable_mask(ctx: Context, mask: Buffer) -> Buffer:
    if len(mask.shape) != 2 or mask.size > MAX_EXTENT or mask.dtype not in NUMPY_DTYPES:
        raise ValueError(f"the mask is {mask.dtype} {list(mask.shape)}, expected numbers as [batch, length]")
    return mask if mask.strides is None and mask.device == ctx.device else convert(ctx, mask, "float32")


def empty_index(ctx: Context, batch: int, length: int, counts: int) -> MaskIndex:
    return MaskIndex(
        *[ctx.empty((size,), "int32") for size in (batch + 1, batch * length, batch * length, counts)]
    )


def require_room(index: MaskIndex, batch: int, length: int, counts: int) -> None:
    if index.offsets.size <= batch or index.to_padded.size != batch * length or index.counts.size < counts:
        raise ValueError(f"the index was not made for a batch of {batch} x {length}")


def index_mask(
    ctx: Context, mask: Buffer, additive: bool | None = False, into: MaskIndex | None = None
) -> MaskIndex:
    """Index a [B, S] mask of any dtype, which may have holes.

    An additive mask keeps its zeros, and any other its non-zeros. With `additive=None` it counts as
    additive if an entry is at most -1000. `counts` lets the caller refuse a mask that is neither.
    """
    mask = readable_mask(ctx, mask)
    batch, length = mask.shape
    index = into or empty_index(ctx, batch, length, MASK_COUNTS)
    require_room(index, batch, length, MASK_COUNTS)
    ctx.run(cpu.index_mask, cuda.index_mask, mask, additive, index=index)
    return index


def copy_rows(ctx: Context, sources: Sequence[RowSource], outs: Sequence[Buffer]) -> None:
    """Fill each matrix of `outs` from its source, all in one launch. They need no alignment."""
    for rows, out in zip(sources, outs, strict=True):
        if len(out.shape) != 2 or out.shape[0] > MAX_EXTENT or out.itemsize < 2:
            raise ValueError(f"cannot copy rows to {out.dtype} {list(out.shape)}")
        require_contiguous(ctx, "the copy", out)
        if source := rows.source:
            if source.shape[1:] != out.shape[1:] or source.dtype != out.dtype:
                raise ValueError(f"the rows of {source.dtype} {list(source.shape)} do not fit their copy")
            require_contiguous(ctx, "the rows", source)
        if rows.index:
            if rows.index.dtype != "int32":
                raise TypeError(f"the index is {rows.index.dtype}, expected int32")
            require_contiguous(ctx, "the index", rows.index)
    ctx.run(cpu.copy_rows, cuda.copy_rows, tuple(sources), outs=tuple(outs))


def gather_rows(ctx: Context, x: Buffer, index: Buffer, rows: int | None = None) -> Buffer:
    """`x[index[:rows]]`, with zeros where an index lies outside `x`. This is both pad and unpad."""
    rows = index.size if rows is None else rows
    if not 0 <= rows <= index.size:
        raise ValueError(f"cannot take {rows} rows with an index of {index.size}")
    out = ctx.empty((rows, *x.shape[1:]), x.dtype)
    copy_rows(ctx, [RowSource(x, index)], [out])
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
