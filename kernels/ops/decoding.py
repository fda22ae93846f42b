"""Attention of one new token for each sequence, over one layer's cached keys and values.

Positions and lengths are read on the device, so one CUDA graph serves every step. There they are clamped to
the cache, since reading them would stall it; bad ones on the host are refused.
"""

from __future__ import annotations

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cpu import decoding as cpu
from bert_parity.kernels.cuda.attention import decoding as cuda
from bert_parity.kernels.ops.checks import MAX_EXTENT, require, require_matrix

MAX_HEAD_SIZE = 256


def _context_for(ctx: Context, rows: Buffer, parts: int, heads: int, cache: Buffer, layer: int) -> Buffer:
    batch, width = require_matrix(ctx, "the projections", rows)
    if heads < 1 or width % (parts * heads) or width // (parts * heads) > MAX_HEAD_SIZE:
        raise ValueError(
            f"rows of {width} are not {parts} x {heads} heads of at most {MAX_HEAD_SIZE} elements"
        )
    if len(cache.shape) != 5 or max(cache.shape) > MAX_EXTENT or not 0 <= layer < cache.shape[0]:
        raise ValueError(f"a cache of shape {list(cache.shape)} has no layer {layer}")
    return ctx.empty((batch, width // parts), rows.dtype)


def _require_range(name: str, values: Buffer, most: int) -> None:
    if values.device is None and ((values.array() < 0) | (values.array() > most)).any():
        raise ValueError(f"{name} must lie between 0 and {most}: {values.array()}")


def set_position(ctx: Context, position: Buffer, value: int) -> None:
    """Write the one int32 that `attend_to_steps` reads, in stream order."""
    require(ctx, "the position", position, (1,), "int32")
    if not 0 <= value <= MAX_EXTENT:
        raise ValueError(f"a position must lie between 0 and {MAX_EXTENT}, not {value}")
    ctx.run(cpu.set_position, cuda.set_position, value, position=position)


def attend_to_steps(
    ctx: Context, qkv: Buffer, heads: int, cache: Buffer, layer: int, position: Buffer
) -> Buffer:
    """Store this step's key and value at `position`, and attend to them and to all before.

    `qkv` is [batch, 3 * width], and `cache` [layers, 2, capacity, batch, width].
    """
    context = _context_for(ctx, qkv, 3, heads, cache, layer)
    layers, _, capacity = cache.shape[:3]
    require(ctx, "the self cache", cache, (layers, 2, max(capacity, 1), *context.shape), qkv.dtype)
    require(ctx, "the position", position, (1,), "int32")
    _require_range("the position", position, capacity - 1)
    inputs = qkv, heads, layer, position
    ctx.run(cpu.attend_to_steps, cuda.attend_to_steps, *inputs, cache=cache, context=context)
    return context


def attend_to_memory(
    ctx: Context, query: Buffer, heads: int, cache: Buffer, layer: int, lengths: Buffer, longest: int
) -> Buffer:
    """Attend to each sequence's first `lengths` rows, at most `longest`. A length of 0 gives zeros.

    `query` is [batch, width], and `cache` [layers, 2, batch, capacity, width]. Later rows are never read.
    """
    context = _context_for(ctx, query, 1, heads, cache, layer)
    (batch, width), layers, capacity = context.shape, cache.shape[0], cache.shape[3]
    require(ctx, "the memory cache", cache, (layers, 2, batch, capacity, width), query.dtype)
    require(ctx, "the memory lengths", lengths, (batch,), "int32")
    if not 0 <= longest <= capacity:
        raise ValueError(f"the memory cache holds {capacity} rows of each sequence, not {longest}")
    _require_range("the memory lengths", lengths, longest)
    inputs = query, heads, layer, cache, lengths, longest
    ctx.run(cpu.attend_to_memory, cuda.attend_to_memory, *inputs, context=context)
    return context
