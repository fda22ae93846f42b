"""Copies and matrix products over the views of kernels/core/views.py."""

from __future__ import annotations

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.cpu import strided as cpu
from bert_parity.kernels.cuda.gemm import strided as cuda
from bert_parity.kernels.ops.checks import MAX_EXTENT, require_device, require_float


def require_view(ctx: Context, name: str, view: Buffer, shape: tuple[int, ...], dtype: str) -> None:
    if view.shape != shape or max(shape) > MAX_EXTENT:
        raise ValueError(f"{name} has shape {list(view.shape)}, expected {list(shape)}")
    if view.dtype != dtype:
        raise TypeError(f"{name} is {view.dtype}, expected {dtype}")
    require_float(name, dtype)
    require_device(ctx, name, view)
    if min(view.strides or (0,)) < 0:
        raise ValueError(f"{name} has a negative stride")


def copy_into(ctx: Context, source: Buffer, target: Buffer, scale: float = 1.0) -> None:
    """`target[...] = source * scale`, for two views of one shape and float dtype that do not overlap."""
    if not 1 <= len(target.shape) <= cuda.MAX_RANK:
        raise ValueError(f"a copy takes 1 to {cuda.MAX_RANK} dimensions, not {len(target.shape)}")
    require_view(ctx, "the copy's source", source, target.shape, target.dtype)
    require_view(ctx, "the copy's target", target, target.shape, target.dtype)
    ctx.run(cpu.copy, cuda.copy, source, scale, target=target)


def batched_product(ctx: Context, a: Buffer, b: Buffer, into: Buffer, scale: float = 1.0) -> None:
    """`into[...] = scale * a @ b` over [batch, heads, rows, columns] views. `into` has any float dtype."""
    if not len(a.shape) == len(b.shape) == 4:
        raise ValueError(f"a batched product takes 4 dimensions, not {list(a.shape)} and {list(b.shape)}")
    require_view(ctx, "the left factor", a, a.shape, a.dtype)
    require_view(ctx, "the right factor", b, (*a.shape[:2], a.shape[3], b.shape[3]), a.dtype)
    require_view(ctx, "the product", into, (*a.shape[:3], b.shape[3]), into.dtype)
    ctx.run(cpu.batched_product, cuda.batched_product, a, b, scale, out=into)
