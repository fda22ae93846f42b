"""apex's attention in the framework's own ops. Only the dropout factors come from the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bert_parity.encoders.compat import apex_fused as fused
from bert_parity.encoders.compat.algebra import Algebra
from bert_parity.encoders.core.operation import Bridge, Buffers, Call, Layout, Operation, Tensor
from bert_parity.kernels import ops
from bert_parity.kernels.core.buffer import Buffer


@dataclass(frozen=True)
class DropoutFactors(Operation):
    """(x) -> what the fused module multiplies it by, in float32. Only the shape of `x` counts.

    That is [batch, heads, queries, keys] for probabilities, and [time, batch, width] for the output.
    """

    rate: float

    differentiable = 0

    def forward(self, call: Call, inputs: Buffers) -> Sequence[Buffer]:
        ctx, shape = call.ctx, inputs[0].shape
        if len(shape) == 4:
            dropout = call.dropout(self.rate, fused.ATTENTION_SITE)
            factors = ops.attention_factors(ctx, shape[0] * shape[1], shape[2], shape[3], dropout)
        else:
            rows, width = shape[0] * shape[1], shape[2]
            ones = ops.attention_factors(ctx, 1, rows, width, None).reshape(rows, width)
            factors = ops.elementwise(ctx, ones, dropout=call.dropout(self.rate, fused.OUTPUT_SITE))
        return (factors.reshape(*shape),)

    def layouts(self, inputs: Sequence[Any], save: bool) -> Sequence[Layout]:
        return [Layout(inputs[0].shape, "float32")]


def attend(
    algebra: Algebra,
    bridge: Bridge,
    inputs: Sequence[Tensor],
    heads: int,
    mask_kind: str,
    rate: float,
    key: Any,
) -> Tensor:
    """What `MultiheadAttention` computes from the same inputs."""

    def drop(x: Tensor) -> Tensor:
        if key is None:
            return x
        wide = algebra.widened(x)
        return algebra.cast(wide * algebra.cast(bridge.apply(DropoutFactors(rate), (x,), key)[0], wide), x)

    query, gain = inputs[fused.QUERY], inputs[fused.GAIN]
    length, batch, width = query.shape
    sources = [query, inputs[fused.KEY]]
    if gain is not None:
        sources[fused.QUERY] = algebra.layer_norm(query, gain, inputs[fused.SHIFT], fused.EPS)

    split = []
    for source, weight, parts in fused.projections(inputs):
        rows = algebra.linear(sources[source], inputs[weight], inputs[weight + 1])
        rows = rows.reshape([rows.shape[0], batch, heads, parts, width // heads])
        split += [algebra.permute(rows[:, :, :, part], [1, 2, 0, 3]) for part in range(parts)]
    queries, keys, values = split

    scores = algebra.scores(queries * (width // heads) ** -0.5, keys)
    weights = algebra.cast(drop(_softmax(algebra, scores, inputs[fused.MASK], mask_kind)), values)
    context = algebra.permute(weights @ values, [2, 0, 1, 3]).reshape([length, batch, width])
    out = algebra.linear(context, inputs[fused.OUT_WEIGHT], inputs[fused.OUT_BIAS])
    return out if gain is None else algebra.cast(query, out) + drop(out)


def _softmax(algebra: Algebra, scores: Tensor, mask: Tensor | None, kind: str) -> Tensor:
    if mask is None:
        return algebra.softmax(scores)
    rows, keys = mask.shape
    mask = algebra.widened(mask).reshape([1, 1, rows, keys] if kind == fused.TIME else [rows, 1, 1, keys])
    if kind != fused.ADDITIVE:
        mask = algebra.filled(mask, mask != 0, -math.inf)
    return algebra.masked_softmax(scores, mask)
