"""Multi-head attention over packed sequences. No score matrix reaches device memory.

`mask` is float32 [batch, heads, queries, keys], where any size may be 1. It is added to the scaled scores, is
indexed by position in the sequence, and gets no gradient. A query with no visible key gives zeros, and so
do spare rows, whatever they hold.

`window` hides keys that are further than that from their query. It, `bias` and `rotation` are for
self-attention, and go by the distances that the sequences' origins give.
"""

from __future__ import annotations

import itertools
import math

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer, Heads
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.positions import MOST_BUCKETS, RelativeBias, Rotation
from bert_parity.kernels.core.scores import Scores
from bert_parity.kernels.core.sequences import Sequences
from bert_parity.kernels.cpu import attention as cpu
from bert_parity.kernels.cuda.attention import attention as cuda
from bert_parity.kernels.ops.checks import (
    active_dropout,
    require,
    require_float,
    require_matrix,
    require_rotation,
    require_sequences,
)

MAX_HEAD_SIZE = 128
_FURTHEST_BUCKET = 2**16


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


def _require_bias(ctx: Context, bias: RelativeBias, heads: int) -> None:
    starts = bias.starts
    rises = starts[:1] == (0,) and all(a <= b for a, b in itertools.pairwise(starts))
    if not rises or 2 * len(starts) > MOST_BUCKETS or starts[-1] > _FURTHEST_BUCKET:
        raise ValueError(
            f"a relative bias takes up to {MOST_BUCKETS // 2} buckets each way, whose starts rise from 0 to "
            f"at most {_FURTHEST_BUCKET}, not {starts}"
        )
    require_float("the relative bias", bias.table.dtype)
    require(ctx, "the relative bias", bias.table, (2 * len(starts), heads), bias.table.dtype)


def _scores(
    ctx: Context,
    qkv: tuple[Heads, Heads, Heads],
    queries: Sequences,
    keys: Sequences | None,
    scale: float | None,
    mask: Buffer | None,
    dropout: Dropout | None,
    window: int | None,
    bias: RelativeBias | None,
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
    if (window is not None or bias) and keys != queries:
        raise ValueError("a window or a relative bias needs the same sequences for queries and keys")
    if window is not None and window < 0:
        raise ValueError(f"the window must not be negative, but is {window}")
    if bias:
        _require_bias(ctx, bias, query.count)
    return Scores(queries, keys, scale, mask, active_dropout(ctx, dropout, queries.rows), window, bias)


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
    window: int | None = None,
    bias: RelativeBias | None = None,
) -> tuple[Buffer, Buffer]:
    """The context, [query rows, heads * size], and float32 [heads, query rows, 2] statistics for backward.

    `keys` defaults to `queries`, and `scale` to 1 / sqrt(size).
    """
    scores = _scores(ctx, (query, key, value), queries, keys, scale, mask, dropout, window, bias)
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
    window: int | None = None,
    bias: RelativeBias | None = None,
    rotation: Rotation | None = None,
) -> Buffer | None:
    """Write the gradients of query, key and value to the three `into`, which may share a buffer.

    If `rotation` made the query and the key, theirs are the gradients from before it. Returns the gradient
    of the bias's table, in that table's dtype.
    """
    scores = _scores(ctx, (query, key, value), queries, keys, scale, mask, dropout, window, bias)
    shape, dtype = (queries.rows, query.count * query.size), query.buffer.dtype
    require(ctx, "the context", context, shape, dtype)
    require(ctx, "the context's gradient", d_context, shape, dtype)
    require(ctx, "the statistics", statistics, (query.count, queries.rows, 2), "float32")
    d_query, d_key, d_value = into
    _require_heads(ctx, "the query's gradient", d_query, query, queries.rows)
    _require_heads(ctx, "the key's gradient", d_key, query, scores.keys.rows)
    _require_heads(ctx, "the value's gradient", d_value, query, scores.keys.rows)
    if rotation:
        for sequences in (queries, scores.keys):
            require_rotation(ctx, rotation, sequences.rows, query.size, dtype)
    d_bias = ctx.empty(bias.table.shape, bias.table.dtype) if bias else None
    inputs = d_context, context, statistics, query, key, value, scores, rotation
    ctx.run(
        cpu.backward, cuda.backward, *inputs, d_query=d_query, d_key=d_key, d_value=d_value, d_bias=d_bias
    )
    return d_bias
