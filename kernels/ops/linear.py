"""Fully connected layers with fused epilogues, and their gradients.

A weight is [out, in], or [in, out] when `transposed`. Both layouts give the same bits.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.dropout import Dropout
from bert_parity.kernels.core.epilogue import ACTIVATIONS, Epilogue
from bert_parity.kernels.core.positions import Rotation
from bert_parity.kernels.cpu import linear as cpu
from bert_parity.kernels.cuda.gemm import linear as cuda
from bert_parity.kernels.cuda.gemm import paired
from bert_parity.kernels.cuda.gemm.weight_gradient import weight_gradients
from bert_parity.kernels.ops.checks import (
    active_dropout,
    require,
    require_float,
    require_matrix,
    require_rotation,
)


def checked_epilogue(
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


def _product_shape(ctx: Context, x: Buffer, weight: Buffer, summed_axis: int) -> tuple[int, int]:
    rows, depth = require_matrix(ctx, "the input", x)
    columns = require_matrix(ctx, "the weight", weight)[1 - summed_axis]
    require(ctx, "the weight", weight, (columns, depth) if summed_axis else (depth, columns), x.dtype)
    return rows, columns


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
    out = ctx.empty(_product_shape(ctx, x, weight, summed_axis=0 if transposed else 1), x.dtype)
    require(ctx, "the bias", bias, out.shape[1:], x.dtype)
    epilogue = checked_epilogue(ctx, out, activation, None, dropout, residual)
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
    out = ctx.empty(_product_shape(ctx, d_out, weight, summed_axis=1 if transposed else 0), d_out.dtype)
    epilogue = checked_epilogue(ctx, out, activation, preactivation, None, residual)
    ctx.run(cpu.product, cuda.product, d_out, weight, transposed, None, epilogue, out=out, preactivation=None)
    return out


def rotary_linear(
    ctx: Context, x: Buffer, weight: Buffer, bias: Buffer | None, rotation: Rotation, columns: int
) -> Buffer:
    """`x @ weight.T + bias`, with the heads in its first `columns` rotated: the queries and the keys."""
    out = ctx.empty(_product_shape(ctx, x, weight, summed_axis=1), x.dtype)
    require(ctx, "the bias", bias, out.shape[1:], x.dtype)
    require_rotation(ctx, rotation, x.shape[0], rotation.head_size, x.dtype)
    if columns % rotation.head_size or not 0 < columns <= out.shape[1]:
        raise ValueError(f"{columns} of {out.shape[1]} columns are not whole heads of {rotation.head_size}")
    epilogue = Epilogue(rotation=rotation, rotated_columns=columns)
    ctx.run(cpu.product, paired.product, x, weight, True, bias, epilogue, out=out, preactivation=None)
    return out


def gated_linear(
    ctx: Context,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    activation: str,
    *,
    transposed: bool = False,
    keep_preactivation: bool = False,
) -> tuple[Buffer, Buffer | None]:
    """`activation(gates) * ups`, for the two halves of `x @ weight.T + bias`, and on request those halves."""
    rows, columns = _product_shape(ctx, x, weight, summed_axis=0 if transposed else 1)
    if columns % 2:
        raise ValueError(f"a gated layer needs as many gates as ups, but its weight has {columns} outputs")
    require(ctx, "the bias", bias, (columns,), x.dtype)
    out = ctx.empty((rows, columns // 2), x.dtype)
    epilogue = replace(checked_epilogue(ctx, out, activation, None, None, None), gated=True)
    kept = ctx.empty((rows, columns), x.dtype) if keep_preactivation else None
    inputs = x, weight, not transposed, bias, epilogue
    ctx.run(cpu.product, paired.product, *inputs, out=out, preactivation=kept)
    return out, kept


def gated_input_gradient(
    ctx: Context,
    d_out: Buffer,
    weight: Buffer,
    activation: str,
    preactivation: Buffer,
    *,
    transposed: bool = False,
) -> Buffer:
    """The gradient of the gates and ups in `preactivation`, which made this layer's *input*."""
    rows, columns = _product_shape(ctx, d_out, weight, summed_axis=1 if transposed else 0)
    out = ctx.empty((rows, 2 * columns), d_out.dtype)
    epilogue = replace(checked_epilogue(ctx, out, activation, preactivation, None, None), gated=True)
    inputs = d_out, weight, transposed, None, epilogue
    ctx.run(cpu.product, paired.product, *inputs, out=out, preactivation=None)
    return out


def gate_gradient(ctx: Context, d_gated: Buffer, activation: str, preactivation: Buffer) -> Buffer:
    """The epilogue of `gated_input_gradient` alone."""
    rows, columns = require_matrix(ctx, "the gradient", d_gated)
    out = ctx.empty((rows, 2 * columns), d_gated.dtype)
    epilogue = replace(checked_epilogue(ctx, out, activation, preactivation, None, None), gated=True)
    if rows:
        ctx.run(cpu.elementwise, paired.gate, d_gated, epilogue, out=out)
    return out


class Dense(NamedTuple):
    """A layer whose weight and bias need gradients, which are rounded once to these dtypes (default: x's)."""

    d_out: Buffer
    x: Buffer
    transposed: bool = False
    dtype: str | None = None
    bias_dtype: str | None = None


def _weight_gradient_results(ctx: Context, layer: Dense, like: Buffer) -> tuple[Buffer, Buffer]:
    outputs = require_matrix(ctx, "the output gradient", layer.d_out)[1]
    inputs = require_matrix(ctx, "the input", layer.x)[1]
    require(ctx, "the output gradient", layer.d_out, (like.shape[0], outputs), like.dtype)
    require(ctx, "the input", layer.x, (like.shape[0], inputs), like.dtype)
    dtype = layer.dtype or like.dtype
    require_float("the weight gradient", dtype)
    require_float("the bias gradient", layer.bias_dtype or dtype)
    d_weight = ctx.empty((inputs, outputs) if layer.transposed else (outputs, inputs), dtype)
    return d_weight, ctx.empty((outputs,), layer.bias_dtype or dtype)


def linear_weight_gradients(ctx: Context, *layers: Dense) -> tuple[tuple[Buffer, Buffer], ...]:
    """Each layer's weight and bias gradient. They have the same rows, and are faster together than apart."""
    gradients = tuple(_weight_gradient_results(ctx, layer, layers[0].d_out) for layer in layers)
    operands = tuple((layer.d_out, layer.x, layer.transposed) for layer in layers)
    ctx.run(cpu.weight_gradients, weight_gradients, operands, gradients=gradients)
    return gradients


def linear_weight_gradient(
    ctx: Context,
    d_out: Buffer,
    x: Buffer,
    *,
    transposed: bool = False,
    dtype: str | None = None,
    bias_dtype: str | None = None,
) -> tuple[Buffer, Buffer]:
    """`linear_weight_gradients` for one layer."""
    return linear_weight_gradients(ctx, Dense(d_out, x, transposed, dtype, bias_dtype))[0]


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
    epilogue = checked_epilogue(ctx, out, activation, derivative_at, dropout, residual)
    ctx.run(cpu.elementwise, cuda.elementwise, x, epilogue, out=out)
    return out
