"""From token ids to the sum of their embeddings, and from that sum's gradient to the tables'."""

from __future__ import annotations

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import LOOKUP_WIDTH, TOKEN_COUNTS, MaskIndex, TokenIds
from bert_parity.kernels.cpu import embedding as cpu
from bert_parity.kernels.cuda.rows import embedding as cuda
from bert_parity.kernels.ops.checks import MAX_EXTENT, require, require_device, require_float, require_matrix
from bert_parity.kernels.ops.packing import empty_index, readable_mask, require_room


def index_tokens(
    ctx: Context, ids: TokenIds, mask: Buffer | None, into: tuple[MaskIndex, Buffer] | None = None
) -> tuple[MaskIndex, Buffer]:
    """`index_mask` of a mask that keeps its non-zeros, and the lookups of the kept tokens.

    Those are packed: a row for each entry of `to_packed`, with zeros in the spare ones. A bad id becomes -1.
    """
    shape = ids.words.shape
    for name, given in (("word", ids.words), ("token type", ids.types), ("position", ids.positions)):
        if given:
            if len(shape) != 2 or given.shape != shape or given.dtype not in ("int32", "int64"):
                raise ValueError(
                    f"the {name} ids are {given.dtype} {list(given.shape)}, expected [batch, length] integers"
                )
            require_device(ctx, f"a tensor of {name} ids", given)
    batch, length = shape
    if batch * length > MAX_EXTENT or (mask and mask.shape != shape):
        raise ValueError(f"ids of shape {list(shape)} are too many, or their mask has another shape")
    mask = mask and readable_mask(ctx, mask)
    index, lookups = into or (
        empty_index(ctx, batch, length, TOKEN_COUNTS),
        ctx.empty((batch * length, LOOKUP_WIDTH), "int32"),
    )
    require_room(index, batch, length, TOKEN_COUNTS)
    require(ctx, "the lookups", lookups, (index.to_packed.shape[0], LOOKUP_WIDTH), "int32")
    ctx.run(cpu.index_tokens, cuda.index_tokens, ids, mask, index=index, lookups=lookups)
    return index, lookups


def embed(ctx: Context, lookups: Buffer, words: Buffer, *others: Buffer | None) -> Buffer:
    """The sum of each token's rows, rounded once. An id outside its table gives NaN.

    `others` are the tables for the further columns of the lookups, of which any may be absent.
    """
    width = require_matrix(ctx, "the word table", words)[1]
    if len(others) >= LOOKUP_WIDTH:
        raise ValueError(f"a token has {LOOKUP_WIDTH} lookups, too few for {1 + len(others)} tables")
    for name, table in zip(
        ("the token type table", "the position table", "the task table"), others, strict=False
    ):
        if table:
            require(ctx, name, table, (require_matrix(ctx, name, table)[0], width), words.dtype)
    require(ctx, "the lookups", lookups, (*lookups.shape[:1], LOOKUP_WIDTH), "int32")
    out = ctx.empty((lookups.shape[0], width), words.dtype)
    ctx.run(cpu.embed, cuda.embed, lookups, (words, *others), out=out)
    return out


def sum_by_id(
    ctx: Context, x: Buffer, ids: Buffer, count: int, dtype: str, skipped: int | None = None
) -> Buffer:
    """[count, width], whose row `i` is the sum of the rows of `x` that have id `i`: a lookup's gradient.

    `ids` is int32, of any stride. Row `skipped` stays zero. The sums are float32 and in a fixed order.
    """
    rows, width = require_matrix(ctx, "the rows", x)
    if ids.shape != (rows,) or ids.dtype != "int32" or not 0 <= count <= MAX_EXTENT:
        raise ValueError(f"cannot sum {rows} rows into {count} by ids of {ids.dtype} {list(ids.shape)}")
    require_device(ctx, "the ids", ids)
    require_float("the sums", dtype)
    out = ctx.empty((count, width), dtype)
    ctx.run(cpu.sum_by_id, cuda.sum_by_id, x, ids, skipped, out=out)
    return out
