"""Products whose operands are FP8. See core/float8.py."""

from __future__ import annotations

from typing import NamedTuple

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.float8 import BESIDE_FLOAT8, Float8Matrix, Float8Rows
from bert_parity.kernels.cpu import linear as cpu
from bert_parity.kernels.cuda.gemm import linear as cuda
from bert_parity.kernels.ops.checks import require, require_float8, require_float8_rows
from bert_parity.kernels.ops.linear import checked_epilogue


def empty_float8(ctx: Context, shape: tuple[int, ...]) -> Float8Rows:
    return Float8Rows(ctx.empty(shape, "uint8"), ctx.empty((shape[0], 2), "float32"))


class Float8Product(NamedTuple):
    out: Buffer | None
    preactivation: Buffer | None
    float8: Float8Rows | None
    """An activation's result, or its gradient, for the next product."""


def float8_product(
    ctx: Context,
    x: Float8Rows,
    weight: Float8Matrix,
    bias: Buffer | None = None,
    *,
    activation: str | None = None,
    derivative_at: Buffer | None = None,
    dropout: Dropout | None = None,
    residual: Buffer | None = None,
    keep: bool = True,
) -> Float8Product:
    """`x @ weight.T + bias`, and then an `Epilogue`. An activation needs the lengths of the rows of `x`.

    Without `keep`, an activation's result exists in FP8 alone.
    """
    (rows, depth), columns = x.values.shape, weight.values.shape[0]
    require_float8(ctx, depth, columns)
    require_float8_rows(ctx, x, (rows, depth))
    require(ctx, "the FP8 weight", weight.values, (columns, depth), "uint8")
    require(ctx, "the FP8 weight's facts", weight.facts, (4,), "float32")
    require(ctx, "the bias", bias, (columns,), BESIDE_FLOAT8)
    if activation and (dropout or residual):
        raise ValueError("in float8, no dropout or residual follows an activation")
    like = Buffer(0, (rows, columns), BESIDE_FLOAT8)
    epilogue = checked_epilogue(ctx, like, activation, derivative_at, dropout, residual)
    found = Float8Product(
        ctx.empty(like.shape, like.dtype) if keep or not activation else None,
        ctx.empty(like.shape, like.dtype) if keep and activation and not derivative_at else None,
        empty_float8(ctx, like.shape) if activation else None,
    )
    ctx.run(cpu.float8_product, cuda.float8_product, x, weight, bias, epilogue, **found._asdict())
    return found
