"""Bringing a framework's tensor into the form that the other ops take."""

from __future__ import annotations

from collections.abc import Sequence

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import FLOAT_DTYPES, NUMPY_DTYPES, Buffer
from bert_parity.kernels.cpu import convert as cpu
from bert_parity.kernels.cuda.rows import convert as cuda
from bert_parity.kernels.ops.checks import ALIGNMENT, require_device


def _needs_copy(ctx: Context, source: Buffer, dtype: str) -> bool:
    require_device(ctx, "a tensor", source)
    aligned = source.device is None or source.pointer % ALIGNMENT == 0
    if source.dtype == dtype and source.strides is None and aligned:
        return False
    if source.dtype not in NUMPY_DTYPES or dtype not in (*FLOAT_DTYPES, "int32"):
        raise TypeError(f"cannot convert {source.dtype} to {dtype}")
    if source.strides is not None and (len(source.shape) > cuda.MAX_RANK or min(source.strides) < 0):
        raise ValueError(f"a strided tensor needs at most {cuda.MAX_RANK} dimensions and no negative stride")
    return True


def convert(ctx: Context, source: Buffer, dtype: str) -> Buffer:
    """`source` as a contiguous, aligned array of a float dtype or int32: itself, if it is that already.

    Numbers beyond int32 saturate.
    """
    return convert_all(ctx, [source], dtype)[0] if _needs_copy(ctx, source, dtype) else source


def convert_all(ctx: Context, sources: Sequence[Buffer], dtype: str) -> list[Buffer]:
    """`convert` of each source. A layer's weights take one launch."""
    copies = {source: ctx.empty(source.shape, dtype) for source in sources if _needs_copy(ctx, source, dtype)}
    if copies:
        ctx.run(cpu.convert, cuda.convert, tuple(copies), outs=tuple(copies.values()))
    return [copies.get(source, source) for source in sources]
