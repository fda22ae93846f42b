"""BERT's pooler: tanh of a dense layer on each sequence's first token."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bert_parity.encoders.core.operation import Buffers, Call, Operation, Wanted, as_float, as_rows
from bert_parity.encoders.layer.packing import planned
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import narrow


def _first_rows(table: Buffer, rows: int) -> Buffer:
    sequences = planned(table, rows)
    return narrow(sequences.offsets(), 0, 0, sequences.count)


@dataclass(frozen=True)
class Pooler(Operation):
    """(packed rows, sequence table, weight, bias) -> [batch, hidden] in `dtype`. No sequence may be empty."""

    dtype: str

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (x, table, *given) = call.ctx, inputs
        first = ops.convert(ctx, ops.gather_rows(ctx, x, _first_rows(table, x.shape[0])), self.dtype)
        weight, bias = (as_float(ctx, "a parameter of the pooler", tensor, self.dtype) for tensor in given)
        out, preactivation = ops.linear(
            ctx, first, weight, bias, activation="tanh", keep_preactivation=call.save
        )
        return (out, first, preactivation) if preactivation else (out,)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, (x, table, weight, _), (first, preactivation) = call.ctx, inputs, saved
        x_dtype, _, weight_dtype, bias_dtype = wanted
        d_out = as_rows(ctx, "the pooled output's gradient", d_results[0], self.dtype)
        d_dense = ops.elementwise(ctx, d_out, activation="tanh", derivative_at=preactivation)
        d_x = d_weight = d_bias = None
        if weight_dtype or bias_dtype:
            d_weight, d_bias = ops.linear_weight_gradient(
                ctx, d_dense, first, dtype=weight_dtype, bias_dtype=bias_dtype
            )
        if x_dtype:
            d_first = ops.linear_input_gradient(ctx, d_dense, ops.convert(ctx, weight, self.dtype))
            d_x = ops.sum_by_id(ctx, d_first, _first_rows(table, x.shape[0]), x.shape[0], x_dtype)
        return d_x, None, d_weight, d_bias
