"""Multi-head attention over packed sequences. No score matrix reaches device memory.

`mask` is float32 [batch, heads, queries, keys], where any size may be 1. It is added to the scaled scores, is
indexed by position in the sequence, and gets no gradient. A query with no visible key gives zeros, and so
do spare rows, whatever they hold.
"""

from __future__ import annotations

import math

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer, Heads
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.scores import Scores
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu import attention as cpu
from bert_parity.kernels.cuda.attention import attention as cuda
from bert_parity.kernels.ops.checks import active_dropout, require, require_matrix, require_sequences

MAX_HEAD_SIZE = 128


def _require_heads(ctx: Context, name: str, heads: Heads, like: Heads, rows: int) -> None:
    width = require_matrix(ctx, name, heads.buffer)[1]
    require(ctx, name, heads.buffer, (rows, width), like.buffer.dtype)
    if (heads.count, heads.size) != (like.count, like.size):
        raise ValueError(f"{name} has {heads.count} heads of {heads.size}, not {like.count} of {like.size}")
    end = heads.offset + (heads.count - 1) * heads.stride + heads.size
    if min(heads.count, heads.size) < 1 or heads.offset < 0 or heads.stride < heads.size or end > width:
        raise ValueError(f"the heads of {name} do not fit its rows of {width} elements")


def _require_mask(ctx: Context, mask: Buffer, heads: int, queries: Sequences, keys: Sequences) -> None:
    if len(mask.shape) != 4 or mask.shape[0] not in (1, queries.count) or mask.shape[1] not in (1, heads):
        raise ValueError(
            f"the mask has shape {list(mask.shape)}, expected [{queries.count}, {heads}, queries, keys] "
            "or 1 in place of any of those"
        )
    require(ctx, "the mask", mask, mask.shape, "float32")
    for extent, sequences in zip(mask.shape[2:], (queries, keys), strict=True):
        # Lengths on a device cannot be read without stalling it. There the mask's last entry repeats.
        spans = sequences.host_spans() if ctx.device is None else []
        longest = max((span.stop - span.start for span in spans), default=min(sequences.rows, 1))
        if extent != 1 and extent < longest:
            raise ValueError(f"the mask's shape {list(mask.shape)} is too small for {longest} tokens")


def _scores(
    ctx: Context,
    qkv: tuple[Heads, Heads, Heads],
    queries: Sequences,
    keys: Sequences | None,
    scale: float | None,
    mask: Buffer | None,
    dropout: Dropout | None,
) -> Scores:
    query, key, value = qkv
    keys = keys or queries
    if keys.count != queries.count:
        raise ValueError(f"there are {queries.count} query sequences but {keys.count} key sequences")
    if query.size > MAX_HEAD_SIZE:
        raise ValueError(f"attention takes heads of at most {MAX_HEAD_SIZE} elements, not {query.size}")
    _require_heads(ctx, "the query", query, query, queries.rows)
    _require_heads(ctx, "the key", key, query, keys.rows)
    _require_heads(ctx, "the value", value, query, keys.rows)
    require_sequences(ctx, "the query sequences", queries, queries.rows)
    require_sequences(ctx, "the key sequences", keys, keys.rows)
    if mask is not None:
        _require_mask(ctx, mask, query.count, queries, keys)
    scale = 1 / math.sqrt(query.size) if scale is None else scale
    if not 0 < scale < math.inf:
        raise ValueError(f"the attention scale must be positive and finite, not {scale}")
    return Scores(queries, keys, scale, mask, active_dropout(ctx, dropout, queries.rows))


def attention(
    ctx: Context,
    query: Heads,
    key: Heads,
    value: Heads,
    queries: Sequences,
    keys: Sequences | None = None,
    *,
    scale: float | None = None,
    mask: Buffer | None = None,
    dropout: Dropout | None = None,
) -> tuple[Buffer, Buffer]:
    """The context, [query rows, heads * size], and float32 [heads, query rows, 2] statistics for backward.

    `keys` defaults to `queries`, and `scale` to 1 / sqrt(size).
    """
    scores = _scores(ctx, (query, key, value), queries, keys, scale, mask, dropout)
    context = ctx.empty((queries.rows, query.count * query.size), query.buffer.dtype)
    statistics = ctx.empty((query.count, queries.rows, 2), "float32")
    ctx.run(cpu.forward, cuda.forward, query, key, value, scores, context=context, statistics=statistics)
    return context, statistics


def attention_gradient(
    ctx: Context,
    d_context: Buffer,
    context: Buffer,
    statistics: Buffer,
    query: Heads,
    key: Heads,
    value: Heads,
    queries: Sequences,
    keys: Sequences | None = None,
    *,
    into: tuple[Heads, ...],
    scale: float | None = None,
    mask: Buffer | None = None,
    dropout: Dropout | None = None,
) -> None:
    """Write the gradients of query, key and value to the three `into`, which may share a buffer."""
    scores = _scores(ctx, (query, key, value), queries, keys, scale, mask, dropout)
    shape, dtype = (queries.rows, query.count * query.size), query.buffer.dtype
    require(ctx, "the context", context, shape, dtype)
    require(ctx, "the context's gradient", d_context, shape, dtype)
    require(ctx, "the statistics", statistics, (query.count, queries.rows, 2), "float32")
    d_query, d_key, d_value = into
    _require_heads(ctx, "the query's gradient", d_query, query, queries.rows)
    _require_heads(ctx, "the key's gradient", d_key, query, scores.keys.rows)
    _require_heads(ctx, "the value's gradient", d_value, query, scores.keys.rows)
    inputs = d_context, context, statistics, query, key, value, scores
    ctx.run(cpu.backward, cuda.backward, *inputs, d_query=d_query, d_key=d_key, d_value=d_value)
