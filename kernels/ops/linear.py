"""Fully connected layers with fused epilogues, and their gradients.

A weight is [out, in], or [in, out] when `transposed`. Both layouts give the same bits.
"""

from __future__ import annotations

from bert_parity.kernels.buffer import Buffer
from bert_parity.kernels.context import Context
from bert_parity.kernels.cpu import linear as cpu
from bert_parity.kernels.cuda import linear as cuda
from bert_parity.kernels.cuda.weight_gradient import weight_gradient
from bert_parity.kernels.dropout import Dropout
from bert_parity.kernels.epilogue import ACTIVATIONS, Epilogue
from bert_parity.kernels.ops.checks import active_dropout, require, require_float, require_matrix


def _epilogue(
    ctx: Context,
    out: Buffer,
    activation: str | None,
    derivative_at: Buffer | None,
    dropout: Dropout | None,
    residual: Buffer | None,
) -> Epilogue:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose one of {', '.join(ACTIVATIONS)}")
    if derivative_at is not None and activation is None:
        raise ValueError("a pre-activation was given without its activation")
    require(ctx, "the pre-activation", derivative_at, out.shape, out.dtype)
    require(ctx, "the residual", residual, out.shape, out.dtype)
    return Epilogue(activation, derivative_at, active_dropout(ctx, dropout, out.shape[0]), residual)


def _product_result(ctx: Context, x: Buffer, weight: Buffer, summed_axis: int) -> Buffer:
    rows, depth = require_matrix(ctx, "the input", x)
    columns = require_matrix(ctx, "the weight", weight)[1 - summed_axis]
    require(ctx, "the weight", weight, (columns, depth) if summed_axis else (depth, columns), x.dtype)
    return ctx.empty((rows, columns), x.dtype)


def linear(
    ctx: Context,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None = None,
    *,
    transposed: bool = False,
    activation: str | None = None,
    keep_preactivation: bool = False,
    dropout: Dropout | None = None,
    residual: Buffer | None = None,
) -> tuple[Buffer, Buffer | None]:
    """`residual + dropout(activation(x @ weight.T + bias))` and, on request, the activation's input."""
    out = _product_result(ctx, x, weight, summed_axis=0 if transposed else 1)
    require(ctx, "the bias", bias, out.shape[1:], x.dtype)
    epilogue = _epilogue(ctx, out, activation, None, dropout, residual)
    kept = ctx.empty(out.shape, out.dtype) if keep_preactivation and activation else None
    ctx.run(cpu.product, cuda.product, x, weight, not transposed, bias, epilogue, out=out, preactivation=kept)
    return out, kept


def linear_input_gradient(
    ctx: Context,
    d_out: Buffer,
    weight: Buffer,
    *,
    transposed: bool = False,
    activation: str | None = None,
    preactivation: Buffer | None = None,
    residual: Buffer | None = None,
) -> Buffer:
    """`(d_out @ weight) * activation'(preactivation) + residual`.

    The activation is the one that made this layer's *input*, and `residual` a gradient from a skip path.
    """
    if activation is not None and preactivation is None:
        raise ValueError("an activation's gradient needs its pre-activation")
    out = _product_result(ctx, d_out, weight, summed_axis=1 if transposed else 0)
    epilogue = _epilogue(ctx, out, activation, preactivation, None, residual)
    ctx.run(cpu.product, cuda.product, d_out, weight, transposed, None, epilogue, out=out, preactivation=None)
    return out


def linear_weight_gradient(
    ctx: Context,
    d_out: Buffer,
    x: Buffer,
    *,
    transposed: bool = False,
    dtype: str | None = None,
    bias_dtype: str | None = None,
) -> tuple[Buffer, Buffer]:
    """The gradients of the weight and the bias, rounded once from float32 to their dtypes (default: x's)."""
    rows, outputs = require_matrix(ctx, "the output gradient", d_out)
    inputs = require_matrix(ctx, "the input", x)[1]
    require(ctx, "the input", x, (rows, inputs), d_out.dtype)
    dtype = dtype or x.dtype
    require_float("the weight gradient", dtype)
    require_float("the bias gradient", bias_dtype or dtype)
    d_weight = ctx.empty((inputs, outputs) if transposed else (outputs, inputs), dtype)
    d_bias = ctx.empty((outputs,), bias_dtype or dtype)
    ctx.run(cpu.weight_gradient, weight_gradient, d_out, x, transposed, d_weight=d_weight, d_bias=d_bias)
    return d_weight, d_bias


def elementwise(
    ctx: Context,
    x: Buffer,
    *,
    activation: str | None = None,
    derivative_at: Buffer | None = None,
    dropout: Dropout | None = None,
    residual: Buffer | None = None,
) -> Buffer:
    """An `Epilogue` alone: an activation or its gradient, dropout or its gradient, a sum."""
    out = ctx.empty(require_matrix(ctx, "the input", x), x.dtype)
    epilogue = _epilogue(ctx, out, activation, derivative_at, dropout, residual)
    ctx.run(cpu.elementwise, cuda.elementwise, x, epilogue, out=out)
    return out
