"""Argument checks shared by the ops. What passes them cannot make a kernel leave its buffers."""

from __future__ import annotations

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import FLOAT_DTYPES, Buffer
from bert_parity.kernels.core.dropout import Dropout, threshold
from bert_parity.kernels.core.float8 import WIDTH_MULTIPLE, Float8Rows
from bert_parity.kernels.core.positions import Rotation, turns_dtype
from bert_parity.kernels.core.sequences import Sequences

ALIGNMENT = 16
MAX_EXTENT = 2**31 - 2**16
"""Kernels index each dimension with 32 bits, and may round it up to whole tiles."""


def _place(device: int | None) -> str:
    return "the host" if device is None else f"CUDA device {device}"


def require_device(ctx: Context, name: str, buffer: Buffer) -> None:
    if buffer.device != ctx.device:
        raise ValueError(f"{name} is on {_place(buffer.device)}, but the call runs on {_place(ctx.device)}")


def require_contiguous(ctx: Context, name: str, buffer: Buffer) -> None:
    require_device(ctx, name, buffer)
    if buffer.strides is not None:
        raise ValueError(f"{name} is not contiguous; pass it through convert")


def require(ctx: Context, name: str, buffer: Buffer | None, shape: tuple[int, ...], dtype: str) -> None:
    """Refuse a buffer that is not as described. An absent one passes."""
    if buffer is None:
        return
    if buffer.shape != shape:
        raise ValueError(f"{name} has shape {list(buffer.shape)}, expected {list(shape)}")
    if buffer.dtype != dtype:
        raise TypeError(f"{name} is {buffer.dtype}, expected {dtype}")
    require_contiguous(ctx, name, buffer)
    if buffer.pointer % ALIGNMENT and buffer.device is not None:
        raise ValueError(f"{name} is not aligned to {ALIGNMENT} bytes; pass it through convert")


def require_float(name: str, dtype: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {dtype}, expected one of {', '.join(FLOAT_DTYPES)}")


def require_float8(ctx: Context, *widths: int) -> None:
    if ctx.queue and not ctx.queue.hopper:
        raise RuntimeError(
            f"float8 needs the kernels of a Hopper card (sm_90), but this call runs on {ctx.backend}, "
            f"on {ctx.queue.card.architecture}; use bfloat16"
        )
    if any(width % WIDTH_MULTIPLE for width in widths):
        raise ValueError(f"float8 needs sizes that are multiples of {WIDTH_MULTIPLE}, not {list(widths)}")


def require_float8_rows(ctx: Context, rows: Float8Rows | None, shape: tuple[int, ...]) -> None:
    if rows:
        require_float8(ctx, *shape[1:])
        require(ctx, "the FP8 rows", rows.values, shape, "uint8")
        require(ctx, "the FP8 rows' scales", rows.scales, (*shape[:1], 2), "float32")


def require_matrix(ctx: Context, name: str, buffer: Buffer) -> tuple[int, int]:
    """The rows and columns of a floating-point matrix, which may have no rows."""
    if len(buffer.shape) != 2 or buffer.shape[1] == 0 or max(buffer.shape) > MAX_EXTENT:
        raise ValueError(
            f"{name} has shape {list(buffer.shape)}, expected a matrix with at least one column "
            f"and sides of at most {MAX_EXTENT}"
        )
    require_float(name, buffer.dtype)
    require(ctx, name, buffer, buffer.shape, buffer.dtype)
    return buffer.shape[0], buffer.shape[1]


def require_sequences(ctx: Context, name: str, sequences: Sequences | None, rows: int) -> None:
    if sequences is None:
        return
    if sequences.rows != rows:
        raise ValueError(f"{name} were planned for {sequences.rows} rows, but the tensor has {rows}")
    require(ctx, name, sequences.table, (Sequences.table_size(sequences.count, rows),), "int32")
    if origins := sequences.origins:
        require(ctx, f"the origins of {name}", origins, (max(origins.size, rows),), "int32")


def require_rotation(ctx: Context, rotation: Rotation, rows: int, head_size: int, dtype: str) -> None:
    require(ctx, "the rotation's table", rotation.turns, (rows, head_size), turns_dtype(dtype))


def active_dropout(ctx: Context, dropout: Dropout | None, rows: int) -> Dropout | None:
    """The checked dropout, or None if it drops nothing."""
    if dropout is None or threshold(dropout.probability) == 0:
        return None
    if isinstance(dropout.key, Buffer):
        if dropout.key.size != 1 or dropout.key.dtype != "int64":
            raise ValueError("a dropout key must be an int or one int64")
        require_device(ctx, "the dropout key", dropout.key)
    elif not isinstance(dropout.key, int) or not -(2**63) <= dropout.key < 2**64:
        raise ValueError(f"a dropout key must be an int of at most 64 bits, not {dropout.key!r}")
    if not 0 <= dropout.site < 2**32:
        raise ValueError(f"a dropout site must be between 0 and 2**32 - 1, not {dropout.site}")
    require_sequences(ctx, "the dropout's sequences", dropout.sequences, rows)
    return dropout
