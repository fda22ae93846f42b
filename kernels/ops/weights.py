"""The ops that write to weights: making the copies that products read, and LAMB's step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.float8 import Float8Matrix
from bert_parity.kernels.core.views import narrow
from bert_parity.kernels.core.weights import (
    RECORD_WORDS,
    GradientRule,
    LambCounters,
    LambSettings,
    LambTensor,
    WeightCopy,
    tile_count,
)
from bert_parity.kernels.cpu import lamb as cpu_lamb
from bert_parity.kernels.cpu import weight_copies as cpu
from bert_parity.kernels.cuda.training import lamb as cuda_lamb
from bert_parity.kernels.cuda.training import weight_copies as cuda
from bert_parity.kernels.ops.checks import require, require_contiguous, require_float, require_float8


class Forms(NamedTuple):
    """Which copies of a weight are wanted."""

    dtype: str | None
    float8: bool = False
    transposed: bool = False
    """In FP8, with its two axes swapped."""


class Copies(NamedTuple):
    """One weight, in the forms that were asked for."""

    rounded: Buffer | None
    float8: Float8Matrix | None
    transposed: Float8Matrix | None
    parts: list[WeightCopy]
    """What `refresh_copies` takes."""


def allocate_copies(
    ctx: Context,
    masters: Sequence[Buffer],
    forms: Forms,
    *,
    kept: bool,
    bias: Buffer | None = None,
    row_multiple: int = 1,
) -> Copies:
    """Room for the copies of `masters`, which are joined along their first axis.

    Args:
        kept: They serve many calls, so a refresh writes only what has changed.
        bias: Goes with an FP8 weight whose product writes FP8.
        row_multiple: Rows of zeros are added up to a multiple of this.
    """
    for master in (*masters, *filter(None, [bias])):
        require_float("a weight", master.dtype)
        require_contiguous(ctx, "a weight", master)
    rest, square = masters[0].shape[1:], forms.float8 or forms.transposed
    if any(master.shape[1:] != rest for master in masters) or (forms.transposed and len(masters) > 1):
        raise ValueError(f"cannot join weights of shapes {[list(master.shape) for master in masters]}")
    for master in masters if square else ():
        require_float8(ctx, *master.shape)
    rows = sum(master.shape[0] for master in masters)
    shape, tiles = (rows + -rows % row_multiple, *rest), [tile_count(master, square) for master in masters]

    def new(shape: tuple[int, ...], dtype: str, zeros: bool) -> Buffer:
        return ctx.zeros(shape, dtype) if zeros else ctx.empty(shape, dtype)

    def matrix(shape: tuple[int, ...]) -> Float8Matrix:
        return Float8Matrix(ctx.empty(shape, "uint8"), ctx.empty((4,), "float32"))

    records = new((sum(tiles), RECORD_WORDS), "int32", kept) if kept or square else None
    rounded = new(shape, forms.dtype, shape[0] > rows) if forms.dtype else None
    float8, transposed = (
        matrix(shape) if forms.float8 else None,
        matrix(shape[::-1]) if forms.transposed else None,
    )
    parts, row = [], 0
    for master, first_record in zip(masters, np.cumsum([0, *tiles]).tolist(), strict=False):
        span = 0, row, master.shape[0]
        own = float8 and Float8Matrix(narrow(float8.values, *span), float8.facts)
        parts.append(
            WeightCopy(
                master, records, first_record, rounded and narrow(rounded, *span), own, transposed, bias
            )
        )
        row += master.shape[0]
    return Copies(rounded, float8, transposed, parts)


def refresh_copies(ctx: Context, parts: Sequence[WeightCopy], *, kept: bool) -> None:
    """Make the copies agree with their masters, however and by whom those were changed."""
    ctx.run(cpu.refresh, cuda.refresh, kept, copies=tuple(parts))


def lamb_step(
    ctx: Context, tensors: Sequence[LambTensor], settings: Buffer, counters: LambCounters, rule: GradientRule
) -> Buffer:
    """Update the weights, their copies, the moments and the counters. The gradients stay as they are.

    Returns the gradients' norm before clipping. If that is not finite, only the loss scale changes.
    """
    require(ctx, "the settings", settings, (len(tensors), len(LambSettings._fields)), "float32")
    for tensor in tensors:
        master = tensor.weight.master
        for name, buffer in (
            ("a parameter", master),
            ("a gradient", tensor.gradient),
            ("a moment", tensor.mean),
            ("a moment", tensor.variance),
        ):
            if buffer.dtype != "float32":
                raise TypeError(f"LAMB works on float32 master weights, but {name} is {buffer.dtype}")
            if buffer.shape != master.shape:
                raise ValueError(f"{name} has shape {list(buffer.shape)}, expected {list(master.shape)}")
            require_contiguous(ctx, name, buffer)
    for counter in (counters.steps, counters.loss_scale, counters.steps_since_overflow):
        if (counter.size, counter.dtype, counter.device) != (1, "float32", ctx.device):
            raise ValueError("each of LAMB's counters must be one float32 beside the parameters")
    norm = ctx.empty((), "float32")
    ctx.run(
        cpu_lamb.step, cuda_lamb.step, rule, settings, tensors=tuple(tensors), counters=counters, norm=norm
    )
    return norm
