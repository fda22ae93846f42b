"""The norm that ends a pre-norm stack."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_parity.encoders.core.operation import (
    Buffers,
    Call,
    Layout,
    Operation,
    Wanted,
    as_float,
    as_rows,
    gradient_for,
)
from bert_parity.encoders.layer.packing import planned
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer


@dataclass(frozen=True)
class FinalNorm(Operation):
    """(x, sequence table, gain, bias or None) -> LayerNorm(x), in the dtype of `x`. Spare rows give zeros."""

    eps: float

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (x, table, *given) = call.ctx, inputs
        rows = as_rows(ctx, "the final norm's input", x, x.dtype)
        gain, bias = (tensor and as_float(ctx, "the final norm", tensor, x.dtype) for tensor in given)
        sequences = planned(table, rows.shape[0])
        out, _, statistics = ops.layer_norm(ctx, rows, gain, bias, self.eps, sequences=sequences)
        return (out.reshape(*x.shape), statistics) if call.save else (out.reshape(*x.shape),)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, (x, table, gain, _), (x_dtype, _, gain_dtype, bias_dtype) = call.ctx, inputs, wanted
        rows, d_out = (as_rows(ctx, "the final norm's rows", both, x.dtype) for both in (x, d_results[0]))
        found = ops.layer_norm_gradient(
            ctx,
            d_out,
            rows,
            saved[0],
            ops.convert(ctx, gain, x.dtype),
            sequences=planned(table, rows.shape[0]),
            dtype=gain_dtype,
            bias_dtype=bias_dtype,
        )
        return gradient_for(ctx, found.summed, x.shape, x_dtype), None, found.gain, found.bias

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        x = inputs[0]
        return [x, Layout((math.prod(x.shape[:-1]), 2), "float32")] if save else [x]
