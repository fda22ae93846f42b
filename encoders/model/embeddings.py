"""From token ids to the rows that the first layer takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bert_parity.encoders.core.operation import (
    Buffers,
    Call,
    Operation,
    Wanted,
    as_float,
    as_rows,
    checked_float,
)
from bert_parity.encoders.layer.packing import planned
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.indices import LOOKUP_WIDTH, MaskIndex, TokenIds
from bert_parity.kernels.core.views import broadcast, permute, select

_DROPOUT_SITE = 2**31  # Far from every layer's.


@dataclass(frozen=True)
class IndexTokens(Operation):
    """(word ids, token type ids, position ids, mask) -> lookups, offsets, to_packed, to_padded, counts.

    All but the first may be None. The fields are those of `TokenIds`. The lookups are packed, in B * S rows.
    """

    word_rows: int
    type_rows: int
    position_rows: int
    count_after: int | None = None

    results = 5
    differentiable = 0

    def _ids(self, words: Buffer, *others: Buffer | None) -> TokenIds:
        types, positions = [
            x if not x or x.shape == words.shape else broadcast(x, words.shape) for x in others
        ]
        rows = self.word_rows, self.type_rows, self.position_rows
        return TokenIds(words, types, positions, rows, self.count_after)

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        index, lookups = ops.index_tokens(call.ctx, self._ids(*inputs[:-1]), inputs[-1])
        to_padded = index.to_padded.reshape(*inputs[0].shape)
        return lookups, index.offsets, index.to_packed, to_padded, index.counts

    def row_layout(self, inputs: Buffers) -> tuple[int, str]:
        return LOOKUP_WIDTH, "int32"

    def pack(self, ctx: Context, inputs: Buffers, index: MaskIndex, rows: Buffer) -> None:
        ops.index_tokens(ctx, self._ids(*inputs[:-1]), inputs[-1], (index, rows))


@dataclass(frozen=True)
class Embeddings(Operation):
    """(lookups, sequence table, *the tables of `ops.embed`, the norm's gain and bias) -> [rows, hidden].

    It is `dropout(LayerNorm(the sum of the embeddings))` in the word table's dtype, autocast or not. The bias
    and any table but the first may be None.
    """

    eps: float
    dropout: float = 0.0
    word_padding: int | None = None
    """The row of the word table that gets no gradient."""
    position_padding: int | None = None

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (lookups, table, *given) = call.ctx, inputs
        checked = [
            checked_float(ctx, "a parameter of the embeddings", parameter) for parameter in given if parameter
        ]
        converted = iter(ops.convert_all(ctx, checked, given[0].dtype))
        *tables, gain, bias = [parameter and next(converted) for parameter in given]
        sequences = planned(table, lookups.shape[0])
        summed = ops.embed(ctx, lookups, *tables)
        out, _, statistics = ops.layer_norm(ctx, summed, gain, bias, self.eps, sequences=sequences)
        if dropout := call.dropout(self.dropout, _DROPOUT_SITE, sequences):
            out = ops.elementwise(ctx, out, dropout=dropout)
        return (out, summed, statistics) if call.save else (out,)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, (lookups, table, *tables, gain, _), (summed, statistics) = call.ctx, inputs, saved
        sequences = planned(table, lookups.shape[0])
        d_out = as_rows(ctx, "the embeddings' gradient", d_results[0], summed.dtype)
        if dropout := call.dropout(self.dropout, _DROPOUT_SITE, sequences):
            d_out = ops.elementwise(ctx, d_out, dropout=dropout)
        *table_dtypes, gain_dtype, bias_dtype = wanted[2:]
        gain = ops.convert(ctx, gain, summed.dtype)
        norm = ops.layer_norm_gradient(
            ctx, d_out, summed, statistics, gain, sequences=sequences, dtype=gain_dtype, bias_dtype=bias_dtype
        )
        columns, paddings = permute(lookups, 1, 0), (self.word_padding, None, self.position_padding, None)
        d_tables = [
            dtype and ops.sum_by_id(ctx, norm.summed, select(columns, at), rows.shape[0], dtype, padding)
            for at, (rows, dtype, padding) in enumerate(zip(tables, table_dtypes, paddings, strict=False))
        ]
        return None, None, *d_tables, norm.gain, norm.bias


@dataclass(frozen=True)
class Projection(Operation):
    """(rows, sequence table, weight, bias or None) -> the rows at the layers' width, in `dtype`."""

    dtype: str

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (x, _, weight, bias) = call.ctx, inputs
        operands = [
            given and as_float(ctx, "the projection", given, self.dtype) for given in (x, weight, bias)
        ]
        return ops.linear(ctx, *operands)[:1]

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, (x_dtype, _, weight_dtype, bias_dtype) = call.ctx, wanted
        x, weight = (ops.convert(ctx, given, self.dtype) for given in (inputs[0], inputs[2]))
        d_out = as_rows(ctx, "the projection's gradient", d_results[0], self.dtype)
        d_x = d_weight = d_bias = None
        if weight_dtype or bias_dtype:
            d_weight, d_bias = ops.linear_weight_gradient(
                ctx, d_out, x, dtype=weight_dtype, bias_dtype=bias_dtype
            )
        if x_dtype:
            d_x = ops.convert(ctx, ops.linear_input_gradient(ctx, d_out, weight), x_dtype)
        return d_x, None, d_weight, d_bias
