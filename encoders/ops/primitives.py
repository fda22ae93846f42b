"""Attention, the fully connected layer and dropout-add-LayerNorm, each as an operation of its own."""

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
    Tensor,
    Wanted,
    as_float,
    as_rows,
    gradient_for,
)
from bert_parity.encoders.layer import packing
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer, Heads, split_heads
from bert_parity.kernels.core.dropout import Dropout, threshold
from bert_parity.kernels.core.sequences import Sequences

# How many of query, key and value each tensor holds, by the number of tensors.
_PARTS = {1: (3,), 2: (1, 2), 3: (1, 1, 1)}


@dataclass(frozen=True)
class Attention(Operation):
    """(a, b, c, query offsets, key offsets, additive mask) -> the context, [*tokens, heads, size].

    (a, b, c) is (query, key, value), (query, kv, None) or (qkv, None, None). A single projection is
    [*tokens, heads, size]. Joined ones are [*tokens, parts, heads, size], or [*tokens, heads, parts, size] if
    `interleaved`. `tokens` is [T] with offsets and [B, S] without.
    """

    dtype: str
    scale: float | None = None
    dropout: float = 0.0
    site: int = 0
    interleaved: bool = False

    saves_results = True

    def _sizes(self, shape: tuple[Any, ...], parts: int) -> tuple[tuple[Any, ...], Any, Any]:
        """A tensor's token dimensions, head count and head size."""
        if parts == 1:
            return shape[:-2], shape[-2], shape[-1]
        return shape[:-3], shape[-3 if self.interleaved else -2], shape[-1]

    def _joined(self, inputs: Sequence[Any]) -> list[tuple[Any, int]]:
        tensors = [tensor for tensor in inputs[:3] if tensor is not None]
        return list(zip(tensors, _PARTS[len(tensors)], strict=True))

    def _check(self, inputs: Buffers) -> None:
        tokens = ["batch", "length"] if inputs[3] is None else ["tokens"]
        for tensor, parts in self._joined(inputs):
            middle = ["heads"] if parts == 1 else ["heads", parts] if self.interleaved else [parts, "heads"]
            expected = [*tokens, *middle, "size"]
            if len(tensor.shape) != len(expected) or (
                parts > 1 and tensor.shape[expected.index(parts)] != parts
            ):
                wanted = ", ".join(map(str, expected))
                raise ValueError(f"attention was given shape {list(tensor.shape)}, expected [{wanted}]")
        if inputs[2] is not None and inputs[1].shape != inputs[2].shape:
            raise ValueError(f"the key is {list(inputs[1].shape)}, but the value is {list(inputs[2].shape)}")
        if inputs[3] is None and inputs[4] is not None:
            raise ValueError("key offsets need query offsets")

    def _heads(self, call: Call, inputs: Buffers) -> list[Heads]:
        found: list[Heads] = []
        for tensor, parts in self._joined(inputs):
            tokens, heads, size = self._sizes(tensor.shape, parts)
            rows = as_float(call.ctx, "attention's input", tensor, self.dtype)
            found += split_heads(
                rows.reshape(math.prod(tokens), parts * heads * size), heads, parts, self.interleaved
            )
        return found

    def _plans(self, inputs: Sequence[Any]) -> list[tuple[tuple[Any, ...], Any]]:
        """The token dimensions and offsets of the queries and, unless they share them, of the keys."""
        tokens = [self._sizes(tensor.shape, parts)[0] for tensor, parts in self._joined(inputs)]
        shared = inputs[4] is None and (inputs[3] is not None or len(tokens) == 1)
        return [(tokens[0], inputs[3])] + ([] if shared else [(tokens[-1], inputs[4])])

    def _options(self, call: Call, inputs: Buffers) -> dict[str, Any]:
        lengths = (inputs[0].shape[1], (inputs[1] or inputs[0]).shape[1]) if inputs[3] is None else None
        mask = packing.score_mask(call, inputs[5], lengths)
        return {"scale": self.scale, "mask": mask, "dropout": call.dropout(self.dropout, self.site)}

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        self._check(inputs)
        query, key, value = self._heads(call, inputs)
        layouts = self._plans(inputs)
        plans = [packing.plan(call, tokens, offsets) for tokens, offsets in layouts]
        context, statistics = ops.attention(
            call.ctx, query, key, value, *plans, **self._options(call, inputs)
        )
        saved = (statistics, *(plan.table for plan in plans)) if call.save else ()
        return context.reshape(*layouts[0][0], query.count, query.size), *saved

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx = call.ctx
        context, statistics, *tables = saved
        query, key, value = self._heads(call, inputs)
        rows = query.buffer.shape[0], key.buffer.shape[0]
        plans = [packing.planned(table, count) for table, count in zip(tables, rows, strict=False)]
        shape = rows[0], query.count * query.size
        d_context = as_float(ctx, "the context's gradient", d_results[0], self.dtype).reshape(*shape)
        gradients: list[Buffer] = []
        into: list[Heads] = []
        for _, parts in self._joined(inputs):
            gradients.append(gradient := ctx.empty((rows[len(into) > 0], parts * shape[1]), self.dtype))
            into += split_heads(gradient, query.count, parts, self.interleaved)
        tensors = d_context, context.reshape(*shape), statistics, query, key, value
        ops.attention_gradient(ctx, *tensors, *plans, into=tuple(into), **self._options(call, inputs))
        found = [
            gradient_for(ctx, d, x.shape, dtype)
            for d, x, dtype in zip(gradients, inputs, wanted, strict=False)
        ]
        return found + [None] * (len(inputs) - len(found))

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        first, parts = self._joined(inputs)[0]
        tokens, heads, size = self._sizes(first.shape, parts)
        context = Layout((*tokens, heads, size), self.dtype)
        if not save:
            return [context]
        tables = [packing.table_layout(*plan) for plan in self._plans(inputs)]
        return [context, Layout((heads, math.prod(tokens), 2), "float32"), *tables]


@dataclass(frozen=True)
class Linear(Operation):
    """(x, weight, bias or None) -> activation(x @ weight.T + bias). A `transposed` weight is [in, out]."""

    dtype: str
    activation: str | None = None
    transposed: bool = False

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (x, weight, bias) = call.ctx, inputs
        out, preactivation = ops.linear(
            ctx,
            as_rows(ctx, "the input", x, self.dtype),
            as_float(ctx, "the weight", weight, self.dtype),
            bias and as_float(ctx, "the bias", bias, self.dtype),
            transposed=self.transposed,
            activation=self.activation,
            keep_preactivation=call.save,
        )
        out = out.reshape(*x.shape[:-1], out.shape[1])
        return (out, preactivation) if preactivation else (out,)

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, (x, weight, _) = call.ctx, inputs
        d_out = as_rows(ctx, "the output's gradient", d_results[0], self.dtype)
        if self.activation:
            d_out = ops.elementwise(ctx, d_out, activation=self.activation, derivative_at=saved[0])
        d_x = d_weight = d_bias = None
        if wanted[0]:
            weight = as_float(ctx, "the weight", weight, self.dtype)
            d_rows = ops.linear_input_gradient(ctx, d_out, weight, transposed=self.transposed)
            d_x = gradient_for(ctx, d_rows, x.shape, wanted[0])
        if wanted[1] or wanted[2]:
            rows = as_rows(ctx, "the input", x, self.dtype)
            d_weight, d_bias = ops.linear_weight_gradient(
                ctx, d_out, rows, transposed=self.transposed, dtype=wanted[1], bias_dtype=wanted[2]
            )
        return d_x, d_weight, d_bias

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        tokens, width = inputs[0].shape[:-1], inputs[1].shape[self.transposed]
        saved = [Layout((math.prod(tokens), width), self.dtype)] if save and self.activation else []
        return [Layout((*tokens, width), self.dtype), *saved]


@dataclass(frozen=True)
class DropoutAddNorm(Operation):
    """(x, residual or None, gain, bias, offsets or None) -> LayerNorm(residual + dropout(x))."""

    dtype: str
    eps: float
    dropout: float = 0.0
    site: int = 0

    def _sums(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the norm's input is a new tensor. Backward then needs neither of its terms."""
        return inputs[1] is not None or threshold(self.dropout) > 0

    def inputs_to_save(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return None if self._sums(inputs) else inputs[0], None, inputs[2], None, inputs[4]

    def _coordinates(
        self, call: Call, x: Buffer, offsets: Buffer | None
    ) -> tuple[Sequences | None, Dropout | None]:
        sequences = None
        if offsets is not None or (self.dropout and len(x.shape) == 3):
            sequences = packing.plan(call, x.shape[:-1], offsets)
        return sequences, call.dropout(self.dropout, self.site, sequences)

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, (x, residual, gain, bias, offsets) = call.ctx, inputs
        if residual is not None and residual.shape != x.shape:
            raise ValueError(f"the residual has shape {list(residual.shape)}, expected {list(x.shape)}")
        sequences, dropout = self._coordinates(call, x, offsets)
        rows = as_rows(ctx, "the input", x, self.dtype)
        out, summed, statistics = ops.layer_norm(
            ctx,
            rows,
            as_float(ctx, "the norm's weight", gain, self.dtype),
            as_float(ctx, "the norm's bias", bias, self.dtype),
            self.eps,
            dropout=dropout,
            residual=residual and as_rows(ctx, "the residual", residual, self.dtype),
            sequences=sequences,
        )
        saved = () if not call.save else (statistics,) if summed is rows else (statistics, summed)
        return out.reshape(*x.shape), *saved

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx, shape = call.ctx, d_results[0].shape
        sequences, dropout = self._coordinates(call, d_results[0], inputs[4])
        d_residual, d_x, d_gain, d_bias = ops.layer_norm_gradient(
            ctx,
            as_rows(ctx, "the output's gradient", d_results[0], self.dtype),
            saved[1] if len(saved) > 1 else as_rows(ctx, "the input", inputs[0], self.dtype),
            saved[0],
            as_float(ctx, "the norm's weight", inputs[2], self.dtype),
            dropout=dropout,
            sequences=sequences,
            dtype=wanted[2],
            bias_dtype=wanted[3],
        )
        if d_x is d_residual and wanted[0] == wanted[1] == self.dtype:
            d_x = ops.elementwise(ctx, d_x)  # a framework may add to either gradient in place
        terms = gradient_for(ctx, d_x, shape, wanted[0]), gradient_for(ctx, d_residual, shape, wanted[1])
        return *terms, d_gain, d_bias, None

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        shape = inputs[0].shape
        rows = math.prod(shape[:-1])
        saved = [Layout((rows, 2), "float32"), Layout((rows, shape[-1]), self.dtype)]
        return [Layout(shape, self.dtype), *saved[: 1 + self._sums(inputs) if save else 0]]
