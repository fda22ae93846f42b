"""Ascend's `npu_multi_head_attention`: attention that returns its intermediate tensors and dropout mask.

It must store the probabilities and obey any mask that it is handed, which the tiled attention kernels do
not. So it is made of batched products and a softmax over scores in memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bert_parity.encoders.compat.algebra import Algebra
from bert_parity.encoders.core.operation import (
    Bridge,
    Buffers,
    Call,
    Layout,
    Operation,
    Tensor,
    Wanted,
    as_float,
    gradient_for,
)
from bert_parity.kernels import ops
from bert_parity.kernels.context import Context
from bert_parity.kernels.core import keep_bits
from bert_parity.kernels.core.buffer import Buffer
from bert_parity.kernels.core.views import permute

INPUTS = (
    *("query", "key", "value"),
    *("query_weight", "key_weight", "value_weight", "attn_mask", "out_proj_weight"),
    *("query_bias", "key_bias", "value_bias", "out_proj_bias", "dropout_mask"),
)
RESULTS = "y", "dropout_mask", "query_res", "key_res", "value_res", "attn_scores", "attn_res", "context"

_MASK, _DROPOUT_MASK = INPUTS.index("attn_mask"), INPUTS.index("dropout_mask")


class _Dense(NamedTuple):
    """Positions among the inputs."""

    weight: int
    bias: int


*_PROJECTIONS, _OUTPUT = (
    _Dense(INPUTS.index(f"{name}_weight"), INPUTS.index(f"{name}_bias"))
    for name in ("query", "key", "value", "out_proj")
)


def _transposed(matrices: Buffer) -> Buffer:
    return permute(matrices, 0, 1, 3, 2)


@dataclass(frozen=True)
class AscendAttention(Operation):
    """`INPUTS` -> `RESULTS`."""

    dtype: str
    heads: int
    source_length: int
    target_length: int
    dropout: float
    float_softmax: bool

    results = len(RESULTS)
    saves_results = True

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx = call.ctx
        query, key, value = (self._project(ctx, inputs, source) for source in range(3))
        scores = ctx.empty((*query.shape[:3], self.source_length), "float32")
        ops.batched_product(ctx, query, _transposed(key), scores)

        rate = self._rate(call, inputs)
        if inputs[_DROPOUT_MASK]:
            bits = ops.copy_keep_bits(ctx, scores.shape, inputs[_DROPOUT_MASK])
        else:
            bits = ops.draw_keep_bits(ctx, scores.shape, rate, call.key or 0)
        probabilities, dropped = ops.softmax_dropout(
            ctx, scores, inputs[_MASK], bits, keep_bits.exact_scale(rate), (self._score_dtype, self.dtype)
        )

        context = ctx.empty(inputs[0].shape, self.dtype)
        ops.batched_product(ctx, dropped, value, self._by_head(context, self.target_length))
        y, _ = ops.linear(ctx, context, *(self._get(ctx, inputs, position) for position in _OUTPUT))
        return y, bits, query, key, value, probabilities, dropped, context

    def backward(
        self, call: Call, inputs: Buffers, saved: Buffers, d_results: Buffers, wanted: Wanted
    ) -> Buffers:
        ctx = call.ctx
        _, bits, query, key, value, probabilities, dropped, context = saved
        found: list[Any] = [None] * len(inputs)

        def through(dense: _Dense, d_out: Buffer, x: Buffer, needed: bool) -> Any:
            if wanted[dense.weight] or wanted[dense.bias]:
                found[dense.weight], found[dense.bias] = ops.linear_weight_gradient(
                    ctx, d_out, x, dtype=wanted[dense.weight], bias_dtype=wanted[dense.bias]
                )
            return needed and ops.linear_input_gradient(ctx, d_out, self._get(ctx, inputs, dense.weight))

        d_y = as_float(ctx, "the gradient of y", d_results[0], self.dtype)
        d_context = self._by_head(through(_OUTPUT, d_y, context, True), self.target_length)
        d_dropped = ctx.empty(dropped.shape, "float32")
        ops.batched_product(ctx, d_context, _transposed(value), d_dropped)
        scale = keep_bits.exact_scale(self._rate(call, inputs))
        d_scores = ops.softmax_dropout_gradient(ctx, d_dropped, probabilities, bits, scale, self.dtype)

        factors = (d_scores, key), (_transposed(d_scores), query), (_transposed(dropped), d_context)
        for source, (left, right) in enumerate(factors):
            rows = self._get(ctx, inputs, source)
            d_projected = ctx.empty(rows.shape, self.dtype)
            into = self._by_head(d_projected, left.shape[2])
            ops.batched_product(ctx, left, right, into, self._scale(source, into))
            d_rows = through(_PROJECTIONS[source], d_projected, rows, bool(wanted[source]))
            found[source] = gradient_for(ctx, d_rows, rows.shape, wanted[source])
        return found

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        rows, width = inputs[0].shape
        matrices = rows // self.target_length, self.heads
        scores = *matrices, self.target_length, self.source_length
        lengths = self.target_length, self.source_length, self.source_length
        return [
            Layout((rows, width), self.dtype),
            Layout((keep_bits.byte_count(math.prod(scores)),), "uint8"),
            *(Layout((*matrices, length, width // self.heads), self.dtype) for length in lengths),
            Layout(scores, self._score_dtype),
            Layout(scores, self.dtype),
            Layout((rows, width), self.dtype),
        ]

    @property
    def _score_dtype(self) -> str:
        return "float32" if self.float_softmax else self.dtype

    def _rate(self, call: Call, inputs: Buffers) -> float:
        return 0.0 if call.key is None and inputs[_DROPOUT_MASK] is None else self.dropout

    def _scale(self, source: int, heads: Buffer) -> float:
        return heads.shape[3] ** -0.5 if source == 0 else 1.0

    def _get(self, ctx: Context, inputs: Buffers, position: int) -> Any:
        return inputs[position] and as_float(ctx, INPUTS[position], inputs[position], self.dtype)

    def _by_head(self, rows: Buffer, length: int) -> Buffer:
        """A [batch, heads, length, size] view of batch-major rows."""
        count, width = rows.shape
        return permute(rows.reshape(count // length, length, self.heads, width // self.heads), 0, 2, 1, 3)

    def _project(self, ctx: Context, inputs: Buffers, source: int) -> Buffer:
        rows, _ = ops.linear(ctx, *(self._get(ctx, inputs, at) for at in (source, *_PROJECTIONS[source])))
        heads = self._by_head(rows, self.source_length if source else self.target_length)
        out = ctx.empty(heads.shape, self.dtype)
        ops.copy_into(ctx, heads, out, self._scale(source, heads))
        return out


def _check(inputs: Sequence[Tensor], heads: int, size: int, source: int, target: int, rate: float) -> None:
    sizes = {"attn_head_num": heads, "attn_dim_per_head": size, "src_len": source, "tgt_len": target}
    for name, value in sizes.items():
        if operator.index(value) < 1:
            raise ValueError(f"{name} is {value}; give a positive integer")
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_prob must lie between 0 and 1, not {rate}")
    for name, tensor in zip(INPUTS[: _OUTPUT.weight + 1], inputs, strict=False):
        if tensor is None:
            raise TypeError(f"{name} is None; only the biases and dropout_mask are optional")

    width, shape = heads * size, inputs[0].shape
    if len(shape) != 2 or shape[0] % target or shape[1] != width:
        raise ValueError(f"query has shape {list(shape)}, expected [batch * {target}, {width}]")
    batch = shape[0] // target
    expected = {1: [batch * source, width], 2: [batch * source, width]}
    for dense in (*_PROJECTIONS, _OUTPUT):
        expected[dense.weight], expected[dense.bias] = [width, width], [width]
    for position, wanted in expected.items():
        if inputs[position] is not None and list(inputs[position].shape) != wanted:
            raise ValueError(
                f"{INPUTS[position]} has shape {list(inputs[position].shape)}, expected {wanted}"
            )
    mask, scores = list(inputs[_MASK].shape), [batch, heads, target, source]
    if len(mask) != 4 or any(own != 1 and own != full for own, full in zip(mask, scores, strict=True)):
        raise ValueError(f"attn_mask has shape {mask}, expected {scores} or 1 in place of any of those")


class Ascend:
    """The public function, which each framework binds to its bridge."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge

    def multi_head_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_weight: Tensor,
        key_weight: Tensor,
        value_weight: Tensor,
        attn_mask: Tensor,
        out_proj_weight: Tensor,
        query_bias: Tensor | None,
        key_bias: Tensor | None,
        value_bias: Tensor | None,
        out_proj_bias: Tensor | None,
        dropout_mask: Tensor | None,
        attn_head_num: int,
        attn_dim_per_head: int,
        src_len: int,
        tgt_len: int,
        dropout_prob: float,
        softmax_use_float: bool,
        *,
        dropout_key: Any = None,
    ) -> tuple[Tensor, ...]:
        """(y, dropout_mask, query_res, key_res, value_res, attn_scores, attn_res, context).

        Inputs are batch-major rows, [batch * length, width], weights are [out, in], and `attn_mask`, [batch,
        heads, tgt_len, src_len], is added to the scores. Only `y` has a gradient.

        `dropout_mask` holds a bit for each probability, the least significant first, with 1 for kept. Pass
        one back to replay it. Otherwise it is drawn from the framework's generator, or from `dropout_key`.
        """
        if dropout_mask is not None and 0 in tuple(dropout_mask.shape):  # how Ascend's callers spell "none"
            dropout_mask = None
        weights = query_weight, key_weight, value_weight, attn_mask, out_proj_weight
        inputs = query, key, value, *weights, query_bias, key_bias, value_bias, out_proj_bias, dropout_mask
        _check(inputs, attn_head_num, attn_dim_per_head, src_len, tgt_len, dropout_prob)
        bridge, sizes = self._bridge, (int(attn_head_num), int(src_len), int(tgt_len))
        operation = AscendAttention(
            bridge.compute_dtype(query), *sizes, float(dropout_prob), bool(softmax_use_float)
        )
        drawn = bridge.dropout_key(query, dropout_key) if dropout_prob and dropout_mask is None else None
        return tuple(bridge.apply(operation, inputs, drawn))


def plain_attention(
    algebra: Algebra, inputs: Sequence[Tensor], factors: Tensor, float_softmax: bool
) -> tuple[Tensor, ...]:
    """`RESULTS` in the framework's own ops. `factors` has dropout's factor on each probability."""
    batch, heads, target, source = factors.shape
    query, key, value = (
        algebra.split_heads(
            algebra.linear(rows, inputs[dense.weight], inputs[dense.bias]), batch, length, heads
        )
        for rows, dense, length in zip(inputs, _PROJECTIONS, (target, source, source), strict=False)
    )
    query = query * query.shape[3] ** -0.5
    probabilities = algebra.masked_softmax(algebra.scores(query, key), inputs[_MASK])
    dropped = algebra.cast(probabilities * algebra.cast(factors, probabilities), value)
    context = algebra.permute(dropped @ value, [0, 2, 1, 3]).reshape(list(inputs[0].shape))
    y = algebra.linear(context, inputs[_OUTPUT.weight], inputs[_OUTPUT.bias])
    shown = probabilities if float_softmax else algebra.cast(probabilities, value)
    return y, inputs[_DROPOUT_MASK], query, key, value, shown, dropped, context
